//! Routes that describe the server. None waits for the engine.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderName, StatusCode, header};
use axum::response::IntoResponse;
use pronghorn_runtime::Sampler;
use serde_json::{Value, json};

use super::tokens::spell;
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;
use crate::{Service, Shared};

pub async fn health(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    shared.service().map(|_| Json(json!({"status": "ok"})))
}

fn describe(shared: &Shared, service: &Service) -> Value {
    let offer = &service.offer;
    let created_at = chrono::DateTime::from_timestamp(shared.started as i64, 0).unwrap_or_default();
    json!({
        "id": offer.name,
        "object": "model",
        "created": shared.started,
        "owned_by": "pronghorn",
        "aliases": offer.aliases,
        "tags": offer.tags,
        "meta": {"n_ctx_train": offer.trained_context, "n_ctx": service.limits.context, "n_vocab": service.vocabulary},
        // Anthropic's clients read these.
        "type": "model",
        "display_name": offer.name,
        "created_at": created_at.to_rfc3339(),
    })
}

pub async fn models(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.service()?;
    Ok(Json(json!({"object": "list", "data": [describe(&shared, &service)]})))
}

pub async fn model(shared: State<Arc<Shared>>, Path(id): Path<String>) -> Result<Json<Value>> {
    let service = shared.service()?;
    let mut names = service.offer.aliases.iter().chain([&service.offer.name]);
    if !names.any(|name| name.trim_start_matches('/') == id.trim_start_matches('/')) {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found_error", "there is no such model; see /v1/models"));
    }
    Ok(Json(describe(&shared, &service)))
}

/// Under llama-server's names, where -1 is no limit and a bias of null is a ban.
pub fn settings(sampler: &Sampler, max_tokens: usize, stops: &[String]) -> Value {
    json!({
        "seed": sampler.seed,
        "temperature": sampler.sampling.temperature,
        "top_k": sampler.sampling.top_k,
        "top_p": sampler.sampling.top_p,
        "min_p": sampler.sampling.min_p,
        "repeat_last_n": sampler.window as i64,
        "repeat_penalty": sampler.repeat_penalty,
        "presence_penalty": sampler.presence_penalty,
        "frequency_penalty": sampler.frequency_penalty,
        "dry_multiplier": sampler.dry.multiplier,
        "dry_base": sampler.dry.base,
        "dry_allowed_length": sampler.dry.allowed_length,
        "dry_penalty_last_n": sampler.dry.window as i64,
        "top_n_sigma": sampler.filters.top_n_sigma,
        "typical_p": sampler.filters.typical_p,
        "xtc_probability": sampler.filters.xtc_probability,
        "xtc_threshold": sampler.filters.xtc_threshold,
        "logit_bias": sampler.bias.iter().map(|(token, bias)| json!({"token": token, "bias": bias})).collect::<Value>(),
        "n_predict": max_tokens as i64,
        "stop": stops,
    })
}

/// What any template can do here, since histories are mended and tools are written in where a template lacks them.
fn template_capabilities(source: &str) -> Value {
    let has_template = !source.is_empty();
    json!({
        "supports_system_role": has_template,
        "supports_string_content": has_template,
        "supports_typed_content": false,
        "supports_tools": has_template,
        "supports_tool_calls": has_template,
        "supports_parallel_tool_calls": has_template,
        "supports_object_arguments": has_template,
        "supports_preserve_reasoning": source.contains("preserve_thinking"),
        "supports_reasoning_effort": source.contains("reasoning_effort"),
    })
}

pub async fn props(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.service()?;
    let offer = &service.offer;
    let mut params = settings(&offer.sampler, offer.max_tokens, &offer.stops);
    if !offer.fixed_seed {
        params["seed"] = u32::MAX.into();
    }
    let template = offer.chat.as_ref().map_or("", |chat| chat.source());
    let spelling = |token: Option<u32>| spell(&offer.tokenizer, token.as_slice());
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": service.limits.context, "params": params},
        "total_slots": service.limits.slots,
        "model_alias": offer.name,
        "model_path": offer.path,
        "model_ftype": offer.file_type,
        "chat_template": template,
        "chat_template_caps": template_capabilities(template),
        "bos_token": spelling(offer.tokenizer.begin()),
        "eos_token": spelling(offer.tokenizer.end()),
        "is_sleeping": false,
        "endpoint_slots": shared.http.slots,
        "endpoint_props": false,
        "modalities": {"vision": offer.images.is_some(), "audio": false},
        "endpoint_metrics": shared.http.metrics,
        "build_info": concat!("pronghorn-", env!("CARGO_PKG_VERSION")),
    })))
}

pub async fn metrics(shared: State<Arc<Shared>>) -> Result<impl IntoResponse> {
    if !shared.http.metrics {
        return Err(ApiError::unsupported("start the server with --metrics"));
    }
    let service = shared.service()?;
    let admitted = service.limits.slots + service.offer.queue - service.places.available_permits();
    let metrics = *Metrics::lock(&service.metrics);
    let headers = [
        (header::CONTENT_TYPE, "text/plain; version=0.0.4".into()),
        (HeaderName::from_static("process-start-time-unix"), shared.started.to_string()),
    ];
    Ok((headers, metrics.render(&service.limits, admitted, shared.budget.used())))
}
