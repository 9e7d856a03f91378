//! Errors as clients get them. A client's own mistake is never a 5xx, because agents retry those.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use pronghorn_runtime::Refusal;
use serde_json::{Value, json};

const MAX_DETAIL_CHARACTERS: usize = 400;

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
            _ if path.contains("/v1/messages") => Self::Messages,
            _ if path.contains("/responses") => Self::Responses,
            _ => Self::Plain,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    details: Box<Value>,
    /// For the log, if the message quotes the request.
    cause: Option<String>,
}

pub type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, kind: &str, message: impl ToString) -> Self {
        let details = json!({"code": status.as_u16(), "message": message.to_string(), "type": kind});
        Self { status, details: details.into(), cause: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request_error", message)
    }

    /// A mistake whose `detail` may quote the request, so that only its `cause` is logged.
    pub fn quoting(cause: impl ToString, detail: impl ToString) -> Self {
        let (cause, detail) = (cause.to_string(), detail.to_string());
        Self { cause: Some(cause.clone()), ..Self::invalid(format!("{cause}: {detail:.MAX_DETAIL_CHARACTERS$}")) }
    }

    /// Anthropic's clients tell some errors by such a code.
    pub fn with_error_code(mut self, code: &str) -> Self {
        self.details["details"] = json!({"error_code": code});
        self
    }

    pub fn too_large(message: impl ToString) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid_request_error", message)
    }

    pub fn is_too_large(&self) -> bool {
        self.status == StatusCode::PAYLOAD_TOO_LARGE
    }

    /// For a route that this server lacks, or was started without.
    pub fn unsupported(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_supported_error", message)
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("the server is shutting down")
    }

    /// Has none of the request's text.
    pub fn cause(&self) -> &str {
        self.cause.as_deref().or(self.details["message"].as_str()).unwrap_or_default()
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable_error", message)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }

    /// Agents know an overlong prompt by these words, and then compact their history.
    pub fn body(&self, style: Style) -> Value {
        let mut details = Value::clone(&self.details);
        let too_long = details["n_prompt_tokens"].as_u64().zip(details["n_ctx"].as_u64());
        match style {
            Style::Plain => {}
            Style::Responses => {
                details["code"] = too_long.map_or(details["type"].clone(), |_| "context_length_exceeded".into())
            }
            Style::Messages => {
                let kind = match self.status.as_u16() {
                    401 => "authentication_error",
                    403 => "permission_error",
                    404 => "not_found_error",
                    413 => "request_too_large",
                    429 => "rate_limit_error",
                    500.. => "api_error",
                    _ => "invalid_request_error",
                };
                let message = too_long
                    .map(|(tokens, room)| format!("prompt is too long: {tokens} tokens > {} maximum", room - 1));
                let message = message.map_or(details["message"].take(), Value::from);
                let mut error = json!({"type": kind, "message": message});
                details.get("details").inspect(|&more| error["details"] = more.clone());
                return json!({"type": "error", "error": error});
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

impl From<pronghorn_chat::Error> for ApiError {
    fn from(error: pronghorn_chat::Error) -> Self {
        let message = error.to_string();
        let (cause, detail) = message.split_once(": ").unwrap_or(("the request cannot be served", &message));
        // A limit is named in our own words. A template's or a compiler's may quote what they were given.
        if detail.starts_with("it is too large") { Self::invalid(&message) } else { Self::quoting(cause, detail) }
    }
}

/// The guard, which knows the route, writes the body.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
