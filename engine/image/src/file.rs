//! An image's file. At first only its header is decoded, so every limit is checked before its pixels take memory.

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use pronghorn_model::Pixels;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::Error;

pub const MAX_FILE_BYTES: usize = 20 << 20;
/// Of 2²⁰ pixels each, so that the photo of a camera that is sold as having this many passes.
pub const MAX_MEGAPIXELS: usize = 64;
/// The longer side over the shorter, as in transformers.
pub const MAX_ASPECT: usize = 200;
/// For what a header may unpack, such as a PNG's compressed colour profile.
const HEADER_MEMORY_BYTES: u64 = 32 << 20;
/// For a decoder's own buffers, such as a GIF's frame in four bytes a pixel.
const DECODER_MEMORY_BYTES: u64 = HEADER_MEMORY_BYTES + 4 * ((MAX_MEGAPIXELS as u64) << 20);
const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

pub struct ImageFile {
    bytes: Vec<u8>,
    digest: [u8; 32],
    format: ImageFormat,
    orientation: Orientation,
    /// These two are of the picture once it is upright.
    width: usize,
    height: usize,
}

impl ImageFile {
    /// The format is told by the bytes, as names and media types are often wrong.
    pub fn new(bytes: Vec<u8>) -> Result<Self, Error> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Error::TooManyBytes);
        }
        let format = image::guess_format(&bytes).ok().filter(|format| FORMATS.contains(format));
        let format = format.ok_or(Error::UnknownFormat)?;
        let mut header = decoder(&bytes, format, HEADER_MEMORY_BYTES)?;
        let orientation = header.orientation()?;
        let (across, down) = header.dimensions();
        drop(header);

        let (width, height) = if is_sideways(orientation) { (down, across) } else { (across, down) };
        let (width, height) = (width as usize, height as usize);
        if width * height > MAX_MEGAPIXELS << 20 {
            return Err(Error::TooManyPixels { width, height });
        }
        if width * height == 0 {
            return Err(Error::Damaged("it has no pixels".into()));
        }
        if width.max(height) > MAX_ASPECT * width.min(height) {
            return Err(Error::TooNarrow { width, height });
        }
        Ok(Self { digest: Sha256::digest(&bytes).into(), bytes, format, orientation, width, height })
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(File::open(path).map_err(Error::Unreadable)?)
    }

    /// Reads no further than the limit.
    pub fn read(source: impl Read) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(Error::Unreadable)?;
        Self::new(bytes)
    }

    /// `text` is a data URL, or the base64 alone. That may be broken into lines, as the `base64` command writes it.
    pub fn from_base64(text: &str) -> Result<Self, Error> {
        let digits = match text.strip_prefix("data:") {
            Some(rest) => rest.split_once(";base64,").ok_or(Error::NotBase64)?.1,
            None => text,
        };
        let digits: String = digits.lines().map(str::trim).collect();
        Self::new(BASE64.decode(digits).map_err(|_| Error::NotBase64)?)
    }

    pub fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.format.to_mime_type(), BASE64.encode(&self.bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The SHA-256 of its bytes.
    pub fn digest(&self) -> &[u8; 32] {
        &self.digest
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn height(&self) -> usize {
        self.height
    }

    /// The picture that it shows, upright and over white. Of an animation that is the first frame.
    pub fn decode(&self) -> Result<Pixels, Error> {
        if self.format == ImageFormat::Jpeg && !is_whole_jpeg(&self.bytes) {
            return Err(Error::Damaged("the JPEG is cut short".into()));
        }
        let stored = DynamicImage::from_decoder(decoder(&self.bytes, self.format, DECODER_MEMORY_BYTES)?)?;
        let mut picture = DynamicImage::from(over_white(stored));
        picture.apply_orientation(self.orientation);
        Ok(Pixels::new(self.width, self.height, picture.into_bytes()))
    }
}

fn decoder(bytes: &[u8], format: ImageFormat, memory_bytes: u64) -> Result<impl ImageDecoder, Error> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(memory_bytes);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

fn is_sideways(orientation: Orientation) -> bool {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
}

/// Whether the end marker comes after the first scan. The decoder would show what is missing as grey, and say nothing.
///
/// The segments before the scan are skipped by their lengths, since a thumbnail in one has its own end marker.
fn is_whole_jpeg(mut rest: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    loop {
        rest = match rest {
            [0xff, START_OF_SCAN, scans @ ..] => return scans.array_windows().any(|pair| *pair == END_OF_IMAGE),
            // These markers have a length, which counts itself.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, later @ ..] => later,
            [] => return false,
        };
    }
}

fn over_white(stored: DynamicImage) -> RgbImage {
    const OPAQUE: u32 = u8::MAX as u32;
    const WHITE: u32 = u8::MAX as u32;
    if !stored.color().has_alpha() {
        return stored.into_rgb8();
    }
    let rgba = stored.into_rgba8();
    let width = rgba.width() as usize;
    let mut rgb = RgbImage::new(rgba.width(), rgba.height());
    rgb.par_chunks_exact_mut(3 * width).zip(rgba.par_chunks_exact(4 * width)).for_each(|(flat, row)| {
        for (flat, &[red, green, blue, alpha]) in flat.as_chunks_mut().0.iter_mut().zip(row.as_chunks().0) {
            let alpha = u32::from(alpha);
            let blend = |colour: u8| (u32::from(colour) * alpha + WHITE * (OPAQUE - alpha) + OPAQUE / 2) / OPAQUE;
            *flat = [red, green, blue].map(|colour| blend(colour) as u8);
        }
    });
    rgb
}
