//! A request for the assistant's next turn, whichever dialect it came in.

use pronghorn_chat::{AnswerParser, CALL, CallShape, Chat, Conversation, Place, Prompt, Tool};
use serde_json::{Map, Value};

use crate::Service;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::generation::Plan;

/// A snapshot costs about as much as computing this many tokens.
const SHORTEST_SAVING: usize = 32;

#[derive(PartialEq, Eq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
}

pub struct Turn {
    pub conversation: Conversation,
    pub choice: ToolChoice,
    pub several_calls: bool,
    /// That the content must fit.
    pub schema: Option<Value>,
    pub thinking_budget: Option<usize>,
}

impl ToolChoice {
    /// OpenAI's: a word, or an object that has the name itself or under `function`.
    pub fn read(fields: &Fields) -> Result<Self> {
        let Some(choice) = fields.raw("tool_choice") else { return Ok(Self::Auto) };
        match (choice.as_str(), choice["function"]["name"].as_str().or(choice["name"].as_str())) {
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("required"), _) => Ok(Self::Required),
            (_, Some(name)) => Ok(Self::Named(name.into())),
            _ => Err(fields.wrong("tool_choice", "expected auto, none, required or a function")),
        }
    }
}

/// `schema` is the name of the field that has its parameters.
pub fn tool(fields: &Fields, schema: &str) -> Result<Tool> {
    let name: String = fields.required("name")?;
    if name.is_empty() || name.contains(['<', '>', '"', '\\', '\n']) {
        return Err(fields.wrong("name", "it is empty, or has a quote, a backslash, an angle bracket or a line break"));
    }
    Ok(Tool::new(name, fields.get("description")?, fields.get::<Map<_, _>>(schema)?.map(Value::Object)))
}

impl Turn {
    /// With the server's defaults and the fields that every dialect shares.
    pub fn new(service: &Service, fields: &Fields) -> Result<Self> {
        let mut conversation = Conversation::default();
        conversation.variables = service.offer.template_variables.clone();
        let budget = fields.integer(&["reasoning_budget_tokens", "thinking_budget_tokens"])?;
        Ok(Self {
            conversation,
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

    pub fn prompt(&mut self, service: &Service, fields: &Fields) -> Result<Prompt> {
        let no_template = || ApiError::invalid("the model has no chat template; start the server with --chat-template");
        let chat = service.offer.chat.as_ref().ok_or_else(no_template)?;
        require(!self.conversation.messages.is_empty(), "there are no messages")?;
        require(
            self.conversation.tools.is_empty() || self.choice == ToolChoice::None || chat.call_form().is_some(),
            "tools: the chat template has no tool calls in either of Qwen's forms",
        )?;
        self.conversation.variables.extend(fields.get::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
        chat.prompt(&service.offer.tokenizer, &self.conversation).map_err(ApiError::invalid)
    }

    pub fn plan(mut self, service: &Service, fields: &Fields, logprobs: Option<usize>) -> Result<Plan> {
        let Prompt { text, tokens, boundaries, .. } = self.prompt(service, fields)?;
        let mut plan = Plan::new(service, fields, vec![(tokens, checkpoints(&boundaries))], logprobs, false)?;
        (plan.place, plan.thinking_budget) = (Place::after(&text), self.thinking_budget);
        plan.parser = AnswerParser::new(if service.offer.parts_thinking { plan.place } else { Place::Answer });
        plan.shape.schema = self.schema.or(plan.shape.schema);

        // Tools that may not be called stay in the prompt, which keeps its start cached.
        let mut tools = self.conversation.tools;
        match &self.choice {
            ToolChoice::None => service.offer.tokenizer.added(CALL).into_iter().for_each(|token| plan.ban(token)),
            ToolChoice::Named(name) => tools.retain(|tool| tool.name == *name),
            ToolChoice::Auto | ToolChoice::Required => {}
        }
        let must_call = matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_));
        require(!must_call || !tools.is_empty(), "tool_choice: it asks for a function that is not among the tools")?;
        let form = service.offer.chat.as_ref().and_then(Chat::call_form);
        if let Some(form) = form.filter(|_| !tools.is_empty() && self.choice != ToolChoice::None) {
            let several = self.several_calls && !matches!(self.choice, ToolChoice::Named(_));
            plan.parser = plan.parser.with_tools(tools[..].into(), several);
            plan.shape.calls = (must_call || plan.shape.schema.is_some()).then_some(CallShape { tools, form, several });
            plan.shape.schema.take_if(|_| must_call);
        }
        Ok(plan)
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
