//! Turns a call's XML parameters into a JSON object, typed by the tool's schema.

use std::sync::Arc;

use serde_json::Value;

use super::{END_CALL, Next, before_partial, find_any};
use crate::Tool;
use crate::tools::type_of;

pub const PARAMETER: &str = "<parameter=";
pub const END_PARAMETER: &str = "</parameter>";
pub const END_FUNCTION: &str = "</function>";
/// What may come between values.
const TAGS: [&str; 3] = [PARAMETER, END_FUNCTION, END_CALL];

#[derive(Clone)]
pub struct Parameters {
    tools: Arc<[Tool]>,
    tool: Option<usize>,
    /// The names so far.
    given: Vec<String>,
    open: Option<Open>,
}

/// A value being read. Strings are passed on as they come, and the others when they are whole.
#[derive(Clone)]
struct Open {
    types: Vec<String>,
    /// If it has several types, the strings that its schema lists. They stay strings even if they spell another value.
    strings: Vec<String>,
    /// Whether the line break that frames it may still come.
    fresh: bool,
    /// Whether the held text starts a line.
    starts_line: bool,
}

/// Whether a value ends at some tag.
#[derive(PartialEq, Eq)]
enum Ends {
    No,
    /// That depends on text that has not come.
    Perhaps,
    Yes,
}

impl Parameters {
    pub fn new(tools: Arc<[Tool]>, tool: Option<usize>) -> Self {
        Self { tools, tool, given: Vec::new(), open: None }
    }

    /// Writes what follows the object's opening brace, and says whether the object is closed.
    pub fn take(&mut self, held: &mut String, next: Next, json: &mut String) -> bool {
        let tool = self.tool.map(|tool| &self.tools[tool]);
        loop {
            if let Some(open) = &mut self.open {
                let is_awaited = |name: &str| {
                    tool.is_some_and(|tool| tool.has_parameter(name)) && !self.given.iter().any(|given| given == name)
                };
                if !open.take(held, next, is_awaited, json) {
                    return false;
                }
                self.open = None;
            }
            let found = find_any(held, &TAGS);
            held.drain(..found.map_or(before_partial(held, &TAGS), |found| found.0));
            let name = held.strip_prefix(PARAMETER).and_then(|rest| Some(rest.split_once('>')?.0));
            match (name, found) {
                (Some(name), _) => {
                    let types = tool.map(|tool| tool.types(name)).unwrap_or_default();
                    let comma = if self.given.is_empty() { "" } else { ", " };
                    let quote = if types == ["string"] { "\"" } else { "" };
                    *json += &format!("{comma}{}: {quote}", Value::from(name));
                    let strings = tool.filter(|_| types.len() > 1).and_then(|tool| tool.listed_strings(name));
                    let strings = strings.into_iter().flatten().map(String::from).collect();
                    let types = types.into_iter().map(String::from).collect();
                    self.open = Some(Open { types, strings, fresh: true, starts_line: false });
                    self.given.push(name.into());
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

/// Whether the value ends where `text` starts with a `<`. A value may hold any tag itself, so the true closing tag is the
/// one that another tag follows. If the model forgot it, the value ends at a line that opens a parameter which the
/// call still lacks, or at the tags that close the call.
fn ends_at(text: &str, starts_line: bool, next: Next, is_awaited: impl Fn(&str) -> bool) -> Ends {
    let followed_by = |after: &str, tags: &[&str]| match after.trim_start() {
        after if tags.iter().any(|tag| after.starts_with(tag)) => Ends::Yes,
        after if !tags.iter().any(|tag| tag.starts_with(after)) => Ends::No,
        _ if next == Next::More => Ends::Perhaps,
        _ => Ends::Yes,
    };
    if let Some(after) = text.strip_prefix(END_PARAMETER) {
        return followed_by(after, &TAGS);
    }
    if let Some(after) = text.strip_prefix(END_FUNCTION) {
        return followed_by(after, &[END_CALL]);
    }
    if let Some(after) = text.strip_prefix(PARAMETER).filter(|_| starts_line) {
        return match after.find(['>', '<', '\n']) {
            None => Ends::Perhaps,
            Some(end) if after[end..].starts_with('>') && is_awaited(&after[..end]) => Ends::Yes,
            Some(_) => Ends::No,
        };
    }
    let may_grow = [END_PARAMETER, END_FUNCTION, PARAMETER].iter().any(|tag| tag.starts_with(text));
    if may_grow { Ends::Perhaps } else { Ends::No }
}

impl Open {
    /// Says whether the value is finished.
    fn take(&mut self, held: &mut String, next: Next, is_awaited: impl Fn(&str) -> bool, json: &mut String) -> bool {
        if !held.is_empty() && std::mem::take(&mut self.fresh) && held.starts_with('\n') {
            held.remove(0);
            self.starts_line = true;
        }
        let mut tags = held.match_indices('<').map(|(at, _)| {
            let starts_line = if at == 0 { self.starts_line } else { held[..at].ends_with('\n') };
            (at, ends_at(&held[at..], starts_line, next, &is_awaited))
        });
        let (end, ends) = tags.find(|(_, ends)| *ends != Ends::No).unwrap_or((held.len(), Ends::No));
        let finished = ends == Ends::Yes || next == Next::End;
        let text = held[..end].strip_suffix('\n').unwrap_or(&held[..end]);
        if self.types == ["string"] {
            let quoted = Value::from(text).to_string();
            *json += &quoted[1..quoted.len() - usize::from(!finished)];
        } else if finished {
            *json += &self.typed(text);
        } else {
            return false;
        }
        // A final line break stays held, so it is seen again with whatever follows it.
        self.starts_line &= text.is_empty();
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
        let is_listed = self.strings.iter().any(|string| string == text);
        match serde_json::from_str(spelling) {
            Ok(value) if fits(type_of(&value)) && !is_listed => spelling.into(),
            _ => Value::from(text).to_string(),
        }
    }
}
