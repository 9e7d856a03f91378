//! What every request passes first: CORS, the API key, and the style of its errors.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::Shared;
use crate::error::{ApiError, Style};

pub async fn guard(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let cors = cors_headers(&shared.http.cors_origins, request.headers());
    let open = matches!(request.uri().path(), "/health" | "/v1/health") || shared.http.api_keys.is_empty();
    let style = Style::of(request.uri().path());
    let mut response = if request.method() == Method::OPTIONS {
        StatusCode::NO_CONTENT.into_response()
    } else if open || has_key(&shared.http.api_keys, request.headers()) {
        next.run(request).await
    } else {
        ApiError::new(StatusCode::UNAUTHORIZED, "authentication_error", "Invalid API Key").into_response()
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response = error.respond(style);
    }
    response.headers_mut().extend(cors);
    response
}

/// Digests are compared, so that the time taken tells neither a key's length nor which key matched.
fn has_key(keys: &[String], headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let offered = bearer.map(|(_, key)| key.trim()).into_iter().chain(text("x-api-key")).map(Sha256::digest);
    let matches = offered.flat_map(|offered| keys.iter().map(move |key| Sha256::digest(key)[..].ct_eq(&offered[..])));
    matches.fold(Choice::from(0), |any, one| any | one).into()
}

fn cors_headers(allowed: &[String], request: &HeaderMap) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let is_allowed = |origin: &&HeaderValue| {
        let host = origin.to_str().ok().and_then(|origin| origin.parse::<axum::http::Uri>().ok());
        let local = host.is_some_and(|uri| matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]")));
        allowed.iter().any(|entry| entry == "*" || entry == *origin || entry == "localhost" && local)
    };
    if let Some(origin) = request.get(header::ORIGIN).filter(is_allowed) {
        let asked = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
        headers.extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)));
        headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    headers
}
