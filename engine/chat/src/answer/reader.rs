//! From the bytes of an answer's tokens to its parts.

use super::{AnswerParser, Kind, Next, Parts};
use crate::TextStream;

/// Stop strings end the content alone. In the thinking, or in a call's arguments, they are ordinary text.
pub struct AnswerReader {
    characters: TextStream,
    parser: AnswerParser,
    content: TextStream,
}

impl AnswerReader {
    pub fn new(parser: AnswerParser, stops: Vec<String>) -> Self {
        Self { characters: TextStream::default(), parser, content: TextStream::new(stops) }
    }

    pub fn parser(&self) -> &AnswerParser {
        &self.parser
    }

    /// The stop string that ended the answer. Nothing comes after it.
    pub fn stopped_by(&self) -> Option<&str> {
        self.content.stopped_by()
    }

    /// Returns the parts that are now certain.
    pub fn push(&mut self, bytes: &[u8], next: Next) -> Parts {
        let mut text = self.characters.push(bytes);
        if next != Next::More {
            text += &self.characters.finish();
        }
        let mut parts = Parts::default();
        for (kind, text) in self.parser.push(&text, next).0 {
            if kind == Kind::Content {
                parts.add(&kind, &self.content.push(text.as_bytes()));
            } else if self.stopped_by().is_none() {
                parts.add(&Kind::Content, &self.content.finish());
                parts.add(&kind, &text);
            }
        }
        if next != Next::More {
            parts.add(&Kind::Content, &self.content.finish());
        }
        parts
    }
}
