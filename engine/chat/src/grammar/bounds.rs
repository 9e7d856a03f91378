//! Bounds on numbers that are too wide for llguidance, which reads them as 64-bit integers. Generators of schemas write
//! such bounds for the whole range of a type.

use serde_json::{Map, Value};

use crate::tools::type_names;

/// The largest integer below 2⁶³ that an f64 holds exactly.
const WIDEST: i64 = i64::MAX - 1023;
/// Each with the widest value that it may have.
const BOUNDS: [(&str, i64); 4] =
    [("minimum", -WIDEST), ("exclusiveMinimum", -WIDEST), ("maximum", WIDEST), ("exclusiveMaximum", WIDEST)];

/// An integer's bound is narrowed. Any other is removed, since a bound would forbid writing a large number at all.
pub fn fit(schema: &mut Value) {
    let is_integer = type_names(schema).any(|name| name == "integer");
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(fit),
        Value::Object(keywords) => {
            fit_own(keywords, is_integer);
            // These two hold values, and not schemas.
            let inner = keywords.iter_mut().filter(|(keyword, _)| !matches!(keyword.as_str(), "const" | "enum"));
            inner.for_each(|(_, schema)| fit(schema));
        }
        _ => {}
    }
}

fn fit_own(keywords: &mut Map<String, Value>, is_integer: bool) {
    for (keyword, widest) in BOUNDS {
        let bound = keywords.get(keyword).and_then(Value::as_f64);
        if !bound.is_some_and(|bound| bound * widest.signum() as f64 > WIDEST as f64) {
            continue;
        }
        if is_integer {
            keywords[keyword] = widest.into();
        } else {
            keywords.shift_remove(keyword);
        }
    }
}
