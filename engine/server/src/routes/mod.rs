//! The routes, with llama-server's aliases.

mod about;
mod chat;
mod completions;
mod embeddings;
mod infill;
mod messages;
mod native;
mod rerank;
mod responses;
mod slots;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{any, get, post};

use crate::Shared;
use crate::error::ApiError;
use crate::reply::answer;
pub use rerank::Reranker;
pub use responses::{Store, stored_bytes};

/// llama-server's routes for what is missing here.
const LACKING: [(&[&str], &str); 3] = [
    (&["/lora-adapters"], "LoRA adapters are not supported"),
    (&["/models/load", "/models/unload", "/models/sse"], "router mode is not supported; llama-swap can switch models"),
    (&["/v1/audio/transcriptions", "/v1/audio/speech", "/v1/realtime"], "sound is not supported"),
];

pub fn router(shared: Arc<Shared>) -> Router {
    let routes = [
        (&["/v1/chat/completions", "/chat/completions"][..], post(answer::<chat::ChatCompletion>)),
        (&["/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"], post(chat::count_tokens)),
        (&["/v1/messages"], post(answer::<messages::Messages>)),
        (&["/v1/messages/count_tokens"], post(messages::count_tokens)),
        (&["/v1/responses", "/responses"], post(answer::<responses::Responses>)),
        (&["/v1/responses/input_tokens", "/responses/input_tokens"], post(responses::count_tokens)),
        (&["/v1/completions"], post(answer::<completions::Completion>)),
        (&["/completion", "/completions"], post(answer::<native::Native>)),
        (&["/infill"], post(answer::<infill::Infilling>)),
        (&["/v1/embeddings"], post(embeddings::openai)),
        (&["/embeddings", "/embedding"], post(embeddings::native)),
        (&["/v1/rerank", "/v1/reranking", "/rerank", "/reranking"], post(rerank::rerank)),
        (&["/slots"], get(slots::list)),
        (&["/slots/{number}"], post(slots::act)),
        (&["/tokenize"], post(tokens::tokenize)),
        (&["/detokenize"], post(tokens::detokenize)),
        (&["/apply-template"], post(chat::apply_template)),
        (&["/health", "/v1/health"], get(about::health)),
        (&["/v1/models", "/models"], get(about::models)),
        (&["/v1/models/{*id}"], get(about::model)),
        (&["/props"], get(about::props)),
        (&["/metrics"], get(about::metrics)),
    ];
    let lacking = LACKING.map(|(paths, message)| (paths, any(async move || ApiError::unsupported(message))));
    let paths =
        routes.iter().chain(&lacking).flat_map(|(paths, handler)| paths.iter().map(move |path| (path, handler)));
    paths
        .fold(Router::new(), |router, (path, handler)| {
            router.route(&format!("{}{path}", shared.http.prefix), handler.clone())
        })
        .merge(crate::web::routes(&shared))
        .merge(crate::web::files(&shared))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "not_found_error", "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "invalid_request_error", "this route takes another method")
        })
        .layer(axum::middleware::from_fn_with_state(shared.clone(), crate::guard::guard))
        .with_state(shared)
}
