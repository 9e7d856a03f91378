//! Into and out of a block. A block leaves its result in parts, which the next block's entry adds to the residual.

use pronghorn_model::{Entry, Matrix};

use super::builder::Builder;
use super::matmul::{Absorbed, Activations, Epilogue, Matmul};
use crate::launch::{Argument, Launch};
use crate::layout::padded;
use crate::scratch;

const LOW_RANK_THREADS: usize = 32;

/// Stands for the contents of [`scratch::RESULTS`], which nothing else may use while this exists.
pub struct PendingResult {
    pub parts: usize,
    /// Whether the parts are experts, each with its weight.
    pub weighted: bool,
}

impl Builder<'_> {
    pub fn residual(&mut self) -> Argument {
        self.per_row(self.residual, self.model.streams * self.model.width)
    }

    fn shares(&mut self) -> Argument {
        self.per_row(scratch::SHARES, self.model.streams)
    }

    /// The results' buffer, for a block's own use between its entry and its output.
    pub fn borrow_results(&mut self, bytes: usize) -> Argument {
        assert!(self.pending.is_none(), "the last block's result has not been added to the residual");
        self.layout.reserve(scratch::RESULTS.region(), bytes)
    }

    /// Completes the residual, and returns it normalised.
    pub fn add_norm(&mut self, weights: &[f32]) -> Activations {
        let (normed, launch) = self.norm_launch(weights);
        self.push(launch);
        normed
    }

    fn norm_launch(&mut self, weights: &[f32]) -> (Activations, Launch) {
        let (width, streams) = (self.model.width, self.model.streams);
        let normed = self.activations(scratch::NORMED, streams * width);
        let PendingResult { parts, weighted } =
            self.pending.take().unwrap_or(PendingResult { parts: 0, weighted: false });
        // Many tokens get small blocks, whose threads each have several loads in flight.
        let are_many = self.rows * streams > 2 * self.card.multiprocessors;
        let columns_a_thread = if are_many { 16 } else { 4 };
        let threads = (width / columns_a_thread).next_multiple_of(32).clamp(32, 1024);
        let launch = Launch::new("add_norm", [self.rows * streams, 1], threads)
            .constants([("WIDTH", width), ("STREAMS", streams), ("RESULT_PARTS", parts)])
            .constants([("WEIGHTED", weighted.into()), ("HEAD", self.is_head().into())])
            .argument("expert_weights", self.layout.scratch(scratch::EXPERT_WEIGHTS, 0))
            .argument("residual", self.residual())
            .argument("results", self.layout.scratch(scratch::RESULTS, 0))
            .argument("shares", self.shares())
            .argument("norm", self.layout.vector(weights))
            .argument("epsilon", self.model.epsilon)
            .argument("normed", normed.address);
        (normed, launch)
    }

    /// Leaves `add_norm` to the next matmul, and returns the launch for it to absorb: see kernels/add_norm.cuh.
    pub fn defer_norm(&mut self, weights: &[f32]) -> (Activations, Launch) {
        let copy = self.per_row(scratch::RESIDUAL_COPY, self.width);
        let earlier = self.last_launch_of("add_norm");
        *earlier = earlier.clone().switch("KEEPS_COPY", true).argument("residual_copy", copy);
        let (normed, launch) = self.norm_launch(weights);
        (normed, launch.argument("residual_copy", copy))
    }

    pub fn block_input(&mut self, entry: &Entry) -> Activations {
        let gated = match entry {
            Entry::Norm(weights) => return self.add_norm(weights),
            Entry::Gated(gated) => gated,
        };
        let normed = self.add_norm(&gated.norm);
        let matrices: Vec<_> = [&gated.down].into_iter().chain(&gated.inject).collect();
        let projected = self.project("residual down", Matmul::of(&matrices, normed).split_k(), scratch::PROJECTIONS);
        let rank = gated.down.rows();
        let low_rank = self.activations(scratch::LOW_RANK, rank);
        let quads = rank / 4 + 1;
        let launch = Launch::new("low_rank", [self.rows, quads.div_ceil(LOW_RANK_THREADS)], LOW_RANK_THREADS)
            .constants([("RANK", rank), ("SHARES", gated.inject.is_some().into())])
            .constants([("PROJECTION_PARTS", projected.parts), ("PROJECTION_STRIDE", projected.stride)])
            .argument("tokens", self.row_count())
            .argument("projections", projected.values)
            .argument("low", low_rank.address)
            .argument("shares", self.shares());

        let mut mix = Matmul { epilogue: Epilogue::Mix, normed: normed.address, ..Matmul::of(&[&gated.up], low_rank) };
        if self.can_absorb_low_rank(projected.parts) {
            mix.absorbs = Some(Absorbed::LowRank(&launch));
        } else {
            self.push(launch.clone());
        }
        self.multiply_into_input("residual up", mix, scratch::MIXED, padded(self.model.width))
    }

    /// Ends a block with a matmul, whose result is then pending.
    pub fn end_block(&mut self, label: &'static str, matmul: Matmul) {
        let weighted = matmul.routing.is_some();
        let parts = self.multiply(label, matmul, scratch::RESULTS, self.model.width);
        self.pending = Some(PendingResult { parts, weighted });
    }

    /// Ends attention or DeltaNet with its output matrix.
    pub fn end_mixer(&mut self, label: &'static str, matrix: &Matrix, input: Activations) {
        self.end_block(label, Matmul { epilogue: Epilogue::BlockOutput, ..Matmul::of(&[matrix], input).split_k() });
    }
}
