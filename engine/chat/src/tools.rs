//! The functions that a model may call, and what their schemas say about each parameter.

use serde_json::{Value, json};

/// How many references and alternatives are followed into a schema, which may be circular.
const MOST_DEPTH: usize = 4;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema of an object.
    pub parameters: Value,
}

/// How a template asks for calls to be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallForm {
    /// `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`
    Json,
    /// `<tool_call><function=f><parameter=p>...</parameter></function></tool_call>`
    Xml,
}

impl Tool {
    pub fn new(name: String, description: Option<String>, parameters: Option<Value>) -> Self {
        Self {
            name,
            description,
            parameters: parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}})),
        }
    }

    /// As templates expect it.
    pub(crate) fn describe(&self) -> Value {
        let mut function = json!({"name": self.name, "description": self.description, "parameters": self.parameters});
        if let Value::Object(entries) = &mut function {
            entries.retain(|_, value| !value.is_null());
        }
        json!({"type": "function", "function": function})
    }

    /// The schema that lists the parameters. pydantic puts a recursive model's behind a reference.
    pub(crate) fn object(&self) -> &Value {
        if self.parameters["properties"].is_object() { &self.parameters } else { self.follow(&self.parameters) }
    }

    pub(crate) fn has_parameter(&self, name: &str) -> bool {
        self.object()["properties"].get(name).is_some()
    }

    /// A parameter's schema, with a reference at its top followed.
    pub(crate) fn parameter(&self, name: &str) -> &Value {
        self.follow(&self.object()["properties"][name])
    }

    fn follow<'a>(&'a self, schema: &'a Value) -> &'a Value {
        let target = |schema: &Value| self.parameters.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
        (0..MOST_DEPTH).fold(schema, |schema, _| target(schema).unwrap_or(schema))
    }

    /// The JSON types that a parameter may have, with integers as numbers. Empty if the schema does not say.
    pub(crate) fn types(&self, name: &str) -> Vec<&str> {
        let (mut types, mut schemas) = (Vec::new(), vec![self.parameter(name)]);
        for _ in 0..MOST_DEPTH {
            for schema in std::mem::take(&mut schemas) {
                types.extend(type_names(schema).map(|name| if name == "integer" { "number" } else { name }));
                types.extend(listed_values(schema).map(type_of));
                let alternatives = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&schema[key]));
                schemas.extend(alternatives.map(|schema| self.follow(schema)));
            }
            keep_each_once(&mut schemas);
        }
        types.sort_unstable();
        types.dedup();
        types
    }

    /// The strings that a parameter may be. None unless every alternative that allows a string lists its values.
    pub(crate) fn listed_strings(&self, name: &str) -> Option<Vec<&str>> {
        let mut strings = Vec::new();
        let mut schemas = vec![self.parameter(name)];
        for _ in 0..MOST_DEPTH {
            for schema in std::mem::take(&mut schemas) {
                let allows_string = schema["type"].is_null() || type_names(schema).any(|name| name == "string");
                if listed_values(schema).next().is_some() {
                    strings.extend(listed_values(schema).filter_map(Value::as_str));
                } else if allows_string {
                    schemas.extend(alternatives(schema)?.iter().map(|schema| self.follow(schema)));
                }
            }
            keep_each_once(&mut schemas);
        }
        schemas.is_empty().then_some(strings)
    }
}

/// Several references may lead to one schema.
fn keep_each_once(schemas: &mut Vec<&Value>) {
    schemas.sort_by_key(|&schema| std::ptr::from_ref(schema));
    schemas.dedup_by_key(|schema| std::ptr::from_ref(*schema));
}

/// Schemas of which a value must fit at least one.
fn alternatives(schema: &Value) -> Option<&[Value]> {
    let list = |keyword: &str| schema[keyword].as_array().map(Vec::as_slice);
    list("anyOf").or(list("oneOf")).or_else(|| list("allOf")?.get(..1))
}

pub fn type_names(schema: &Value) -> impl Iterator<Item = &str> {
    items(&schema["type"]).filter_map(Value::as_str).chain(schema["type"].as_str())
}

/// Those of the schema's own `enum` or `const`.
pub fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    items(&schema["enum"]).chain(schema.get("const"))
}

/// Nothing, unless `list` is one.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
