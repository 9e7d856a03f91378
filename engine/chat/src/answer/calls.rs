//! Finds the calls in an answer. What looks like one stays in the content if it is Markdown's code, or has no readable name.

use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde_json::Value;

use super::xml::Parameters;
use super::{CALL, END_CALL, Kind, Markdown, Next, Parts, before_partial, find_outside_code};
use crate::Tool;

const FUNCTION: &str = "<function=";

/// A call up to its arguments, in either form. It can be streamed from there on.
static HEAD: LazyLock<Regex> = LazyLock::new(|| {
    let json = r#"\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"arguments"\s*:\s*\{"#;
    Regex::new(&format!(r"^(?:{CALL})?\s*(?:{FUNCTION}([^<>\n]+)>|{json})")).expect("a constant")
});

#[derive(Clone)]
enum State {
    Content,
    /// The held text starts with blanks and an opening tag.
    Head,
    Json {
        depth: usize,
        quoted: bool,
        escaped: bool,
    },
    Xml(Parameters),
    /// Between the arguments and the closing tag.
    Tail,
    AfterCall,
    Over,
}

#[derive(Clone)]
pub struct Calls {
    tools: Arc<[Tool]>,
    several: bool,
    state: State,
    held: String,
    /// Of the content since the latest call.
    markdown: Markdown,
    pub count: usize,
    /// Of the latest call.
    kind: Kind,
}

impl Calls {
    pub fn new(tools: Arc<[Tool]>, several: bool) -> Self {
        Self {
            tools,
            several,
            state: State::Content,
            held: String::new(),
            markdown: Markdown::default(),
            count: 0,
            kind: Kind::Content,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    pub fn push(&mut self, text: &str, next: Next, parts: &mut Parts) {
        self.held += text;
        while let Some(state) = self.advance(next, parts) {
            self.state = state;
        }
    }

    /// Returns the next state, if this one is finished.
    fn advance(&mut self, next: Next, parts: &mut Parts) -> Option<State> {
        let mut arguments = String::new();
        let finished = match &mut self.state {
            State::Content => return self.content(next, parts),
            State::Head => return self.head(next, parts),
            State::Tail => return self.tail(next),
            State::AfterCall => {
                self.held = self.held.trim_start().into();
                return (!self.held.is_empty()).then_some(State::Content);
            }
            State::Over => {
                self.held.clear();
                return None;
            }
            State::Xml(parameters) => parameters.take(&mut self.held, next, &mut arguments),
            State::Json { depth, quoted, escaped } => {
                let end = self.held.bytes().position(|byte| {
                    match (byte, *quoted, std::mem::take(escaped)) {
                        (b'"', _, false) => *quoted = !*quoted,
                        (b'\\', true, false) => *escaped = true,
                        (b'{' | b'[', false, _) => *depth += 1,
                        (b'}' | b']', false, _) => *depth -= 1,
                        _ => {}
                    }
                    // A tag outside a string ends arguments that the model failed to close.
                    *depth == 0 || byte == b'<' && !*quoted
                });
                arguments.extend(self.held.drain(..end.map_or(self.held.len(), |at| at + usize::from(*depth == 0))));
                end.is_some()
            }
        };
        if !arguments.is_empty() {
            parts.add(&self.kind, &arguments);
        }
        finished.then_some(State::Tail)
    }

    fn content(&mut self, next: Next, parts: &mut Parts) -> Option<State> {
        let found = find_outside_code(&self.held, &[CALL, FUNCTION], &self.markdown);
        let end = match found {
            None if next != Next::More => self.held.len(),
            _ => self.held[..found.unwrap_or(before_partial(&self.held, &[CALL, FUNCTION]))].trim_end().len(),
        };
        self.pass_on(end, parts);
        found.map(|_| State::Head)
    }

    /// The held text is content up to `end`.
    fn pass_on(&mut self, end: usize, parts: &mut Parts) {
        self.markdown.push(&self.held[..end]);
        parts.add(&Kind::Content, self.held.drain(..end).as_str());
    }

    fn head(&mut self, next: Next, parts: &mut Parts) -> Option<State> {
        let text = self.held.trim_start();
        let (blanks, inside) = (self.held.len() - text.len(), text.strip_prefix(CALL).map(str::trim_start));
        if let Some(head) = HEAD.captures(text) {
            let name = head.get(1).or(head.get(2)).map_or("", |name| name.as_str());
            let tool = self.tools.iter().position(|tool| tool.name == name);
            // Some models leave out the outer tag. Only a known name tells that from prose.
            if inside.is_some() || tool.is_some() {
                let state = match head.get(1) {
                    Some(_) => State::Xml(Parameters::new(self.tools.clone(), tool)),
                    None => State::Json { depth: 1, quoted: false, escaped: false },
                };
                self.begin(name.into(), "{", blanks + head[0].len(), parts);
                return Some(state);
            }
        } else if let Some(json) = inside.filter(|inside| inside.starts_with('{')) {
            // In any other order, the JSON is read whole.
            let end = json.find(END_CALL).or((next != Next::More).then_some(json.len()))?;
            let call: Value = serde_json::from_str(&json[..end]).unwrap_or_default();
            if let Some(name) = call["name"].as_str() {
                let arguments = match call.get("arguments").or(call.get("parameters")) {
                    None | Some(Value::Null) => "{}".into(),
                    Some(Value::String(text)) => text.clone(),
                    Some(value) => value.to_string(),
                };
                self.begin(name.into(), &arguments, self.held.len() - json.len() + end, parts);
                return Some(State::Tail);
            }
        } else if next == Next::More {
            let tag = inside.unwrap_or(text);
            if FUNCTION.starts_with(tag)
                || tag.strip_prefix(FUNCTION).is_some_and(|name| !name.contains(['<', '>', '\n']))
            {
                return None;
            }
        }
        self.pass_on(blanks + 1, parts);
        Some(State::Content)
    }

    fn begin(&mut self, name: String, arguments: &str, taken: usize, parts: &mut Parts) {
        (self.kind, self.count) = (Kind::Call { index: self.count, name }, self.count + 1);
        parts.add(&self.kind, arguments);
        self.held.drain(..taken);
        self.markdown = Markdown::default();
    }

    fn tail(&mut self, next: Next) -> Option<State> {
        let rest = self.held.trim_start_matches(|letter: char| letter == '}' || letter.is_whitespace());
        self.held = match rest.strip_prefix(END_CALL) {
            Some(rest) => rest.into(),
            None if END_CALL.starts_with(rest) && next == Next::More => return None,
            None if END_CALL.starts_with(rest) => String::new(),
            None => rest.into(),
        };
        Some(if self.several { State::AfterCall } else { State::Over })
    }
}
