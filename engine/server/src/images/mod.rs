//! The images of chat requests: where their files come from, and how they get to the encoder.

mod fetch;
mod queue;
mod reader;
mod source;

use std::io;
use std::path::{Path, PathBuf};

use pronghorn_image::ImageCache;

use crate::error::ApiError;
use fetch::Fetcher;
pub use queue::{ImageUsage, PromptImage, encode};
pub use reader::{ImageReader, NamedImage};
pub use source::{inline_bytes, names_url};

/// The addresses from which the server may fetch an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addresses {
    Public,
    /// Those of this machine and its private networks too.
    Any,
}

/// What a server needs to take images. At first it takes only those that are inside a request.
pub struct ImageOffer {
    pub(crate) cache: ImageCache,
    /// With its links resolved.
    folder: Option<PathBuf>,
    fetcher: Option<Fetcher>,
}

impl ImageOffer {
    pub fn new(cache: ImageCache) -> Self {
        Self { cache, folder: None, fetcher: None }
    }

    /// Lets a `file://` URL name any file under `folder`.
    pub fn allow_files(&mut self, folder: &Path) -> io::Result<()> {
        self.folder = Some(folder.canonicalize()?);
        Ok(())
    }

    pub fn allow_urls(&mut self, addresses: Addresses) {
        self.fetcher = Some(Fetcher::new(addresses));
    }

    pub(crate) fn allows_urls(&self) -> bool {
        self.fetcher.is_some()
    }
}

/// `name` is the path of the image's block in its request.
fn refusal(name: &str, error: pronghorn_image::Error) -> ApiError {
    use pronghorn_image::Error::{Damaged, Encoder, Unreadable};
    match error {
        Encoder(_) => ApiError::internal(error),
        Damaged(detail) => ApiError::quoting(format!("{name}: the image cannot be decoded"), detail),
        Unreadable(detail) => ApiError::quoting(format!("{name}: the image cannot be read"), detail),
        _ => ApiError::invalid(format!("{name}: {error}")),
    }
}
