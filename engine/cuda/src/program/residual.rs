//! Into and out of a block. A block leaves its result in parts, which the next block's entry adds to the residual.

use pronghorn_model::{Entry, Matrix};

use super::Writer;
use super::matmul::{Finish, Operand, Product};
use crate::launch::{Argument, Launch, Region};

/// `[token][part][width]` f32.
pub const RESULTS: Region = Region::Scratch("results");
pub const PROJECTIONS: Region = Region::Scratch("projections");

impl Writer<'_> {
    pub(super) fn residual(&mut self) -> Argument {
        self.per_row("residual", 4 * self.model.streams * self.model.width)
    }

    fn shares(&mut self) -> Argument {
        self.per_row("shares", 4 * self.model.streams)
    }

    /// Completes the residual, and returns it normalised.
    pub(super) fn normalise(&mut self, weights: &[f32]) -> Argument {
        let (width, streams) = (self.model.width, self.model.streams);
        let normed = self.per_row("normed", 2 * streams * width);
        let parts = std::mem::take(&mut self.program.pending_parts);
        let launch = Launch::new("enter", [self.rows(), streams], (width / 4).next_multiple_of(32).min(1024))
            .constants([("WIDTH", width), ("STREAMS", streams), ("PARTS", parts), ("HEAD", self.is_head().into())])
            .argument("residual", self.residual())
            .argument("results", self.layout.reserve(RESULTS, 0))
            .argument("shares", self.shares())
            .argument("norm", self.layout.vector(weights))
            .argument("epsilon", self.model.epsilon)
            .argument("normed", normed);
        self.push(launch);
        normed
    }

    /// Returns a block's input, as f16.
    pub(super) fn enter(&mut self, entry: &Entry) -> Argument {
        let gated = match entry {
            Entry::Norm(weights) => return self.normalise(weights),
            Entry::Gated(gated) => gated,
        };
        let normed = self.normalise(&gated.norm);
        let matrices: Vec<_> = [&gated.down].into_iter().chain(&gated.inject).collect();
        let projected = self.project("residual down", &matrices, normed, PROJECTIONS, true);
        let (rank, streams, width) = (gated.down.rows(), self.model.streams, self.model.width);
        let low = self.per_row("low", 2 * rank);
        let launch = Launch::new("low_rank", [self.rows(), (rank + streams).div_ceil(128)], 128)
            .constants([("RANK", rank), ("STREAMS", streams), ("SHARES", gated.inject.is_some().into())])
            .constants([("PARTS", projected.parts), ("STRIDE", projected.stride)])
            .argument("tokens", self.row_count())
            .argument("projections", projected.values)
            .argument("low", low)
            .argument("shares", self.shares());
        self.push(launch);

        let mixed = Region::Scratch("mixed");
        let product =
            Product { factors: normed, ..Product::new(Finish::Mix, vec![Operand::plain(&gated.up)], low, rank) };
        self.multiply("residual up", product, mixed, width);
        mixed.into()
    }

    /// Ends a block with a product by `matrix`.
    pub(super) fn leave(&mut self, label: &'static str, matrix: &Matrix, input: Argument) {
        self.program.pending_parts = self.project(label, &[matrix], input, RESULTS, true).parts;
    }
}
