//! A request's fields for sampling.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use pronghorn_chat::Tokenizer;
use pronghorn_runtime::Sampler;
use serde_json::{Value, json};

use crate::Service;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;

const MAX_BREAKERS: usize = 64;
const MAX_BREAKER_BYTES: usize = 1024;
const MAX_BIASES: usize = 4096;

pub fn sampler(service: &Service, fields: &Fields) -> Result<Sampler> {
    ["mirostat", "dynatemp_range"].into_iter().try_for_each(|name| fields.refuse(name, &[json!(0)]))?;
    let is_adaptive = fields.get::<f32>("adaptive_target")?.is_some_and(|target| target >= 0.0);
    require(!is_adaptive, "adaptive_target: this is not supported")?;
    let mut sampler = service.offer.sampler.clone();
    let repeat = if fields.raw("repeat_penalty").is_some() { "repeat_penalty" } else { "repetition_penalty" };
    for (name, setting) in [
        ("temperature", &mut sampler.sampling.temperature),
        ("top_p", &mut sampler.sampling.top_p),
        ("min_p", &mut sampler.sampling.min_p),
        (repeat, &mut sampler.repeat_penalty),
        ("presence_penalty", &mut sampler.presence_penalty),
        ("frequency_penalty", &mut sampler.frequency_penalty),
        ("dry_multiplier", &mut sampler.dry.multiplier),
        ("dry_base", &mut sampler.dry.base),
        ("top_n_sigma", &mut sampler.filters.top_n_sigma),
        ("typical_p", &mut sampler.filters.typical_p),
        ("xtc_probability", &mut sampler.filters.xtc_probability),
        ("xtc_threshold", &mut sampler.filters.xtc_threshold),
    ] {
        *setting = fields.get(name)?.unwrap_or(*setting);
    }
    for (name, setting, if_negative) in [
        ("top_k", &mut sampler.sampling.top_k, 0),
        ("repeat_last_n", &mut sampler.window, usize::MAX),
        ("dry_allowed_length", &mut sampler.dry.allowed_length, 0),
        ("dry_penalty_last_n", &mut sampler.dry.window, usize::MAX),
    ] {
        *setting = fields.integer(&[name])?.map_or(*setting, |count| count.try_into().unwrap_or(if_negative));
    }
    sampler.filters.reports_final_odds = fields.flag("post_sampling_probs")?;
    if sampler.dry.is_on() {
        let texts = fields.get("dry_sequence_breakers")?.unwrap_or_else(|| service.offer.dry_breakers.clone());
        let modest = texts.len() <= MAX_BREAKERS && texts.iter().all(|text| text.len() <= MAX_BREAKER_BYTES);
        require(
            modest,
            format!("dry_sequence_breakers: at most {MAX_BREAKERS} of {MAX_BREAKER_BYTES} bytes are taken"),
        )?;
        sampler.dry.breakers = tokens_with(&service.offer.tokenizer, &texts).into();
    }
    sampler.seed = match fields.integer(&["seed"])? {
        None if service.offer.fixed_seed => sampler.seed,
        // llama-server's two spellings of "random".
        None | Some(-1 | 0xffff_ffff) => RandomState::new().hash_one(0),
        // `integer` stops at the largest i64.
        Some(seed) => fields.raw("seed").and_then(Value::as_u64).unwrap_or(seed as u64),
    };
    let biases = biases(fields)?;
    require(biases.len() <= MAX_BIASES, format!("logit_bias: at most {MAX_BIASES} are taken"))?;
    for (target, amount) in biases {
        let amount =
            if amount == false { Some(f32::NEG_INFINITY) } else { amount.as_f64().map(|amount| amount as f32) };
        let id =
            target.as_u64().or_else(|| target.as_str()?.parse().ok()).map(|id| vec![id.try_into().unwrap_or(u32::MAX)]);
        let tokens = id.or_else(|| target.as_str().map(|text| service.offer.tokenizer.encode(text, true)));
        let (tokens, amount) = tokens.zip(amount).ok_or_else(|| malformed_bias(fields))?;
        sampler.bias.extend(tokens.into_iter().map(|token| (token, amount)));
    }
    Ok(sampler)
}

/// The tokens that have one of `texts` in them.
fn tokens_with(tokenizer: &Tokenizer, texts: &[String]) -> BTreeSet<u32> {
    let has_one = |&token: &u32| {
        let has = |text: &String| tokenizer.spelling(token).windows(text.len()).any(|part| part == text.as_bytes());
        texts.iter().filter(|text| !text.is_empty()).any(has)
    };
    (0..tokenizer.vocabulary() as u32).filter(has_one).collect()
}

fn malformed_bias(fields: &Fields) -> ApiError {
    fields.wrong("logit_bias", "expected a token id or text, with a number or false")
}

/// OpenAI sends an object, and llama-server's clients may send a list of pairs.
fn biases(fields: &Fields) -> Result<Vec<(Value, Value)>> {
    match fields.raw("logit_bias") {
        Some(Value::Object(entries)) => {
            Ok(entries.iter().map(|(key, amount)| (key.as_str().into(), amount.clone())).collect())
        }
        _ => Ok(fields.get("logit_bias")?.unwrap_or_default()),
    }
}
