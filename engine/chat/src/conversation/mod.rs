//! Conversations, and the model's own template that makes prompts of them.

mod generic_tools;
mod images;
mod render;
mod rerank;
mod shield;

use pronghorn_gguf::Metadata;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::json::read_cut_object;
use crate::template::Template;
use crate::{CallForm, Error, Place, Tool, replace_lone_surrogates};
pub use rerank::RerankTemplate;
pub(crate) use shield::Frames;

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The id of the call that a tool's message answers.
    pub answers: Option<String>,
    /// For each image, the bytes of the content that come before it.
    images: Vec<usize>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Call {
    /// `arguments` is an object, or the text of one. Text that a limit cut short keeps what can be read of it, so that
    /// the conversation can go on.
    pub fn new(id: String, name: String, arguments: &Value) -> Self {
        let arguments = match arguments {
            Value::String(text) => {
                let mut json = text.clone().into_bytes();
                replace_lone_surrogates(&mut json);
                read_cut_object(&json)
            }
            other => other.as_object().cloned(),
        };
        Self { id, name, arguments: arguments.unwrap_or_default() }
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, calls: Vec::new(), answers: None, images: Vec::new() }
    }

    /// As templates expect it.
    fn describe(&self) -> Value {
        let call = |call: &Call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        let entries = [
            ("role", Some(json!(self.role))),
            ("content", Some(self.content.as_str().into())),
            ("reasoning_content", self.reasoning.as_deref().map(Value::from)),
            ("tool_calls", (!self.calls.is_empty()).then(|| self.calls.iter().map(call).collect())),
            ("tool_call_id", self.answers.as_deref().map(Value::from)),
        ];
        entries.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

/// If the last message is the assistant's and has no calls, the model continues its content, or else its thinking.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// For the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether a last message of the assistant's is finished, so that the model starts another.
    pub closed: bool,
    /// Whether the prompt ends with the last message, before the header of an answer.
    pub omits_generation_prompt: bool,
}

#[non_exhaustive]
pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
    /// Where each message after the first starts, the answer included.
    pub boundaries: Vec<usize>,
    /// Where each image starts. Each has one token until [`Prompt::expand_images`].
    pub images: Vec<usize>,
    /// Where the prompt leaves the model.
    pub place: Place,
    /// Whether that is in the middle of a thought that the request began.
    pub continues_thinking: bool,
    /// The content of the last message, if the model continues it.
    pub answer_start: String,
}

pub struct Chat {
    source: String,
    template: Template,
}

impl Chat {
    /// The template in `metadata`, if it has one.
    pub fn stored(metadata: &Metadata) -> Result<Option<Self>, Error> {
        metadata.optional::<String>("tokenizer.chat_template")?.map(|source| Self::new(&source)).transpose()
    }

    /// `source` is Jinja, or the name `chatml`.
    pub fn new(source: &str) -> Result<Self, Error> {
        let source = if source == "chatml" { CHATML } else { source.trim_start_matches('\u{feff}') };
        if source.contains('\0') {
            return Err(Error::Template("it has a NUL character; is it saved as UTF-16?".into()));
        }
        if !source.contains("{{") && !source.contains("{%") {
            return Err(Error::Template("it is neither Jinja nor the name chatml".into()));
        }
        Ok(Self { source: source.into(), template: Template::new(source)? })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// None if the template has no tools, or has them in a form that is not known here. It is then given tools in
    /// plain messages, which ask for [`CallForm::Json`].
    pub fn call_form(&self) -> Option<CallForm> {
        let form = if self.source.contains("<function=") { CallForm::Xml } else { CallForm::Json };
        self.source.contains(crate::CALL).then_some(form)
    }
}
