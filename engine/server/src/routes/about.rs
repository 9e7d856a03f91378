//! Routes that describe the server. None waits for the engine.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::Shared;
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;
use crate::reply::unix_time;

pub async fn health(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    shared.service().map(|_| Json(json!({"status": "ok"})))
}

pub async fn models(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.service()?;
    let meta = json!({"n_ctx_train": service.offer.trained_context, "n_ctx": service.limits.context, "n_vocab": service.vocabulary});
    let model = json!({"id": service.offer.name, "object": "model", "created": unix_time(), "owned_by": "pronghorn", "meta": meta});
    Ok(Json(json!({"object": "list", "data": [model]})))
}

pub async fn props(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.service()?;
    let (offer, sampler) = (&service.offer, &service.offer.sampler);
    let params = json!({
        "temperature": sampler.sampling.temperature,
        "top_k": sampler.sampling.top_k,
        "top_p": sampler.sampling.top_p,
        "min_p": sampler.sampling.min_p,
        "repeat_last_n": sampler.window as i64,
        "repeat_penalty": sampler.repeat_penalty,
        "presence_penalty": sampler.presence_penalty,
        "frequency_penalty": sampler.frequency_penalty,
        "n_predict": offer.max_tokens as i64,
    });
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": service.limits.context, "params": params},
        "total_slots": service.limits.slots,
        "model_alias": offer.name,
        "model_path": offer.path,
        "chat_template": offer.chat.as_ref().map_or("", |chat| chat.source()),
        "modalities": {"vision": false, "audio": false},
        "endpoint_metrics": shared.http.metrics,
        "build_info": concat!("pronghorn-", env!("CARGO_PKG_VERSION")),
    })))
}

pub async fn metrics(shared: State<Arc<Shared>>) -> Result<impl IntoResponse> {
    if !shared.http.metrics {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "not_supported_error", "start the server with --metrics"));
    }
    let service = shared.service()?;
    let admitted = service.limits.slots + service.offer.queue - service.places.available_permits();
    let metrics = *Metrics::lock(&service.metrics);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render(&service.limits, admitted)))
}
