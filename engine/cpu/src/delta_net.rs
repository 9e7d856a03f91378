//! Gated DeltaNet. A slot holds the convolution's history, which is a ring indexed by position, and then each value
//! head's state.
//!
//! A state is too large to save for every draft. So provisional tokens update a copy of it, and their inputs are kept
//! until [`apply_updates`] replays those that were not taken back.

use std::ops::Range;

use pronghorn_model::{DeltaNet, OutputGate};

use crate::isa::Isa;
use crate::math::{exp, sigmoid, softplus};
use crate::matmul::Multiplier;
use crate::pass::Pass;
use crate::recurrence::HeadInput;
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
    fn for_head(&self, net: &DeltaNet, head: usize) -> HeadInput<'_> {
        let DeltaNet { key_heads, head_size: size, .. } = *net;
        let key_head = if self.is_grouped { head / (net.value_heads / key_heads) } else { head % key_heads };
        let heads = [key_head, key_heads + key_head, 2 * key_heads + head];
        let [query, key, value] = heads.map(|index| &self.channels.as_ref()[index * size..][..size]);
        let decay = exp(net.decay[head] * softplus(self.alphas.as_ref()[head] + net.step_bias[head]));
        HeadInput { query, key, value, decay, beta: sigmoid(self.betas.as_ref()[head]) }
    }
}

/// Where the heads' states lie, given the layer's range of a slot.
fn states_range(net: &DeltaNet, range: &Range<usize>) -> Range<usize> {
    range.start + (net.taps - 1) * net.channels()..range.end
}

/// Brings a layer's states up to date with `updates`.
pub fn apply_updates(
    Multiplier { pool, isa, .. }: &Multiplier,
    net: &DeltaNet,
    range: &Range<usize>,
    values: &mut [f32],
    updates: &[&Update<Vec<f32>>],
) {
    let states = values[states_range(net, range)].chunks_mut(net.head_size * net.head_size);
    pool.map(states.enumerate(), |(head, state)| {
        let inputs: Vec<_> = updates.iter().map(|update| update.for_head(net, head)).collect();
        let mut unused = vec![0.0; inputs.len() * net.head_size];
        isa.recur(state, &inputs, &mut Vec::from_iter(unused.chunks_mut(net.head_size)));
    });
}

impl Pass<'_> {
    pub fn run_delta_net(&mut self, layer: usize, net: &DeltaNet, input: &[f32]) -> Vec<f32> {
        let DeltaNet { value_heads, head_size: size, .. } = *net;
        // The small matrices are floats, whose tasks are the longest. They go first, so that no thread waits for them.
        let [betas, alphas, channels, gates] =
            self.multiplier.each([&net.beta, &net.alpha, &net.qkv, &net.gate], input);
        let channels = self.convolve_pieces(layer, net, &channels);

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

        let (isa, states_range) = (self.isa(), states_range(net, &self.state.ranges[layer]));
        let mut joined = self.multiplier.pool.make_rows(self.tokens.len(), value_heads * size, |_, _| {});
        let mut token_results = joined.chunks_mut(value_heads * size).map(|token| token.chunks_mut(size));
        let mut heads = Vec::new();
        for (rows, slot) in slots_of_pieces(&self.piece_rows, &mut self.state.slots) {
            let mut results: Vec<_> = token_results.by_ref().take(rows.len()).collect();
            for (head, state) in slot.values[states_range.clone()].chunks_mut(size * size).enumerate() {
                heads.push((rows.clone(), head, state, Vec::from_iter(results.iter_mut().filter_map(Iterator::next))));
            }
        }
        let times_gate = if net.output_gate == OutputGate::Silu { Isa::times_silu } else { Isa::times_sigmoid };
        self.multiplier.pool.map(heads, |(rows, head, state, mut results)| {
            let inputs: Vec<_> = updates[rows.clone()].iter().map(|update| update.for_head(net, head)).collect();
            let settled = rows.len() - self.tokens[rows.start].piece.provisional;
            isa.recur(state, &inputs[..settled], &mut results[..settled]);
            if settled < rows.len() {
                isa.recur(&mut state.to_vec(), &inputs[settled..], &mut results[settled..]);
            }
            for (row, result) in rows.zip(results) {
                isa.rms_norm(result, size, &net.norm, self.model.epsilon);
                times_gate(isa, result, &gates[(row * value_heads + head) * size..]);
            }
        });
        self.multiplier.one(&net.output, &joined)
    }

    /// Convolves `[tokens][channels]`, and normalises the queries and keys.
    fn convolve_pieces(&mut self, layer: usize, net: &DeltaNet, inputs: &[f32]) -> Vec<f32> {
        let DeltaNet { key_heads, head_size: size, taps, .. } = *net;
        let (isa, channels, range) = (self.isa(), net.channels(), &self.state.ranges[layer]);
        // Where the history keeps the input of a position.
        let kept_at = |position: usize| range.start + position % (taps - 1) * channels;
        // A lone token's heads are shared out too, as its weights and history come from memory.
        let pool = &self.multiplier.pool;
        let task_channels = (channels / size).div_ceil(pool.threads().div_ceil(self.tokens.len())) * size;
        let mut convolved = pool.make_rows(self.tokens.len(), channels, |_, _| {});
        let tasks = convolved.chunks_mut(channels).enumerate().flat_map(|(row, out)| {
            (0..).step_by(task_channels).zip(out.chunks_mut(task_channels)).map(move |(first, out)| (row, first, out))
        });
        pool.map(tasks, |(row, first, out)| {
            let token = &self.tokens[row];
            let values = &self.state.slots[token.piece.slot].values;
            let input_before = |distance: usize| match distance <= token.position - token.piece.position {
                true => &inputs[(row - distance) * channels + first..],
                false => &values[kept_at(token.position + (taps - 1) - distance) + first..],
            };
            isa.convolve(&Vec::from_iter((0..taps).rev().map(input_before)), &net.convolution[first * taps..], out);
            for (head, values) in (first / size..2 * key_heads).zip(out.chunks_mut(size)) {
                let length = if head < key_heads { 1.0 / (size as f32).sqrt() } else { 1.0 };
                isa.l2_norm(values, size, length, self.model.epsilon);
            }
        });
        pool.map(slots_of_pieces(&self.piece_rows, &mut self.state.slots), |(rows, slot)| {
            let kept = if taps > 1 { taps - 1 + self.tokens[rows.start].piece.provisional } else { 0 };
            for row in rows.end - kept.min(rows.len())..rows.end {
                let start = kept_at(self.tokens[row].position);
                let history = slot.edit(start..start + channels, self.tokens[row].draft);
                history.copy_from_slice(&inputs[row * channels..][..channels]);
            }
        });
        convolved
    }
}

/// Each piece's rows and slot. No two pieces have the same slot.
fn slots_of_pieces<'a>(pieces: &[(usize, Range<usize>)], slots: &'a mut [Slot]) -> Vec<(Range<usize>, &'a mut Slot)> {
    let mut slots: Vec<_> = slots.iter_mut().map(Some).collect();
    pieces.iter().filter_map(|(slot, rows)| Some((rows.clone(), slots[*slot].take()?))).collect()
}
