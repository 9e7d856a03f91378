//! What an answer must look like after its thinking, in llguidance's dialect of Lark.

use std::collections::HashSet;
use std::fmt::Write;

use serde_json::{Value, json};

use crate::tools::items;
use crate::{CallForm, Tool};

/// A longer grammar is left unfinished, and must be refused.
pub const MOST_BYTES: usize = 8 << 20;

/// Either of the two may be written, if both are given.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Shape {
    /// One JSON value of this schema.
    pub schema: Option<Value>,
    pub calls: Option<CallShape>,
}

#[derive(Clone)]
pub struct CallShape {
    pub tools: Vec<Tool>,
    pub form: CallForm,
    pub several: bool,
}

impl Shape {
    pub fn is_free(&self) -> bool {
        self.schema.is_none() && self.calls.is_none()
    }

    /// None if anything may be written.
    pub(crate) fn lark(&self) -> Option<String> {
        let (mut rules, mut bodies) = (String::new(), Vec::new());
        if let Some(schema) = &self.schema {
            // Blanks are bounded, or a model could write nothing else for ever.
            _ = writeln!(rules, "value: {}", json_rule(schema, json!({"whitespace_pattern": "[\\n\\t ]{1,40}"})));
            bodies.push("value");
        }
        if let Some(CallShape { tools, form, several }) = &self.calls {
            let names: Vec<_> = (0..tools.len()).map(|index| format!("call_{index}")).collect();
            _ = writeln!(rules, "call: {}", names.join(" | "));
            let write = if *form == CallForm::Json { json_call } else { xml_call };
            tools.iter().zip(&names).for_each(|(tool, name)| write(tool, name, &mut rules));
            bodies.push(if *several { r#"call ("\n" call)*"# } else { "call" });
        }
        (!bodies.is_empty()).then(|| format!("start: BREAKS? ({})\nBREAKS: /\\n\\n?/\n{rules}", bodies.join(" | ")))
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn json_rule(schema: &Value, mut options: Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    options["coerce_one_of"] = true.into();
    schema["x-guidance"] = options;
    format!("%json {schema}")
}

/// Spaced as templates print it. Tools' schemas are written for models to read, so a keyword that cannot be enforced is
/// passed over.
fn argument_rule(schema: &Value) -> String {
    json_rule(
        schema,
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": true}),
    )
}

fn json_call(tool: &Tool, rule: &str, rules: &mut String) {
    let mut schema = tool.parameters.clone();
    if let Value::Object(keys) = &mut schema {
        keys.insert("type".into(), "object".into());
        if keys.contains_key("properties") {
            keys.entry("additionalProperties").or_insert(false.into());
        }
    }
    let head = literal(&format!("<tool_call>\n{{\"name\": {}, \"arguments\": ", literal(&tool.name)));
    _ = writeln!(rules, "{rule}: {head} {rule}_arguments {}", literal("}\n</tool_call>"));
    _ = writeln!(rules, "{rule}_arguments: {}", argument_rule(&schema));
}

/// The required parameters come in the schema's order, and then the others in any.
fn xml_call(tool: &Tool, rule: &str, rules: &mut String) {
    let (mut required, mut optional) = (Vec::new(), Vec::new());
    let needed: HashSet<_> = items(&tool.parameters["required"]).filter_map(Value::as_str).collect();
    for (index, name) in tool.parameters["properties"].as_object().into_iter().flat_map(|all| all.keys()).enumerate() {
        // Each parameter repeats the definitions that it may refer to, so a small schema can grow without measure.
        if rules.len() > MOST_BYTES {
            return;
        }
        let list = if needed.contains(name.as_str()) { &mut required } else { &mut optional };
        let value = format!("{rule}_{index}");
        list.push(format!("{} {value}", literal(&format!("<parameter={name}>\n"))));
        xml_value(tool, name, &value, rules);
    }
    required.extend((!optional.is_empty()).then(|| format!("({}){{0,{}}}", optional.join(" | "), optional.len())));
    let head = literal(&format!("<tool_call>\n<function={}>\n", tool.name));
    _ = writeln!(rules, "{rule}: {head} {} {}", required.join(" "), literal("</function>\n</tool_call>"));
}

/// A value with its closing tag. Strings have no quotes here, so only their choices and lengths are enforced.
fn xml_value(tool: &Tool, name: &str, rule: &str, rules: &mut String) {
    let (schema, close) = (tool.parameter(name), literal("\n</parameter>\n"));
    let types = tool.types(name);
    let choices: Vec<_> = (items(&schema["enum"]).chain(schema.get("const")))
        .map(|choice| literal(&choice.as_str().map_or_else(|| choice.to_string(), String::from)))
        .collect();
    if !choices.is_empty() {
        _ = writeln!(rules, "{rule}: ({}) {close}", choices.join(" | "));
    } else if types.is_empty() || types.contains(&"string") {
        let least = schema["minLength"].as_u64().unwrap_or(0);
        let most = schema["maxLength"].as_u64().map_or(String::new(), |most| most.min(i32::MAX as u64).to_string());
        _ = writeln!(rules, r"{rule}[lazy]: /(?s:.){{{least},{most}}}\n<\/parameter>\n/");
    } else {
        let mut schema = schema.clone();
        for (key, definitions) in
            ["$defs", "definitions"].into_iter().filter_map(|key| Some((key, tool.parameters.get(key)?)))
        {
            schema[key] = definitions.clone();
        }
        _ = writeln!(rules, "{rule}: {rule}_json {close}\n{rule}_json: {}", argument_rule(&schema));
    }
}
