//! A conversation, and the part of it that fits in the context.

use anyhow::{Result, ensure};
use pronghorn_chat::{Chat, Conversation, Kind, Message, Place, Prompt, Role};

use super::screen;
use super::speaker::Speaker;

/// Old turns are dropped until the answer has this share of the context, or its limit if that is less.
const ANSWER_SHARE: usize = 4;
const THINKING_VARIABLE: &str = "enable_thinking";

pub struct Session<'a> {
    chat: Chat,
    pub speaker: Speaker<'a>,
    pub system: Option<String>,
    /// None leaves it to the template.
    pub thinking: Option<bool>,
    /// All of them, so that `/save` loses nothing.
    messages: Vec<Message>,
    /// The model no longer sees the messages before this one.
    first_seen: usize,
}

impl<'a> Session<'a> {
    pub fn new(chat: Chat, speaker: Speaker<'a>, system: Option<String>) -> Self {
        Self { chat, speaker, system, thinking: None, messages: Vec::new(), first_seen: 0 }
    }

    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    pub fn replace_messages(&mut self, messages: Vec<Message>) {
        self.messages = messages;
        self.first_seen = 0;
    }

    pub fn can_switch_thinking(&self) -> bool {
        self.chat.source().contains(THINKING_VARIABLE)
    }

    pub fn take_turn(&mut self, text: String) -> Result<()> {
        let question = Message::new(Role::User, text);
        let prompt = self.make_room(&question)?;
        self.answer(question, prompt)
    }

    /// The prompt for `question`, after dropping as few of the oldest turns as leave room to answer it.
    pub fn make_room(&mut self, question: &Message) -> Result<Prompt> {
        let context = self.speaker.context;
        let longest = context - self.speaker.max_tokens.min(context / ANSWER_SHARE).max(1);
        let whole = self.prompt(self.first_seen, question)?;
        if whole.tokens.len() <= longest {
            return Ok(whole);
        }

        // Each place to cut drops one turn more than the one before, and the last leaves only the question.
        let starts_turn = |&index: &usize| self.messages.get(index).is_none_or(|message| message.role == Role::User);
        let cuts: Vec<usize> = (self.first_seen..=self.messages.len()).filter(starts_turn).collect();
        let is_too_long = |&cut: &usize| self.prompt(cut, question).is_ok_and(|prompt| prompt.tokens.len() > longest);
        let dropped = cuts.partition_point(is_too_long).min(cuts.len() - 1);
        let prompt = self.prompt(cuts[dropped], question)?;
        let tokens = prompt.tokens.len();
        ensure!(
            tokens < context,
            "the message ({tokens} tokens) exceeds the available context size ({context} tokens); shorten it or raise -c"
        );
        self.first_seen = cuts[dropped];
        if dropped > 0 {
            let turns = if dropped == 1 { "turn was".into() } else { format!("{dropped} turns were") };
            screen::note(&format!("The context of {context} tokens is full, so the oldest {turns} dropped."))?;
        }
        Ok(prompt)
    }

    /// A turn that is stopped before its first word is forgotten.
    pub fn answer(&mut self, question: Message, prompt: Prompt) -> Result<()> {
        let checkpoints = prompt.boundaries.last().copied().into_iter().collect();
        let parts = self.speaker.answer(prompt.tokens, checkpoints, Place::after(&prompt.text))?;
        if !parts.0.is_empty() {
            let mut answer = Message::new(Role::Assistant, parts.text(&Kind::Content));
            answer.reasoning = Some(parts.text(&Kind::Reasoning)).filter(|text| !text.is_empty());
            self.messages.extend([question, answer]);
        }
        Ok(())
    }

    fn prompt(&self, first: usize, question: &Message) -> Result<Prompt> {
        let mut conversation = Conversation::default();
        conversation.messages.extend(self.system.iter().map(|text| Message::new(Role::System, text)));
        conversation.messages.extend(self.messages[first..].iter().chain([question]).cloned());
        conversation.variables.extend(self.thinking.map(|on| (THINKING_VARIABLE.into(), on.into())));
        Ok(self.chat.prompt(self.speaker.tokenizer, &conversation)?)
    }
}
