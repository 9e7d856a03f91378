//! The arithmetic of attention for heads that share their keys.
//!
//! The scores and the sums of values are both small matmuls, in which a head's number meets a vector of keys, or of one
//! value's columns. Each sum is taken in order within one lane, so a head's result does not depend on its company.

use std::ops::Range;

use crate::isa::{Isa, vectorised};
use crate::kernels::tiles::{Row, SIDE};
use crate::math::{aligned, exp, total};
use crate::state::Cache;

/// One head of one token.
pub struct Head<'a> {
    pub query: &'a [f32],
    /// Empty if the attention is not gated.
    pub gate: &'a [f32],
    /// How many of its group's keys it sees.
    pub keys: usize,
    pub result: &'a mut [f32],
}

/// Each range of `visible` is whole blocks of the cache's keys, but for the end of the last.
pub fn attend_group(
    isa: Isa,
    cache: &Cache,
    pages: &[u32],
    visible: &[Range<usize>],
    kv_head: usize,
    heads: &mut [Head],
) {
    let positions: Vec<_> = visible.iter().cloned().flatten().collect();
    let (size, count) = (heads[0].query.len(), heads.len());
    let (strips, groups) = (size.div_ceil(SIDE), positions.len().div_ceil(SIDE));
    let columns = kv_head * size..(kv_head + 1) * size;
    // All the groups of keys are read, and then those of values. Each is prefetched while the one before it is used.
    let mut upcoming = [&cache.keys, &cache.values]
        .into_iter()
        .flat_map(|paged| positions.chunks(SIDE).map(move |rows| (paged, rows)));
    let mut prefetch_next_group = || {
        if let Some((paged, rows)) = upcoming.next() {
            paged.prefetch(isa, pages, rows, columns.clone());
        }
    };
    prefetch_next_group();
    let mut memory = Vec::new();
    let memory = aligned(&mut memory, SIDE * (strips * SIDE + (2 * strips + groups) * count)).as_chunks_mut().0;
    // The keys or the values of a group, a tile for each strip of columns.
    let (tiles, memory) = memory.split_at_mut(strips * SIDE);
    // These two are `[strips][heads]`, and the scores are `[groups][heads]`.
    let (queries, memory) = memory.split_at_mut(strips * count);
    let (sums, scores) = memory.split_at_mut(strips * count);

    let factor = 1.0 / (size as f32).sqrt();
    for (index, head) in heads.iter_mut().enumerate() {
        // The result has room for the rotated query until it is worked out.
        head.result.copy_from_slice(head.query);
        cache.keys.rotate(head.result);
        for (row, query) in queries[index..].iter_mut().step_by(count).zip(head.result.chunks(SIDE)) {
            row.iter_mut().zip(query).for_each(|(scaled, value)| *scaled = factor * value);
        }
    }
    for (positions, scores) in positions.chunks(SIDE).zip(scores.chunks_mut(count)) {
        cache.keys.read_columns(isa, pages, positions, columns.start, &mut tiles[..size]);
        prefetch_next_group();
        for (queries, keys) in queries.chunks(count).zip(tiles[..size].chunks(SIDE)) {
            isa.add_tile_products(scores, queries, keys);
        }
    }
    let totals: Vec<_> = (0..count).map(|head| isa.weigh(&mut scores[head..], count, heads[head].keys)).collect();
    for (positions, weights) in positions.chunks(SIDE).zip(scores.chunks(count)) {
        cache.values.read_tiles(isa, pages, positions, columns.clone(), tiles);
        prefetch_next_group();
        for (sums, values) in sums.chunks_mut(count).zip(tiles.chunks(SIDE)) {
            isa.add_tile_products(sums, weights, &values[..positions.len()]);
        }
    }
    for (index, (head, total)) in heads.iter_mut().zip(totals).enumerate() {
        let inverse = 1.0 / total;
        for (result, sums) in head.result.chunks_mut(SIDE).zip(sums[index..].iter().step_by(count)) {
            result.iter_mut().zip(sums).for_each(|(result, sum)| *result = inverse * sum);
        }
        cache.values.rotate(head.result);
        isa.times_sigmoid(head.result, head.gate);
    }
}

vectorised! {
    /// Turns a head's scores, which are every `stride`th of these rows, into weights that are zero past its keys.
    /// Returns their total.
    fn weigh(scores: &mut [Row], stride: usize, keys: usize) -> f32 {
        let (mut most, mut totals) = ([f32::NEG_INFINITY; SIDE], [0.0; SIDE]);
        fill_unseen(scores, stride, keys, f32::NEG_INFINITY);
        for scores in scores.iter().step_by(stride) {
            for lane in 0..SIDE {
                most[lane] = if scores[lane] > most[lane] { scores[lane] } else { most[lane] };
            }
        }
        let most = most.into_iter().fold(f32::NEG_INFINITY, f32::max);
        for scores in scores.iter_mut().step_by(stride) {
            for score in scores {
                *score = exp(*score - most);
            }
        }
        // The exponential stops short of zero.
        fill_unseen(scores, stride, keys, 0.0);
        for weights in scores.iter().step_by(stride) {
            for lane in 0..SIDE {
                totals[lane] += weights[lane];
            }
        }
        total(totals)
    }
}

#[inline(always)]
fn fill_unseen(scores: &mut [Row], stride: usize, keys: usize, value: f32) {
    for group in keys / SIDE..scores.len().div_ceil(stride) {
        scores[group * stride][keys.saturating_sub(group * SIDE)..].fill(value);
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;
    use pronghorn_model::PAGE_TOKENS;

    use super::*;
    use crate::paged::Paged;

    const PAGES: [u32; 3] = [2, 0, 1];

    fn plain_attention(query: &[f32], keys: &[&[f32]], values: &[&[f32]]) -> Vec<f64> {
        let dot = |key: &&[f32]| query.iter().zip(*key).map(|(a, b)| f64::from(a * b)).sum::<f64>();
        let weights: Vec<_> = keys.iter().map(|key| (dot(key) / (query.len() as f64).sqrt()).exp()).collect();
        let sum = |at: usize| weights.iter().zip(values).map(|(weight, row)| weight * f64::from(row[at])).sum::<f64>();
        (0..query.len()).map(|at| sum(at) / weights.iter().sum::<f64>()).collect()
    }

    #[test]
    fn every_instruction_set_gives_plain_attention_and_the_same_bits_in_any_company() {
        let mut random = Random::new(5);
        // Eighths are exact in f16.
        let mut draw = |count| (0..count).map(|_| random.below(33) as f32 / 8.0 - 2.0).collect::<Vec<_>>();
        let (dense, sparse) = ([0..64, 64..141], [4..8, 20..60, 64..68, 128..143]);
        for (size, count, block, visible) in [(64, 13, SIDE, &dense[..]), (21, 7, 4, &sparse), (40, 2, 2, &sparse)] {
            let paged = |block| Paged::new(PAGES.len(), (PAGE_TOKENS, 2 * size), block);
            let mut cache = Cache { keys: paged(block), values: paged(1), ..Cache::default() };
            let rows: Vec<_> = (0..PAGES.len() * PAGE_TOKENS).map(|_| [draw(2 * size), draw(2 * size)]).collect();
            for (position, [key, value]) in rows.iter().enumerate() {
                cache.keys.write(&PAGES, position, key);
                cache.values.write(&PAGES, position, value);
            }
            let (queries, positions) = (draw(count * size), Vec::from_iter(visible.iter().cloned().flatten()));
            let seen = |head: usize| &positions[..positions.len() - 3 * head];
            let attend = |isa, which: Range<usize>| {
                let mut results = vec![0.0; which.len() * size];
                let mut heads = Vec::new();
                // A group reads no further than the head that sees most.
                let end = seen(which.start).last().unwrap() + 1;
                let visible: Vec<_> = visible.iter().map(|range| range.start..range.end.min(end)).collect();
                for (head, result) in which.zip(results.chunks_mut(size)) {
                    let query = &queries[head * size..][..size];
                    heads.push(Head { query, gate: &[], keys: seen(head).len(), result });
                }
                attend_group(isa, &cache, &PAGES, &visible, 1, &mut heads);
                results
            };
            let scalar = attend(Isa::Scalar, 0..count);
            for (head, (query, got)) in queries.chunks(size).zip(scalar.chunks(size)).enumerate() {
                let [keys, values] =
                    [0, 1].map(|at| Vec::from_iter(seen(head).iter().map(|&row| &rows[row][at][size..])));
                let expected = plain_attention(query, &keys, &values);
                assert!(got.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b).abs() < 1e-5), "size {size}");
            }
            for (set, isa) in Isa::available() {
                for first in 0..count {
                    assert!(attend(isa, first..count) == scalar[first * size..], "{set}, from {first} of size {size}");
                }
            }
        }
    }
}
