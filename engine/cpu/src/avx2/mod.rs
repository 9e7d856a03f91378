//! The matrix kernels for AVX2. A run of a panel is unpacked once, and then meets a tile of tokens. A token's arithmetic
//! is the same however many others there are.

mod floats;
mod narrow;
mod unpack;
mod wide;

use std::arch::x86_64::*;

use bytemuck::cast;
use pronghorn_gguf::Format;

use crate::panel::{Layout, ROWS, by_format};
use crate::rounded::Tile;

/// Proof that the CPU has the features that the kernels are built for.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Each of `out` is one token's results for these panels' rows.
    pub fn multiply_panels(self, format: Format, panels: &[u8], tile: &Tile, out: &mut [&mut [f32]]) {
        // SAFETY: `self` shows that the CPU has the features.
        unsafe { by_format!(format, multiply(panels, tile, out)) }
    }

    /// For rows of floats as the file has them, and `[tokens][columns]` of input.
    pub fn multiply_floats(self, format: Format, rows: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
        // SAFETY: `self` shows that the CPU has the features.
        unsafe {
            match format {
                Format::F16 => floats::multiply::<16, false>(format, rows, input, out),
                Format::BF16 => floats::multiply::<16, true>(format, rows, input, out),
                _ => floats::multiply::<32, false>(format, rows, input, out),
            }
        }
    }

    /// Whole eights of f16.
    pub fn widen(self, halves: &[u16], out: &mut [f32]) {
        #[target_feature(enable = "avx2,f16c")]
        fn widen(halves: &[[u16; 8]], out: &mut [[f32; 8]]) {
            out.iter_mut().zip(halves).for_each(|(out, halves)| *out = cast(_mm256_cvtph_ps(cast(*halves))));
        }
        // SAFETY: `self` shows that the CPU has the features.
        unsafe { widen(halves.as_chunks().0, out.as_chunks_mut().0) }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply<const FORMAT: usize>(panels: &[u8], tile: &Tile, out: &mut [&mut [f32]]) {
    if const { Layout::of(Format::ALL[FORMAT]).wide } {
        wide::multiply::<FORMAT>(panels, &tile.wide, out)
    } else {
        narrow::multiply::<FORMAT>(panels, &tile.narrow, out)
    }
}

/// Gives each token its sums for one panel, less the rows that pad it.
#[inline]
fn store(out: &mut [&mut [f32]], panel: usize, sums: impl Iterator<Item = __m256>) {
    for (out, sums) in out.iter_mut().zip(sums) {
        let (out, sums) = (&mut out[panel * ROWS..], cast::<_, [f32; ROWS]>(sums));
        match out.first_chunk_mut::<ROWS>() {
            Some(out) => *out = sums,
            None => out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum),
        }
    }
}
