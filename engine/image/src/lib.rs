//! From an image's file to the embeddings that a model reads: its header, its pixels, its size, and a cache of the result.

mod cache;
mod file;
mod resize;
mod sizing;

pub use cache::{Encoded, ImageCache};
pub use file::{ImageFile, MAX_FILE_BYTES};
pub use sizing::{Grid, Sizing};

use file::{MAX_ASPECT, MAX_MEGAPIXELS};

/// Each but the last is the fault of the file, and reads well after its name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the image cannot be read: {0}")]
    Unreadable(std::io::Error),
    #[error("the image is not in base64")]
    NotBase64,
    #[error("the image is not a PNG, JPEG, WebP or GIF")]
    UnknownFormat,
    #[error("the image is over {} MiB", MAX_FILE_BYTES >> 20)]
    TooManyBytes,
    #[error("the image is {width} by {height} pixels, which is over {MAX_MEGAPIXELS} megapixels")]
    TooManyPixels { width: usize, height: usize },
    #[error("the image is {width} by {height} pixels, and one side may be at most {MAX_ASPECT} times the other")]
    TooNarrow { width: usize, height: usize },
    /// In the decoder's words, which may quote the file.
    #[error("the image cannot be decoded: {0}")]
    Damaged(String),
    #[error("the image encoder failed: {0}")]
    Encoder(pronghorn_model::BackendError),
}

impl From<image::ImageError> for Error {
    fn from(error: image::ImageError) -> Self {
        Self::Damaged(error.to_string())
    }
}
