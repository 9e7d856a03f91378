//! Where images stand in a message, and in the prompt that is made of it.

use serde_json::{Value, json};

use super::shield::IMAGE;
use super::{Message, Prompt};
use crate::{Error, Tokenizer};

/// Its embedding is replaced by one of an image's.
const PAD: &str = "<|image_pad|>";
const START: &str = "<|vision_start|>";
const END: &str = "<|vision_end|>";

impl Tokenizer {
    /// Whether the vocabulary has the tokens that show an image.
    pub fn has_image_tokens(&self) -> bool {
        [START, PAD, END].into_iter().all(|text| self.special_id(text).is_some())
    }
}

impl Message {
    /// Puts an image after the content so far. Templates take them from the user and from tools.
    pub fn push_image(&mut self) {
        self.images.push(self.content.len());
    }

    /// The content before, between and after the images.
    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        let mut start = 0;
        self.images.iter().copied().chain([self.content.len()]).map(move |end| {
            let end = self.content.floor_char_boundary(end).max(start);
            &self.content[std::mem::replace(&mut start, end)..end]
        })
    }
}

/// Whether a template writes an image's tokens itself, for a part of a message's content.
pub fn takes_parts(source: &str) -> bool {
    source.contains(PAD)
}

/// Cuts the content of a described message into parts, if it has the marks of images.
pub fn with_parts(mut message: Value) -> Value {
    if let Some(content) = message["content"].as_str().filter(|content| content.contains(IMAGE)) {
        let parts = content.split(IMAGE).flat_map(|text| {
            [Some(json!({"type": "image"})), (!text.is_empty()).then(|| json!({"type": "text", "text": text}))]
        });
        message["content"] = parts.skip(1).flatten().collect();
    }
    message
}

/// Any other template passes the marks on as text.
pub fn spell_marks(text: &str) -> String {
    text.replace(IMAGE, &format!("{START}{PAD}{END}"))
}

/// The index of each image's pad in `tokens`, which were made of `messages`.
pub fn find_pads(tokenizer: &Tokenizer, tokens: &[u32], messages: &[Message]) -> Result<Vec<usize>, Error> {
    let count: usize = messages.iter().map(|message| message.images.len()).sum();
    if count == 0 {
        return Ok(Vec::new());
    }
    let pad = tokenizer.special_id(PAD).ok_or_else(|| Error::Unsupported(format!("an image with no {PAD} token")))?;
    let places: Vec<usize> = (0..tokens.len()).filter(|&at| tokens[at] == pad).collect();
    if places.len() != count {
        return Err(Error::Template(format!("it shows {} images, and the messages have {count}", places.len())));
    }
    Ok(places)
}

impl Prompt {
    /// The length once each image has its count of tokens.
    pub fn expanded_length(&self, image_tokens: &[usize]) -> usize {
        self.tokens.len() - self.images.len() + image_tokens.iter().sum::<usize>()
    }

    /// Repeats each image's pad to its count of tokens, which is at least 1. The text keeps one pad for each.
    pub fn expand_images(&mut self, image_tokens: &[usize]) {
        assert_eq!(image_tokens.len(), self.images.len(), "each image needs a count");
        if self.images.is_empty() {
            return;
        }
        let mut counts = vec![1; self.tokens.len()];
        self.images.iter().zip(image_tokens).for_each(|(&pad, &count)| counts[pad] = count);
        let mut expanded = Vec::with_capacity(self.expanded_length(image_tokens));
        let mut new_places = Vec::with_capacity(counts.len());
        for (&token, count) in self.tokens.iter().zip(counts) {
            new_places.push(expanded.len());
            expanded.extend(std::iter::repeat_n(token, count));
        }
        self.images.iter_mut().chain(&mut self.boundaries).for_each(|place| *place = new_places[*place]);
        self.tokens = expanded;
    }
}
