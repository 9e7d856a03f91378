//! The one internal request, and the stream of pieces that answers it.

mod plan;

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::stream::{self, BoxStream, StreamExt};
use pronghorn_chat::{AnswerParser, Kind, Next, Parts, TextStream};
use pronghorn_model::Draw;
use pronghorn_runtime::{DraftCounts, Event, Finish};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub use plan::{MAX_ANSWERS, Plan};

use crate::Service;
use crate::engine::{Client, Order, SharedDrafts};
use crate::error::{ApiError, Result};

/// The next part of one answer. A whole answer is its pieces joined.
#[derive(Default)]
pub struct Piece {
    /// Prompt by prompt, and within a prompt choice by choice.
    pub index: usize,
    pub parts: Parts,
    /// If the prompt is scored, its tokens after the first. They come with the first piece.
    pub scored: Vec<Draw>,
    pub draws: Vec<Draw>,
    /// So far.
    pub usage: Usage,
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

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    /// Those generated up to the last text of the thinking.
    pub reasoning: usize,
    drafts: DraftCounts,
    prompt_seconds: f64,
    generating_seconds: f64,
}

impl Piece {
    pub fn append(&mut self, next: Self) {
        self.index = next.index;
        self.parts.append(&next.parts);
        self.scored.extend(next.scored);
        self.draws.extend(next.draws);
        (self.usage, self.end) = (next.usage, next.end);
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

impl Usage {
    /// A prompt counts once, however many answers it has.
    pub fn add(&mut self, answer: &Self, counts_prompt: bool) {
        if counts_prompt {
            self.prompt += answer.prompt;
            self.cached += answer.cached;
        }
        self.generated += answer.generated;
        self.drafts += answer.drafts;
        self.prompt_seconds = self.prompt_seconds.max(answer.prompt_seconds);
        self.generating_seconds = self.generating_seconds.max(answer.generating_seconds);
    }

    pub fn counts(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        })
    }

    /// The first token comes with the prompt, so the rate of generation is over the others.
    pub fn timings(&self) -> Value {
        let rate = |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
        let mut timings = json!({
            "cache_n": self.cached,
            "prompt_n": self.prompt - self.cached,
            "prompt_ms": 1000.0 * self.prompt_seconds,
            "prompt_per_second": rate(self.prompt - self.cached, self.prompt_seconds),
            "predicted_n": self.generated,
            "predicted_ms": 1000.0 * self.generating_seconds,
            "predicted_per_second": rate(self.generated.saturating_sub(1), self.generating_seconds),
        });
        if self.drafts.drafted > 0 {
            timings["draft_n"] = self.drafts.drafted.into();
            timings["draft_n_accepted"] = self.drafts.accepted.into();
        }
        timings
    }
}

/// Dropping it cancels whatever is unfinished.
pub type Pieces = BoxStream<'static, Result<Piece>>;

impl Plan {
    pub fn start(mut self, service: &Arc<Service>) -> Result<Pieces> {
        let room = service.limits.slots + service.offer.queue;
        crate::error::require(self.requests.len() <= room, format!("n and prompt ask for more than {room} answers"))?;
        let full = || {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "unavailable_error", "the queue is full; try again shortly")
        };
        let places = self.requests.iter().map(|_| service.places.clone().try_acquire_owned().map_err(|_| full()));
        let places = places.collect::<Result<Vec<_>>>()?;
        let answers = self.requests.into_iter().zip(places).enumerate().map(|(index, (request, _place))| {
            let (events, receiver) = unbounded_channel();
            let drafts = SharedDrafts::default();
            let answer = Answer {
                service: service.clone(),
                index,
                events: receiver,
                drafts: drafts.clone(),
                text: TextStream::new(self.stops.clone()),
                parser: self.parser.clone(),
                usage: Usage { prompt: request.prompt.len(), ..Usage::default() },
                max_tokens: request.max_tokens.min(service.limits.context - request.prompt.len()),
                last_event: None,
            };
            let client =
                Client { events, guide: self.guides.pop(), drafts, arrived: Instant::now(), last_token: None, _place };
            service.orders.send(Order::Start(request.into(), client.into())).ok();
            let pieces = stream::unfold(Some(answer), async |answer| {
                let mut answer = answer?;
                let piece = answer.next().await;
                let goes_on = piece.as_ref().is_ok_and(|piece| piece.end.is_none());
                Some((piece, goes_on.then_some(answer)))
            });
            pieces.boxed()
        });
        Ok(stream::select_all(answers).boxed())
    }
}

struct Answer {
    service: Arc<Service>,
    index: usize,
    events: UnboundedReceiver<Result<(Event, Instant)>>,
    drafts: SharedDrafts,
    text: TextStream,
    parser: AnswerParser,
    usage: Usage,
    max_tokens: usize,
    last_event: Option<Instant>,
}

impl Answer {
    /// A piece for each token. The last token's piece also has the end.
    async fn next(&mut self) -> Result<Piece> {
        let (mut piece, mut text) = (Piece { index: self.index, ..Piece::default() }, String::new());
        let tokenizer = &self.service.offer.tokenizer;
        let reason = loop {
            let (event, when) =
                self.events.recv().await.ok_or_else(|| ApiError::unavailable("the server is shutting down"))??;
            let Usage { generated, prompt_seconds, generating_seconds, .. } = &mut self.usage;
            let seconds = if *generated == 0 { prompt_seconds } else { generating_seconds };
            *seconds += self.last_event.replace(when).map_or(0.0, |last| (when - last).as_secs_f64());
            match event {
                Event::Started { cached } => self.usage.cached = cached,
                Event::PromptToken(draw) => piece.scored.push(draw),
                Event::Finished(Finish::Ending) => break Some(Reason::Ending),
                Event::Finished(Finish::Length) => break Some(Reason::Length),
                Event::Token(draw) => {
                    self.usage.generated += 1;
                    let is_ending = tokenizer.endings().contains(&draw.token);
                    text = self.text.push(if is_ending { &[] } else { tokenizer.piece(draw.token) });
                    piece.draws.push(draw);
                    if let Some(stop) = self.text.stopped_by() {
                        break Some(Reason::StopString(stop.into()));
                    } else if !is_ending && self.usage.generated < self.max_tokens {
                        break None;
                    }
                }
            }
        };
        self.usage.drafts = self.drafts.total();
        let next =
            reason.as_ref().map_or(Next::More, |reason| if *reason == Reason::Ending { Next::End } else { Next::Cut });
        if next != Next::More {
            text += &self.text.finish();
        }
        piece.parts = self.parser.push(&text, next);
        if piece.parts.0.iter().any(|part| part.0 == Kind::Reasoning) {
            self.usage.reasoning = self.usage.generated;
        }
        piece.end = if self.parser.is_over() || next == Next::End && self.parser.has_called() {
            Some(Reason::Calls)
        } else {
            reason
        };
        if piece.end.is_some() {
            let Usage { prompt, cached, generated, .. } = self.usage;
            tracing::debug!("answered {prompt} tokens ({cached} cached) with {generated}");
        }
        Ok(Piece { usage: self.usage, ..piece })
    }
}
