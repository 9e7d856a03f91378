//! The arithmetic of attention for heads that share their keys. Each head has a lane of the vectors, so nothing is summed
//! across lanes, and a head's result does not depend on its company.

use std::ops::Range;

use crate::math::{exp, times_sigmoid, vectorised};
use crate::state::{Cache, Paged};

/// Keys or values that are widened at a time.
const KEYS: usize = 32;

/// One head of one token.
pub struct Head<'a> {
    pub query: &'a [f32],
    /// Empty if the attention is not gated.
    pub gate: &'a [f32],
    /// How many of its group's keys it sees.
    pub keys: usize,
    pub result: &'a mut [f32],
}

/// N heads, as `[head size][N]`, `[keys][N]` and `[head size][N]`.
struct Bundle<const N: usize> {
    queries: Vec<[f32; N]>,
    scores: Vec<[f32; N]>,
    sums: Vec<[f32; N]>,
}

pub fn attend_group(cache: &Cache, pages: &[u32], visible: &[Range<usize>], kv_head: usize, mut heads: Vec<Head>) {
    let positions: Vec<_> = visible.iter().cloned().flatten().collect();
    // Each shape keeps 8 or 12 vectors of sums in registers.
    let attend = match heads.len() {
        ..=8 => attend::<8, 8>,
        count if count.is_multiple_of(24) => attend::<24, 4>,
        _ => attend::<16, 4>,
    };
    attend(cache, pages, &positions, kv_head, &mut heads);
    heads.iter_mut().for_each(|head| times_sigmoid(head.result, head.gate));
}

fn attend<const N: usize, const ROWS: usize>(
    cache: &Cache,
    pages: &[u32],
    positions: &[usize],
    kv_head: usize,
    heads: &mut [Head],
) {
    let size = heads[0].query.len();
    let (padded, factor) = (size.next_multiple_of(ROWS), 1.0 / (size as f32).sqrt());
    let bundle = |heads: &[Head]| {
        let zeros = |count| vec![[0.0; N]; count];
        let mut queries = zeros(padded);
        for (lane, head) in heads.iter().enumerate() {
            queries.iter_mut().zip(head.query).for_each(|(lanes, value)| lanes[lane] = factor * value);
        }
        Bundle { queries, scores: zeros(positions.len().next_multiple_of(ROWS)), sums: zeros(padded) }
    };
    let mut bundles: Vec<_> = heads.chunks(N).map(bundle).collect();
    let mut rows = vec![0.0; KEYS * padded];
    let mut sweep = |paged: &Paged, bundles: &mut [Bundle<N>], work: fn(&mut Bundle<N>, &[f32], Range<usize>)| {
        for (positions, first) in positions.chunks(KEYS).zip((0..).step_by(KEYS)) {
            for (&position, row) in positions.iter().zip(rows.chunks_mut(padded)) {
                paged.read(pages, position, kv_head * size, &mut row[..size]);
            }
            bundles.iter_mut().for_each(|bundle| work(bundle, &rows, first..first + positions.len()));
        }
    };
    sweep(&cache.keys, &mut bundles, score::<N, ROWS>);
    let totals: Vec<_> = (bundles.iter_mut().zip(heads.chunks(N)))
        .map(|(bundle, heads)| {
            weigh(&mut bundle.scores, std::array::from_fn(|lane| heads.get(lane).map_or(0, |head| head.keys as i32)))
        })
        .collect();
    sweep(&cache.values, &mut bundles, add_values::<N, ROWS>);
    for ((bundle, totals), heads) in bundles.iter().zip(totals).zip(heads.chunks_mut(N)) {
        for (lane, head) in heads.iter_mut().enumerate() {
            let inverse = 1.0 / totals[lane];
            head.result.iter_mut().zip(&bundle.sums).for_each(|(result, sums)| *result = inverse * sums[lane]);
        }
    }
}

#[inline(always)]
fn add_times<const N: usize>(sums: &mut [f32; N], factor: f32, lanes: &[f32; N]) {
    for lane in 0..N {
        sums[lane] = factor.mul_add(lanes[lane], sums[lane]);
    }
}

vectorised! {
    fn score<const N: usize, const ROWS: usize>(bundle: &mut Bundle<N>, keys: &[f32], which: Range<usize>) {
        let (queries, size) = (&bundle.queries[..], bundle.queries.len());
        let scores = bundle.scores[which.start..].as_chunks_mut::<ROWS>().0;
        for (scores, keys) in scores.iter_mut().zip(keys.chunks_exact(ROWS * size)) {
            let (keys, mut sums): ([_; ROWS], _) = (std::array::from_fn(|key| &keys[key * size..][..size]), [[0.0; N]; ROWS]);
            for (at, queries) in queries.iter().enumerate() {
                for row in 0..ROWS {
                    add_times(&mut sums[row], keys[row][at], queries);
                }
            }
            *scores = sums;
        }
    }

    /// Turns scores into weights, which are zero past a head's keys, and returns each head's total.
    fn weigh<const N: usize>(scores: &mut [[f32; N]], keys: [i32; N]) -> [f32; N] {
        let (mut most, mut totals) = ([f32::NEG_INFINITY; N], [0.0; N]);
        for (key, scores) in (0..).zip(&*scores) {
            for lane in 0..N {
                most[lane] = if (key < keys[lane]) & (scores[lane] > most[lane]) { scores[lane] } else { most[lane] };
            }
        }
        for (key, scores) in (0..).zip(scores) {
            for lane in 0..N {
                let weight = exp(scores[lane] - most[lane]);
                scores[lane] = if key < keys[lane] { weight } else { 0.0 };
                totals[lane] += scores[lane];
            }
        }
        totals
    }

    fn add_values<const N: usize, const ROWS: usize>(bundle: &mut Bundle<N>, values: &[f32], which: Range<usize>) {
        let (size, weights) = (bundle.sums.len(), &bundle.scores[which]);
        for (index, sums) in bundle.sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
            let mut held = *sums;
            for (values, weights) in values.chunks_exact(size).zip(weights) {
                let values = &values.as_chunks::<ROWS>().0[index];
                for row in 0..ROWS {
                    add_times(&mut held[row], values[row], weights);
                }
            }
            *sums = held;
        }
    }
}
