//! The decoders of images, and the resize. A file gives an error, or as many pixels as its header promised.

#![no_main]

use pronghorn_image::{ImageFile, Sizing};

const TOKEN_SIDE: usize = 32;
/// A header may claim any size, and decoding a large one would take seconds.
const MAX_PIXELS: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(file) = ImageFile::read(input).ok().filter(|file| file.width() * file.height() <= MAX_PIXELS) else {
        return;
    };
    let sizing = Sizing::new(TOKEN_SIDE, 0, 16 * TOKEN_SIDE.pow(2));
    if let Ok(pixels) = sizing.pixels(&file) {
        assert_eq!(pixels.rgb.len(), 3 * TOKEN_SIDE.pow(2) * sizing.grid(file.width(), file.height()).tokens());
    }
});
