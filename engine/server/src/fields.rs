//! A request's JSON. Unknown fields are ignored, null is absent, and a wrong value is an error that names its field.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::{Service, Shared};

const MAX_BODY_BYTES: usize = 16 << 20;

pub struct Fields {
    /// What leads to this object from the top of the request, for messages.
    path: String,
    values: Map<String, Value>,
}

impl Fields {
    pub fn of(path: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(values) => Ok(Self { path: format!("{path}."), values }),
            _ => Err(ApiError::invalid(format!("{path} must be an object"))),
        }
    }

    pub fn raw(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    pub fn wrong(&self, name: &str, problem: impl std::fmt::Display) -> ApiError {
        let problem: String = problem.to_string().chars().take(300).collect();
        ApiError::invalid(format!("{}{name}: {problem}", self.path))
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.raw(name).map(|value| T::deserialize(value).map_err(|error| self.wrong(name, error))).transpose()
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| self.wrong(name, "this field is required"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// The first of several names for one integer. Some clients write whole numbers as 40.0.
    pub fn integer(&self, names: &[&str]) -> Result<Option<i64>> {
        let found = names.iter().find_map(|name| Some((name, self.raw(name)?)));
        let whole = |value: &Value| {
            value.as_i64().or(value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64))
        };
        found.map(|(name, value)| whole(value).ok_or_else(|| self.wrong(name, "expected a whole number"))).transpose()
    }

    pub fn object(&self, name: &str) -> Result<Self> {
        Self::of(format!("{}{name}", self.path), self.raw(name).map_or(json!({}), Value::clone))
    }

    pub fn objects(&self, name: &str) -> Result<Vec<Self>> {
        let values = self.get::<Vec<Value>>(name)?.unwrap_or_default().into_iter().enumerate();
        values.map(|(index, value)| Self::of(format!("{}{name}[{index}]", self.path), value)).collect()
    }

    /// One text, or a list of parts that are all text.
    pub fn texts(&self, name: &str) -> Result<Vec<String>> {
        let Some(Value::Array(parts)) = self.raw(name) else { return Ok(self.get(name)?.into_iter().collect()) };
        let is_text = |part: &Value| part["type"].as_str().is_some_and(|kind| kind.ends_with("text"));
        let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| is_text(part)).map(String::from));
        texts.collect::<Option<_>>().ok_or_else(|| self.wrong(name, "only parts of text are supported"))
    }

    /// The schema that this object, a format of the answer in any dialect, asks for.
    pub fn format(&self) -> Result<Option<Value>> {
        let schema = self.object("json_schema")?.get("schema")?.or(self.get("schema")?);
        match self.get::<String>("type")?.as_deref() {
            None | Some("text") => Ok(None),
            Some("json_object") => Ok(schema.or_else(|| Some(json!({"type": "object"})))),
            Some("json_schema") => schema.map(Some).ok_or_else(|| self.wrong("schema", "this field is required")),
            Some(_) => Err(self.wrong("type", "expected text, json_object or json_schema")),
        }
    }

    /// Refuses a field that cannot be honoured, unless it is empty or has one of the values that ask for nothing.
    pub fn refuse(&self, name: &str, neutral: &[Value]) -> Result<()> {
        let same = |a: &Value, b: &Value| a == b || a.as_f64().is_some_and(|number| b.as_f64() == Some(number));
        let empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
        let asks = self.raw(name).is_some_and(|value| !empty(value) && !neutral.iter().any(|plain| same(value, plain)));
        if asks { Err(self.wrong(name, "this is not supported")) } else { Ok(()) }
    }
}

/// A request's body, not yet parsed.
pub struct Posted {
    service: Arc<Service>,
    bytes: Vec<u8>,
}

impl FromRequest<Arc<Shared>> for Posted {
    type Rejection = ApiError;

    async fn from_request(request: Request, shared: &Arc<Shared>) -> Result<Self> {
        let refusal = |status, message: String| ApiError::new(status, "invalid_request_error", message);
        let (mut bytes, mut body) = (Vec::new(), request.into_body().into_data_stream());
        let read = async {
            while let Some(piece) = body.next().await {
                bytes.extend(piece.map_err(|error| ApiError::invalid(format!("the body could not be read: {error}")))?);
                if bytes.len() > MAX_BODY_BYTES {
                    return Err(refusal(
                        StatusCode::PAYLOAD_TOO_LARGE,
                        format!("the body is over {} MiB", MAX_BODY_BYTES >> 20),
                    ));
                }
            }
            Ok(())
        };
        let late = |_| refusal(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time".into());
        tokio::time::timeout(shared.http.timeout, read).await.map_err(late)??;
        Ok(Self { service: shared.service()?, bytes })
    }
}

impl Posted {
    /// Parses the body and does `work` on a thread apart, so that a large request holds up nobody's stream.
    pub async fn read<T: Send + 'static>(
        self,
        work: impl FnOnce(&Arc<Service>, Fields) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let task = tokio::task::spawn_blocking(move || {
            let json = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
            // The parser stops at 128 levels of nesting.
            let values = serde_json::from_slice(json)
                .map_err(|error| ApiError::invalid(format!("the body is not a JSON object: {error}")))?;
            work(&self.service, Fields { path: String::new(), values })
        });
        task.await.map_err(|_| ApiError::internal("the request could not be prepared"))?
    }
}
