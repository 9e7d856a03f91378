//! The small matmul of attention: for each head, a row of factors times a square tile.

use bytemuck::Zeroable;

use crate::simd::Simd;

/// The keys, or the columns of a head, that attention takes at a time.
pub const SIDE: usize = 32;
/// The heads whose sums stay in registers together, at two vectors each.
const MOST_HEADS: usize = 6;

pub type Row = [f32; SIDE];

/// Adds `factors[head][step] × tile[step]` to `sums[head]`, step by step. The tile may have fewer than SIDE rows.
pub fn add_products_plainly(sums: &mut [Row], factors: &[Row], tile: &[Row]) {
    for (sums, factors) in sums.iter_mut().zip(factors) {
        for (factor, row) in factors.iter().zip(tile) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum = factor.mul_add(*value, *sum));
        }
    }
}

/// Gives the same bits as [`add_products_plainly`].
#[inline(always)]
pub fn add_products<S: Simd>(simd: S, mut sums: &mut [Row], mut factors: &[Row], tile: &[Row]) {
    while let left @ 1.. = sums.len() {
        // Even shares, since one or two heads alone have too few sums to keep the multipliers busy.
        let heads = if left <= MOST_HEADS { left } else { left.div_ceil(2).min(MOST_HEADS) };
        match heads {
            1 => add_for_heads::<S, 1>(simd, sums, factors, tile),
            2 => add_for_heads::<S, 2>(simd, sums, factors, tile),
            3 => add_for_heads::<S, 3>(simd, sums, factors, tile),
            4 => add_for_heads::<S, 4>(simd, sums, factors, tile),
            5 => add_for_heads::<S, 5>(simd, sums, factors, tile),
            _ => add_for_heads::<S, MOST_HEADS>(simd, sums, factors, tile),
        }
        (sums, factors) = (&mut sums[heads..], &factors[heads..]);
    }
}

#[inline(always)]
fn add_for_heads<S: Simd, const HEADS: usize>(simd: S, sums: &mut [Row], factors: &[Row], tile: &[Row]) {
    let (sums, factors) = (&mut sums[..HEADS], &factors[..HEADS]);
    for strip in 0..SIDE / S::LANES {
        let (first, mut held) = (strip * S::LANES, [S::Floats::zeroed(); HEADS]);
        for head in 0..HEADS {
            held[head] = simd.load(&sums[head][first..]);
        }
        for step in 0..tile.len().min(SIDE) {
            let values = simd.load(&tile[step][first..]);
            for head in 0..HEADS {
                held[head] = simd.add_product(held[head], simd.splat(factors[head][step]), values);
            }
        }
        for head in 0..HEADS {
            simd.store(held[head], &mut sums[head][first..]);
        }
    }
}
