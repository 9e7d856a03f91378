//! Into and out of a block. A block leaves its result in parts, which the next block's entry adds to the residual.

use pronghorn_model::{Entry, Matrix};

use super::Writer;
use super::product::{Finish, Product};
use crate::launch::{Argument, Launch, Region};
use crate::layout::padded;

/// `[token][part][width]` f16, shrunk.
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
        let normed = self.input("normed", streams * width);
        let parts = std::mem::take(&mut self.program.pending_parts);
        // Many tokens get small blocks, whose threads each have several loads in flight.
        let each = if self.rows() * streams > 2 * self.card.multiprocessors { 16 } else { 4 };
        let launch =
            Launch::new("enter", [self.rows() * streams, 1], (width / each).next_multiple_of(32).clamp(32, 1024))
                .constants([("WEIGHTED", std::mem::take(&mut self.weighted).into())])
                .argument("expert_weights", self.per_row("expert weights", 0))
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
        let projected = self.project("residual down", Product::of(&matrices, normed).cut(), PROJECTIONS);
        let (rank, streams, width) = (gated.down.rows(), self.model.streams, self.model.width);
        let low = self.input("low", rank);
        let launch = Launch::new("low_rank", [self.rows(), (rank + streams).div_ceil(128)], 128)
            .constants([("RANK", rank), ("STREAMS", streams), ("SHARES", gated.inject.is_some().into())])
            .constants([("PARTS", projected.parts), ("STRIDE", projected.stride)])
            .argument("tokens", self.row_count())
            .argument("projections", projected.values)
            .argument("low", low)
            .argument("shares", self.shares());
        self.push(launch);

        let mixed = Region::Scratch("mixed");
        let product = Product { finish: Finish::Mix, normed, ..Product::of(&[&gated.up], low) };
        self.multiply("residual up", product, mixed, padded(width));
        mixed.into()
    }

    /// Ends a block with a product by `matrix`.
    pub(super) fn leave(&mut self, label: &'static str, matrix: &Matrix, input: Argument) {
        self.program.pending_parts = self.multiply(
            label,
            Product { finish: Finish::Leave, ..Product::of(&[matrix], input).cut() },
            RESULTS,
            self.model.width,
        );
    }
}
