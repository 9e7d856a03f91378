//! OpenAI's Responses, with no state kept between requests.

use std::sync::Arc;

use pronghorn_chat::{Call, Kind, Message, Role};
use serde_json::{Value, json};

use super::chat::role;
use crate::Service;
use crate::blocks::{Block, Blocks, Change};
use crate::error::{ApiError, Result, Style};
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Reason, Usage};
use crate::reply::{Dialect, unique_id, unix_time};
use crate::turn::{ToolChoice, Turn, tool};

pub struct Responses {
    /// The response with no output yet.
    head: Value,
    blocks: Blocks,
    events_sent: usize,
}

fn turn(service: &Service, fields: &Fields) -> Result<Turn> {
    ["previous_response_id", "conversation"].into_iter().try_for_each(|name| fields.refuse(name, &[]))?;
    ["n", "n_cmpl"].into_iter().try_for_each(|name| fields.refuse(name, &[json!(1)]))?;
    fields.refuse("background", &[json!(false)])?;
    let mut turn = Turn::new(service, fields)?;
    let messages = &mut turn.conversation.messages;
    messages.extend(fields.get::<String>("instructions")?.map(|text| Message::new(Role::System, text)));
    match fields.raw("input") {
        Some(Value::String(text)) => messages.push(Message::new(Role::User, text)),
        _ => fields.objects("input")?.iter().try_for_each(|item| add_item(item, messages))?,
    }
    // Agents offer tools of other types, such as web search, unasked.
    for entry in fields.objects("tools")?.iter().filter(|entry| entry.raw("type").is_none_or(|kind| kind == "function"))
    {
        turn.conversation.tools.push(tool(entry, "parameters")?);
    }
    turn.choice = ToolChoice::read(fields)?;
    turn.set_effort(fields.object("reasoning")?.get("effort")?);
    turn.schema = fields.object("text")?.object("format")?.format()?;
    Ok(turn)
}

/// The assistant's items in a row are one message.
fn add_item(item: &Fields, messages: &mut Vec<Message>) -> Result<()> {
    let kind = item.get::<String>("type")?.unwrap_or("message".into());
    let role = match &*kind {
        "message" => role(item)?,
        "reasoning" | "function_call" => Role::Assistant,
        "function_call_output" => Role::Tool,
        "web_search_call" => return Ok(()),
        other => return Err(item.wrong("type", format!("{other} is not supported"))),
    };
    let earlier = messages.pop_if(|last| role == Role::Assistant && last.role == role);
    let mut message = earlier.unwrap_or_else(|| Message::new(role, ""));
    match &*kind {
        "message" => message.content += &item.texts("content")?.join("\n"),
        "reasoning" => {
            let whole = item.texts("content")?;
            let texts = if whole.is_empty() { item.texts("summary")? } else { whole };
            *message.reasoning.get_or_insert_default() += &texts.join("\n");
        }
        "function_call" => {
            let arguments = item.raw("arguments").unwrap_or_default();
            message.calls.push(Call::new(item.required("call_id")?, item.required("name")?, arguments));
        }
        _ => (message.content, message.answers) = (item.texts("output")?.join("\n"), item.get("call_id")?),
    }
    messages.push(message);
    Ok(())
}

fn content_part(block: &Block) -> Value {
    match block.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": block.text}),
        _ => json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}),
    }
}

fn item_id(Block { kind, id, .. }: &Block) -> String {
    match kind {
        Kind::Reasoning => format!("rs_{id}"),
        Kind::Content => format!("msg_{id}"),
        Kind::Call { .. } => format!("fc_{id}"),
    }
}

fn output_item(block: &Block, status: &str) -> Value {
    let content: Value = (!block.text.is_empty()).then(|| content_part(block)).into_iter().collect();
    let mut item = match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Content => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call { name, .. } => {
            json!({"type": "function_call", "call_id": format!("call_{}", block.id), "name": name, "arguments": block.text})
        }
    };
    (item["id"], item["status"]) = (item_id(block).into(), status.into());
    item
}

/// The events of one change to an item, each as its type's end and its own fields.
fn item_events(change: Change, block: &Block, status: &str) -> Vec<(String, Value)> {
    let (stream, whole) = match &block.kind {
        Kind::Reasoning => ("reasoning_text", json!({"text": block.text})),
        Kind::Content => ("output_text", json!({"text": block.text, "logprobs": []})),
        Kind::Call { name, .. } => ("function_call_arguments", json!({"name": name, "arguments": block.text})),
    };
    let part = |step| {
        (stream != "function_call_arguments")
            .then(|| (format!("content_part.{step}"), json!({"part": content_part(block)})))
    };
    let item = |step, status| Some((format!("output_item.{step}"), json!({"item": output_item(block, status)})));
    let events = match change {
        Change::Opened => vec![item("added", "in_progress"), part("added")],
        Change::Grew(text) => vec![Some((format!("{stream}.delta"), json!({"delta": text, "logprobs": []})))],
        Change::Closed => vec![Some((format!("{stream}.done"), whole)), part("done"), item("done", status)],
    };
    events.into_iter().flatten().collect()
}

fn status(piece: &Piece) -> &'static str {
    if piece.end == Some(Reason::Length) { "incomplete" } else { "completed" }
}

impl Responses {
    fn finished(&self, last: &Piece) -> Value {
        let (mut response, usage) = (self.head.clone(), &last.usage);
        let status_of = |index| if index + 1 == self.blocks.0.len() { status(last) } else { "completed" };
        response["output"] =
            self.blocks.0.iter().enumerate().map(|(index, block)| output_item(block, status_of(index))).collect();
        response["status"] = status(last).into();
        response["incomplete_details"] =
            (last.end == Some(Reason::Length)).then(|| json!({"reason": "max_output_tokens"})).into();
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        });
        response
    }

    fn numbered(&mut self, kind: &str, mut event: Value) -> Value {
        (event["type"], event["sequence_number"]) = (format!("response.{kind}").into(), self.events_sent.into());
        self.events_sent += 1;
        event
    }
}

impl Dialect for Responses {
    const SAYS_DONE: bool = false;

    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        let turn = turn(service, fields)?;
        let head = json!({
            "id": format!("resp_{}", unique_id()),
            "object": "response",
            "created_at": unix_time(),
            "model": service.offer.name,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": turn.several_calls,
            "tool_choice": fields.raw("tool_choice").unwrap_or(&"auto".into()),
            "tools": fields.raw("tools").unwrap_or(&json!([])),
        });
        Ok((Self { head, blocks: Blocks::default(), events_sent: 0 }, turn.plan(service, fields, None)?))
    }

    fn whole(&mut self, answers: Vec<Piece>, _: &Usage) -> Value {
        self.blocks.take(&answers[0], |_, _, _| {});
        self.finished(&answers[0])
    }

    fn events(&mut self, piece: Piece, _: Option<&Usage>) -> Vec<Value> {
        let mut events = Vec::new();
        if self.events_sent == 0 {
            events.extend(["created", "in_progress"].map(|kind| (kind.into(), json!({"response": self.head}))));
        }
        self.blocks.take(&piece, |change, index, block| {
            let is_last = piece.parts.0.last().is_none_or(|part| part.0 == block.kind);
            for (kind, mut event) in item_events(change, block, if is_last { status(&piece) } else { "completed" }) {
                (event["item_id"], event["output_index"], event["content_index"]) =
                    (item_id(block).into(), index.into(), 0.into());
                events.push((kind, event));
            }
        });
        events.extend(piece.end.is_some().then(|| (status(&piece).into(), json!({"response": self.finished(&piece)}))));
        events.into_iter().map(|(kind, event): (String, _)| self.numbered(&kind, event)).collect()
    }

    fn failure(&mut self, error: &ApiError) -> Value {
        let mut response = self.head.clone();
        (response["status"], response["error"]) = ("failed".into(), error.body(Style::Responses)["error"].take());
        self.numbered("failed", json!({"response": response}))
    }
}
