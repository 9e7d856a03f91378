//! Errors as clients get them. A client's own mistake is never a 5xx, because agents retry those.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use pronghorn_runtime::Refusal;
use serde_json::{Value, json};

#[derive(Debug)]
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

    pub fn body(&self) -> Value {
        json!({"error": self.details})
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

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.body())).into_response()
    }
}
