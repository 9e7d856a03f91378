//! A request's JSON. Unknown fields are ignored, null is absent, and a wrong value is an error that names its field.

use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::log::RequestLog;

static EMPTY: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);

pub struct Fields<'a> {
    /// What leads to this object from the top of the request, for messages.
    path: String,
    values: &'a Map<String, Value>,
    /// The whole of `prompt`, if that is a list of ids at the top of the request.
    pub prompt_ids: Option<&'a [u32]>,
    pub log: &'a RequestLog,
}

impl<'a> Fields<'a> {
    pub fn new(values: &'a Map<String, Value>, log: &'a RequestLog) -> Self {
        Self { path: String::new(), values, prompt_ids: None, log }
    }

    pub fn with_prompt_ids(self, prompt_ids: Option<&'a [u32]>) -> Self {
        Self { prompt_ids, ..self }
    }

    /// The fields of `value`, which messages call `name`.
    pub fn inner(&self, name: &str, value: &'a Value) -> Result<Self> {
        let values = value.as_object().ok_or_else(|| self.wrong(name, "expected an object"))?;
        Ok(Self { path: format!("{}{name}.", self.path), values, prompt_ids: None, log: self.log })
    }

    /// Of this object in its request, such as `messages[0].content[1]`.
    pub fn name(&self) -> &str {
        self.path.trim_end_matches('.')
    }

    pub fn values(&self) -> &'a Map<String, Value> {
        self.values
    }

    /// Whether these are the fields of that very object.
    pub fn is(&self, object: &Value) -> bool {
        object.as_object().is_some_and(|values| std::ptr::eq(values, self.values))
    }

    pub fn raw(&self, name: &str) -> Option<&'a Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    /// `problem` is logged, so it must not quote the request.
    pub fn wrong(&self, name: &str, problem: impl std::fmt::Display) -> ApiError {
        ApiError::invalid(format!("{}{name}: {problem}", self.path))
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let mistyped = |error| ApiError::quoting(format!("{}{name} has a wrong value", self.path), error);
        self.raw(name).map(|value| T::deserialize(value).map_err(mistyped)).transpose()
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

    /// An absent one has no fields.
    pub fn object(&self, name: &str) -> Result<Self> {
        match self.raw(name) {
            Some(value) => self.inner(name, value),
            None => Ok(Self { path: format!("{}{name}.", self.path), values: &EMPTY, prompt_ids: None, log: self.log }),
        }
    }

    pub fn objects(&self, name: &str) -> Result<Vec<Self>> {
        let Some(list) = self.raw(name) else { return Ok(Vec::new()) };
        let items = list.as_array().ok_or_else(|| self.wrong(name, "expected a list"))?;
        items.iter().enumerate().map(|(index, item)| self.inner(&format!("{name}[{index}]"), item)).collect()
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
