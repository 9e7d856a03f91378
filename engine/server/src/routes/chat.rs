//! OpenAI's chat completions.

use std::sync::Arc;

use axum::Json;
use pronghorn_chat::{Conversation, Message, Prompt, Role, Thinking};
use serde_json::{Map, Value, json};

use super::tokens::{top_count, with_logprobs};
use crate::Service;
use crate::error::{ApiError, Result, require};
use crate::fields::{Fields, Posted};
use crate::generation::{Piece, Plan, Usage};
use crate::reply::{Dialect, Envelope};

/// A snapshot costs about as much as computing this many tokens.
const SHORTEST_SAVING: usize = 32;

pub struct ChatCompletion {
    service: Arc<Service>,
    envelope: Envelope,
    logprobs: bool,
    /// For each answer, whether its role has been sent.
    begun: Vec<bool>,
}

pub async fn apply_template(posted: Posted) -> Result<Json<Value>> {
    posted.read(|service, fields| Ok(Json(json!({"prompt": prompt(service, &fields)?.text})))).await
}

fn prompt(service: &Service, fields: &Fields) -> Result<Prompt> {
    if fields.raw("tool_choice").is_none_or(|choice| choice != "none") {
        ["tools", "functions"].into_iter().try_for_each(|name| fields.refuse(name, &[]))?;
        fields.refuse("tool_choice", &[json!("auto")])?;
    }
    let messages: Vec<Value> = fields.required("messages")?;
    require(!messages.is_empty(), "messages: the list is empty")?;
    let messages = messages
        .into_iter()
        .enumerate()
        .map(|(index, value)| message(&Fields::of(format!("messages[{index}]"), value)?));
    let mut conversation = Conversation::default();
    conversation.messages = messages.collect::<Result<_>>()?;
    conversation.variables = service.offer.template_variables.clone();
    match fields.get::<String>("reasoning_effort")? {
        Some(effort) if effort == "none" => drop(conversation.variables.insert("enable_thinking".into(), false.into())),
        effort => conversation.variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into()))),
    }
    conversation.variables.extend(fields.get::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
    let no_template = || ApiError::invalid("the model has no chat template; start the server with --chat-template");
    service
        .offer
        .chat
        .as_ref()
        .ok_or_else(no_template)?
        .prompt(&service.offer.tokenizer, &conversation)
        .map_err(ApiError::invalid)
}

fn message(fields: &Fields) -> Result<Message> {
    let role = match &*fields.required::<String>("role")? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(fields.wrong("role", "expected system, developer, user, assistant or tool")),
    };
    fields.refuse("tool_calls", &[])?;
    let content = match fields.raw("content") {
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
            texts
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| fields.wrong("content", "only parts of type text are supported"))?
                .join("\n")
        }
        _ => fields.get("content")?.unwrap_or_default(),
    };
    let mut message = Message::new(role, content);
    message.reasoning = fields.get("reasoning_content")?;
    Ok(message)
}

/// Later prompts part from this one after its system message, at an edit of its last message, or at its answer.
fn checkpoints(boundaries: &[usize]) -> Vec<usize> {
    let mut kept: Vec<usize> = Vec::new();
    for &length in boundaries.iter().take(1).chain(&boundaries[boundaries.len().saturating_sub(2)..]) {
        if length >= kept.last().unwrap_or(&0) + SHORTEST_SAVING {
            kept.push(length);
        }
    }
    kept
}

impl ChatCompletion {
    fn choice(&mut self, piece: Piece, key: &str) -> Value {
        let tokenizer = &self.service.offer.tokenizer;
        let (mut message, first) = (json!({}), !std::mem::replace(&mut self.begun[piece.index], true));
        if first {
            message["role"] = "assistant".into();
        }
        if first || !piece.text.content.is_empty() {
            message["content"] = piece.text.content.as_str().into();
        }
        if !piece.text.reasoning.is_empty() {
            message["reasoning_content"] = piece.text.reasoning.as_str().into();
        }
        let draws = piece.draws.iter().filter(|draw| !tokenizer.endings().contains(&draw.token));
        let logprobs = self
            .logprobs
            .then(|| json!({"content": draws.map(|draw| with_logprobs(tokenizer, draw)).collect::<Value>()}));
        json!({"index": piece.index, key: message, "logprobs": logprobs, "finish_reason": piece.finish_reason()})
    }
}

impl Dialect for ChatCompletion {
    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        let Prompt { text, tokens, boundaries, .. } = prompt(service, fields)?;
        let top = top_count(fields, "top_logprobs")?.unwrap_or(0);
        let logprobs = fields.flag("logprobs")?;
        require(logprobs || top == 0, "top_logprobs: logprobs must be true")?;
        let mut plan =
            Plan::new(service, fields, vec![(tokens, checkpoints(&boundaries))], logprobs.then_some(top), false)?;
        if service.offer.parts_thinking {
            plan.thinking = Thinking::after(&text);
        }
        let object = if plan.stream { "chat.completion.chunk" } else { "chat.completion" };
        let envelope = Envelope::new(service, fields, "chatcmpl", object)?;
        Ok((Self { service: service.clone(), envelope, logprobs, begun: vec![false; plan.answers()] }, plan))
    }

    fn whole(&mut self, answers: Vec<Piece>, usage: &Usage) -> Value {
        let choices = answers.into_iter().map(|answer| self.choice(answer, "message")).collect();
        self.envelope.wrap(choices, Some(usage))
    }

    fn events(&mut self, piece: Piece, usage: Option<&Usage>) -> Vec<Value> {
        let choice = self.choice(piece, "delta");
        self.envelope.events(choice, usage)
    }
}
