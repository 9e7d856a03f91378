//! The residual, and the way into and out of a block.

use pronghorn_model::{Entry, Model};

use crate::math::{add_scaled, rms_norm, sigmoid, silu, times_sigmoid};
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
        let mut normed = self.values.clone();
        let gated = match entry {
            Entry::Norm(weights) => {
                rms_norm(&mut normed, width, weights, epsilon);
                return (normed, vec![1.0; self.values.len() / width]);
            }
            Entry::Gated(gated) => gated,
        };
        rms_norm(&mut normed, width, &gated.norm, epsilon);
        let mut low = self.multiplier.one(&gated.down, &normed);
        low.iter_mut().for_each(|value| *value = silu(*value / streams as f32));
        let gates = self.multiplier.one(&gated.up, &low);
        let injected = gated.inject.iter().flat_map(|inject| self.multiplier.one(inject, &normed)).collect::<Vec<_>>();
        let mut input = vec![0.0; normed.len() / streams];
        let rows = input.chunks_mut(width).zip(normed.chunks_mut(streams * width).zip(gates.chunks(streams * width)));
        self.multiplier.pool.map(rows, |(mean, (normed, gates))| {
            times_sigmoid(normed, gates);
            normed.chunks(width).for_each(|stream| add_scaled(mean, 1.0 / streams as f32, stream));
        });
        (input, injected.into_iter().map(|value| 2.0 * sigmoid(value / streams as f32)).collect())
    }

    pub fn write_back(&mut self, result: &[f32], shares: &[f32]) {
        let Model { width, streams, .. } = *self.model;
        for (row, (stream, &share)) in self.values.chunks_mut(width).zip(shares).enumerate() {
            add_scaled(stream, share, &result[row / streams * width..]);
        }
    }
}
