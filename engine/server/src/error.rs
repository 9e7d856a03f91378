//! Errors as clients get them. A client's own mistake is never a 5xx, because agents retry those.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use pronghorn_runtime::Refusal;
use serde_json::{Value, json};

/// The envelope and the wording that a route's clients expect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    Messages,
    Responses,
}

impl Style {
    pub fn of(path: &str) -> Self {
        match path {
            "/v1/messages" | "/v1/messages/count_tokens" => Self::Messages,
            "/v1/responses" | "/responses" => Self::Responses,
            _ => Self::Plain,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    details: Value,
}

pub type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, kind: &str, message: impl ToString) -> Self {
        Self { status, details: json!({"code": status.as_u16(), "message": message.to_string(), "type": kind}) }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request_error", message)
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable_error", message)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }

    /// Agents know an overlong prompt by these words, and then compact their history.
    pub fn body(&self, style: Style) -> Value {
        let mut details = self.details.clone();
        let too_long = details["n_prompt_tokens"].as_u64().zip(details["n_ctx"].as_u64());
        match style {
            Style::Plain => {}
            Style::Responses => {
                details["code"] = too_long.map_or(details["type"].clone(), |_| "context_length_exceeded".into())
            }
            Style::Messages => {
                let kind = match self.status.as_u16() {
                    401 => "authentication_error",
                    404 => "not_found_error",
                    413 => "request_too_large",
                    429 => "rate_limit_error",
                    500.. => "api_error",
                    _ => "invalid_request_error",
                };
                let message = too_long
                    .map(|(tokens, room)| format!("prompt is too long: {tokens} tokens > {} maximum", room - 1));
                let message = message.map_or(details["message"].take(), Value::from);
                return json!({"type": "error", "error": {"type": kind, "message": message}});
            }
        }
        json!({"error": details})
    }

    pub fn respond(&self, style: Style) -> Response {
        (self.status, Json(self.body(style))).into_response()
    }
}

pub fn require(holds: bool, message: impl ToString) -> Result<()> {
    holds.then_some(()).ok_or_else(|| ApiError::invalid(message))
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let Refusal::TooLong { tokens, context } = refusal else { return Self::invalid(refusal) };
        let mut error = Self::new(StatusCode::BAD_REQUEST, "exceed_context_size_error", refusal);
        (error.details["n_prompt_tokens"], error.details["n_ctx"]) = (tokens.into(), context.into());
        error
    }
}

/// The guard, which knows the route, writes the body.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
