//! From messages to a prompt, through the model's own template.
//!
//! Only the template may make special tokens. Their spellings in a message are broken by a mark before rendering, and
//! the marks are removed after the rendered text has been cut at its special tokens.

use pronghorn_gguf::Metadata;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::template::Template;
use crate::{CallForm, Error, Tokenizer, Tool};

/// Marks are made of Unicode noncharacters. A message's own `ESCAPE` is doubled.
const ESCAPE: char = '\u{fdd0}';
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const WAS_SYSTEM: &str = "\u{fdd0}\u{fdd2}";
const CONTINUE_HERE: &str = "\u{fdd0}\u{fdd3}";

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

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
                ["", "}", "\"}"].iter().find_map(|end| serde_json::from_str(&format!("{text}{end}")).ok())
            }
            other => other.as_object().cloned(),
        };
        Self { id, name, arguments: arguments.unwrap_or_default() }
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, calls: Vec::new(), answers: None }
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

/// If the last message is the assistant's and has no calls, the model continues it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// For the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

#[non_exhaustive]
pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
    /// Where each message after the first starts, the answer included.
    pub boundaries: Vec<usize>,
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
        if !source.contains("{{") && !source.contains("{%") {
            return Err(Error::Template("it is neither Jinja nor the name chatml".into()));
        }
        Ok(Self { source: source.into(), template: Template::new(source)? })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// None if the template has no tools, or has them in a form that is not known here.
    pub fn call_form(&self) -> Option<CallForm> {
        let form = if self.source.contains("<function=") { CallForm::Xml } else { CallForm::Json };
        self.source.contains(crate::CALL).then_some(form)
    }

    pub fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt, Error> {
        // The assistant's own tags, such as `</think>`, came from the model as tokens, and go back as tokens.
        let safe = |message: &Message| protect_all(tokenizer, message.describe(), message.role == Role::Assistant);
        let mut messages: Vec<Value> = merge_leading_system(&conversation.messages).iter().map(safe).collect();
        let continued =
            conversation.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
        if let Some(Value::String(content)) = messages.last_mut().filter(|_| continued).map(|last| &mut last["content"])
        {
            *content += CONTINUE_HERE;
        }

        let mut variables = conversation.variables.clone();
        if !conversation.tools.is_empty() {
            let tools = conversation.tools.iter().map(Tool::describe).collect();
            variables.insert("tools".into(), protect_all(tokenizer, tools, false));
        }
        let spelling =
            |token: Option<u32>| String::from_utf8_lossy(token.map_or(&[], |token| tokenizer.spelling(token)));
        variables.insert("bos_token".into(), spelling(tokenizer.begin).into());
        variables.insert("eos_token".into(), spelling(tokenizer.end).into());
        variables.insert("add_generation_prompt".into(), (!continued).into());
        let mut text = self.render_with_late_system(messages, variables)?;
        if let Some(end) = find_mark(&text, CONTINUE_HERE) {
            text.truncate(end);
        }

        let tokens = tokenizer.encode_with(&text, true, |plain, out| tokenizer.encode_plain(&unmark(plain), out));
        let tokens = tokenizer.with_prefix(tokens);
        // A message starts at the first control token after the one that ends a turn.
        let controls: Vec<_> = tokens.iter().enumerate().filter(|&(_, &token)| tokenizer.is_control(token)).collect();
        let boundaries =
            controls.windows(2).filter(|pair| tokenizer.endings().contains(pair[0].1)).map(|pair| pair[1].0);
        Ok(Prompt { text: unmark(&text), boundaries: boundaries.collect(), tokens })
    }

    /// Many templates refuse or drop a system message that is not first. Moving it to the top would change the start of
    /// the prompt at every turn, so it is rendered in place as the user's, and then given its role back.
    fn render_with_late_system(
        &self,
        mut messages: Vec<Value>,
        variables: Map<String, Value>,
    ) -> Result<String, Error> {
        for message in messages.iter_mut().skip(1).filter(|message| message["role"] == "system") {
            let content = format!("{WAS_SYSTEM}{}", message["content"].as_str().unwrap_or_default());
            *message = Message::new(Role::User, content).describe();
        }
        let text = self.render_with_nearest_effort(messages, variables)?;
        Ok(text.replace(&format!("<|im_start|>user\n{WAS_SYSTEM}"), "<|im_start|>system\n"))
    }

    /// Templates raise on a level of effort that they lack.
    fn render_with_nearest_effort(
        &self,
        messages: Vec<Value>,
        mut variables: Map<String, Value>,
    ) -> Result<String, Error> {
        variables.insert("messages".into(), messages.into());
        let asked =
            EFFORTS.iter().position(|&effort| variables.get("reasoning_effort").is_some_and(|asked| asked == effort));
        let Some(asked) = asked else { return self.template.render(&variables) };
        let mut levels: Vec<usize> = (0..EFFORTS.len()).collect();
        levels.sort_by_key(|&level| (asked.abs_diff(level), std::cmp::Reverse(level)));
        let mut attempts = levels.into_iter().map(|level| {
            variables.insert("reasoning_effort".into(), EFFORTS[level].into());
            let outcome = self.template.render(&variables);
            (outcome.as_ref().err().map(|error| error.to_string().replace(EFFORTS[level], "")), outcome)
        });
        let (refusal, first) = attempts.next().expect("there are levels");
        // A level that fails in another way was taken, and that failure is the one to report.
        first.or_else(|error| attempts.find(|attempt| attempt.0 != refusal).map_or(Err(error), |attempt| attempt.1))
    }
}

fn merge_leading_system(messages: &[Message]) -> Vec<Message> {
    let (leading, rest) = messages.split_at(messages.iter().take_while(|message| message.role == Role::System).count());
    let texts: Vec<_> = leading.iter().map(|message| message.content.as_str()).collect();
    let merged = leading.first().map(|_| Message::new(Role::System, texts.join("\n\n")));
    merged.into_iter().chain(rest.iter().cloned()).collect()
}

fn protect_all(tokenizer: &Tokenizer, value: Value, only_control: bool) -> Value {
    let inner = |value| protect_all(tokenizer, value, only_control);
    match value {
        Value::String(text) => protect(tokenizer, &text, only_control).into(),
        Value::Array(items) => items.into_iter().map(inner).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, value)| (protect(tokenizer, &key, only_control), inner(value))).collect()
        }
        other => other,
    }
}

fn protect(tokenizer: &Tokenizer, text: &str, only_control: bool) -> String {
    let text = text.replace(ESCAPE, "\u{fdd0}\u{fdd0}");
    let broken = tokenizer.special.replace_all(&text, |found: &regex::Captures| {
        let spelling = &found[0];
        let (first, rest) = spelling.split_at(spelling.ceil_char_boundary(1));
        let spared = only_control && !tokenizer.is_control(tokenizer.special_id(spelling));
        [first, if spared { "" } else { BREAK }, rest].concat()
    });
    broken.into_owned()
}

/// Finds `mark`, but not where its first character is the second half of a doubled `ESCAPE`.
fn find_mark(text: &str, mark: &str) -> Option<usize> {
    let is_mark = |&at: &usize| text[..at].chars().rev().take_while(|&letter| letter == ESCAPE).count() % 2 == 0;
    text.rmatch_indices(mark).map(|(at, _)| at).find(is_mark)
}

fn unmark(text: &str) -> String {
    let mut letters = text.chars();
    let mut plain = String::with_capacity(text.len());
    while let Some(letter) = letters.next() {
        plain.extend(if letter == ESCAPE { letters.next().filter(|&next| next == ESCAPE) } else { Some(letter) });
    }
    plain
}
