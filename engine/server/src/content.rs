//! The text and the images of messages' blocks, in any dialect.
//!
//! Agents send their whole history on every turn, so a block that was refused once would end the conversation. One of a
//! kind that the model cannot be shown gives whatever text it has, or else a note of what was there.

use pronghorn_chat::{Message, Role};
use serde_json::Value;

use crate::Service;
use crate::error::Result;
use crate::fields::Fields;
use crate::turn::Turn;

const MAX_KIND_CHARACTERS: usize = 64;
/// Where the dialects keep text for a reader. Other strings are ids, addresses or encoded files.
const TEXT_KEYS: [&str; 8] = ["title", "text", "refusal", "transcript", "content", "output", "stdout", "stderr"];

impl Turn {
    /// Adds a field's text, or its list of blocks, to the message that will be the conversation's next.
    pub fn read_content(
        &mut self,
        service: &Service,
        message: &mut Message,
        fields: &Fields,
        name: &str,
    ) -> Result<()> {
        match fields.raw(name) {
            Some(Value::Array(_)) => self.read_blocks(service, message, &fields.objects(name)?),
            _ => fields.get::<String>(name).map(|text| message.content.extend(text)),
        }
    }

    /// A line break parts two texts, and nothing parts an image from its neighbours.
    pub fn read_blocks(&mut self, service: &Service, message: &mut Message, blocks: &[Fields]) -> Result<()> {
        // Qwen's templates refuse an image in a system message.
        let offer = service.offer.images.as_ref().filter(|_| matches!(message.role, Role::User | Role::Tool));
        let mut separator = "";
        for block in blocks {
            if let Some(offer) = offer
                && self.image_reader.read(offer, block)?
            {
                message.push_image();
                separator = "";
            } else {
                message.content += std::mem::replace(&mut separator, "\n");
                message.content += &block.as_text()?;
            }
        }
        Ok(())
    }
}

impl Fields<'_> {
    /// One text, or a text for each block of a list.
    pub fn texts(&self, name: &str) -> Result<Vec<String>> {
        match self.raw(name) {
            Some(Value::Array(_)) => self.objects(name)?.iter().map(Fields::as_text).collect(),
            _ => Ok(self.get(name)?.into_iter().collect()),
        }
    }

    /// This block as the model sees it.
    pub fn as_text(&self) -> Result<String> {
        let kind: String = self.required("type")?;
        if kind.ends_with("text") {
            return self.required("text");
        }
        let kind: String = kind.chars().take(MAX_KIND_CHARACTERS).collect();
        let mut texts = Vec::new();
        gather(&|key| self.raw(key), &mut texts);
        if texts.is_empty() {
            self.log.note(&format!("left out of the prompt: {kind}"));
            return Ok(format!("[{kind} omitted: it cannot be shown here]"));
        }
        self.log.note(&format!("only its text is in the prompt: {kind}"));
        Ok(texts.join("\n"))
    }
}

fn gather<'a>(field: &dyn Fn(&str) -> Option<&'a Value>, texts: &mut Vec<&'a str>) {
    let is_plain_source = field("type").is_some_and(|kind| kind == "text");
    let data = field("data").filter(|_| is_plain_source);
    let source = field("source").filter(|source| source.is_object());
    for value in TEXT_KEYS.into_iter().filter_map(field).chain(data).chain(source) {
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            match value {
                Value::String(text) if !text.is_empty() => texts.push(text),
                Value::Object(entries) => gather(&|key| entries.get(key), texts),
                _ => {}
            }
        }
    }
}
