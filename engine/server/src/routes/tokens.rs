//! Tokens in requests and in replies.

use std::convert::Infallible;
use std::io::Write;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use pronghorn_chat::Tokenizer;
use pronghorn_model::Draw;
use serde_json::{Value, json};

use crate::admission::Posted;
use crate::error::{Result, require};
use crate::fields::Fields;
use crate::generation::MAX_ANSWERS;

const TOKENS_A_CHUNK: usize = 2048;
/// One token's id may stand for over a hundred bytes.
const MAX_SPELLING_BYTES: usize = 16 << 20;

/// The reply may be thirty times the size of the request, so it is written as the client reads it.
pub async fn tokenize(posted: Posted) -> Result<Response> {
    let work = posted.read(|service, fields, mut reservation| {
        let tokenizer = service.offer.tokenizer.clone();
        let text: String = fields.get("content")?.unwrap_or_default();
        let mut tokens = tokenizer.encode(&text, fields.get("parse_special")?.unwrap_or(true));
        tokens.splice(..0, tokenizer.prefix().filter(|_| fields.raw("add_special") == Some(&Value::Bool(true))));
        tokens.shrink_to_fit();
        reservation.resize(size_of_val(&tokens[..]))?;

        let with_pieces = fields.flag("with_pieces")?;
        let chunks = stream::iter((0..tokens.len()).step_by(TOKENS_A_CHUNK)).map(move |start| {
            let _held = &reservation;
            let mut json = Vec::new();
            for (index, &id) in tokens.iter().enumerate().skip(start).take(TOKENS_A_CHUNK) {
                let comma = if index > 0 { "," } else { "" };
                _ = match with_pieces {
                    true => write!(json, r#"{comma}{{"id":{id},"piece":{}}}"#, piece(&tokenizer, id)),
                    false => write!(json, "{comma}{id}"),
                };
            }
            json
        });
        let text = |text: &str| stream::iter([text.as_bytes().to_vec()]);
        let body = Body::from_stream(text(r#"{"tokens":["#).chain(chunks).chain(text("]}")).map(Ok::<_, Infallible>));
        Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
    });
    work.await
}

/// Its bytes, if it is not whole characters.
fn piece(tokenizer: &Tokenizer, token: u32) -> Value {
    let bytes = tokenizer.spelling(token);
    str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)
}

pub async fn detokenize(posted: Posted) -> Result<Response> {
    let work = posted.reply(|service, fields| {
        let tokens: Vec<u32> = fields.get("tokens")?.unwrap_or_default();
        let are_known = tokens.iter().all(|&token| (token as usize) < service.vocabulary);
        require(are_known, "tokens: one is outside the vocabulary")?;
        check_spelling(&service.offer.tokenizer, "tokens", &tokens, 1)?;
        Ok(json!({"content": spell(&service.offer.tokenizer, &tokens)}))
    });
    work.await
}

/// For a reply that will spell `tokens` so many `times`, because of `field`.
pub fn check_spelling<'a>(
    tokenizer: &Tokenizer,
    field: &str,
    tokens: impl IntoIterator<Item = &'a u32>,
    times: usize,
) -> Result<()> {
    let bytes: usize = tokens.into_iter().map(|&token| tokenizer.spelling(token).len()).sum();
    let limit = format!("{field}: the reply would have over {} MiB of text", MAX_SPELLING_BYTES >> 20);
    require(bytes * times <= MAX_SPELLING_BYTES, limit)
}

pub fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8_lossy(&tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect::<Vec<_>>())
        .into_owned()
}

/// The prompts in a field that has one, or a list of them.
pub fn inputs<'a>(fields: &Fields<'a>, name: &str) -> Result<&'a [Value]> {
    let inputs = match fields.raw(name).ok_or_else(|| fields.wrong(name, "this field is required"))? {
        Value::Array(items) if !items.is_empty() && !items.iter().any(Value::is_number) => items,
        single => std::slice::from_ref(single),
    };
    require(inputs.len() <= MAX_ANSWERS, format!("{name}: at most {MAX_ANSWERS} are taken")).map(|()| inputs)
}

/// `prompt` is text, or a list of ids with perhaps some text among them.
pub fn raw_prompt(tokenizer: &Tokenizer, fields: &Fields, name: &str, prompt: &Value) -> Result<Vec<u32>> {
    let malformed = || fields.wrong(name, "expected text, token ids, or a list of either");
    let Value::Array(items) = prompt else {
        require(
            prompt["multimodal_data"].is_null(),
            format!("{name}.multimodal_data: this is not supported; the chat routes take images"),
        )?;
        let text = prompt.get("prompt_string").unwrap_or(prompt).as_str();
        return text.map(|text| tokenizer.encode_prompt(text)).ok_or_else(malformed);
    };
    let mut tokens = Vec::with_capacity(items.len());
    for item in items {
        match item {
            Value::String(text) => tokens.extend(tokenizer.encode(text, true)),
            _ => tokens.push(item.as_u64().and_then(|id| id.try_into().ok()).ok_or_else(malformed)?),
        }
    }
    Ok(tokens)
}

/// Each comes with a checkpoint just before its end, so that asking again computes one token.
pub fn prompts(tokenizer: &Tokenizer, fields: &Fields) -> Result<Vec<(Vec<u32>, Vec<usize>)>> {
    let with_checkpoint = |tokens: Vec<u32>| {
        let checkpoint = tokens.len().saturating_sub(1);
        (tokens, vec![checkpoint])
    };
    if let Some(ids) = fields.prompt_ids {
        return Ok(vec![with_checkpoint(ids.to_vec())]);
    }
    let read = |prompt| raw_prompt(tokenizer, fields, "prompt", prompt).map(with_checkpoint);
    inputs(fields, "prompt")?.iter().map(read).collect()
}

/// A draw as chat and `/completion` report it. With `post_sampling_probs` they give plain probabilities.
pub fn with_logprobs(tokenizer: &Tokenizer, draw: &Draw, is_final: bool) -> Value {
    let (key, list) = if is_final { ("prob", "top_probs") } else { ("logprob", "top_logprobs") };
    let entry = |id: u32, logprob: f32| {
        let number = if is_final { logprob.exp() } else { logprob.max(f32::MIN) };
        json!({"id": id, "token": spell(tokenizer, &[id]), "bytes": tokenizer.spelling(id), key: number})
    };
    let mut chosen = entry(draw.token, draw.logprob);
    chosen[list] = draw.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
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
