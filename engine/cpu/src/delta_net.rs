//! Gated DeltaNet. A slot holds the convolution's history, then each value head's state, key by value.
//!
//! A state is too large to save for every draft. So provisional tokens update a copy of it, and their inputs are kept
//! until [`apply_updates`] replays those that were not taken back.

use std::ops::Range;

use pronghorn_model::{DeltaNet, OutputGate};

use crate::math::{
    LANES, convolve, dot, exp, rms_norm, scale, sigmoid, softplus, times_sigmoid, times_silu, vectorised,
};
use crate::pass::Pass;
use crate::pool::Pool;
use crate::slot::Slot;

/// What one token gives the recurrence of one layer.
#[derive(Clone)]
pub struct Update<Values> {
    /// After the convolution: all query heads, then all key heads, then all value heads.
    channels: Values,
    /// One of each for every value head.
    alphas: Values,
    betas: Values,
    /// Whether the value heads that share a key head are neighbours.
    is_grouped: bool,
}

impl<Values: AsRef<[f32]>> Update<Values> {
    fn apply(&self, net: &DeltaNet, head: usize, state: &mut [f32], result: &mut [f32]) {
        let DeltaNet { key_heads, head_size: size, .. } = *net;
        let key_head = if self.is_grouped { head / (net.value_heads / key_heads) } else { head % key_heads };
        let heads = [key_head, key_heads + key_head, 2 * key_heads + head];
        let inputs = heads.map(|index| &self.channels.as_ref()[index * size..][..size]);
        let decay = exp(net.decay[head] * softplus(self.alphas.as_ref()[head] + net.step_bias[head]));
        update(state, inputs, decay, sigmoid(self.betas.as_ref()[head]), result);
    }
}

/// Where the heads' states lie, given the layer's range of a slot.
fn states_range(net: &DeltaNet, range: &Range<usize>) -> Range<usize> {
    range.start + (net.taps - 1) * net.channels()..range.end
}

/// Brings a layer's states up to date with `updates`.
pub fn apply_updates(
    pool: &Pool,
    net: &DeltaNet,
    range: &Range<usize>,
    values: &mut [f32],
    updates: &[&Update<Vec<f32>>],
) {
    let states = values[states_range(net, range)].chunks_mut(net.head_size * net.head_size);
    pool.map(states.enumerate(), |(head, state)| {
        let mut unused = vec![0.0; net.head_size];
        updates.iter().for_each(|update| update.apply(net, head, state, &mut unused));
    });
}

impl Pass<'_> {
    pub fn run_delta_net(&mut self, layer: usize, net: &DeltaNet, input: &[f32]) -> Vec<f32> {
        let DeltaNet { value_heads, head_size: size, .. } = *net;
        let [mut channels, gates, betas, alphas] =
            self.multiplier.each([&net.qkv, &net.gate, &net.beta, &net.alpha], input);
        self.convolve_pieces(layer, net, &mut channels);

        let rows = channels.chunks(net.channels()).zip(alphas.chunks(value_heads).zip(betas.chunks(value_heads)));
        let is_grouped = self.model.groups_value_heads();
        let updates: Vec<_> =
            rows.map(|(channels, (alphas, betas))| Update { channels, alphas, betas, is_grouped }).collect();
        for (token, update) in self.tokens.iter().zip(&updates) {
            if let Some(draft) = token.draft {
                let kept = Update {
                    channels: update.channels.into(),
                    alphas: update.alphas.into(),
                    betas: update.betas.into(),
                    is_grouped,
                };
                self.state.slots[token.piece.slot].defer(draft, layer, kept);
            }
        }

        let states_range = states_range(net, &self.state.ranges[layer]);
        let mut heads = Vec::new();
        for (rows, slot) in slots_of_pieces(&self.piece_rows, &mut self.state.slots) {
            let states = slot.values[states_range.clone()].chunks_mut(size * size);
            heads.extend(states.enumerate().map(|(head, state)| (rows.clone(), head, state)));
        }
        let times_gate = if net.output_gate == OutputGate::Silu { times_silu } else { times_sigmoid };
        let results = self.multiplier.pool.map(heads, |(rows, head, state)| {
            let mut results = vec![0.0; rows.len() * size];
            let mut copy: Option<Vec<f32>> = None;
            for (row, result) in rows.clone().zip(results.chunks_mut(size)) {
                let is_provisional = self.tokens[row].draft.is_some();
                let state = if is_provisional { copy.get_or_insert_with(|| state.to_vec()) } else { &mut *state };
                updates[row].apply(net, head, state, result);
                rms_norm(result, size, &net.norm, self.model.epsilon);
                times_gate(result, &gates[(row * value_heads + head) * size..]);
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

    /// Convolves `[tokens][channels]` in place, and normalises the queries and keys.
    fn convolve_pieces(&mut self, layer: usize, net: &DeltaNet, mut channels: &mut [f32]) {
        let DeltaNet { key_heads, head_size: size, .. } = *net;
        let range = &self.state.ranges[layer];
        let history = range.start..states_range(net, range).start;
        let mut tasks = Vec::new();
        for (rows, slot) in slots_of_pieces(&self.piece_rows, &mut self.state.slots) {
            let values = channels.split_off_mut(..rows.len() * net.channels()).unwrap_or_default();
            tasks.push((&self.tokens[rows], slot, values));
        }
        self.multiplier.pool.map(tasks, |(tokens, slot, values)| {
            for (token, row) in tokens.iter().zip(values.chunks_mut(net.channels())) {
                convolve(slot.edit(history.clone(), token.draft), row, &net.convolution, 1);
                for head in row[..2 * key_heads * size].chunks_mut(size) {
                    scale(head, 1.0 / (dot(head, head) + self.model.epsilon).sqrt());
                }
                scale(&mut row[..key_heads * size], 1.0 / (size as f32).sqrt());
            }
        });
    }
}

/// Each piece's rows and slot. No two pieces have the same slot.
fn slots_of_pieces<'a>(pieces: &[(usize, Range<usize>)], slots: &'a mut [Slot]) -> Vec<(Range<usize>, &'a mut Slot)> {
    let mut slots: Vec<_> = slots.iter_mut().map(Some).collect();
    pieces.iter().filter_map(|(slot, rows)| Some((rows.clone(), slots[*slot].take()?))).collect()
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
