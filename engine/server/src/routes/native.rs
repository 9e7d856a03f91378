//! llama-server's own `/completion`.

use std::sync::Arc;

use pronghorn_chat::Kind;
use serde_json::{Value, json};

use super::about::settings;
use super::tokens::{check_spelling, prompts, spell, top_count, with_logprobs};
use crate::Service;
use crate::admission::footprint;
use crate::error::{Result, require};
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Reason, Usage};
use crate::reply::Dialect;

const MAX_WANTED: usize = 64;

pub struct Native {
    service: Arc<Service>,
    probabilities: bool,
    /// Whether they are those after sampling.
    are_final: bool,
    returns_tokens: bool,
    timings_per_token: bool,
    /// Paths such as `timings/prompt_n`. If there are any, a last result has these alone.
    wanted: Vec<String>,
    settings: Value,
    /// Each prompt's text, and how many answers it has.
    prompts: Vec<String>,
    choices: usize,
    /// For each answer so far.
    has_new_line: Vec<bool>,
}

impl Native {
    pub fn new(service: &Arc<Service>, fields: &Fields, prompts: Vec<(Vec<u32>, Vec<usize>)>) -> Result<(Self, Plan)> {
        let tokenizer = &service.offer.tokenizer;
        let logprobs = top_count(fields, "n_probs")?.filter(|&count| count > 0);
        let wanted: Vec<String> = fields.get("response_fields")?.unwrap_or_default();
        require(wanted.len() <= MAX_WANTED, format!("response_fields: at most {MAX_WANTED} are taken"))?;
        let mut plan = Plan::new(service, fields, prompts, logprobs, false)?;
        check_spelling(tokenizer, "prompt", plan.prompts.iter().flat_map(|prompt| &prompt.0), plan.choices)?;
        let mut native = Self {
            service: service.clone(),
            probabilities: logprobs.is_some(),
            are_final: plan.pattern.sampler.filters.reports_final_odds,
            returns_tokens: plan.stream || fields.flag("return_tokens")?,
            timings_per_token: fields.flag("timings_per_token")?,
            wanted,
            settings: settings(&plan.pattern.sampler, plan.pattern.max_tokens, &plan.stops),
            prompts: plan.prompts.iter().map(|prompt| spell(tokenizer, &prompt.0)).collect(),
            choices: plan.choices,
            has_new_line: vec![false; plan.answers()],
        };
        native.wanted.sort_unstable();
        native.wanted.dedup();
        // Every answer repeats the settings.
        plan.kept_bytes += plan.answers() * footprint(&native.settings);
        plan.kept_bytes += native.prompts.iter().chain(&native.wanted).map(String::len).sum::<usize>();
        Ok((native, plan))
    }

    fn result(&mut self, piece: &Piece) -> Value {
        let content = piece.parts.text(&Kind::Content);
        self.has_new_line[piece.index] |= content.contains('\n');
        let tokens: Value = piece.draws.iter().filter(|_| self.returns_tokens).map(|draw| draw.token).collect();
        let mut result =
            json!({"index": piece.index, "content": content, "tokens": tokens, "stop": piece.end.is_some()});
        piece.add_reports(&mut result, self.timings_per_token);
        if self.probabilities {
            result["completion_probabilities"] = piece
                .draws
                .iter()
                .map(|draw| with_logprobs(&self.service.offer.tokenizer, draw, self.are_final))
                .collect();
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
            result["id_slot"] = usage.slot.map_or(-1, |slot| slot as i64).into();
            result["has_new_line"] = self.has_new_line[piece.index].into();
            result["prompt"] = self.prompts[piece.index / self.choices].as_str().into();
            result["generation_settings"] = self.settings.clone();
            if !self.wanted.is_empty() {
                let pick = |path: &String| Some((path.clone(), result.pointer(&format!("/{path}"))?.clone()));
                return self.wanted.iter().filter_map(pick).collect();
            }
        }
        result
    }
}

impl Dialect for Native {
    const SAYS_DONE: bool = false;

    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        Self::new(service, fields, prompts(&service.offer.tokenizer, fields)?)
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
