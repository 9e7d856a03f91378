//! Parts a model's answer into thinking, content and calls, as the text streams. The parts are the same wherever the
//! text is cut: each state takes what is certain from the held text, and leaves the rest for the next piece.

mod calls;
mod markdown;
mod reader;
pub mod xml;

use std::sync::Arc;

use crate::Tool;
use calls::Calls;
pub use markdown::Markdown;
pub use reader::AnswerReader;

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
pub const CALL: &str = "<tool_call>";
pub const END_CALL: &str = "</tool_call>";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Content,
    /// The text is the arguments, as JSON. Calls are numbered from 0.
    Call {
        index: usize,
        name: String,
    },
}

/// Stretches of text, of which no two neighbours are of one kind. Only a call's may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts(pub Vec<(Kind, String)>);

impl Parts {
    pub fn add(&mut self, kind: &Kind, text: &str) {
        match self.0.last_mut() {
            Some(last) if last.0 == *kind => last.1 += text,
            _ if text.is_empty() && !matches!(kind, Kind::Call { .. }) => {}
            _ => self.0.push((kind.clone(), text.into())),
        }
    }

    pub fn append(&mut self, next: &Self) {
        next.0.iter().for_each(|(kind, text)| self.add(kind, text));
    }

    pub fn text(&self, kind: &Kind) -> String {
        self.0.iter().filter(|part| part.0 == *kind).map(|part| part.1.as_str()).collect()
    }
}

/// What follows a piece of text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    More,
    /// The model ended its turn, so a call that lacks only its closing tags is completed.
    End,
    /// The text was cut short, and a call is left as far as it came.
    Cut,
}

/// Where a prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// It may yet open its thinking.
    Start,
    Thinking,
    Answer,
}

impl Place {
    /// Some templates open the thinking themselves, and close it at once to turn it off.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK) => Self::Thinking,
            prompt if prompt.ends_with(END_THINK) => Self::Answer,
            _ => Self::Start,
        }
    }
}

/// The line breaks that frame the thinking's tags, and the blanks around calls, belong to no part.
#[derive(Clone)]
pub struct AnswerParser {
    place: Place,
    after_tag: bool,
    held: String,
    /// Of the thinking that has been passed on.
    markdown: Markdown,
    calls: Option<Calls>,
}

impl AnswerParser {
    /// From [`Place::Answer`], thinking is left in the content.
    pub fn new(place: Place) -> Self {
        Self {
            place,
            after_tag: place == Place::Thinking,
            held: String::new(),
            markdown: Markdown::default(),
            calls: None,
        }
    }

    /// For a prompt that ends in the middle of a thought, where a line break frames no tag.
    pub fn continuing(self) -> Self {
        Self { after_tag: false, ..self }
    }

    /// Finds calls too, in either form. Unless `several`, the answer is over after the first.
    pub fn with_tools(self, tools: Arc<[Tool]>, several: bool) -> Self {
        Self { calls: Some(Calls::new(tools, several)), ..self }
    }

    pub fn has_called(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.count > 0)
    }

    pub fn is_over(&self) -> bool {
        self.calls.as_ref().is_some_and(Calls::is_over)
    }

    pub fn push(&mut self, text: &str, next: Next) -> Parts {
        let mut parts = Parts::default();
        self.held += text;
        if self.place == Place::Start {
            match self.held.trim_start().strip_prefix(THINK) {
                Some(rest) => (self.place, self.after_tag, self.held) = (Place::Thinking, true, rest.into()),
                None if next == Next::More && THINK.starts_with(self.held.trim_start()) => return parts,
                None => self.place = Place::Answer,
            }
        }
        if self.place == Place::Thinking {
            self.think(next, &mut parts);
        }
        if self.place == Place::Answer {
            self.drop_framing();
            let text = std::mem::take(&mut self.held);
            match &mut self.calls {
                Some(calls) => calls.push(&text, next, &mut parts),
                None => parts.add(&Kind::Content, &text),
            }
        }
        parts
    }

    /// A call inside the thinking is held: it is only a thought if the thinking is closed after it, and is meant if
    /// the answer ends first.
    fn think(&mut self, next: Next, parts: &mut Parts) {
        self.drop_framing();
        let tags = &[END_THINK, CALL][..1 + usize::from(self.calls.is_some())];
        let call = self.calls.as_ref().and_then(|_| find_outside_code(&self.held, &[CALL], &self.markdown));
        let meant = call.filter(|&at| next != Next::More && self.held[at..].contains(END_CALL));
        let closed = self.held.find(END_THINK).map(|at| (at, at + END_THINK.len()));
        if let Some((end, rest)) = closed.or(meant.map(|at| (at, at))) {
            parts.add(&Kind::Reasoning, self.held[..end].trim_end_matches('\n'));
            (self.place, self.after_tag, self.held) = (Place::Answer, true, self.held[rest..].into());
        } else {
            let certain = self.held[..call.unwrap_or(before_partial(&self.held, tags))].trim_end_matches('\n').len();
            let end = if next == Next::More { certain } else { self.held.len() };
            self.markdown.push(&self.held[..end]);
            parts.add(&Kind::Reasoning, self.held.drain(..end).as_str());
        }
    }

    fn drop_framing(&mut self) {
        if self.after_tag {
            self.held = self.held.trim_start_matches('\n').into();
            self.after_tag = self.held.is_empty();
        }
    }
}

/// The length of `text` without an end that may grow into one of `tags`. Each has one `<`, at its start.
fn before_partial(text: &str, tags: &[&str]) -> usize {
    text.rfind('<').filter(|&at| tags.iter().any(|tag| tag.starts_with(&text[at..]))).unwrap_or(text.len())
}

/// Where the first of `tags` starts that is not Markdown's code. `before` has followed all that came before `text`.
fn find_outside_code(text: &str, tags: &[&str], before: &Markdown) -> Option<usize> {
    let mut markdown = before.clone();
    let mut start = 0;
    while let Some((offset, tag)) = find_any(&text[start..], tags) {
        if !markdown.is_code_after(&text[start..][..offset]) {
            return Some(start + offset);
        }
        markdown.push(&text[start..][..offset + tag.len()]);
        start += offset + tag.len();
    }
    None
}

/// Where the first of `tags` starts, and which it is.
fn find_any<'a>(text: &str, tags: &[&'a str]) -> Option<(usize, &'a str)> {
    let tag_at = |at: usize| tags.iter().find(|tag| text[at..].starts_with(**tag)).map(|tag| (at, *tag));
    text.match_indices('<').find_map(|(at, _)| tag_at(at))
}
