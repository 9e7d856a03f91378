//! A request for the assistant's next turn, whichever dialect it came in.

use std::collections::HashSet;
use std::sync::Arc;

use pronghorn_chat::{AnswerParser, CALL, CallForm, CallShape, Chat, Conversation, Place, Prompt, Tool};
use pronghorn_runtime::Refusal;
use serde_json::{Map, Value, json};

use crate::Service;
use crate::admission::footprint;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::generation::Plan;
use crate::images::{ImageReader, PromptImage};

/// A snapshot costs about as much as computing this many tokens.
const SHORTEST_SAVING: usize = 32;
const MAX_NAME_BYTES: usize = 256;

#[derive(PartialEq, Eq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
    /// Only these may be called.
    Among {
        names: HashSet<String>,
        required: bool,
    },
}

pub struct Turn {
    pub conversation: Conversation,
    /// It has the files of the conversation's images.
    pub image_reader: ImageReader,
    pub choice: ToolChoice,
    pub several_calls: bool,
    /// That the content must fit.
    pub schema: Option<Value>,
    pub thinking_budget: Option<usize>,
}

impl ToolChoice {
    /// OpenAI's: a word, one tool, or a list of allowed tools. Chat nests what Responses has at the top.
    pub fn read(fields: &Fields) -> Result<Self> {
        let unknown = || fields.wrong("tool_choice", "expected auto, none, required, a function or allowed_tools");
        let choice = match fields.raw("tool_choice") {
            None => return Ok(Self::Auto),
            Some(Value::String(word)) if word == "auto" => return Ok(Self::Auto),
            Some(Value::String(word)) if word == "none" => return Ok(Self::None),
            Some(Value::String(word)) if word == "required" => return Ok(Self::Required),
            Some(_) => fields.object("tool_choice").map_err(|_| unknown())?,
        };
        if choice.raw("type").is_none_or(|kind| kind != "allowed_tools") {
            return chosen_name(&choice)?.map(Self::Named).ok_or_else(unknown);
        }
        let allowed = if choice.raw("allowed_tools").is_some() { choice.object("allowed_tools")? } else { choice };
        let required = match allowed.get::<String>("mode")?.as_deref() {
            None | Some("auto") => false,
            Some("required") => true,
            Some(_) => return Err(allowed.wrong("mode", "expected auto or required")),
        };
        let names = allowed
            .objects("tools")?
            .iter()
            .filter_map(|entry| chosen_name(entry).transpose())
            .collect::<Result<_>>()?;
        Ok(Self::Among { names, required })
    }

    /// A namespace's tools may be chosen by their own names, or all together by its name.
    fn allows(&self, tool: &Tool) -> bool {
        let (namespace, own) = tool.name.split_once('.').unwrap_or((&tool.name, &tool.name));
        match self {
            Self::None => false,
            Self::Auto | Self::Required => true,
            Self::Named(name) => *name == tool.name || name == own,
            Self::Among { names, .. } => [&tool.name, namespace, own].into_iter().any(|name| names.contains(name)),
        }
    }
}

/// None for a tool that has only a type, such as web search.
fn chosen_name(entry: &Fields) -> Result<Option<String>> {
    match entry.raw("name") {
        Some(_) => called_name(entry).map(Some),
        None => entry.object("function")?.get("name"),
    }
}

/// The name by which the model knows the tool that a call or a choice names.
pub fn called_name(fields: &Fields) -> Result<String> {
    let name: String = fields.required("name")?;
    Ok(fields.get::<String>("namespace")?.map_or(name.clone(), |namespace| format!("{namespace}.{name}")))
}

/// Agents offer, unasked, tools that only their vendor's servers can run, or whose schemas only its models know.
pub fn note_unoffered(entry: &Fields) -> Result<()> {
    let kind: String = entry.required("type")?;
    entry.log.note(&format!("not offered to the model: a tool of type {kind:.64}"));
    Ok(())
}

/// `schema` is the name of the field that has its parameters.
pub fn tool(fields: &Fields, schema: &str) -> Result<Tool> {
    let name: String = fields.required("name")?;
    if name.len() > MAX_NAME_BYTES {
        return Err(fields.wrong("name", format!("it is over {MAX_NAME_BYTES} bytes")));
    }
    if name.is_empty() || name.contains(['<', '>', '"', '\\']) || name.contains(char::is_control) {
        return Err(
            fields.wrong("name", "it is empty, or has a quote, a backslash, an angle bracket or a control character")
        );
    }
    Ok(Tool::new(name, fields.get("description")?, fields.get::<Map<_, _>>(schema)?.map(Value::Object)))
}

impl Turn {
    /// With the server's defaults and the fields that every dialect shares.
    pub fn new(service: &Service, fields: &Fields) -> Result<Self> {
        let mut conversation = Conversation::default();
        conversation.variables = service.offer.template_variables.clone();
        conversation.closed = !service.offer.continues_answers;
        let budget = fields.integer(&["reasoning_budget_tokens", "thinking_budget_tokens"])?;
        Ok(Self {
            conversation,
            image_reader: ImageReader::default(),
            choice: ToolChoice::Auto,
            several_calls: fields.get("parallel_tool_calls")?.unwrap_or(true),
            schema: None,
            thinking_budget: budget.map_or(service.offer.thinking_budget, |tokens| tokens.try_into().ok()),
        })
    }

    pub fn set_thinking(&mut self, on: bool) {
        self.conversation.variables.insert("enable_thinking".into(), on.into());
    }

    pub fn set_effort(&mut self, effort: Option<String>) {
        match effort {
            Some(effort) if effort == "none" => self.set_thinking(false),
            effort => {
                self.conversation.variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())))
            }
        }
    }

    fn image_tokens(&self) -> Vec<usize> {
        self.image_reader.images.iter().map(|image| image.tokens).collect()
    }

    /// Each image has one token in it.
    pub fn prompt(&mut self, service: &Service, fields: &Fields) -> Result<Prompt> {
        let no_template = || ApiError::invalid("the model has no chat template; start the server with --chat-template");
        let chat = service.offer.chat.as_ref().ok_or_else(no_template)?;
        require(!self.conversation.messages.is_empty(), "there are no messages")?;
        self.conversation.variables.extend(fields.get::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
        Ok(chat.prompt(&service.offer.tokenizer, &self.conversation)?)
    }

    pub fn count_tokens(mut self, service: &Service, fields: &Fields) -> Result<Value> {
        Ok(json!({"input_tokens": self.prompt(service, fields)?.expanded_length(&self.image_tokens())}))
    }

    pub fn plan(mut self, service: &Service, fields: &Fields, logprobs: Option<usize>) -> Result<Plan> {
        let offer = &service.offer;
        let (mut prompt, image_tokens) = (self.prompt(service, fields)?, self.image_tokens());
        // Small files can stand for far more tokens than there is memory for.
        let (tokens, context) = (prompt.expanded_length(&image_tokens), service.limits.context);
        if tokens > context {
            return Err(Refusal::TooLong { tokens, context }.into());
        }
        prompt.expand_images(&image_tokens);

        let Prompt { tokens, boundaries, images: starts, place, continues_thinking, answer_start, .. } = prompt;
        let mut plan = Plan::new(service, fields, vec![(tokens, checkpoints(&boundaries))], logprobs, false)?;
        let images = starts.into_iter().zip(self.image_reader.images);
        plan.images = images.map(|(start, image)| PromptImage { start, image }).collect();
        (plan.place, plan.thinking_budget) = (place, self.thinking_budget);
        plan.answer_start = answer_start;
        plan.parser = AnswerParser::new(if parts_thinking(service, fields)? { place } else { Place::Answer });
        if continues_thinking {
            plan.parser = plan.parser.continuing();
        }
        plan.shape.schema = self.schema.or(plan.shape.schema);

        // Tools that may not be called stay in the prompt, which keeps its start cached.
        let mut tools = self.conversation.tools;
        let has_exact = matches!(&self.choice, ToolChoice::Named(name) if tools.iter().any(|tool| tool.name == *name));
        tools.retain(|tool| match &self.choice {
            ToolChoice::Named(name) if has_exact => tool.name == *name,
            choice => choice.allows(tool),
        });
        let is_named = matches!(self.choice, ToolChoice::Named(_));
        let must_call =
            is_named || matches!(self.choice, ToolChoice::Required | ToolChoice::Among { required: true, .. });
        require(!must_call || !tools.is_empty(), "tool_choice: it asks for a function that is not among the tools")?;
        if tools.is_empty() {
            offer.tokenizer.added(CALL).filter(|_| self.choice != ToolChoice::Auto).inspect(|&token| plan.ban(token));
            return Ok(plan);
        }

        let form = offer.chat.as_ref().and_then(Chat::call_form).unwrap_or(CallForm::Json);
        let several = self.several_calls && !is_named;
        let shared: Arc<[Tool]> = tools[..].into();
        let about = |tool: &Tool| tool.description.as_ref().map_or(0, String::len);
        plan.kept_bytes += tools.iter().map(|tool| footprint(&tool.parameters) + about(tool)).sum::<usize>();
        if offer.parts_calls {
            plan.parser = plan.parser.with_tools(shared.clone(), several);
        }
        if must_call || !plan.shape.is_free() {
            plan.shape.calls = Some(CallShape { tools, form, several });
            plan.shape.schema.take_if(|_| must_call);
        } else {
            plan.optional_calls = Some((shared, form));
        }
        Ok(plan)
    }
}

/// Whether the thinking is returned apart from the content. A request's `reasoning_format` overrides the flag.
fn parts_thinking(service: &Service, fields: &Fields) -> Result<bool> {
    let offer = &service.offer;
    match fields.get::<String>("reasoning_format")?.as_deref() {
        None => Ok(offer.parts_thinking),
        Some("none") => Ok(false),
        // A server that parts no calls has been told to parse nothing.
        Some("auto" | "deepseek" | "deepseek-legacy") => Ok(offer.parts_thinking || offer.parts_calls),
        Some(_) => Err(fields.wrong("reasoning_format", "expected auto, none, deepseek or deepseek-legacy")),
    }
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
