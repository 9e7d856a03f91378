//! Turns a call's XML parameters into a JSON object, typed by the tool's schema.

use std::sync::Arc;

use serde_json::Value;

use super::{END_CALL, Next, before_partial, find_any};
use crate::Tool;
use crate::tools::type_of;

const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
/// What may come between values.
const TAGS: [&str; 3] = [PARAMETER, "</function>", END_CALL];

#[derive(Clone)]
pub struct Parameters {
    tools: Arc<[Tool]>,
    tool: Option<usize>,
    count: usize,
    open: Option<Open>,
}

/// A value being read. Strings are passed on as they come, and the others when they are whole.
#[derive(Clone)]
struct Open {
    types: Vec<String>,
    /// Whether the line break that frames it may still come.
    fresh: bool,
}

impl Parameters {
    pub fn new(tools: Arc<[Tool]>, tool: Option<usize>) -> Self {
        Self { tools, tool, count: 0, open: None }
    }

    /// Writes what follows the object's opening brace, and says whether the object is closed.
    pub fn take(&mut self, held: &mut String, next: Next, json: &mut String) -> bool {
        loop {
            if let Some(open) = &mut self.open {
                if !open.take(held, next, json) {
                    return false;
                }
                self.open = None;
            }
            let found = find_any(held, &TAGS);
            held.drain(..found.map_or(before_partial(held, &TAGS), |found| found.0));
            let name = held.strip_prefix(PARAMETER).and_then(|rest| Some(rest.split_once('>')?.0));
            match (name, found) {
                (Some(name), _) => {
                    let types = self.tool.map(|tool| self.tools[tool].types(name)).unwrap_or_default();
                    let quote = if types == ["string"] { "\"" } else { "" };
                    *json += &format!("{}{}: {quote}", if self.count > 0 { ", " } else { "" }, Value::from(name));
                    self.open = Some(Open { types: types.into_iter().map(String::from).collect(), fresh: true });
                    self.count += 1;
                    held.drain(..=PARAMETER.len() + name.len());
                    continue;
                }
                (_, Some((_, tag))) if tag != PARAMETER => drop(held.drain(..tag.len())),
                _ if next == Next::End => held.clear(),
                _ => return false,
            }
            json.push('}');
            return true;
        }
    }
}

impl Open {
    /// Says whether the value is finished.
    fn take(&mut self, held: &mut String, next: Next, json: &mut String) -> bool {
        if !held.is_empty() && std::mem::take(&mut self.fresh) && held.starts_with('\n') {
            held.remove(0);
        }
        // A value may hold the closing tag itself. The true one is followed by another tag.
        let close = held.match_indices(END_PARAMETER).find_map(|(at, _)| {
            let after = held[at + END_PARAMETER.len()..].trim_start();
            let certain = TAGS.iter().any(|tag| after.starts_with(tag));
            (certain || TAGS.iter().any(|tag| tag.starts_with(after))).then_some((at, certain || next != Next::More))
        });
        let finished = close.map_or(next == Next::End, |close| close.1);
        let end = close.map_or(before_partial(held, &[END_PARAMETER]), |close| close.0);
        let text = held[..end].strip_suffix('\n').unwrap_or(&held[..end]);
        if self.types == ["string"] {
            let quoted = Value::from(text).to_string();
            *json += &quoted[1..quoted.len() - usize::from(!finished)];
        } else if finished {
            *json += &self.typed(text);
        } else {
            return false;
        }
        held.drain(..if finished { end } else { text.len() });
        finished
    }

    /// What will not convert stays a string. The rest keeps its spelling, so that a long number loses no digit.
    fn typed(&self, text: &str) -> String {
        let spelling = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let fits = |kind| kind != "string" && (self.types.is_empty() || self.types.iter().any(|wanted| wanted == kind));
        match serde_json::from_str(spelling) {
            Ok(value) if fits(type_of(&value)) => spelling.into(),
            _ => Value::from(text).to_string(),
        }
    }
}
