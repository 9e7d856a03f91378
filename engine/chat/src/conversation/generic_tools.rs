//! Tools for a template that has none, or has them in a form that is not read here. They are written into plain messages,
//! with calls in the JSON form.

use serde_json::Value;

use super::{Message, Role};
use crate::answer::{CALL, END_CALL};
use crate::template::spaced_json;

const INTRODUCTION: &str = "You can call these functions, each described by a line of JSON:";
const INSTRUCTION: &str =
    "To call one, write its name and its arguments in exactly this form, and wait for the result:";
const EXAMPLE: &str = r#"{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}"#;

/// The strings in `messages` and `tools` are already hidden. No call and no tool's message is left.
pub fn rewrite(messages: Vec<Message>, tools: &[Value]) -> Vec<Message> {
    let mut plain: Vec<Message> = Vec::new();
    let mut after_result = false;
    for mut message in messages {
        for call in std::mem::take(&mut message.calls) {
            let name = Value::from(call.name);
            let arguments = spaced_json(&call.arguments);
            let text = format!("{CALL}\n{{\"name\": {name}, \"arguments\": {arguments}}}\n{END_CALL}");
            append(&mut message.content, "\n", &text);
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        // Many templates insist that the user and the assistant take turns.
        match plain.last_mut().filter(|_| after_result && message.role == Role::User) {
            Some(results) => append(&mut results.content, "\n", &message.content),
            None => plain.push(message),
        }
        after_result = is_result;
    }

    if !tools.is_empty() {
        if plain.first().is_none_or(|first| first.role != Role::System) {
            plain.insert(0, Message::new(Role::System, ""));
        }
        let lines: Vec<_> = tools.iter().map(|tool| spaced_json(&tool["function"])).collect();
        let offer = format!("{INTRODUCTION}\n{}\n\n{INSTRUCTION}\n{CALL}\n{EXAMPLE}\n{END_CALL}", lines.join("\n"));
        append(&mut plain[0].content, "\n\n", &offer);
    }
    plain
}

fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() {
        *text += separator;
    }
    *text += more;
}
