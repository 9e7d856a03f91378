//! OpenAI's Responses.

mod input;
mod store;

use std::collections::HashMap;
use std::sync::Arc;

use axum::response::Response;
use pronghorn_chat::{Call, Kind};
use serde_json::{Value, json};

use crate::Service;
use crate::admission::{Posted, footprint};
use crate::blocks::{Block, Blocks, Change};
use crate::error::{ApiError, Result, Style};
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Reason, Usage};
use crate::reply::{Dialect, unique_id, unix_time};
pub use input::stored_bytes;
use input::{CUSTOM_INPUT, Input, Target};
use store::Item;
pub use store::Store;

type Targets = HashMap<String, Target>;

pub struct Responses {
    service: Arc<Service>,
    /// The response with no output yet.
    head: Value,
    targets: Targets,
    /// The input's items, if the response is to be stored.
    history: Option<Vec<Arc<Item>>>,
    blocks: Blocks,
    events_sent: usize,
    timings_per_token: bool,
}

pub async fn count_tokens(posted: Posted) -> Result<Response> {
    let count = posted.reply(|service, fields| {
        let mut count = input::read(service, fields)?.turn.count_tokens(service, fields)?;
        count["object"] = "response.input_tokens".into();
        Ok(count)
    });
    count.await
}

/// None unless the block is a call to a custom tool.
fn custom_input(block: &Block, targets: &Targets) -> Option<Value> {
    let Kind::Call { name, .. } = &block.kind else { return None };
    targets.get(name).filter(|target| target.is_custom)?;
    let mut arguments = Call::new(String::new(), String::new(), &block.text.as_str().into()).arguments;
    Some(arguments.remove(CUSTOM_INPUT).filter(Value::is_string).unwrap_or(block.text.as_str().into()))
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

fn output_item(block: &Block, targets: &Targets, status: &str) -> Value {
    let content: Value = (!block.text.is_empty()).then(|| content_part(block)).into_iter().collect();
    let mut item = match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Content => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call { name, .. } => {
            let mut call = match custom_input(block, targets) {
                Some(input) => json!({"type": "custom_tool_call", "input": input}),
                None => json!({"type": "function_call", "arguments": block.text}),
            };
            let target = targets.get(name);
            call["call_id"] = format!("call_{}", block.id).into();
            call["name"] = target.map_or(name, |target| &target.name).as_str().into();
            if let Some(namespace) = target.and_then(|target| target.namespace.as_deref()) {
                call["namespace"] = namespace.into();
            }
            call
        }
    };
    (item["id"], item["status"]) = (item_id(block).into(), status.into());
    item
}

/// The events of one change to an item, each as its type's end and its own fields.
fn item_events(change: Change, block: &Block, targets: &Targets, status: &str) -> Vec<(String, Value)> {
    let (stream, target) = match &block.kind {
        Kind::Reasoning => ("reasoning_text", None),
        Kind::Content => ("output_text", None),
        Kind::Call { name, .. } => ("function_call_arguments", targets.get(name)),
    };
    let is_call = matches!(block.kind, Kind::Call { .. });
    let part = |step| (!is_call).then(|| (format!("content_part.{step}"), json!({"part": content_part(block)})));
    let item =
        |step, status| Some((format!("output_item.{step}"), json!({"item": output_item(block, targets, status)})));
    let event = |kind: &str, fields| Some((kind.to_owned(), fields));
    let events = match change {
        Change::Opened => vec![item("added", "in_progress"), part("added")],
        // A custom tool's input is known only once the arguments around it are whole.
        Change::Grew(_) if target.is_some_and(|target| target.is_custom) => Vec::new(),
        Change::Grew(text) => vec![event(&format!("{stream}.delta"), json!({"delta": text, "logprobs": []}))],
        Change::Closed => match custom_input(block, targets) {
            Some(input) => vec![
                event("custom_tool_call_input.delta", json!({"delta": input})),
                event("custom_tool_call_input.done", json!({"input": input})),
                item("done", status),
            ],
            None => {
                let whole = match &block.kind {
                    Kind::Reasoning => json!({"text": block.text}),
                    Kind::Content => json!({"text": block.text, "logprobs": []}),
                    Kind::Call { name, .. } => {
                        json!({"name": target.map_or(name, |target| &target.name), "arguments": block.text})
                    }
                };
                vec![event(&format!("{stream}.done"), whole), part("done"), item("done", status)]
            }
        },
    };
    events.into_iter().flatten().collect()
}

fn status(piece: &Piece) -> &'static str {
    if piece.end == Some(Reason::Length) { "incomplete" } else { "completed" }
}

impl Responses {
    /// Also stores it, before its client can refer to it.
    fn finished(&self, last: &Piece) -> Value {
        let (mut response, usage) = (self.head.clone(), &last.usage);
        let status_of = |index| if index + 1 == self.blocks.0.len() { status(last) } else { "completed" };
        response["output"] = self
            .blocks
            .0
            .iter()
            .enumerate()
            .map(|(index, block)| output_item(block, &self.targets, status_of(index)))
            .collect();
        response["status"] = status(last).into();
        response["incomplete_details"] =
            (last.end == Some(Reason::Length)).then(|| json!({"reason": "max_output_tokens"})).into();
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        });
        self.history.as_ref().inspect(|history| self.service.store.keep(&response, history));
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
        let Input { turn, targets, history } = input::read(service, fields)?;
        let history = fields.get("store")?.unwrap_or(true).then_some(history);
        let head = json!({
            "id": format!("resp_{}", unique_id()),
            "object": "response",
            "created_at": unix_time(),
            "model": service.offer.name,
            "status": "in_progress",
            "output": [],
            "store": history.is_some(),
            "previous_response_id": fields.raw("previous_response_id"),
            "text": fields.raw("text").unwrap_or(&json!({"format": {"type": "text"}})),
            "parallel_tool_calls": turn.several_calls,
            "tool_choice": fields.raw("tool_choice").unwrap_or(&"auto".into()),
            "tools": fields.raw("tools").unwrap_or(&json!([])),
        });
        let mut plan = turn.plan(service, fields, None)?;
        plan.kept_bytes += footprint(&head) + history.iter().flatten().map(|item| item.memory_bytes()).sum::<usize>();
        let (service, timings_per_token) = (service.clone(), fields.flag("timings_per_token")?);
        Ok((
            Self { service, head, targets, history, blocks: Blocks::default(), events_sent: 0, timings_per_token },
            plan,
        ))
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
        if piece.is_progress {
            events.push(("in_progress".into(), json!({"response": self.head})));
        }
        self.blocks.take(&piece, |change, index, block| {
            let is_last = piece.parts.0.last().is_none_or(|part| part.0 == block.kind);
            for (kind, mut event) in
                item_events(change, block, &self.targets, if is_last { status(&piece) } else { "completed" })
            {
                (event["item_id"], event["output_index"], event["content_index"]) =
                    (item_id(block).into(), index.into(), 0.into());
                events.push((kind, event));
            }
        });
        events.extend(piece.end.is_some().then(|| (status(&piece).into(), json!({"response": self.finished(&piece)}))));
        if let Some((_, last)) = events.last_mut() {
            piece.add_reports(last, self.timings_per_token || piece.end.is_some());
        }
        events.into_iter().map(|(kind, event): (String, _)| self.numbered(&kind, event)).collect()
    }

    fn failure(&mut self, error: &ApiError) -> Value {
        let mut response = self.head.clone();
        (response["status"], response["error"]) = ("failed".into(), error.body(Style::Responses)["error"].take());
        self.numbered("failed", json!({"response": response}))
    }
}
