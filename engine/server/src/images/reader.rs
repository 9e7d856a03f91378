//! Gets the files of one request's images, and reads their headers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use percent_encoding::percent_decode_str;
use pronghorn_image::ImageFile;

use super::source::Source;
use super::{ImageOffer, refusal};
use crate::admission::MAX_BODY_BYTES_WITH_IMAGES;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;

/// For all of a request's URLs together.
const FETCHING_TIME: Duration = Duration::from_secs(30);

pub struct NamedImage {
    /// The path of its block in the request, for messages.
    pub name: String,
    pub file: ImageFile,
    pub tokens: usize,
}

#[derive(Default)]
pub struct ImageReader {
    /// In the order in which they were read.
    pub images: Vec<NamedImage>,
    bytes: usize,
    first_fetch: Option<Instant>,
}

impl ImageReader {
    /// Returns whether the block is an image.
    pub fn read(&mut self, offer: &ImageOffer, block: &Fields) -> Result<bool> {
        let Some(source) = Source::of(block.values()) else { return Ok(false) };
        let name = block.name();
        let wrong = |problem: &str| ApiError::invalid(format!("{name}: {problem}"));
        let file = match source {
            Source::Inline(text) => ImageFile::from_base64(text),
            Source::Url(url) => {
                let off = "images are not fetched; send it in base64, or start the server with --media-allow-urls";
                let fetcher = offer.fetcher.as_ref().ok_or_else(|| wrong(off))?;
                let time_left =
                    FETCHING_TIME.saturating_sub(self.first_fetch.get_or_insert_with(Instant::now).elapsed());
                let failed = |error| ApiError::quoting(format!("{name}: the image cannot be fetched"), error);
                ImageFile::read(fetcher.get(url, time_left).map_err(failed)?)
            }
            Source::File(path) => {
                let off = "files are not read; send the image in base64, or start the server with --media-path";
                let folder = offer.folder.as_ref().ok_or_else(|| wrong(off))?;
                let path =
                    file_within(folder, path).ok_or_else(|| wrong("there is no such file under --media-path"))?;
                ImageFile::open(&path)
            }
            Source::Unknown => return Err(wrong("expected an image in base64 or its URL; a file_id is not supported")),
        };
        let file = file.map_err(|error| refusal(name, error))?;

        self.bytes += file.bytes().len();
        let too_much =
            format_args!("{name}: the images' files are over {} MiB in all", MAX_BODY_BYTES_WITH_IMAGES >> 20);
        require(self.bytes <= MAX_BODY_BYTES_WITH_IMAGES, too_much)?;
        self.images.push(NamedImage { name: name.into(), tokens: offer.cache.grid(&file).tokens(), file });
        Ok(true)
    }
}

/// The path is judged once its links are resolved. A file outside is like a missing one, so a client learns nothing of it.
fn file_within(folder: &Path, escaped: &str) -> Option<PathBuf> {
    let path: Vec<u8> = percent_decode_str(escaped).collect();
    let path = folder.join(OsStr::from_bytes(&path)).canonicalize().ok()?;
    // Opening a pipe would wait for a writer.
    (path.starts_with(folder) && path.is_file()).then_some(path)
}
