//! The one internal request, and the stream of pieces that answers it.

mod answer;
mod plan;
mod sampling;
mod start;
mod usage;

use futures_util::stream::BoxStream;
use pronghorn_chat::Parts;
use pronghorn_model::Draw;
use serde_json::Value;

pub use plan::{MAX_ANSWERS, Plan};
pub use start::Admitted;
pub use usage::Usage;

use crate::error::Result;

/// The next part of one answer. A whole answer is its pieces joined.
#[derive(Default)]
pub struct Piece {
    /// Prompt by prompt, and within a prompt choice by choice.
    pub index: usize,
    pub parts: Parts,
    /// If the prompt is scored, its tokens after the first. They come with the first piece.
    pub scored: Vec<Draw>,
    pub draws: Vec<Draw>,
    /// If the prompt is embedded, its only piece has this.
    pub embedding: Vec<f32>,
    /// So far.
    pub usage: Usage,
    /// Whether it only tells how far the prompt has been computed.
    pub is_progress: bool,
    pub end: Option<Reason>,
}

#[derive(PartialEq, Eq)]
pub enum Reason {
    Ending,
    /// The turn ended, and has calls.
    Calls,
    Length,
    StopString(String),
}

impl Piece {
    pub fn append(&mut self, next: Self) {
        self.index = next.index;
        self.parts.append(&next.parts);
        self.scored.extend(next.scored);
        self.draws.extend(next.draws);
        self.embedding.extend(next.embedding);
        (self.usage, self.end) = (next.usage, next.end);
    }

    /// Adds to an event what llama-server's clients may ask to be told on the way.
    pub fn add_reports(&self, event: &mut Value, timings_per_token: bool) {
        if self.is_progress {
            event["prompt_progress"] = self.usage.progress();
        }
        if timings_per_token {
            event["timings"] = self.usage.timings();
        }
    }

    /// In OpenAI's words.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.end.as_ref().map(|reason| match reason {
            Reason::Length => "length",
            Reason::Calls => "tool_calls",
            _ => "stop",
        })
    }
}

/// Dropping it cancels whatever is unfinished. It must not be read past the last answer's end.
pub type Pieces = BoxStream<'static, Result<Piece>>;
