//! OpenAI's chat completions.

use std::sync::Arc;

use axum::response::Response;
use pronghorn_chat::{Call, Kind, Message, Role};
use serde_json::{Value, json};

use super::tokens::{top_count, with_logprobs};
use crate::Service;
use crate::admission::Posted;
use crate::error::{Result, require};
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Usage};
use crate::reply::{Dialect, Envelope, unique_id};
use crate::turn::{ToolChoice, Turn, tool};

pub struct ChatCompletion {
    service: Arc<Service>,
    envelope: Envelope,
    logprobs: bool,
    /// Whether they are those after sampling.
    are_final: bool,
    /// For each answer whose role has been sent, how many of its calls have been announced.
    announced: Vec<Option<usize>>,
}

pub async fn apply_template(posted: Posted) -> Result<Response> {
    posted.reply(|service, fields| Ok(json!({"prompt": turn(service, fields)?.prompt(service, fields)?.text}))).await
}

pub async fn count_tokens(posted: Posted) -> Result<Response> {
    posted.reply(|service, fields| turn(service, fields)?.count_tokens(service, fields)).await
}

fn turn(service: &Service, fields: &Fields) -> Result<Turn> {
    fields.refuse("functions", &[])?;
    let mut turn = Turn::new(service, fields)?;
    fields.objects("messages")?.iter().try_for_each(|message| add_message(service, message, &mut turn))?;
    let function = |entry: &Fields| {
        entry.refuse("type", &[json!("function")]).and_then(|()| tool(&entry.object("function")?, "parameters"))
    };
    turn.conversation.tools = fields.objects("tools")?.iter().map(function).collect::<Result<_>>()?;
    turn.choice = ToolChoice::read(fields)?;
    turn.set_effort(fields.get("reasoning_effort")?);

    let (prompts, continues) = (fields.get::<bool>("add_generation_prompt")?, fields.get("continue_final_message")?);
    let agree = (prompts, continues) != (Some(true), Some(true));
    require(agree, "add_generation_prompt and continue_final_message cannot both be true")?;
    turn.conversation.omits_generation_prompt = prompts == Some(false);
    turn.conversation.closed = continues.map_or(turn.conversation.closed, |continues| !continues);
    Ok(turn)
}

pub fn role(fields: &Fields) -> Result<Role> {
    match &*fields.required::<String>("role")? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" => Ok(Role::Tool),
        _ => Err(fields.wrong("role", "expected system, developer, user, assistant or tool")),
    }
}

fn add_message(service: &Service, fields: &Fields, turn: &mut Turn) -> Result<()> {
    let mut message = Message::new(role(fields)?, "");
    turn.read_content(service, &mut message, fields, "content")?;
    (message.reasoning, message.answers) = (fields.get("reasoning_content")?, fields.get("tool_call_id")?);
    for call in fields.objects("tool_calls")? {
        let (id, function) = (call.get("id")?.unwrap_or_default(), call.object("function")?);
        message.calls.push(Call::new(id, function.required("name")?, function.raw("arguments").unwrap_or_default()));
    }
    turn.conversation.messages.push(message);
    Ok(())
}

impl ChatCompletion {
    /// A stream of several answers opens with each one's role. OpenAI's clients need those chunks in the order of their
    /// indices, and count a later answer's first log-probabilities twice if they come with its role.
    fn announce_answers(&mut self) -> Vec<Value> {
        let is_due = self.announced.len() > 1 && self.announced[0].is_none();
        let indices = 0..if is_due { self.announced.len() } else { 0 };
        let announce = |index| {
            let choice = self.choice(&Piece { index, ..Piece::default() }, "delta");
            self.envelope.wrap(vec![choice], None)
        };
        indices.map(announce).collect()
    }

    fn choice(&mut self, piece: &Piece, key: &str) -> Value {
        let (tokenizer, announced) = (&self.service.offer.tokenizer, &mut self.announced[piece.index]);
        let no_content = if key == "delta" { Value::Null } else { "".into() };
        let mut message =
            if announced.is_none() { json!({"role": "assistant", "content": no_content}) } else { json!({}) };
        for (name, kind) in [("content", Kind::Content), ("reasoning_content", Kind::Reasoning)] {
            if let Some(text) = Some(piece.parts.text(&kind)).filter(|text| !text.is_empty()) {
                message[name] = text.into();
            }
        }
        let (announced, mut calls) = (announced.get_or_insert(0), Vec::new());
        for (kind, arguments) in &piece.parts.0 {
            let Kind::Call { index, name } = kind else { continue };
            calls.push(if std::mem::replace(announced, index + 1) > *index {
                json!({"index": index, "function": {"arguments": arguments}})
            } else {
                let function = json!({"name": name, "arguments": arguments});
                json!({"index": index, "id": format!("call_{}", unique_id()), "type": "function", "function": function})
            });
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let draws = piece.draws.iter().filter(|draw| !tokenizer.endings().contains(&draw.token));
        let logprobs = self.logprobs.then(
            || json!({"content": draws.map(|draw| with_logprobs(tokenizer, draw, self.are_final)).collect::<Value>()}),
        );
        json!({"index": piece.index, key: message, "logprobs": logprobs, "finish_reason": piece.finish_reason()})
    }
}

impl Dialect for ChatCompletion {
    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        let top = top_count(fields, "top_logprobs")?.unwrap_or(0);
        let logprobs = fields.flag("logprobs")?;
        require(logprobs || top == 0, "top_logprobs: logprobs must be true")?;
        let plan = turn(service, fields)?.plan(service, fields, logprobs.then_some(top))?;
        let are_final = plan.pattern.sampler.filters.reports_final_odds;
        let object = if plan.stream { "chat.completion.chunk" } else { "chat.completion" };
        let envelope = Envelope::new(service, fields, "chatcmpl", object)?;
        Ok((
            Self { service: service.clone(), envelope, logprobs, are_final, announced: vec![None; plan.answers()] },
            plan,
        ))
    }

    fn whole(&mut self, answers: Vec<Piece>, usage: &Usage) -> Value {
        let choices = answers.iter().map(|answer| self.choice(answer, "message")).collect();
        self.envelope.wrap(choices, Some(usage))
    }

    fn events(&mut self, piece: Piece, usage: Option<&Usage>) -> Vec<Value> {
        let mut events = self.announce_answers();
        let choice = self.choice(&piece, "delta");
        events.extend(self.envelope.events(choice, &piece, usage));
        events
    }
}
