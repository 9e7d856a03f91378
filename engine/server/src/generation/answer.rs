//! Turns the engine's events for one answer into pieces.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, Stream};
use pronghorn_chat::{AnswerReader, Kind, Next};
use pronghorn_runtime::{Event, Finish, Pooling};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Piece, Reason, Usage};
use crate::Service;
use crate::engine::Update;
use crate::error::{ApiError, Result};

pub struct Answer {
    pub service: Arc<Service>,
    pub index: usize,
    pub updates: UnboundedReceiver<Result<(Update, Instant)>>,
    pub reader: AnswerReader,
    pub usage: Usage,
    pub max_tokens: usize,
    pub pooling: Option<Pooling>,
    pub last_update: Option<Instant>,
}

impl Answer {
    pub fn pieces(self) -> impl Stream<Item = Result<Piece>> {
        stream::unfold(Some(self), async |answer| {
            let mut answer = answer?;
            let piece = answer.next().await;
            let goes_on = piece.as_ref().is_ok_and(|piece| piece.end.is_none());
            Some((piece, goes_on.then_some(answer)))
        })
    }

    async fn receive(&mut self) -> Result<Update> {
        let (update, when) = self.updates.recv().await.ok_or_else(ApiError::shutting_down)??;
        let Usage { generated, prompt_seconds, generating_seconds, .. } = &mut self.usage;
        let seconds = if *generated == 0 { prompt_seconds } else { generating_seconds };
        *seconds += self.last_update.replace(when).map_or(0.0, |last| (when - last).as_secs_f64());
        Ok(update)
    }

    /// A piece for each token, and for each report of progress. The last token's piece also has the end.
    async fn next(&mut self) -> Result<Piece> {
        let mut piece = Piece { index: self.index, ..Piece::default() };
        let service = self.service.clone();
        let (offer, tokenizer) = (&service.offer, &service.offer.tokenizer);
        let mut bytes: &[u8] = &[];
        let finish = loop {
            match self.receive().await? {
                Update::Progress(tokens) => {
                    self.usage.computed = tokens.saturating_sub(self.usage.cached);
                    return Ok(Piece { usage: self.usage, is_progress: true, ..piece });
                }
                Update::HiddenState(state) => {
                    self.pooling.unwrap_or(Pooling::None).add(&mut piece.embedding, &state, self.usage.prompt)
                }
                Update::Slot(slot) => self.usage.slot = Some(slot),
                Update::Drafts(counts) => self.usage.drafts += counts,
                Update::Event(Event::Started { cached }) => self.usage.cached = cached,
                Update::Event(Event::PromptToken(draw)) => piece.scored.push(draw),
                Update::Event(Event::Finished(finish)) => break Some(finish),
                Update::Event(Event::Token(draw)) => {
                    self.usage.generated += 1;
                    let is_ending = tokenizer.endings().contains(&draw.token);
                    if offer.shows_control_tokens {
                        bytes = tokenizer.spelling(draw.token);
                    } else if !is_ending {
                        bytes = tokenizer.piece(draw.token);
                    }
                    piece.draws.push(draw);
                    if !is_ending && self.usage.generated < self.max_tokens {
                        break None;
                    }
                }
            }
        };
        self.usage.computed = self.usage.prompt - self.usage.cached;

        let next = match finish {
            None => Next::More,
            Some(Finish::Ending) => Next::End,
            Some(Finish::Length) => Next::Cut,
        };
        piece.parts = self.reader.push(bytes, next);
        if piece.parts.0.iter().any(|part| part.0 == Kind::Reasoning) {
            self.usage.reasoning = self.usage.generated;
        }
        let parser = self.reader.parser();
        piece.end = match (self.reader.stopped_by(), next) {
            (Some(stop), _) => Some(Reason::StopString(stop.into())),
            _ if parser.is_over() || next == Next::End && parser.has_called() => Some(Reason::Calls),
            (_, Next::End) => Some(Reason::Ending),
            (_, Next::Cut) => Some(Reason::Length),
            (_, Next::More) => None,
        };
        Ok(Piece { usage: self.usage, ..piece })
    }
}
