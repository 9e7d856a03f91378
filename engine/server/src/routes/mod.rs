//! The routes, with llama-server's aliases.

mod about;
mod chat;
mod completions;
mod messages;
mod native;
mod responses;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};

use crate::Shared;
use crate::error::ApiError;
use crate::reply::answer;

pub fn router(shared: Arc<Shared>) -> Router {
    let routes = [
        (&["/v1/chat/completions", "/chat/completions"][..], post(answer::<chat::ChatCompletion>)),
        (&["/v1/messages"], post(answer::<messages::Messages>)),
        (&["/v1/messages/count_tokens"], post(messages::count_tokens)),
        (&["/v1/responses", "/responses"], post(answer::<responses::Responses>)),
        (&["/v1/completions"], post(answer::<completions::Completion>)),
        (&["/completion", "/completions"], post(answer::<native::Native>)),
        (&["/tokenize"], post(tokens::tokenize)),
        (&["/detokenize"], post(tokens::detokenize)),
        (&["/apply-template"], post(chat::apply_template)),
        (&["/health", "/v1/health"], get(about::health)),
        (&["/v1/models", "/models"], get(about::models)),
        (&["/props"], get(about::props)),
        (&["/metrics"], get(about::metrics)),
    ];
    let paths = routes.iter().flat_map(|(paths, handler)| paths.iter().map(move |path| (path, handler)));
    paths
        .fold(Router::new(), |router, (path, handler)| router.route(path, handler.clone()))
        .merge(crate::web::routes(&shared))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "not_found_error", "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "invalid_request_error", "this route takes another method")
        })
        .layer(axum::middleware::from_fn_with_state(shared.clone(), crate::guard::guard))
        .merge(crate::web::files(&shared))
        .with_state(shared)
}
