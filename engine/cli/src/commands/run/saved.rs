//! The file of `/save` and `/load`, which is also what the chat page exports and imports.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use pronghorn_chat::{Message, Role};
use pronghorn_image::ImageFile;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::attachment::{Attachment, Entry};

const FORMAT: &str = "pronghorn-chat";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct SavedConversation {
    #[serde(default)]
    system: String,
    messages: Vec<SavedMessage>,
}

#[derive(Serialize, Deserialize)]
struct SavedMessage {
    role: SavedRole,
    content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    attachments: Vec<SavedAttachment>,
}

#[derive(Serialize, Deserialize)]
struct SavedAttachment {
    name: String,
    /// A data URL. The page's other attachments have a text instead.
    image: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SavedRole {
    User,
    Assistant,
}

/// Replaces only an empty file or one that [`load`] takes, and only once the new one is whole.
pub fn save(path: &Path, system: Option<&str>, messages: &[Entry]) -> Result<()> {
    let is_free = path.metadata().map_or(true, |metadata| metadata.is_file() && metadata.len() == 0);
    ensure!(is_free || load(path).is_ok(), "{} exists, and is not one saved conversation", path.display());
    let attachment =
        |image: &Attachment| SavedAttachment { name: image.name.clone(), image: Some(image.file.data_url()) };
    let message = |Entry { message, images }: &Entry| SavedMessage {
        role: if message.role == Role::User { SavedRole::User } else { SavedRole::Assistant },
        content: message.content.clone(),
        reasoning: message.reasoning.clone(),
        attachments: images.iter().map(attachment).collect(),
    };
    let messages = messages.iter().map(message).collect();
    let conversation = SavedConversation { system: system.unwrap_or_default().into(), messages };
    let document = json!({"format": FORMAT, "version": VERSION, "conversations": [conversation]});

    let write = || -> Result<()> {
        // A link stays, and its target is replaced.
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(format!("{document:#}\n").as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Returns the system prompt and the messages.
pub fn load(path: &Path) -> Result<(Option<String>, Vec<Entry>)> {
    let entries = |SavedConversation { system, messages }| {
        Ok((Some(system).filter(|text| !text.is_empty()), messages.into_iter().map(entry).collect::<Result<_>>()?))
    };
    read(path).and_then(entries).with_context(|| format!("cannot load {}", path.display()))
}

fn entry(saved: SavedMessage) -> Result<Entry> {
    let role = match saved.role {
        SavedRole::User => Role::User,
        SavedRole::Assistant => Role::Assistant,
    };
    let mut message = Message::new(role, saved.content);
    message.reasoning = saved.reasoning.filter(|text| !text.is_empty());
    let image = |SavedAttachment { name, image }| {
        let url = image.context("it has attachments of text, which only the chat page reads")?;
        let file = ImageFile::from_base64(&url).with_context(|| name.clone())?;
        Ok(Attachment { name, file: file.into() })
    };
    Ok(Entry { message, images: saved.attachments.into_iter().map(image).collect::<Result<_>>()? })
}

fn read(path: &Path) -> Result<SavedConversation> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    let text = BufReader::new(DecodeReaderBytes::new(File::open(path)?));
    let mut document: Value = serde_json::from_reader(text).context("it is not JSON")?;
    ensure!(document["format"] == FORMAT, "it is not a saved conversation");
    ensure!(document["version"] == VERSION, "it has version {}, and this program reads {VERSION}", document["version"]);
    let conversations: Vec<SavedConversation> = serde_json::from_value(document["conversations"].take())?;
    let count = conversations.len();
    let Ok([conversation]) = <[_; 1]>::try_from(conversations) else {
        bail!("it holds {count} conversations; export one by itself");
    };
    Ok(conversation)
}
