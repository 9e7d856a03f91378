//! What every request passes first: its site, its API key, its line in the log and the style of its errors.

mod sites;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::Shared;
use crate::error::{ApiError, Result, Style};
use crate::log::RequestLog;

pub async fn guard(State(shared): State<Arc<Shared>>, mut request: Request, next: Next) -> Response {
    let log = RequestLog::new(request.method(), request.uri().path());
    request.extensions_mut().insert(log.clone());
    let cors = sites::cors_headers(&shared.http, request.headers());
    let style = Style::of(request.uri().path());
    let mut response = if request.method() == Method::OPTIONS {
        StatusCode::NO_CONTENT.into_response()
    } else if let Err(refusal) = check(&shared, &request) {
        refusal.into_response()
    } else {
        tokio::select! {
            response = next.run(request) => response,
            () = shared.shutdown.clone().begun() => ApiError::shutting_down().into_response(),
        }
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        log.set_failure(&error);
        response = error.respond(style);
    }
    log.set_status(response.status());
    response.headers_mut().extend(cors);
    response
}

fn check(shared: &Shared, request: &Request) -> Result<()> {
    let (http, headers) = (&shared.http, request.headers());
    if shared.is_loopback {
        sites::check_host(http, headers)?;
    }
    let needs_no_key = |route| matches!(route, "/health" | "/v1/health") || http.web_page && crate::web::is_file(route);
    let is_public = request.uri().path().strip_prefix(&http.prefix).is_some_and(needs_no_key);
    sites::check_origin(http, headers, is_public)?;
    if is_public || http.api_keys.is_empty() || has_key(&http.api_keys, headers) {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "authentication_error", "Invalid API Key"))
}

/// Digests are compared, so that the time taken tells neither a key's length nor which key matched.
fn has_key(keys: &[String], headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let offered = bearer.map(|(_, key)| key.trim()).into_iter().chain(text("x-api-key"));
    let offered = offered.filter(|key| !key.is_empty()).map(Sha256::digest);
    let matches = offered.flat_map(|offered| keys.iter().map(move |key| Sha256::digest(key)[..].ct_eq(&offered[..])));
    matches.fold(Choice::from(0), |any, one| any | one).into()
}
