//! The grammar of one call to a tool, in either form.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::cost::MAX_PROPERTIES;
use super::rewrite::{refers, remove_unsupported_patterns, standing_alone};
use super::{Rules, literal, too_large};
use crate::tools::{items, listed_values};
use crate::{CallForm, Error, Tool};

/// llguidance remembers the parameters so far in a word of this many bits.
const MAX_UNORDERED: usize = 64;
const ANNOTATIONS: [&str; 5] = ["description", "title", "default", "examples", "$schema"];
const JSON_COMMA: &str = r#" ", " "#;
const XML_CLOSE: &str = "\n</parameter>\n";

/// A parameter's name and value, as a sequence in Lark.
struct Member {
    sequence: String,
    required: bool,
}

/// A call up to its arguments.
pub fn head(tool: &Tool, form: CallForm) -> String {
    match form {
        CallForm::Json => format!("<tool_call>\n{{\"name\": {}, \"arguments\": ", Value::from(tool.name.as_str())),
        CallForm::Xml => format!("<tool_call>\n<function={}>\n", tool.name),
    }
}

/// Returns the name of the call's rule. A model that is forced to call may have nothing in mind, so it is led
/// through the required parameters before it is offered the others.
pub fn write(tool: &Tool, form: CallForm, is_forced: bool, rules: &mut Rules) -> Result<String, Error> {
    let arguments = match form {
        CallForm::Json => json_arguments(tool, is_forced, rules)?,
        CallForm::Xml => xml_arguments(tool, is_forced, rules)?,
    };
    rules.add(format!("{} {arguments} {}", literal(&head(tool, form)), literal("\n</tool_call>")))
}

/// Spaced as templates print it. Tools' schemas are written for models to read, so a keyword that cannot be enforced is
/// passed over.
fn json_value(schema: &Value, rules: &mut Rules) -> Result<String, Error> {
    let mut schema = schema.clone();
    if let Value::Object(keywords) = &mut schema {
        keywords.retain(|keyword, _| !ANNOTATIONS.contains(&keyword.as_str()));
    }
    remove_unsupported_patterns(&mut schema);
    let options = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": true});
    rules.json(&schema, options)
}

fn properties(tool: &Tool) -> impl Iterator<Item = (&String, &Value)> {
    tool.object()["properties"].as_object().into_iter().flatten()
}

/// Whether the schema lists all its parameters, and says nothing else of the whole.
fn is_plain_list(tool: &Tool) -> bool {
    let is_plain = |(keyword, value): (&String, &Value)| match keyword.as_str() {
        "type" | "properties" | "$defs" | "definitions" => true,
        "required" => items(value).all(|name| name.as_str().is_some_and(|name| tool.has_parameter(name))),
        "additionalProperties" => value == false,
        other => ANNOTATIONS.contains(&other),
    };
    tool.object()["properties"].is_object() && tool.object().as_object().into_iter().flatten().all(is_plain)
}

fn members(tool: &Tool, mut sequence: impl FnMut(&str) -> Result<String, Error>) -> Result<Vec<Member>, Error> {
    if properties(tool).count() > MAX_PROPERTIES {
        return Err(too_large(format!("a tool has over {MAX_PROPERTIES} parameters")));
    }
    let required: HashSet<_> = items(&tool.object()["required"]).filter_map(Value::as_str).collect();
    let member =
        |(name, _): (&String, _)| Ok(Member { sequence: sequence(name)?, required: required.contains(&**name) });
    let mut members =
        properties(tool).filter(|(_, schema)| **schema != false).map(member).collect::<Result<Vec<_>, Error>>()?;
    members.sort_by_key(|member| !member.required);
    Ok(members)
}

/// Models write parameters in any order, and one that a fixed order had passed could never be written. This returns the
/// name of a rule whose argument has a bit for each member so far. It takes the others, each after `separator`, and
/// `end` once it has the required ones, which are listed first. `extra` may come any number of times.
fn in_any_order(
    members: &[Member],
    separator: &str,
    extra: Option<&str>,
    end: &str,
    rules: &mut Rules,
) -> Result<String, Error> {
    let name = rules.new_name();
    let mut alternatives = vec![match members.iter().filter(|member| member.required).count() {
        0 => literal(end),
        required => format!("{} %if is_ones([0:{required}])", literal(end)),
    }];
    for (bit, Member { sequence, .. }) in members.iter().enumerate() {
        alternatives.push(format!("{separator} {sequence} {name}::set_bit({bit}) %if bit_clear({bit})"));
    }
    alternatives.extend(extra.map(|extra| format!("{extra} {name}::_")));
    rules.define(&format!("{name}::_"), alternatives.join("\n    | "))?;
    Ok(name)
}

/// The object, and the brace that closes the call.
fn json_arguments(tool: &Tool, is_forced: bool, rules: &mut Rules) -> Result<String, Error> {
    let stands_alone = properties(tool).all(|(_, schema)| schema.is_object() && !refers(schema, |_| true));
    if !is_plain_list(tool) || !stands_alone || !(1..=MAX_UNORDERED).contains(&properties(tool).count()) {
        let mut keywords = tool.parameters.as_object().cloned().unwrap_or_else(Map::new);
        keywords.insert("type".into(), "object".into());
        if keywords.contains_key("properties") {
            keywords.entry("additionalProperties").or_insert(false.into());
        }
        return Ok(format!(r#"{} "}}""#, json_value(&keywords.into(), rules)?));
    }
    let members = members(tool, |name| {
        Ok(format!("{} {}", literal(&format!("{}: ", Value::from(name))), json_value(tool.parameter(name), rules)?))
    })?;
    let (required, optional) = members.split_at(members.partition_point(|member| member.required));
    if is_forced && !required.is_empty() {
        let rest = match optional {
            [] => literal("}}"),
            _ => format!("{}::0x0", in_any_order(optional, JSON_COMMA, None, "}}", rules)?),
        };
        let required: Vec<_> = required.iter().map(|member| member.sequence.as_str()).collect();
        return Ok(format!(r#""{{" {} {rest}"#, required.join(JSON_COMMA)));
    }
    let rest = in_any_order(&members, JSON_COMMA, None, "}}", rules)?;
    let first = |(bit, member): (usize, &Member)| format!("{} {rest}::{:#x}", member.sequence, 1u64 << bit);
    let mut alternatives: Vec<_> = members.iter().enumerate().map(first).collect();
    alternatives.extend(required.is_empty().then(|| literal("}}")));
    Ok(format!(r#""{{" ({})"#, alternatives.join(" | ")))
}

/// The parameters, and the tag that closes the function.
fn xml_arguments(tool: &Tool, is_forced: bool, rules: &mut Rules) -> Result<String, Error> {
    const END: &str = "</function>";
    rules.has_xml = true;
    let members = members(tool, |name| Ok(format!("{} {}", xml_tag(name), xml_value(tool, name, rules)?)))?;
    let unlisted = match is_plain_list(tool) || tool.object()["additionalProperties"] == false {
        true => None,
        false => Some(format!("{} {}", xml_unlisted_tag(tool, rules)?, xml_string(&Value::Null, rules)?)),
    };
    let is_short = members.len() <= MAX_UNORDERED;
    let required = members.partition_point(|member| member.required);
    let (in_order, others) = members.split_at(if is_short && !is_forced { 0 } else { required });
    let mut sequence: Vec<_> = in_order.iter().map(|member| member.sequence.clone()).collect();
    if is_short && !others.is_empty() {
        sequence.push(format!("{}::0x0", in_any_order(others, "", unlisted.as_deref(), END, rules)?));
    } else {
        let others: Vec<_> = others.iter().map(|member| member.sequence.clone()).chain(unlisted).collect();
        sequence.extend((!others.is_empty()).then(|| format!("({})*", others.join(" | "))));
        sequence.push(literal(END));
    }
    Ok(sequence.join(" "))
}

fn xml_tag(name: &str) -> String {
    literal(&format!("<parameter={name}>\n"))
}

/// Opens any parameter but those that the schema lists, which must keep to their own schemas.
fn xml_unlisted_tag(tool: &Tool, rules: &mut Rules) -> Result<String, Error> {
    const ANY_TAG: &str = r"/<parameter=[^<>\n]+>\n/";
    let listed: Vec<_> = properties(tool).map(|(name, _)| xml_tag(name)).collect();
    if listed.is_empty() {
        return Ok(ANY_TAG.into());
    }
    let name = rules.new_name().to_uppercase();
    rules.define(&name, format!("{ANY_TAG} & ~({})", listed.join(" | "))).map(|()| name)
}

/// A value with its closing tag.
fn xml_value(tool: &Tool, name: &str, rules: &mut Rules) -> Result<String, Error> {
    let (schema, mut types) = (tool.parameter(name), tool.types(name));
    let spelling = |choice: &Value| choice.as_str().map_or_else(|| choice.to_string(), String::from);
    let choices: Vec<_> = listed_values(schema).map(spelling).collect();
    if !choices.is_empty() {
        return xml_choice(&choices, rules);
    }
    if types.is_empty() {
        return xml_string(schema, rules);
    }
    if !types.contains(&"string") {
        return xml_json(tool, schema.clone(), &types, rules);
    }
    let Some(strings) = tool.listed_strings(name).filter(|strings| !strings.is_empty()) else {
        return xml_string(schema, rules);
    };
    let string = xml_choice(&strings, rules)?;
    types.retain(|&kind| kind != "string");
    if types.is_empty() {
        return Ok(string);
    }
    let other = xml_json(tool, json!({"type": types, "allOf": [schema]}), &types, rules)?;
    rules.add(format!("{string} | {other}"))
}

/// One lexeme, however many choices it has.
fn xml_choice(choices: &[impl AsRef<str>], rules: &mut Rules) -> Result<String, Error> {
    rules.charge(choices.len())?;
    let closed: Vec<_> = choices.iter().map(|choice| literal(&[choice.as_ref(), XML_CLOSE].concat())).collect();
    let name = rules.new_name().to_uppercase();
    rules.define(&name, closed.join(" | ")).map(|()| name)
}

/// A value of one of `types`, none of which is a string.
fn xml_json(tool: &Tool, schema: Value, types: &[&str], rules: &mut Rules) -> Result<String, Error> {
    // Templates print these as Python does, so models write them so too.
    let mut alternatives = vec![json_value(&standing_alone(schema, &tool.parameters), rules)?];
    alternatives.extend(types.contains(&"boolean").then(|| r#""True" | "False""#.into()));
    alternatives.extend(types.contains(&"null").then(|| r#""None""#.into()));
    rules.add(format!("({}) {}", alternatives.join(" | "), literal(XML_CLOSE)))
}

/// Strings have no quotes here, so only their lengths are enforced.
fn xml_string(schema: &Value, rules: &mut Rules) -> Result<String, Error> {
    let length = |keyword: &str| schema[keyword].as_u64().map(|length| length.min(i32::MAX as u64));
    let least = length("minLength").unwrap_or(0);
    let most = length("maxLength").map_or(String::new(), |most| most.to_string());
    let line_break = if least == 0 { r"\n?" } else { r"\n" };
    rules.add_with("[lazy]", format!(r"/(?s:.){{{least},{most}}}{line_break}<\/parameter>\n/"))
}
