//! The chat template and its variables.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use pronghorn_chat::Chat;
use pronghorn_gguf::Metadata;
use pronghorn_server::Offer;
use serde_json::{Map, Value};

use crate::source::read_text;

#[derive(Args)]
#[command(next_help_heading = "Chat")]
pub struct ChatFlags {
    /// Jinja, or the name chatml [the file's own]
    #[arg(long, value_name = "TEXT", conflicts_with = "chat_template_file", env = "LLAMA_ARG_CHAT_TEMPLATE")]
    chat_template: Option<String>,
    #[arg(long, value_name = "FILE", env = "LLAMA_ARG_CHAT_TEMPLATE_FILE")]
    chat_template_file: Option<PathBuf>,
    /// A JSON object of variables for the template
    #[arg(long, value_name = "JSON", env = "LLAMA_ARG_CHAT_TEMPLATE_KWARGS")]
    chat_template_kwargs: Option<String>,
    /// Whether the model thinks before it answers
    #[arg(long, alias = "rea", value_enum, default_value = "auto", env = "LLAMA_ARG_REASONING")]
    reasoning: Switch,
    /// none leaves thinking in the content; the others return it as reasoning_content
    #[arg(long, default_value = "auto", value_parser = ["auto", "deepseek", "deepseek-legacy", "none"], env = "LLAMA_ARG_THINK")]
    reasoning_format: String,
    /// For templates that take it; none turns thinking off
    #[arg(long, value_name = "LEVEL", env = "LLAMA_ARG_REASONING_EFFORT")]
    reasoning_effort: Option<String>,
    /// The most tokens of thinking; -1 is no limit, and 0 turns thinking off
    #[arg(long, value_name = "N", default_value = "-1", allow_negative_numbers = true, env = "LLAMA_ARG_THINK_BUDGET")]
    reasoning_budget: i64,
    /// Give earlier turns' thinking back to the model (the default)
    #[arg(long, overrides_with = "no_reasoning_preserve")]
    reasoning_preserve: bool,
    #[arg(long)]
    no_reasoning_preserve: bool,
    /// Ends thinking whose budget is spent
    #[arg(long, value_name = "TEXT")]
    reasoning_budget_message: Option<String>,
    /// Leave thinking and calls in the content
    #[arg(long)]
    skip_chat_parsing: bool,
    /// Answer anew after a last message of the assistant's, rather than continue it
    #[arg(long)]
    no_prefill_assistant: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    Auto,
    #[value(aliases = ["1", "true", "enabled"])]
    On,
    #[value(aliases = ["0", "false", "disabled"])]
    Off,
}

impl ChatFlags {
    pub fn apply(self, offer: &mut Offer, metadata: &Metadata) -> Result<()> {
        offer.thinking_budget = self.reasoning_budget.try_into().ok();
        offer.chat = match self.chat_template_file.as_deref().map(read_text).transpose()?.or(self.chat_template) {
            Some(source) => Some(Chat::new(&source)?),
            None => Chat::stored(metadata)
                .context("the file's template cannot be used; give one with --chat-template-file")?,
        };
        offer.parts_thinking = self.reasoning_format != "none" && !self.skip_chat_parsing;
        offer.parts_calls = !self.skip_chat_parsing;
        offer.continues_answers = !self.no_prefill_assistant;
        offer.budget_message = self.reasoning_budget_message.unwrap_or_default();

        let variables = &mut offer.template_variables;
        variables.insert("preserve_thinking".into(), (!self.no_reasoning_preserve).into());
        let off = self.reasoning == Switch::Off
            || self.reasoning_budget == 0
            || self.reasoning_effort.as_deref() == Some("none");
        variables.extend((off || self.reasoning == Switch::On).then(|| ("enable_thinking".into(), (!off).into())));
        let effort = self.reasoning_effort.filter(|effort| !matches!(effort.as_str(), "none" | "default"));
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let given = self.chat_template_kwargs.map(|text| serde_json::from_str::<Map<String, Value>>(&text)).transpose();
        variables.extend(given.context("--chat-template-kwargs is not a JSON object")?.unwrap_or_default());
        Ok(())
    }
}
