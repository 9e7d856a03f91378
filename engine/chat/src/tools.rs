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

    pub(crate) fn has_parameter(&self, name: &str) -> bool {
        self.parameters["properties"].get(name).is_some()
    }

    /// A parameter's schema, with a reference at its top followed.
    pub(crate) fn parameter(&self, name: &str) -> &Value {
        self.follow(&self.parameters["properties"][name])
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
                let named = items(&schema["type"]).filter_map(Value::as_str).chain(schema["type"].as_str());
                types.extend(named.map(|name| if name == "integer" { "number" } else { name }));
                types.extend(items(&schema["enum"]).chain(schema.get("const")).map(type_of));
                let alternatives = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&schema[key]));
                schemas.extend(alternatives.map(|schema| self.follow(schema)));
            }
            schemas.sort_by_key(|&schema| std::ptr::from_ref(schema));
            schemas.dedup_by_key(|schema| std::ptr::from_ref(*schema));
        }
        types.sort_unstable();
        types.dedup();
        types
    }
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
