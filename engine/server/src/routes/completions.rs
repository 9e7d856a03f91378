//! OpenAI's completions, with the `echo` that evaluation harnesses use to score a text.

use std::sync::Arc;

use pronghorn_chat::{Kind, Tokenizer};
use serde_json::{Map, Value, json};

use super::tokens::{check_spelling, prompts, spell, top_count};
use crate::Service;
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Usage};
use crate::reply::{Dialect, Envelope};

pub struct Completion {
    service: Arc<Service>,
    envelope: Envelope,
    logprobs: bool,
    /// For each answer, the prompt that is still to be echoed, and the characters reported so far.
    progress: Vec<(Vec<u32>, usize)>,
}

/// Tokens are keys here, so those that are not whole characters must still differ from each other.
fn name(tokenizer: &Tokenizer, token: u32) -> String {
    let bytes = tokenizer.spelling(token);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
}

impl Completion {
    fn choice(&mut self, piece: &Piece) -> Value {
        let tokenizer = &self.service.offer.tokenizer;
        let (echo, characters) = &mut self.progress[piece.index];
        let echo = std::mem::take(echo);
        let logprobs = self.logprobs.then(|| {
            let draws = piece.scored.iter().chain(&piece.draws).map(|draw| (draw.token, Some(draw)));
            // Nothing predicts a prompt's first token.
            let entries: Vec<_> = echo.first().map(|&token| (token, None)).into_iter().chain(draws).collect();
            let offsets = entries.iter().map(|&(token, _)| {
                let starts = tokenizer.spelling(token).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
                std::mem::replace(characters, *characters + starts)
            });
            let top = |top: &[(u32, f32)]| {
                let mut likeliest = Map::new();
                top.iter().for_each(|&(token, logprob)| {
                    _ = likeliest.entry(name(tokenizer, token)).or_insert(logprob.into())
                });
                likeliest
            };
            json!({
                "text_offset": offsets.collect::<Value>(),
                "tokens": entries.iter().map(|entry| name(tokenizer, entry.0)).collect::<Value>(),
                "token_logprobs": entries.iter().map(|entry| entry.1.map(|draw| draw.logprob)).collect::<Value>(),
                "top_logprobs": entries.iter().map(|entry| entry.1.map(|draw| top(&draw.top))).collect::<Value>(),
            })
        });
        let text = spell(tokenizer, &echo) + &piece.parts.text(&Kind::Content);
        json!({"index": piece.index, "text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason()})
    }
}

impl Dialect for Completion {
    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        let prompts = prompts(&service.offer.tokenizer, fields)?;
        let logprobs = match fields.raw("logprobs") {
            Some(&Value::Bool(wanted)) => wanted.then_some(0),
            _ => top_count(fields, "logprobs")?,
        };
        let echo = fields.flag("echo")?;
        let echoes: Vec<_> = prompts.iter().map(|prompt| if echo { prompt.0.clone() } else { Vec::new() }).collect();
        let mut plan = Plan::new(service, fields, prompts, logprobs, echo && logprobs.is_some())?;
        check_spelling(&service.offer.tokenizer, "echo", echoes.iter().flatten(), plan.choices)?;
        plan.kept_bytes += plan.choices * echoes.iter().map(|echo| size_of_val(&echo[..])).sum::<usize>();
        let progress = echoes.into_iter().flat_map(|echo| std::iter::repeat_n((echo, 0), plan.choices)).collect();
        let envelope = Envelope::new(service, fields, "cmpl", "text_completion")?;
        Ok((Self { service: service.clone(), envelope, logprobs: logprobs.is_some(), progress }, plan))
    }

    fn whole(&mut self, answers: Vec<Piece>, usage: &Usage) -> Value {
        let choices = answers.iter().map(|answer| self.choice(answer)).collect();
        self.envelope.wrap(choices, Some(usage))
    }

    fn events(&mut self, piece: Piece, usage: Option<&Usage>) -> Vec<Value> {
        let choice = self.choice(&piece);
        self.envelope.events(choice, &piece, usage)
    }
}
