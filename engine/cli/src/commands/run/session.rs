//! A conversation, and the part of it that fits in the context.

use anyhow::{Context, Result, ensure};
use pronghorn_chat::{Chat, Conversation, Kind, Message, Place, Prompt, Role};
use pronghorn_image::ImageCache;
use pronghorn_model::Images;

use super::attachment::{Attachment, Entry};
use super::screen;
use super::speaker::Speaker;

/// Old turns are dropped until the answer has this share of the context, or its limit if that is less.
const ANSWER_SHARE: usize = 4;
const THINKING_VARIABLE: &str = "enable_thinking";
pub const NO_ENCODER: &str = "no image encoder is loaded; name the model's with --mmproj";

pub struct Session<'a> {
    chat: Chat,
    pub speaker: Speaker<'a>,
    pub system: Option<String>,
    /// None leaves it to the template.
    pub thinking: Option<bool>,
    /// All of them, so that `/save` loses nothing.
    messages: Vec<Entry>,
    /// The model no longer sees the messages before this one.
    first_seen: usize,
    image_cache: Option<ImageCache>,
    /// For the next message.
    attached: Vec<Attachment>,
}

/// A message of the user's that is ready to be answered.
pub struct Question {
    entry: Entry,
    prompt: Prompt,
    images: Images,
}

impl<'a> Session<'a> {
    pub fn new(chat: Chat, speaker: Speaker<'a>, system: Option<String>, image_cache: Option<ImageCache>) -> Self {
        let (messages, attached) = (Vec::new(), Vec::new());
        Self { chat, speaker, system, thinking: None, messages, first_seen: 0, image_cache, attached }
    }

    pub fn messages(&self) -> &[Entry] {
        &self.messages
    }

    pub fn replace_messages(&mut self, messages: Vec<Entry>) {
        self.messages = messages;
        self.first_seen = 0;
        self.attached.clear();
    }

    pub fn can_switch_thinking(&self) -> bool {
        self.chat.source().contains(THINKING_VARIABLE)
    }

    pub fn image_cache(&self) -> Result<&ImageCache> {
        self.image_cache.as_ref().context(NO_ENCODER)
    }

    /// Returns the image's tokens. It is encoded now, so that a damaged one never stands in the way of a message.
    pub fn attach(&mut self, image: Attachment) -> Result<usize> {
        let (cache, context) = (self.image_cache()?, self.speaker.context);
        let tokens = cache.grid(&image.file).tokens();
        let total = tokens + self.attached.iter().map(|other| cache.grid(&other.file).tokens()).sum::<usize>();
        ensure!(
            total < context,
            "{}: the message's images ({total} tokens) exceed the context ({context} tokens); raise -c or lower --image-max-tokens",
            image.name
        );
        image.encode(cache)?;
        self.attached.push(image);
        Ok(tokens)
    }

    pub fn take_turn(&mut self, text: &str) -> Result<()> {
        let question = self.prepare(text)?;
        self.answer(question)
    }

    pub fn prepare(&mut self, text: &str) -> Result<Question> {
        let entry = Entry { message: Message::new(Role::User, text), images: self.attached.clone() };
        let prompt = self.make_room(&entry)?;
        let mut images = Images::default();
        let seen = self.messages[self.first_seen..].iter().chain([&entry]).flat_map(|entry| &entry.images);
        for (image, &start) in seen.zip(&prompt.images) {
            images.push(start, image.encode(self.image_cache()?)?);
        }
        self.attached.clear();
        Ok(Question { entry, prompt, images })
    }

    /// The prompt for `question`, after dropping as few of the oldest turns as leave room to answer it.
    fn make_room(&mut self, question: &Entry) -> Result<Prompt> {
        let context = self.speaker.context;
        let longest = context - self.speaker.max_tokens.min(context / ANSWER_SHARE).max(1);
        let whole = self.prompt(self.first_seen, question)?;
        if whole.tokens.len() <= longest {
            return Ok(whole);
        }

        // Each place to cut drops one turn more than the one before, and the last leaves only the question.
        let starts_turn =
            |&index: &usize| self.messages.get(index).is_none_or(|entry| entry.message.role == Role::User);
        let cuts: Vec<usize> = (self.first_seen..=self.messages.len()).filter(starts_turn).collect();
        let is_too_long = |&cut: &usize| self.prompt(cut, question).is_ok_and(|prompt| prompt.tokens.len() > longest);
        let dropped = cuts.partition_point(is_too_long).min(cuts.len() - 1);
        let prompt = self.prompt(cuts[dropped], question)?;
        let tokens = prompt.tokens.len();
        let subject = if self.system.is_some() { "the message with the system prompt" } else { "the message" };
        ensure!(
            tokens < context,
            "{subject} ({tokens} tokens) exceeds the available context size ({context} tokens); shorten it or raise -c"
        );
        self.first_seen = cuts[dropped];
        if dropped > 0 {
            let turns = if dropped == 1 { "turn was".into() } else { format!("{dropped} turns were") };
            screen::note(&format!("The context of {context} tokens is full, so the oldest {turns} dropped."))?;
        }
        Ok(prompt)
    }

    /// A turn that is stopped before its first word is forgotten.
    pub fn answer(&mut self, Question { entry, prompt, images }: Question) -> Result<()> {
        let checkpoints = prompt.boundaries.last().copied().into_iter().collect();
        let parts = self.speaker.answer(prompt.tokens, images, checkpoints, Place::after(&prompt.text))?;
        if !parts.0.is_empty() {
            let mut answer = Message::new(Role::Assistant, parts.text(&Kind::Content));
            answer.reasoning = Some(parts.text(&Kind::Reasoning)).filter(|text| !text.is_empty());
            self.messages.extend([entry, Entry { message: answer, images: Vec::new() }]);
        }
        Ok(())
    }

    fn prompt(&self, first: usize, question: &Entry) -> Result<Prompt> {
        let seen = self.messages[first..].iter().chain([question]);
        let mut conversation = Conversation::default();
        conversation.messages.extend(self.system.iter().map(|text| Message::new(Role::System, text)));
        conversation.messages.extend(seen.clone().map(Entry::shown));
        conversation.variables.extend(self.thinking.map(|on| (THINKING_VARIABLE.into(), on.into())));
        let mut prompt = self.chat.prompt(self.speaker.tokenizer, &conversation)?;
        let tokens = |image: &Attachment| Ok(self.image_cache()?.grid(&image.file).tokens());
        prompt.expand_images(&seen.flat_map(|entry| &entry.images).map(tokens).collect::<Result<Vec<_>>>()?);
        Ok(prompt)
    }
}
