//! llama-server's own `/completion`.

use std::sync::Arc;

use pronghorn_chat::Kind;
use serde_json::{Value, json};

use super::tokens::{prompts, top_count, with_logprobs};
use crate::Service;
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Reason, Usage};
use crate::reply::Dialect;

pub struct Native {
    service: Arc<Service>,
    probabilities: bool,
    returns_tokens: bool,
}

impl Native {
    fn result(&self, piece: &Piece) -> Value {
        let tokens: Value = piece.draws.iter().filter(|_| self.returns_tokens).map(|draw| draw.token).collect();
        let mut result = json!({"index": piece.index, "content": piece.parts.text(&Kind::Content), "tokens": tokens, "stop": piece.end.is_some()});
        if self.probabilities {
            result["completion_probabilities"] =
                piece.draws.iter().map(|draw| with_logprobs(&self.service.offer.tokenizer, draw)).collect();
        }
        if let Piece { end: Some(reason), usage, .. } = piece {
            let (kind, word) = match reason {
                Reason::Ending | Reason::Calls => ("eos", ""),
                Reason::Length => ("limit", ""),
                Reason::StopString(word) => ("word", word.as_str()),
            };
            (result["stop_type"], result["stopping_word"]) = (kind.into(), word.into());
            (result["tokens_evaluated"], result["tokens_predicted"]) = (usage.prompt.into(), usage.generated.into());
            (result["tokens_cached"], result["timings"]) = (usage.cached.into(), usage.timings());
            result["truncated"] = (usage.prompt + usage.generated == self.service.limits.context).into();
            result["model"] = self.service.offer.name.as_str().into();
        }
        result
    }
}

impl Dialect for Native {
    const SAYS_DONE: bool = false;

    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        let logprobs = top_count(fields, "n_probs")?.filter(|&count| count > 0);
        let plan = Plan::new(service, fields, prompts(&service.offer.tokenizer, fields)?, logprobs, false)?;
        let returns_tokens = plan.stream || fields.flag("return_tokens")?;
        Ok((Self { service: service.clone(), probabilities: logprobs.is_some(), returns_tokens }, plan))
    }

    fn whole(&mut self, answers: Vec<Piece>, _: &Usage) -> Value {
        match &answers[..] {
            [only] => self.result(only),
            several => several.iter().map(|answer| self.result(answer)).collect(),
        }
    }

    /// Clients expect the end in an event of its own, with no text.
    fn events(&mut self, mut piece: Piece, _: Option<&Usage>) -> Vec<Value> {
        let end = piece.end.take().map(|end| Piece {
            index: piece.index,
            end: Some(end),
            usage: piece.usage,
            ..Piece::default()
        });
        [piece].into_iter().chain(end).map(|piece| self.result(&piece)).collect()
    }
}
