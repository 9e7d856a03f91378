//! Changes that schemas need before llguidance can compile them.

use regex_syntax::ast::parse::Parser;
use serde_json::{Map, Value, json};

use super::cost::MAX_PATTERN_BYTES;
use crate::tools::type_names;

/// The largest integer below 2⁶³ that an f64 holds exactly.
const WIDEST: i64 = i64::MAX - 1023;
/// Each with the widest value that it may have.
const BOUNDS: [(&str, i64); 4] =
    [("minimum", -WIDEST), ("exclusiveMinimum", -WIDEST), ("maximum", WIDEST), ("exclusiveMaximum", WIDEST)];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// Calls `change` for the schema and for every schema inside it.
fn each_schema(schema: &mut Value, change: &mut impl FnMut(&mut Value)) {
    if let Value::Array(schemas) = schema {
        return schemas.iter_mut().for_each(|schema| each_schema(schema, change));
    }
    change(schema);
    for (keyword, inner) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), inner) {
            ("const" | "enum", _) => {}
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(by_name)) => {
                by_name.values_mut().for_each(|schema| each_schema(schema, change));
            }
            (_, inner) => each_schema(inner, change),
        }
    }
}

fn remove(schema: &mut Value, keyword: &str) {
    schema.as_object_mut().and_then(|keywords| keywords.shift_remove(keyword));
}

/// llguidance reads bounds as 64-bit integers, and generators of schemas write wider ones for the whole range of a type.
/// An integer's bound is narrowed. Any other is removed, since a bound would forbid writing a large number at all.
pub fn fit_bounds(schema: &mut Value) {
    each_schema(schema, &mut |schema| {
        for (keyword, widest) in BOUNDS {
            let is_too_wide =
                schema[keyword].as_f64().is_some_and(|bound| bound * widest.signum() as f64 > WIDEST as f64);
            if is_too_wide && type_names(schema).any(|name| name == "integer") {
                schema[keyword] = widest.into();
            } else if is_too_wide {
                remove(schema, keyword);
            }
        }
    });
}

/// Patterns are written for JavaScript or Python, which have look-around and back-references.
pub fn remove_unsupported_patterns(schema: &mut Value) {
    each_schema(schema, &mut |schema| {
        let pattern = schema["pattern"].as_str().filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES);
        if pattern.is_some_and(|pattern| Parser::new().parse(pattern).is_err()) {
            remove(schema, "pattern");
        }
    });
}

/// Makes a schema of its own from a `part` of `root`, whose references lead to a copy of what they need of `root`.
pub fn standing_alone(mut part: Value, root: &Value) -> Value {
    const COPY: &str = "root";
    if !refers(&part, |_| true) {
        return part;
    }
    let is_to_definition =
        |reference: &str| DEFINITIONS.iter().any(|name| reference.starts_with(&format!("#/{name}/")));
    let refers_elsewhere = |schema: &Value| refers(schema, |reference| !is_to_definition(reference));
    let needs_all = refers_elsewhere(&part) || DEFINITIONS.iter().any(|name| refers_elsewhere(&root[name]));
    // An `$id` would make the copy's references relative to itself.
    let is_needed = |keyword: &str| DEFINITIONS.contains(&keyword) || needs_all && keyword != "$id";
    let keywords = root.as_object().into_iter().flatten().filter(|(keyword, _)| is_needed(keyword));
    let copy: Map<_, _> = keywords.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
    part["$defs"] = json!({COPY: copy});
    each_schema(&mut part, &mut |schema| {
        let pointer = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
        if let Some(pointer) = pointer.filter(|pointer| pointer.is_empty() || pointer.starts_with('/')) {
            schema["$ref"] = format!("#/$defs/{COPY}{pointer}").into();
        }
    });
    part
}

/// Whether there is a reference anywhere inside that `is_wanted`.
pub fn refers(schema: &Value, is_wanted: impl Fn(&str) -> bool + Copy) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(|item| refers(item, is_wanted)),
        Value::Object(entries) => {
            schema["$ref"].as_str().is_some_and(is_wanted) || entries.values().any(|entry| refers(entry, is_wanted))
        }
        _ => false,
    }
}
