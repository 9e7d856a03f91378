//! Activations as 8-bit integers, with a scale for each run of 32.

use crate::isa::vectorised;
use crate::math::ROUNDER;

/// The most tokens that meet a panel of weights at a time.
pub const TILE_TOKENS: usize = 64;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Run {
    /// Four integers each.
    pub quads: [i32; 8],
    pub scale: f32,
    /// Of the rounded values, which a format's offsets multiply: of all, and of each half.
    sum: f32,
    half_sums: [f32; 2],
    /// The integers' sum times −128. A dot product that starts from this may take signed weights as unsigned bytes.
    pub unsigned_correction: i32,
}

impl Run {
    /// The sum of the rounded values in one of 1 or 2 groups.
    #[inline(always)]
    pub fn group_sum(&self, groups: usize, group: usize) -> f32 {
        if groups == 1 { self.sum } else { self.half_sums[group] }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct WideRun {
    /// Two integers each: of every four, the even ones and then the odd.
    pub pairs: [i32; 16],
    pub scale: f32,
}

/// `[columns / 32][tokens]`, in the forms that were asked for.
#[derive(Default)]
pub struct Tile {
    pub narrow: Vec<Run>,
    pub wide: Vec<WideRun>,
}

/// One of a tile's forms.
pub trait Rounded: Sized {
    const IS_WIDE: bool;

    fn of(tile: &Tile) -> &[Self];
}

impl Rounded for Run {
    const IS_WIDE: bool = false;

    fn of(tile: &Tile) -> &[Self] {
        &tile.narrow
    }
}

impl Rounded for WideRun {
    const IS_WIDE: bool = true;

    fn of(tile: &Tile) -> &[Self] {
        &tile.wide
    }
}

vectorised! {
    /// `values` is `[tokens][columns]`.
    pub fn round_tile(values: &[f32], columns: usize, narrow: bool, wide: bool) -> Tile {
        let (tokens, count) = (values.len() / columns, |wanted| if wanted { values.len() / 32 } else { 0 });
        let mut tile = Tile { narrow: vec![Run::default(); count(narrow)], wide: vec![WideRun::default(); count(wide)] };
        for (token, row) in values.chunks_exact(columns).enumerate() {
            for (index, values) in row.as_chunks::<32>().0.iter().enumerate() {
                // Magnitudes order as their bits do, and NaN above them all, so that it reaches the results.
                let most = values.iter().fold(0, |most, value| most.max(value.abs().to_bits()));
                let scale = f32::from_bits(most) / 127.0;
                let inverse = if scale > f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
                let (mut integers, mut sums) = ([0i8; 32], [0; 2]);
                for (integer, value) in integers.iter_mut().zip(values) {
                    *integer = (value * inverse + ROUNDER).to_bits() as i8;
                }
                if let Some(run) = tile.wide.get_mut(index * tokens + token) {
                    let ordered: [i16; 32] = std::array::from_fn(|at| integers[at & !3 | (at & 1) << 1 | (at & 2) >> 1].into());
                    *run = WideRun { pairs: bytemuck::cast(ordered), scale };
                }
                if let Some(run) = tile.narrow.get_mut(index * tokens + token) {
                    for (sum, half) in sums.iter_mut().zip(integers.as_chunks::<16>().0) {
                        *sum = half.iter().map(|&integer| i16::from(integer)).sum::<i16>();
                    }
                    let (sum, half_sums) = (scale * f32::from(sums[0] + sums[1]), sums.map(|sum| scale * f32::from(sum)));
                    let unsigned_correction = -128 * i32::from(sums[0] + sums[1]);
                    *run = Run { quads: bytemuck::cast(integers), scale, sum, half_sums, unsigned_correction };
                }
            }
        }
        tile
    }
}
