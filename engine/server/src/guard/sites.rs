//! Keeps web pages from using a server that was not meant for them.
//!
//! A page can send a plain POST anywhere, and its browser then names it in `Origin`. It can also point its own domain at
//! this machine, which shows only in `Host`.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};

use crate::HttpSettings;
use crate::error::{ApiError, Result};

/// Nobody can register a name that ends in one of these. Containers and clusters use them.
const PRIVATE_SUFFIXES: [&str; 3] = [".localhost", ".internal", ".local"];

fn forbidden(message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "permission_error", message)
}

fn shown(value: &HeaderValue) -> String {
    format!("{:.100}", value.as_bytes().escape_ascii().to_string())
}

fn allows_any_page(http: &HttpSettings) -> bool {
    http.cors_origins.iter().any(|entry| entry == "*")
}

pub fn check_host(http: &HttpSettings, headers: &HeaderMap) -> Result<()> {
    let is_allowed = |value: &HeaderValue| {
        let Ok(authority) = Authority::try_from(value.as_bytes()) else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_private = !authority.host().contains('.') || PRIVATE_SUFFIXES.iter().any(|end| name.ends_with(end));
        let is_named = |entry: &String| {
            entry == "*"
                || entry.parse::<Uri>().is_ok_and(|uri| uri.host().is_some_and(|host| host.eq_ignore_ascii_case(&name)))
        };
        is_address || is_private || http.allowed_hosts.iter().chain(&http.cors_origins).any(is_named)
    };
    match headers.get_all(header::HOST).iter().find(|value| !is_allowed(value)) {
        Some(host) => Err(forbidden(format!("Host {} is not allowed; name it in --allowed-hosts", shown(host)))),
        None => Ok(()),
    }
}

pub fn check_origin(http: &HttpSettings, headers: &HeaderMap, is_public: bool) -> Result<()> {
    let origins = headers.get_all(header::ORIGIN);
    if let Some(origin) = origins.iter().find(|origin| !is_allowed_origin(http, headers, origin)) {
        return Err(forbidden(format!("Origin {} is not allowed; name it in --cors-origins", shown(origin))));
    }
    // An image or a script on another site comes with no `Origin`. A link may lead to the chat page.
    let says = |name: &str, word: &str| headers.get(name).is_some_and(|value| value == word);
    let is_embedded = says("sec-fetch-site", "cross-site") && !(is_public && says("sec-fetch-mode", "navigate"));
    if is_embedded && !headers.contains_key(header::ORIGIN) && !allows_any_page(http) {
        return Err(forbidden("a request from another site's page is not allowed; see --cors-origins".into()));
    }
    Ok(())
}

fn is_allowed_origin(http: &HttpSettings, headers: &HeaderMap, origin: &HeaderValue) -> bool {
    let uri = Uri::try_from(origin.as_bytes()).ok().filter(|uri| uri.scheme().is_some());
    let authority = uri.as_ref().and_then(Uri::authority);
    let is_local = authority.is_some_and(|authority| matches!(authority.host(), "localhost" | "127.0.0.1" | "[::1]"));
    let is_own_page = authority.zip(headers.get(header::HOST)).is_some_and(|(page, host)| host == page.as_str());
    let is_named = |entry: &String| match entry.as_str() {
        "localhost" => is_local,
        entry => entry.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes()),
    };
    is_own_page || allows_any_page(http) || http.cors_origins.iter().any(is_named)
}

pub fn cors_headers(http: &HttpSettings, request: &HeaderMap) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let Some(origin) = request.get(header::ORIGIN).filter(|origin| is_allowed_origin(http, request, origin)) else {
        return headers;
    };
    let setting = |text: &Option<String>| HeaderValue::from_str(text.as_ref()?).ok();
    let methods = setting(&http.cors_methods).unwrap_or(HeaderValue::from_static("GET, POST"));
    let names = setting(&http.cors_headers).or(request.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned());
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, methods);
    headers.extend(names.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    if http.cors_credentials {
        headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    headers
}
