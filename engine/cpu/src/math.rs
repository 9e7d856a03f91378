//! Small operations on vectors.

use pronghorn_model::Rotation;

/// Summed in eight lanes, which the compiler can keep in one register.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

pub fn softmax(scores: &mut [f32]) {
    let most = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - most).exp());
    scale(scores, 1.0 / scores.iter().sum::<f32>());
}

/// Normalises each run of `width` values by itself. `weights` repeats if it is shorter than `values`.
pub fn rms_norm(values: &mut [f32], width: usize, weights: &[f32], epsilon: f32) {
    for (run, weights) in values.chunks_mut(width).zip(weights.chunks(width).cycle()) {
        let factor = 1.0 / (dot(run, run) / width as f32 + epsilon).sqrt();
        run.iter_mut().zip(weights).for_each(|(value, weight)| *value *= factor * weight);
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

/// The rotation of one position.
pub struct Turn {
    sin_cos: Vec<(f32, f32)>,
    neighbours: bool,
}

impl Turn {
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

/// One token of a causal convolution of each channel. `history` is `[(taps − 1) × spacing][channels]`, oldest first,
/// and takes in `current`.
pub fn convolve(history: &mut [f32], current: &[f32], weights: &[f32], spacing: usize) -> Vec<f32> {
    let channels = current.len();
    let taps = weights.len() / channels;
    let outputs = weights.chunks(taps).enumerate().map(|(channel, weights)| {
        let past = (0..taps - 1).map(|tap| weights[tap] * history[tap * spacing * channels + channel]);
        silu(past.sum::<f32>() + weights[taps - 1] * current[channel])
    });
    let outputs = outputs.collect();
    if let Some(kept) = history.len().checked_sub(channels) {
        history.copy_within(channels.., 0);
        history[kept..].copy_from_slice(current);
    }
    outputs
}
