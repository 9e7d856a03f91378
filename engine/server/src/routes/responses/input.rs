//! Reads a request of the Responses dialect: its items, those that it refers to, and its tools.

use std::collections::HashMap;
use std::sync::Arc;

use pronghorn_chat::{Call, Message, Role, Tool};
use serde_json::{Map, Value, json};

use super::store::Item;
use crate::Service;
use crate::admission::{check_text, max_body_bytes, parse};
use crate::error::{Result, require};
use crate::fields::Fields;
use crate::routes::chat::role;
use crate::turn::{ToolChoice, Turn, called_name, note_unoffered, tool};

/// The one parameter of a custom tool, which the model sees as a function.
pub const CUSTOM_INPUT: &str = "input";

const WITH_REFERENCES: &str = "input: with the items that it refers to, it";

pub struct Input {
    pub turn: Turn,
    /// By the name that the model calls.
    pub targets: HashMap<String, Target>,
    /// Every item so far.
    pub history: Vec<Arc<Item>>,
}

/// A tool as its client knows it.
pub struct Target {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

pub fn read(service: &Service, fields: &Fields) -> Result<Input> {
    fields.refuse("conversation", &[])?;
    ["n", "n_cmpl"].into_iter().try_for_each(|name| fields.refuse(name, &[json!(1)]))?;
    fields.refuse("background", &[json!(false)])?;
    if wants_logprobs(fields) {
        fields.log.note("not supported, and ignored: log-probabilities");
    }
    let (origins, history): (Vec<_>, Vec<_>) = history(service, fields)?.into_iter().unzip();
    let mut input = Input { turn: Turn::new(service, fields)?, targets: HashMap::new(), history };
    fields.objects("tools")?.iter().try_for_each(|entry| input.add_tool(entry, None))?;

    let instructions = fields.get::<String>("instructions")?;
    input.turn.conversation.messages.extend(instructions.map(|text| Message::new(Role::System, text)));
    let items = parse_items(service, &input.history)?;
    for (origin, item) in origins.into_iter().zip(items["input"].as_array().into_iter().flatten()) {
        let name = origin.map_or("previous_response_id".into(), |index| format!("input[{index}]"));
        input.add_item(service, &fields.inner(&name, item)?)?;
    }

    input.turn.choice = ToolChoice::read(fields)?;
    input.turn.set_effort(fields.object("reasoning")?.get("effort")?);
    input.turn.schema = fields.object("text")?.object("format")?.format()?;
    Ok(input)
}

fn wants_logprobs(fields: &Fields) -> bool {
    let mut included = fields.raw("include").and_then(Value::as_array).into_iter().flatten();
    included.any(|name| name == "message.output_text.logprobs") || fields.refuse("top_logprobs", &[json!(0)]).is_err()
}

/// How much stored text reading the request will add to its own.
pub fn stored_bytes(service: &Service, fields: &Fields) -> usize {
    let references = fields.raw("input").and_then(Value::as_array).into_iter().flatten().filter_map(reference);
    let ids = references.chain(fields.raw("previous_response_id").and_then(Value::as_str));
    ids.filter_map(|id| service.store.get(id)).map(|list| list.text_bytes).sum()
}

/// The id that an item stands for. Its type may be left out.
fn reference(item: &Value) -> Option<&str> {
    let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
    item["id"].as_str().filter(|_| is_reference)
}

fn check_size(service: &Service, bytes: usize) -> Result<()> {
    let max_bytes = max_body_bytes(service);
    require(bytes <= max_bytes, format_args!("{WITH_REFERENCES} is over {} MiB", max_bytes >> 20))
}

/// Each item has the index in `input` that it comes from, unless it is of the previous response.
fn history(service: &Service, fields: &Fields) -> Result<Vec<(Option<usize>, Arc<Item>)>> {
    check_size(service, stored_bytes(service, fields))?;
    let mut items = Vec::new();
    if let Some(id) = fields.get::<String>("previous_response_id")?.filter(|id| !id.is_empty()) {
        let gone = "that response is not stored, or no longer; send the whole conversation as input";
        let previous = service.store.get(&id).ok_or_else(|| fields.wrong("previous_response_id", gone))?;
        items.extend(previous.items.iter().map(|item| (None, item.clone())));
    }
    match fields.raw("input") {
        None => {}
        Some(Value::String(text)) => items.push((Some(0), Item::new(&json!({"role": "user", "content": text})))),
        Some(Value::Array(given)) => {
            for (index, item) in given.iter().enumerate() {
                let meant = match reference(item).map(|id| service.store.get(id)) {
                    Some(Some(stored)) => stored.items.to_vec(),
                    Some(None) => vec![Item::new(&json!({"type": "item_reference"}))],
                    None => vec![Item::new(item)],
                };
                items.extend(meant.into_iter().map(|item| (Some(index), item)));
            }
        }
        Some(_) => return Err(fields.wrong("input", "expected text or a list of items")),
    }
    Ok(items)
}

/// Returns a request whose `input` they are. It is held to the limits of a body.
fn parse_items(service: &Service, history: &[Arc<Item>]) -> Result<Map<String, Value>> {
    let mut json = br#"{"input":["#.to_vec();
    for (index, item) in history.iter().enumerate() {
        json.extend((index > 0).then_some(b','));
        json.extend_from_slice(item.json.as_bytes());
    }
    json.extend_from_slice(b"]}");
    let size = json.len();
    check_size(service, size)?;
    let items = parse(json)?.values;
    check_text(WITH_REFERENCES, size, &items).map(|()| items)
}

impl Input {
    fn add_tool(&mut self, entry: &Fields, namespace: Option<&Fields>) -> Result<()> {
        let kind = entry.get::<String>("type")?.unwrap_or("function".into());
        let mut offered = match &*kind {
            "function" => tool(entry, "parameters")?,
            "custom" => custom_tool(entry)?,
            "namespace" if namespace.is_none() => {
                return entry.objects("tools")?.iter().try_for_each(|inner| self.add_tool(inner, Some(entry)));
            }
            _ => return note_unoffered(entry),
        };
        let mut target = Target { namespace: None, name: offered.name.clone(), is_custom: kind == "custom" };
        if let Some(namespace) = namespace {
            let group = tool(namespace, "parameters")?;
            offered.name = format!("{}.{}", group.name, offered.name);
            // The namespace's own description is told once, with its first tool.
            let first = namespace.raw("tools").is_some_and(|tools| entry.is(&tools[0]));
            if let Some(about) = group.description.filter(|_| first) {
                offered.description = Some(format!("{about}\n\n{}", offered.description.unwrap_or_default()));
            }
            target.namespace = Some(group.name);
        }
        if self.targets.insert(offered.name.clone(), target).is_some() {
            self.turn.conversation.tools.retain(|earlier| earlier.name != offered.name);
        }
        self.turn.conversation.tools.push(offered);
        Ok(())
    }

    /// The assistant's items in a row are one message.
    fn add_item(&mut self, service: &Service, item: &Fields) -> Result<()> {
        let kind = item.get::<String>("type")?.unwrap_or("message".into());
        if matches!(&*kind, "additional_tools" | "tool_search_output") {
            return item.objects("tools")?.iter().try_for_each(|entry| self.add_tool(entry, None));
        }
        let role = match &*kind {
            "message" => role(item)?,
            "reasoning" | "function_call" | "custom_tool_call" => Role::Assistant,
            "function_call_output" | "custom_tool_call_output" => Role::Tool,
            // As the user's, a note cannot be taken for the start of an answer, or for a way to write one.
            _ => Role::User,
        };
        let turn = &mut self.turn;
        let earlier = turn.conversation.messages.pop_if(|last| role == Role::Assistant && last.role == role);
        let mut message = earlier.unwrap_or_else(|| Message::new(role, ""));
        let call = |arguments: &Value| -> Result<Call> {
            Ok(Call::new(item.required("call_id")?, called_name(item)?, arguments))
        };
        match &*kind {
            "message" => turn.read_content(service, &mut message, item, "content")?,
            "reasoning" => {
                let whole = item.texts("content")?;
                let texts = if whole.is_empty() { item.texts("summary")? } else { whole };
                *message.reasoning.get_or_insert_default() += &texts.join("\n");
            }
            "function_call" => message.calls.push(call(item.raw("arguments").unwrap_or_default())?),
            "custom_tool_call" => message.calls.push(call(&json!({CUSTOM_INPUT: item.required::<String>("input")?}))?),
            _ if role == Role::Tool => {
                turn.read_content(service, &mut message, item, "output")?;
                message.answers = item.get("call_id")?;
            }
            _ => message.content = item.as_text()?,
        }
        turn.conversation.messages.push(message);
        Ok(())
    }
}

/// A custom tool takes free text. Its grammar, if it has one, is shown to the model and not enforced.
fn custom_tool(entry: &Fields) -> Result<Tool> {
    let format = entry.object("format")?;
    let mut about = "The tool's whole input, as raw text.".to_owned();
    if let Some(definition) = format.get::<String>("definition")? {
        let syntax = format.get::<String>("syntax")?.unwrap_or_default();
        about += &format!(" It must match this {syntax} grammar:\n{definition}");
    }
    let properties = json!({CUSTOM_INPUT: {"type": "string", "description": about}});
    let mut offered = tool(entry, "parameters")?;
    offered.parameters = json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT]});
    Ok(offered)
}
