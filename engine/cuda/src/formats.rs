//! The sizes of each format's tiles (kernels/tile.cuh), and the tables that some decode through.

use pronghorn_gguf::AnyFormat::{self, *};
use pronghorn_gguf::codebooks;

#[derive(Clone, Copy)]
pub struct Tiling {
    /// Bytes for each row of a unit.
    pub head: usize,
    /// Bytes for each 32 weights.
    pub body: usize,
    pub table: usize,
}

impl Tiling {
    pub fn of(format: AnyFormat) -> Self {
        let (head, body, table) = match format {
            F32 | F16 | BF16 => (0, 64, 0),
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 => (0, format.block_bytes(), 0),
            Q2_K => (4, 10, 0),
            Q3_K => (2, 14, 0),
            Q4_K => (8, 17, 0),
            Q5_K => (8, 21, 0),
            Q6_K => (2, 26, 0),
            IQ1_S => (2, 6, 8192),
            IQ1_M => (2, 7, 8192),
            IQ2_XXS => (2, 8, 1024),
            IQ2_XS => (2, 9, 4096),
            IQ2_S => (2, 10, 8192),
            IQ3_XXS => (2, 12, 1024),
            IQ3_S => (2, 14, 2048),
            IQ4_XS => (2, 17, 0),
            Q1_0 => (0, 5, 0),
            Q2_0 => (0, 9, 0),
            TQ1_0 | TQ2_0 => (2, 8, 0),
            NVFP4 => (0, 18, 0),
            F8_E4M3 => (0, 32, 0),
            _ => unreachable!("the tests go through every format, and {format} has no tiles"),
        };
        Self { head, body, table }
    }

    pub fn unit_columns(self) -> usize {
        if self.head > 0 { 256 } else { 128 }
    }

    /// Of 16 rows, padded to whole units.
    pub fn tile_bytes(self, columns: usize) -> usize {
        columns.div_ceil(self.unit_columns()) * (16 * self.head + self.unit_columns() / 2 * self.body)
    }
}

/// The format whose kernels read `format` once it is packed.
pub fn as_packed(format: AnyFormat) -> AnyFormat {
    match format {
        F32 | BF16 => F16,
        TQ1_0 => TQ2_0,
        _ => format,
    }
}

pub fn table(format: AnyFormat) -> Vec<u8> {
    let bytes = |levels: &[i8]| bytemuck::cast_slice(levels).to_vec();
    // Each half has four levels twice: signed from its top down, and plus one from its bottom up.
    let both_forms =
        |level: i8, pair: usize| (level as u32 & 3) << (14 - 2 * pair) | ((level + 1) as u32) << (2 * pair);
    let word = |levels: &[i8; 8]| (0..8).map(|k| both_forms(levels[k], k / 2) << (k % 2 * 16)).sum::<u32>();
    // The magnitudes 8, 25 and 43 become 0, 1 and 2.
    let nibbles = |magnitudes: &[i8; 8]| (0..8).map(|k| (magnitudes[k] as u32 / 16) << (4 * k)).sum::<u32>();
    match format {
        IQ1_S | IQ1_M => codebooks::IQ1.iter().flat_map(|levels| word(levels).to_le_bytes()).collect(),
        IQ2_XXS => codebooks::IQ2_XXS.iter().flat_map(|magnitudes| nibbles(magnitudes).to_le_bytes()).collect(),
        IQ2_XS => bytes(codebooks::IQ2_XS.as_flattened()),
        IQ2_S => bytes(codebooks::IQ2_S.as_flattened()),
        IQ3_XXS => bytes(codebooks::IQ3_XXS.as_flattened()),
        IQ3_S => bytes(codebooks::IQ3_S.as_flattened()),
        _ => Vec::new(),
    }
}
