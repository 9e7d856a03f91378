//! Embeddings, in OpenAI's form and in llama-server's own.

use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pronghorn_chat::Tokenizer;
use pronghorn_runtime::Pooling;
use serde::Serialize;
use serde_json::{Value, json};

use super::tokens::{inputs, raw_prompt};
use crate::Service;
use crate::admission::Posted;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Usage};
use crate::reply::embed;

/// The norm that llama-server numbers 0 scales the largest value to this, which fits 16 bits.
const LARGEST_SCALED: f64 = 32_760.0;

/// How a request wants its embeddings.
struct Form {
    is_openai: bool,
    is_base64: bool,
    norm: i64,
    /// The first so many values are kept, before the norm.
    dimensions: usize,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Numbers(&'a [f32]),
    Base64(String),
}

/// Replies are written from these, since each number of a `Value` takes 18 times the memory.
#[derive(Serialize)]
struct Entry<Embedding> {
    object: &'static str,
    index: usize,
    embedding: Embedding,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    model: &'a str,
    usage: Value,
    data: Vec<Entry<Vector<'a>>>,
}

pub async fn openai(posted: Posted) -> Result<Response> {
    embed(posted, |service, fields| read(service, fields, fields.raw("input").is_some()), write).await
}

pub async fn native(posted: Posted) -> Result<Response> {
    embed(posted, |service, fields| read(service, fields, false), write).await
}

fn read(service: &Service, fields: &Fields, is_openai: bool) -> Result<(Form, Plan)> {
    let offer = &service.offer;
    let pooling = offer.pooling.ok_or_else(|| ApiError::unsupported("start the server with --embeddings"))?;
    require(
        !is_openai || pooling != Pooling::None,
        "this route gives one vector for a text, so start the server with --pooling last or --pooling mean",
    )?;
    let is_base64 = match fields.get::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.wrong("encoding_format", "expected float or base64")),
    };
    let norm = fields.integer(&["embd_normalize"])?.unwrap_or(offer.embedding_norm);
    require(norm >= -1, "embd_normalize: expected -1 or more")?;
    let dimensions = fields.get("dimensions")?.unwrap_or(offer.width);
    require((1..=offer.width).contains(&dimensions), format!("dimensions: expected 1 to {}", offer.width))?;

    let name = if fields.raw("input").is_none() && fields.raw("content").is_some() { "content" } else { "input" };
    let prompts = inputs(fields, name)?.iter().map(|input| prompt(&offer.tokenizer, fields, name, input));
    let plan = Plan::of_embeddings(service, fields, prompts, pooling)?;
    let norm = if pooling == Pooling::None { -1 } else { norm };
    Ok((Form { is_openai, is_base64, norm, dimensions }, plan))
}

/// A text gets the token that the model wants after it. Ids are taken as they are.
fn prompt(tokenizer: &Tokenizer, fields: &Fields, name: &str, input: &Value) -> Result<Vec<u32>> {
    let mut tokens = match input.get("content") {
        Some(parts) => {
            let texts = parts.as_array().and_then(|parts| parts.iter().map(|part| part["text"].as_str()).collect());
            let text: String = texts.ok_or_else(|| fields.wrong(name, "its content must be a list of texts"))?;
            tokenizer.encode_prompt(&text)
        }
        None => raw_prompt(tokenizer, fields, name, input)?,
    };
    tokens.extend(tokenizer.suffix().filter(|suffix| !input.is_array() && tokens.last() != Some(suffix)));
    Ok(tokens)
}

fn write(service: &Service, form: Form, mut answers: Vec<Piece>, usage: &Usage) -> serde_json::Result<Vec<u8>> {
    let width = service.offer.width;
    for vector in answers.iter_mut().flat_map(|answer| answer.embedding.chunks_mut(width)) {
        normalise(&mut vector[..form.dimensions], form.norm);
    }
    let object = "embedding";
    if form.is_openai {
        let vectors = answers.iter().map(|answer| form.vector(&answer.embedding));
        let data = vectors.enumerate().map(|(index, embedding)| Entry { object, index, embedding }).collect();
        let usage = json!({"prompt_tokens": usage.prompt, "total_tokens": usage.prompt});
        return serde_json::to_vec(&List { object: "list", model: &service.offer.name, usage, data });
    }
    let mut entries = Vec::new();
    for (index, answer) in answers.iter().enumerate() {
        let embedding: Vec<_> = answer.embedding.chunks(width).map(|values| form.vector(values)).collect();
        entries.push(Entry { object, index, embedding });
    }
    serde_json::to_vec(&entries)
}

impl Form {
    fn vector<'a>(&self, values: &'a [f32]) -> Vector<'a> {
        let values = &values[..self.dimensions];
        if !self.is_base64 {
            return Vector::Numbers(values);
        }
        Vector::Base64(STANDARD.encode(values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()))
    }
}

/// `norm` is -1 for none, 0 for the largest value, or else the `p` of a p-norm.
fn normalise(values: &mut [f32], norm: i64) {
    let sizes = || values.iter().map(|&value| f64::from(value.abs()));
    let largest = sizes().fold(0.0, f64::max);
    if norm < 0 || largest == 0.0 {
        return;
    }
    let power = norm as f64;
    let divisor = match norm {
        0 => largest / LARGEST_SCALED,
        // Relative to the largest, so that no power overflows.
        _ => largest * sizes().map(|size| (size / largest).powf(power)).sum::<f64>().powf(power.recip()),
    };
    values.iter_mut().for_each(|value| *value = (f64::from(*value) / divisor) as f32);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_norm_has_llama_servers_number() {
        for (norm, expected) in [
            (-1, [3.0, -4.0]),
            (0, [24_570.0, -32_760.0]),
            (1, [3.0 / 7.0, -4.0 / 7.0]),
            (2, [0.6, -0.8]),
            (i64::MAX, [0.75, -1.0]),
        ] {
            let mut values = [3.0, -4.0];
            normalise(&mut values, norm);
            assert_eq!(values, expected);
        }
    }
}
