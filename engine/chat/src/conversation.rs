//! From messages to a prompt, through the model's own template.
//!
//! Only the template may make special tokens. Their spellings in a message are broken by a mark before rendering, and
//! the marks are removed after the rendered text has been cut at its special tokens.

use pronghorn_gguf::Metadata;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::template::Template;
use crate::{Error, Tokenizer};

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

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(rename = "reasoning_content", skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None }
    }
}

/// If the last message is the assistant's, the model continues it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    pub messages: Vec<Message>,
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

    pub fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt, Error> {
        let mut messages = merge_leading_system(&conversation.messages);
        for message in &mut messages {
            // The assistant's own tags, such as `</think>`, came from the model as tokens, and go back as tokens.
            let only_control = message.role == Role::Assistant;
            for text in std::iter::once(&mut message.content).chain(&mut message.reasoning) {
                *text = protect(tokenizer, text, only_control);
            }
        }
        let continued = messages.last_mut().filter(|last| last.role == Role::Assistant);
        let continued = continued.map(|last| last.content.push_str(CONTINUE_HERE)).is_some();

        let mut variables = conversation.variables.clone();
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
        mut messages: Vec<Message>,
        variables: Map<String, Value>,
    ) -> Result<String, Error> {
        for message in messages.iter_mut().skip(1).filter(|message| message.role == Role::System) {
            *message = Message::new(Role::User, format!("{WAS_SYSTEM}{}", message.content));
        }
        let text = self.render_with_nearest_effort(&messages, variables)?;
        Ok(text.replace(&format!("<|im_start|>user\n{WAS_SYSTEM}"), "<|im_start|>system\n"))
    }

    /// Templates raise on a level of effort that they lack.
    fn render_with_nearest_effort(
        &self,
        messages: &[Message],
        mut variables: Map<String, Value>,
    ) -> Result<String, Error> {
        variables.insert("messages".into(), json!(messages));
        let asked =
            EFFORTS.iter().position(|&effort| variables.get("reasoning_effort").is_some_and(|asked| asked == effort));
        self.template.render(&variables).or_else(|error| {
            let mut levels: Vec<usize> = (0..EFFORTS.len()).filter(|_| asked.is_some()).collect();
            levels.sort_by_key(|&level| (asked.map(|asked| asked.abs_diff(level)), std::cmp::Reverse(level)));
            let rendered = levels.into_iter().find_map(|level| {
                variables.insert("reasoning_effort".into(), EFFORTS[level].into());
                self.template.render(&variables).ok()
            });
            rendered.ok_or(error)
        })
    }
}

fn merge_leading_system(messages: &[Message]) -> Vec<Message> {
    let (leading, rest) = messages.split_at(messages.iter().take_while(|message| message.role == Role::System).count());
    let texts: Vec<_> = leading.iter().map(|message| message.content.as_str()).collect();
    let merged = leading.first().map(|_| Message::new(Role::System, texts.join("\n\n")));
    merged.into_iter().chain(rest.iter().cloned()).collect()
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
