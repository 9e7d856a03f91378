//! Tokens in requests and in replies.

use axum::Json;
use pronghorn_chat::Tokenizer;
use pronghorn_model::Draw;
use serde_json::{Value, json};

use crate::error::{ApiError, Result, require};
use crate::fields::{Fields, Posted};
use crate::generation::MAX_ANSWERS;

pub async fn tokenize(posted: Posted) -> Result<Json<Value>> {
    let work = posted.read(|service, fields| {
        let tokenizer = &service.offer.tokenizer;
        let text: String = fields.get("content")?.unwrap_or_default();
        let prefix = tokenizer.prefix().filter(|_| fields.raw("add_special") == Some(&Value::Bool(true)));
        let tokens = prefix.into_iter().chain(tokenizer.encode(&text, fields.get("parse_special")?.unwrap_or(true)));
        let with_piece = |id| {
            let bytes = tokenizer.spelling(id);
            json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
        };
        let tokens: Value =
            if fields.flag("with_pieces")? { tokens.map(with_piece).collect() } else { tokens.collect() };
        Ok(Json(Value::from_iter([("tokens", tokens)])))
    });
    work.await
}

pub async fn detokenize(posted: Posted) -> Result<Json<Value>> {
    let work = posted.read(|service, fields| {
        let tokens: Vec<u32> = fields.get("tokens")?.unwrap_or_default();
        require(
            tokens.iter().all(|&token| (token as usize) < service.vocabulary),
            "tokens: one is outside the vocabulary",
        )?;
        Ok(Json(json!({"content": spell(&service.offer.tokenizer, &tokens)})))
    });
    work.await
}

pub fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8_lossy(&tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect::<Vec<_>>())
        .into_owned()
}

/// `prompt` is text, a list of ids with perhaps some text among them, or a list of either. Each prompt comes with a
/// checkpoint just before its end, so that asking again computes one token.
pub fn prompts(tokenizer: &Tokenizer, fields: &Fields) -> Result<Vec<(Vec<u32>, Vec<usize>)>> {
    let malformed = || fields.wrong("prompt", "expected text, token ids, or a list of either");
    let one = |prompt: &Value| -> std::result::Result<Vec<u32>, ApiError> {
        let Value::Array(items) = prompt else {
            return prompt.as_str().map(|text| tokenizer.encode_prompt(text)).ok_or_else(malformed);
        };
        let parts = items.iter().map(|item| match item {
            Value::String(text) => Some(tokenizer.encode(text, true)),
            _ => Some(vec![item.as_u64()?.try_into().ok()?]),
        });
        parts.collect::<Option<Vec<_>>>().map(|parts| parts.concat()).ok_or_else(malformed)
    };
    let prompts = match fields.raw("prompt").ok_or_else(|| fields.wrong("prompt", "this field is required"))? {
        Value::Array(items) if !items.is_empty() && !items.iter().any(Value::is_number) => items,
        single => std::slice::from_ref(single),
    };
    require(prompts.len() <= MAX_ANSWERS, format!("prompt: at most {MAX_ANSWERS} are taken"))?;
    let with_checkpoint = |tokens: Vec<u32>| {
        let checkpoint = tokens.len().saturating_sub(1);
        (tokens, vec![checkpoint])
    };
    prompts.iter().map(|prompt| one(prompt).map(with_checkpoint)).collect()
}

/// A draw as chat and `/completion` report it.
pub fn with_logprobs(tokenizer: &Tokenizer, draw: &Draw) -> Value {
    let entry = |id: u32, logprob: f32| json!({"id": id, "token": spell(tokenizer, &[id]), "bytes": tokenizer.spelling(id), "logprob": logprob.max(f32::MIN)});
    let mut chosen = entry(draw.token, draw.logprob);
    chosen["top_logprobs"] = draw.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
    chosen
}

/// A count of the likeliest tokens to report.
pub fn top_count(fields: &Fields, name: &str) -> Result<Option<usize>> {
    let most = pronghorn_model::MAX_TOP_LOGPROBS;
    let checked = |count: i64| usize::try_from(count).ok().filter(|&count| count <= most);
    fields
        .integer(&[name])?
        .map(|count| checked(count).ok_or_else(|| fields.wrong(name, format!("expected 0 to {most}"))))
        .transpose()
}
