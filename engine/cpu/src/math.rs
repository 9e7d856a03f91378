//! Small operations on vectors. Those marked `vectorised!` have a copy for AVX2, which gives the same bits.

use pronghorn_model::Rotation;

macro_rules! vectorised {
    ($($function:item)*) => { $(#[multiversion::multiversion(targets("x86_64+avx2+fma"))] $function)* };
}
pub(crate) use vectorised;

/// Values that a loop keeps in registers: four of AVX2's.
pub const LANES: usize = 32;

#[inline(always)]
pub fn total([a, b, c, d, e, f, g, h]: [f32; 8]) -> f32 {
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    let eight = std::array::from_fn(|lane| (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 16] + lanes[lane + 24]));
    total(eight) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

#[inline(always)]
pub fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// Adding this to a small number leaves it rounded, as an integer, in the low bits.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Within 3 parts in 10⁷, with no branch. It stops at e^±60, so that its products are not subnormal, which is slow.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(-60.0, 60.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let halvings = shifted - ROUNDER;
    // ln 2 in two pieces, of which the first multiplies exactly.
    let rest = x - halvings * (355.0 / 512.0) + halvings * 2.121_944_4e-4;
    let series =
        [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

vectorised! {
    pub fn softmax(scores: &mut [f32]) {
        let (mut most, mut sums) = ([f32::NEG_INFINITY; 8], [0.0; 8]);
        let (eights, rest) = scores.as_chunks::<8>();
        eights.iter().for_each(|eight| (0..8).for_each(|i| most[i] = if eight[i] > most[i] { eight[i] } else { most[i] }));
        let most = most.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max);
        scores.iter_mut().for_each(|score| *score = exp(*score - most));
        let (eights, rest) = scores.as_chunks::<8>();
        eights.iter().for_each(|eight| (0..8).for_each(|i| sums[i] += eight[i]));
        scale(scores, 1.0 / (total(sums) + rest.iter().sum::<f32>()));
    }

    /// Normalises each run of `width` values by itself. `weights` repeats if it is shorter than `values`.
    pub fn rms_norm(values: &mut [f32], width: usize, weights: &[f32], epsilon: f32) {
        for (run, weights) in values.chunks_mut(width).zip(weights.chunks(width).cycle()) {
            let factor = 1.0 / (dot(run, run) / width as f32 + epsilon).sqrt();
            run.iter_mut().zip(weights).for_each(|(value, weight)| *value *= factor * weight);
        }
    }

    pub fn times_silu(values: &mut [f32], gates: &[f32]) {
        for (value, gate) in values.iter_mut().zip(gates) {
            *value *= silu(*gate);
        }
    }

    pub fn times_sigmoid(values: &mut [f32], gates: &[f32]) {
        for (value, gate) in values.iter_mut().zip(gates) {
            *value *= sigmoid(*gate);
        }
    }
}

/// The indices of the `count` largest scores, in ascending order. The earliest wins among equals.
pub fn top_indices(scores: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..scores.len()).collect();
    if count < indices.len() {
        indices.select_nth_unstable_by(count, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        indices.truncate(count);
        indices.sort_unstable();
    }
    indices
}

/// How far a choice of top scores is from a tie: the gap below the last one chosen, in standard deviations of all.
pub fn margin(scores: &[f32], chosen: &[usize]) -> f32 {
    let last_chosen = chosen.iter().map(|&index| scores[index]).fold(f32::INFINITY, f32::min);
    let others = scores.iter().enumerate().filter(|(index, _)| chosen.binary_search(index).is_err());
    let Some(best_other) = others.map(|(_, &score)| score).reduce(f32::max) else { return f32::INFINITY };
    let mean = scores.iter().sum::<f32>() / scores.len() as f32;
    let variance = scores.iter().map(|score| (score - mean).powi(2)).sum::<f32>() / scores.len() as f32;
    (last_chosen - best_other) / variance.sqrt().max(f32::MIN_POSITIVE)
}

/// The rotary embedding of one position.
pub struct Rope {
    sin_cos: Vec<(f32, f32)>,
    neighbours: bool,
}

impl Rope {
    pub fn new(rotation: &Rotation, position: usize) -> Self {
        let sin_cos = rotation.frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos()).collect();
        Self { sin_cos, neighbours: rotation.neighbours }
    }

    pub fn apply(&self, head: &mut [f32]) {
        for (pair, (sin, cos)) in self.sin_cos.iter().enumerate() {
            let (a, b) = if self.neighbours { (2 * pair, 2 * pair + 1) } else { (pair, pair + self.sin_cos.len()) };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}

vectorised! {
    /// One token of a causal convolution of each channel, and then SiLU, in place. `history` is
    /// `[(taps − 1) × spacing][channels]`, oldest first, and takes in the input.
    pub fn convolve(history: &mut [f32], values: &mut [f32], weights: &[f32], spacing: usize) {
        let (channels, input) = (values.len(), values.to_vec());
        let taps = weights.len() / channels;
        let row = |tap: usize| if tap + 1 == taps { &input[..] } else { &history[tap * spacing * channels..][..channels] };
        // Every published model has four taps, and a known number vectorises.
        if let (4, (weights, _)) = (taps, weights.as_chunks::<4>()) {
            let (rows, weights) = ([0, 1, 2, 3].map(row), &weights[..channels]);
            for (i, (value, w)) in values.iter_mut().zip(weights).enumerate() {
                *value = silu(w[0] * rows[0][i] + w[1] * rows[1][i] + w[2] * rows[2][i] + w[3] * rows[3][i]);
            }
        } else {
            for (i, (value, weights)) in values.iter_mut().zip(weights.chunks(taps)).enumerate() {
                *value = silu((0..taps).map(|tap| weights[tap] * row(tap)[i]).sum());
            }
        }
        if let Some(kept) = history.len().checked_sub(channels) {
            history.copy_within(channels.., 0);
            history[kept..].copy_from_slice(&input);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_close_and_passes_nan_on() {
        for x in (-5900..5900).map(|step| step as f32 / 99.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 5e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan() && exp(f32::NEG_INFINITY) < 1e-25 && sigmoid(1e9) == 1.0);
    }

    #[test]
    fn a_convolution_of_any_length_gives_its_last_tap_the_current_token() {
        for taps in 1..=5 {
            let (weights, mut history, mut value) = ([1.0, 2.0, 3.0, 4.0, 5.0], vec![0.0; taps - 1], [100.0]);
            convolve(&mut history, &mut value, &weights[..taps], 1);
            assert_eq!((value[0], history.last()), (100.0 * taps as f32, (taps > 1).then_some(&100.0)));
        }
    }
}
