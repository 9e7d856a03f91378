//! Anthropic's Messages.

use std::sync::Arc;

use axum::response::Response;
use pronghorn_chat::{Call, Kind, Message, Role};
use serde_json::{Value, json};

use super::chat::role;
use crate::Service;
use crate::admission::Posted;
use crate::blocks::{Block, Blocks, Change};
use crate::error::{ApiError, Result, Style};
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Reason, Usage};
use crate::reply::{Dialect, unique_id};
use crate::turn::{ToolChoice, Turn, note_unoffered, tool};

/// Some agents start the system prompt with this line. It differs in every request, and would spoil the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub struct Messages {
    /// The message with no content yet.
    head: Value,
    blocks: Blocks,
    started: bool,
}

pub async fn count_tokens(posted: Posted) -> Result<Response> {
    posted.reply(|service, fields| turn(service, fields)?.count_tokens(service, fields)).await
}

/// A request that continues a thread has only its new messages. On this error, Anthropic's clients send them all.
fn refuse_thread(fields: &Fields) -> Result<()> {
    if fields.object("thread")?.raw("previous_message_id").is_none() {
        return Ok(());
    }
    let error = fields.wrong("thread", "the server keeps no threads; send the whole conversation");
    Err(error.with_error_code("thread_unsupported_request"))
}

fn turn(service: &Service, fields: &Fields) -> Result<Turn> {
    refuse_thread(fields)?;
    let mut turn = Turn::new(service, fields)?;
    let mut system = fields.texts("system")?;
    for text in system.iter_mut().filter(|text| text.starts_with(BILLING_LINE)) {
        *text = text.split_once('\n').map_or("", |split| split.1).into();
    }
    system.retain(|text| !text.is_empty());
    turn.conversation.messages.extend(system.into_iter().map(|text| Message::new(Role::System, text)));
    for message in fields.objects("messages")? {
        add_message(service, &message, &mut turn)?;
    }
    for entry in fields.objects("tools")? {
        match entry.raw("type") {
            Some(kind) if kind != "custom" => note_unoffered(&entry)?,
            _ => turn.conversation.tools.push(tool(&entry, "input_schema")?),
        }
    }

    let choice = fields.object("tool_choice")?;
    turn.several_calls = !choice.flag("disable_parallel_tool_use")?;
    turn.choice = match choice.get::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.required("name")?),
        Some(_) => return Err(choice.wrong("type", "expected auto, none, any or tool")),
    };
    let (thinking, output) = (fields.object("thinking")?, fields.object("output_config")?);
    thinking.get::<String>("type")?.inspect(|kind| turn.set_thinking(kind != "disabled"));
    turn.thinking_budget = thinking.get("budget_tokens")?.or(turn.thinking_budget);
    turn.set_effort(output.get("effort")?);
    turn.schema = output.object("format")?.format()?;
    Ok(turn)
}

/// Each tool's result in a message becomes a message of its own, before the rest.
fn add_message(service: &Service, fields: &Fields, turn: &mut Turn) -> Result<()> {
    let mut message = Message::new(role(fields)?, "");
    if let Some(Value::String(text)) = fields.raw("content") {
        message.content = text.clone();
        turn.conversation.messages.push(message);
        return Ok(());
    }
    let (mut own_blocks, earlier) = (Vec::new(), turn.conversation.messages.len());
    for block in fields.objects("content")? {
        match &*block.required::<String>("type")? {
            "thinking" => *message.reasoning.get_or_insert_default() += &block.required::<String>("thinking")?,
            "redacted_thinking" => {}
            "tool_use" => {
                let input = block.raw("input").unwrap_or_default();
                message.calls.push(Call::new(block.required("id")?, block.required("name")?, input));
            }
            "tool_result" => {
                let mut result = Message::new(Role::Tool, "");
                turn.read_content(service, &mut result, &block, "content")?;
                result.answers = block.get("tool_use_id")?;
                turn.conversation.messages.push(result);
            }
            _ => own_blocks.push(block),
        }
    }
    turn.read_blocks(service, &mut message, &own_blocks)?;
    let messages = &mut turn.conversation.messages;
    messages.extend((!own_blocks.is_empty() || messages.len() == earlier).then_some(message));
    Ok(())
}

fn content_block(Block { kind, id, text }: &Block) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Content => json!({"type": "text", "text": text}),
        Kind::Call { name, .. } => {
            let input = Call::new(String::new(), String::new(), &text.as_str().into()).arguments;
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})
        }
    }
}

fn counts(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    })
}

/// The reason, and the stop string.
fn stop(end: Option<&Reason>) -> (Value, Value) {
    match end {
        None => (Value::Null, Value::Null),
        Some(Reason::Ending) => ("end_turn".into(), Value::Null),
        Some(Reason::Calls) => ("tool_use".into(), Value::Null),
        Some(Reason::Length) => ("max_tokens".into(), Value::Null),
        Some(Reason::StopString(text)) => ("stop_sequence".into(), text.as_str().into()),
    }
}

impl Messages {
    fn message(&self, end: Option<&Reason>, usage: &Usage) -> Value {
        let mut message = self.head.clone();
        (message["content"], message["usage"]) = (self.blocks.0.iter().map(content_block).collect(), counts(usage));
        (message["stop_reason"], message["stop_sequence"]) = stop(end);
        message
    }
}

impl Dialect for Messages {
    const SAYS_DONE: bool = false;

    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        ["n", "n_cmpl"].into_iter().try_for_each(|name| fields.refuse(name, &[json!(1)]))?;
        let head = json!({"id": format!("msg_{}", unique_id()), "type": "message", "role": "assistant", "model": service.offer.name});
        Ok((
            Self { head, blocks: Blocks::default(), started: false },
            turn(service, fields)?.plan(service, fields, None)?,
        ))
    }

    fn whole(&mut self, answers: Vec<Piece>, usage: &Usage) -> Value {
        self.blocks.take(&answers[0], |_, _, _| {});
        self.message(answers[0].end.as_ref(), usage)
    }

    fn events(&mut self, piece: Piece, _: Option<&Usage>) -> Vec<Value> {
        let mut events = Vec::new();
        if !std::mem::replace(&mut self.started, true) {
            events.push(json!({"type": "message_start", "message": self.message(None, &piece.usage)}));
        }
        self.blocks.take(&piece, |change, index, block| {
            events.push(match change {
                Change::Opened => {
                    json!({"type": "content_block_start", "index": index, "content_block": content_block(block)})
                }
                Change::Closed => json!({"type": "content_block_stop", "index": index}),
                Change::Grew(text) => {
                    let delta = match block.kind {
                        Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                        Kind::Content => json!({"type": "text_delta", "text": text}),
                        Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                    };
                    json!({"type": "content_block_delta", "index": index, "delta": delta})
                }
            })
        });
        if piece.end.is_some() {
            let (reason, sequence) = stop(piece.end.as_ref());
            let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
            events.push(json!({"type": "message_delta", "delta": delta, "usage": counts(&piece.usage)}));
            events.push(json!({"type": "message_stop"}));
        }
        events
    }

    fn failure(&mut self, error: &ApiError) -> Value {
        error.body(Style::Messages)
    }
}
