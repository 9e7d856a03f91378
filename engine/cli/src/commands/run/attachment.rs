//! The images that go with messages.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use pronghorn_chat::Message;
use pronghorn_image::{ImageCache, ImageFile};
use pronghorn_model::Image;

#[derive(Clone)]
pub struct Attachment {
    /// Its file's, without the folder.
    pub name: String,
    pub file: Arc<ImageFile>,
}

/// One message of a conversation.
pub struct Entry {
    pub message: Message,
    pub images: Vec<Attachment>,
}

impl Attachment {
    pub fn read(path: &Path) -> Result<Self> {
        let file = ImageFile::open(path).with_context(|| path.display().to_string())?;
        Ok(Self { name: path.file_name().unwrap_or_default().to_string_lossy().into(), file: file.into() })
    }

    /// Commas part the files of a list, as in llama-cli, unless they are in the name of a file that exists.
    pub fn read_lists(lists: &[PathBuf]) -> Result<Vec<Self>> {
        let paths = lists.iter().flat_map(|list| match list.to_str().filter(|_| !list.exists()) {
            Some(names) => names.split(',').map(Path::new).collect(),
            None => vec![list.as_path()],
        });
        paths.map(Self::read).collect()
    }

    pub fn encode(&self, cache: &ImageCache) -> Result<Arc<Image>> {
        let encoded = cache.encode(&self.file).with_context(|| self.name.clone())?;
        if encoded.time.is_some() && cache.grid(&self.file).is_shrunk {
            super::screen::note(&format!("{} was scaled down to --image-max-tokens.", self.name))?;
        }
        Ok(encoded.image)
    }
}

impl Entry {
    /// As the model sees it. The images come before the text, as the chat page sends them.
    pub fn shown(&self) -> Message {
        let mut message = self.message.clone();
        let text = std::mem::take(&mut message.content);
        self.images.iter().for_each(|_| message.push_image());
        message.content = text;
        message
    }
}
