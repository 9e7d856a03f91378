//! The residual, and the way into and out of a block.

use pronghorn_model::{Entry, Model};

use crate::math::{add_scaled, sigmoid, silu};
use crate::matmul::Multiplier;

pub struct Residual<'a> {
    pub model: &'a Model,
    pub multiplier: &'a Multiplier,
    /// `[tokens][streams][width]`
    pub values: Vec<f32>,
}

impl Residual<'_> {
    /// A block's input, and the share of its result that each stream of each token takes.
    pub fn read(&self, entry: &Entry) -> (Vec<f32>, Vec<f32>) {
        let Model { width, streams, epsilon, .. } = *self.model;
        let (Multiplier { pool, isa, .. }, tokens) = (self.multiplier, self.values.len() / (streams * width));
        let norm = |weights| {
            pool.make_rows(tokens, streams * width, |token, row| {
                row.copy_from_slice(&self.values[token * row.len()..][..row.len()]);
                isa.rms_norm(row, width, weights, epsilon);
            })
        };
        let gated = match entry {
            Entry::Norm(weights) => return (norm(weights), vec![1.0; tokens * streams]),
            Entry::Gated(gated) => gated,
        };
        let mut normed = norm(&gated.norm);
        let mut low = self.multiplier.one(&gated.down, &normed);
        low.iter_mut().for_each(|value| *value = silu(*value / streams as f32));
        let gates = self.multiplier.one(&gated.up, &low);
        let injected = gated.inject.iter().flat_map(|inject| self.multiplier.one(inject, &normed)).collect::<Vec<_>>();
        let mut input = pool.make_rows(tokens, width, |_, _| {});
        let rows = input.chunks_mut(width).zip(normed.chunks_mut(streams * width).zip(gates.chunks(streams * width)));
        pool.map(rows, |(mean, (normed, gates))| {
            isa.times_sigmoid(normed, gates);
            normed.chunks(width).for_each(|stream| add_scaled(mean, 1.0 / streams as f32, stream));
        });
        (input, injected.into_iter().map(|value| 2.0 * sigmoid(value / streams as f32)).collect())
    }

    pub fn write_back(&mut self, result: &[f32], shares: &[f32]) {
        let Model { width, streams, .. } = *self.model;
        self.multiplier.pool.for_rows(&mut self.values, width, |row, stream| {
            // An entry with no `inject` gives no shares.
            if let Some(&share) = shares.get(row) {
                add_scaled(stream, share, &result[row / streams * width..]);
            }
        });
    }
}
