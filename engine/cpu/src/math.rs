//! Small operations on vectors.

use pronghorn_model::{Position, Rotation};

use crate::isa::vectorised;

/// Values that a loop keeps in registers: four of AVX2's, or two of AVX-512's.
pub const LANES: usize = 32;

/// `count` zeros that start on a cache line, in `memory`.
pub fn aligned(memory: &mut Vec<f32>, count: usize) -> &mut [f32] {
    const LINE_BYTES: usize = 64;
    *memory = vec![0.0; count + LINE_BYTES / size_of::<f32>()];
    let start = memory.as_ptr().addr().wrapping_neg() % LINE_BYTES / size_of::<f32>();
    &mut memory[start..][..count]
}

#[inline(always)]
pub fn total(lanes: [f32; LANES]) -> f32 {
    let [a, b, c, d, e, f, g, h] =
        std::array::from_fn(|lane| (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 16] + lanes[lane + 24]));
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    total(lanes) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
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

/// For the few scores of a token's chosen experts.
pub fn softmax(scores: &mut [f32]) {
    let most = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = exp(*score - most));
    scale(scores, 1.0 / scores.iter().sum::<f32>());
}

vectorised! {
    /// Scales each run of `width` values to the given length.
    pub fn l2_norm(values: &mut [f32], width: usize, length: f32, epsilon: f32) {
        for run in values.chunks_mut(width) {
            scale(run, length / (dot(run, run) + epsilon).sqrt());
        }
    }

    /// The sum of the positive dot products of a key with each head of a query.
    pub fn index_score(query: &[f32], key: &[f32]) -> f32 {
        let mut score = 0.0;
        for head in query.chunks(key.len()) {
            score += dot(head, key).max(0.0);
        }
        score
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
    pub fn new(rotation: &Rotation, position: Position) -> Self {
        let angles =
            rotation.frequencies.iter().zip(position.iter().cycle()).map(|(frequency, &at)| at as f32 * frequency);
        Self { sin_cos: angles.map(f32::sin_cos).collect(), neighbours: rotation.neighbours }
    }

    /// For the vision encoder, whose pairs turn first with the row and then with the column.
    pub fn of_patch(frequencies: &[f32], place: [usize; 2]) -> Self {
        let angles = place.into_iter().flat_map(|at| frequencies.iter().map(move |frequency| at as f32 * frequency));
        Self { sin_cos: angles.map(f32::sin_cos).collect(), neighbours: false }
    }

    pub fn apply(&self, head: &mut [f32]) {
        for (pair, (sin, cos)) in self.sin_cos.iter().enumerate() {
            let (a, b) = if self.neighbours { (2 * pair, 2 * pair + 1) } else { (pair, pair + self.sin_cos.len()) };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}

vectorised! {
    /// One token of a causal convolution of each channel, and then SiLU. `rows` has each tap's input, oldest first, and
    /// `weights` is `[channels][taps]`.
    pub fn convolve(rows: &[&[f32]], weights: &[f32], out: &mut [f32]) {
        let channels = out.len();
        // Every published model has four taps, and a known number vectorises.
        if let (&[a, b, c, d], (weights, _)) = (rows, weights.as_chunks::<4>()) {
            let (rows, weights) = ([a, b, c, d].map(|row| &row[..channels]), &weights[..channels]);
            for (i, (value, w)) in out.iter_mut().zip(weights).enumerate() {
                *value = silu(w[0] * rows[0][i] + w[1] * rows[1][i] + w[2] * rows[2][i] + w[3] * rows[3][i]);
            }
        } else {
            for (i, (value, weights)) in out.iter_mut().zip(weights.chunks(rows.len())).enumerate() {
                *value = silu(weights.iter().zip(rows).map(|(weight, row)| weight * row[i]).sum());
            }
        }
    }
}

/// Drops the oldest rows of a convolution's history, which are its first, to take in these.
pub fn remember(history: &mut [f32], rows: &[f32]) {
    let taken = rows.len().min(history.len());
    let kept = history.len() - taken;
    history.copy_within(taken.., 0);
    history[kept..].copy_from_slice(&rows[rows.len() - taken..]);
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;
    use crate::isa::Isa;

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
            let (mut rows, mut value) = (vec![&[0.0][..]; taps], [0.0]);
            rows[taps - 1] = &[100.0];
            Isa::Scalar.convolve(&rows, &[1.0, 2.0, 3.0, 4.0, 5.0][..taps], &mut value);
            assert_eq!(value[0], 100.0 * taps as f32);
        }
    }

    #[test]
    fn a_history_keeps_the_latest_rows_however_many_come() {
        for (rows, expected) in [(0, [1.0, 2.0, 3.0]), (1, [2.0, 3.0, 4.0]), (4, [5.0, 6.0, 7.0])] {
            let mut history = [1.0, 2.0, 3.0];
            remember(&mut history, &[4.0, 5.0, 6.0, 7.0][..rows]);
            assert_eq!(history, expected);
        }
        remember(&mut [], &[1.0]);
    }

    #[test]
    fn every_instruction_set_gives_the_scalar_bits_for_norms_activations_and_convolutions() {
        const WIDTH: usize = 5 * LANES + 7;
        let mut random = Random::new(2);
        let mut inputs: Vec<f32> = (0..4 * WIDTH).map(|_| random.below(2001) as f32 / 250.0 - 4.0).collect();
        inputs.iter_mut().step_by(53).for_each(|outlier| *outlier *= 1e4);
        let results = |isa: Isa| {
            let rows: Vec<_> = inputs.chunks(WIDTH).collect();
            let mut results = [(); 5].map(|()| rows[0].to_vec());
            isa.rms_norm(&mut results[0], WIDTH, rows[1], 1e-6);
            isa.l2_norm(&mut results[1], WIDTH, 0.5, 1e-6);
            isa.times_silu(&mut results[2], rows[1]);
            isa.times_sigmoid(&mut results[3], rows[1]);
            isa.convolve(&rows, &inputs, &mut results[4]);
            (results, isa.index_score(&inputs, rows[2]))
        };
        for (set, isa) in Isa::available() {
            assert!(results(isa) == results(Isa::Scalar), "{set}");
        }
    }
}
