//! Gated DeltaNet. A slot holds the convolution's history, then each value head's state, key by value.

use pronghorn_model::{DeltaNet, OutputGate};

use crate::math::{
    LANES, convolve, dot, exp, rms_norm, scale, sigmoid, softplus, times_sigmoid, times_silu, vectorised,
};
use crate::step::Step;

impl Step<'_> {
    pub fn run_delta_net(&mut self, layer: usize, net: &DeltaNet, input: &[f32]) -> Vec<f32> {
        let DeltaNet { key_heads, value_heads, head_size: size, .. } = *net;
        let (channels, epsilon) = (net.channels(), self.model.epsilon);
        let [mut mixed, gates, betas, alphas] =
            self.multiplier.each([&net.qkv, &net.gate, &net.beta, &net.alpha], input);

        let mut slots: Vec<_> = self.state.slots.iter_mut().map(Vec::as_mut_slice).collect();
        let (mut histories, mut heads, mut rest, mut first) = (Vec::new(), Vec::new(), mixed.as_mut_slice(), 0);
        for sequence in &self.batch.sequences {
            let part = &mut std::mem::take(&mut slots[sequence.slot])[self.state.parts[layer].clone()];
            let (history, states) = part.split_at_mut((net.taps - 1) * channels);
            let rows = first..first + sequence.tokens.len();
            histories.push((history, rest.split_off_mut(..rows.len() * channels).unwrap_or_default()));
            heads.extend(states.chunks_mut(size * size).enumerate().map(|(head, state)| (rows.clone(), head, state)));
            first = rows.end;
        }
        self.multiplier.pool.map(histories, |(history, rows)| {
            for row in rows.chunks_mut(channels) {
                convolve(history, row, &net.convolution, 1);
                for head in row[..2 * key_heads * size].chunks_mut(size) {
                    scale(head, 1.0 / (dot(head, head) + epsilon).sqrt());
                }
                scale(&mut row[..key_heads * size], 1.0 / (size as f32).sqrt());
            }
        });

        let results = self.multiplier.pool.map(heads, |(rows, head, state)| {
            let mut results = vec![0.0; rows.len() * size];
            for (row, result) in rows.clone().zip(results.chunks_mut(size)) {
                let part = |index: usize| &mixed[row * channels + index * size..][..size];
                let (query, key) = (part(head % key_heads), part(key_heads + head % key_heads));
                let at = row * value_heads + head;
                let decay = exp(net.decay[head] * softplus(alphas[at] + net.step_bias[head]));
                update(state, [query, key, part(2 * key_heads + head)], decay, sigmoid(betas[at]), result);
                rms_norm(result, size, &net.norm, epsilon);
                let gate = if net.output_gate == OutputGate::Silu { times_silu } else { times_sigmoid };
                gate(result, &gates[at * size..]);
            }
            (rows, head, results)
        });
        let mut joined = vec![0.0; gates.len()];
        for (rows, head, results) in results {
            for (row, result) in rows.zip(results.chunks(size)) {
                joined[(row * value_heads + head) * size..][..size].copy_from_slice(result);
            }
        }
        self.multiplier.one(&net.output, &joined)
    }
}

vectorised! {
    /// One token of the recurrence. The state's columns are independent, so they go a few registers at a time.
    fn update(state: &mut [f32], inputs: [&[f32]; 3], decay: f32, beta: f32, result: &mut [f32]) {
        let (wide, rest) = result.as_chunks_mut::<LANES>();
        for (index, result) in wide.iter_mut().enumerate() {
            *result = update_columns(state, inputs, index * LANES, decay, beta);
        }
        for (column, result) in (wide.len() * LANES..).zip(rest) {
            [*result] = update_columns(state, inputs, column, decay, beta);
        }
    }
}

#[inline(always)]
fn update_columns<const N: usize>(
    state: &mut [f32],
    [query, key, value]: [&[f32]; 3],
    first: usize,
    decay: f32,
    beta: f32,
) -> [f32; N] {
    let (mut delta, mut result) = ([0.0; N], [0.0; N]);
    for (row, key) in state.chunks_exact(value.len()).zip(key) {
        let row = &row[first..][..N];
        for i in 0..N {
            delta[i] = key.mul_add(row[i], delta[i]);
        }
    }
    (0..N).for_each(|i| delta[i] = beta * (value[first + i] - decay * delta[i]));
    for ((row, key), query) in state.chunks_exact_mut(value.len()).zip(key).zip(query) {
        let row = &mut row[first..][..N];
        let mut updated = [0.0; N];
        updated.copy_from_slice(row);
        for i in 0..N {
            updated[i] = key.mul_add(delta[i], decay * updated[i]);
            result[i] = query.mul_add(updated[i], result[i]);
        }
        row.copy_from_slice(&updated);
    }
    result
}
