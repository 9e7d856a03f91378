//! The head: logits for the step's outputs, and the sampler.

use pronghorn_model::{Entry, FeedForward, MAX_EDITS, Matrix, Model};

use super::builder::Builder;
use super::matmul::{Activations, Matmul};
use super::residual::PendingResult;
use crate::launch::{Argument, Launch, Region};
use crate::layout::padded;
use crate::scratch::{self, Buffer};

/// Where [`Builder::add_head`] leaves the hidden states that it multiplies.
pub fn head_input(model: &Model) -> Region {
    match model.output_entry {
        Entry::Gated(_) => scratch::MIXED.region(),
        Entry::Norm(_) if padded(model.width) == model.width => scratch::NORMED.region(),
        Entry::Norm(_) => Region::Padded(scratch::NORMED.0, model.width),
    }
}

impl Builder<'_> {
    pub fn add_head(&mut self) {
        let model = self.model;
        // The number of parts depends on the body that ran, so the kernel reads it from the descriptor.
        let weighted = model.layers.last().is_some_and(|layer| matches!(layer.feed, FeedForward::Experts(_)));
        self.pending = Some(PendingResult { parts: 0, weighted });
        let input = self.block_input(&model.output_entry);
        let tokens = self.per_row(scratch::SAMPLED_TOKENS, 1);
        self.add_sampler("head", &model.output, input, scratch::LOGITS, tokens);
    }

    /// Besides telling the host, the sampler leaves its `tokens` on the card.
    pub fn add_sampler(
        &mut self,
        label: &'static str,
        output: &Matrix,
        input: Activations,
        logits: Buffer<f32>,
        tokens: Argument,
    ) {
        let logits = self.project(label, Matmul::of(&[output], input), logits);
        let launch = Launch::new("sample", [self.rows, 1], 1024)
            .constants([("VOCABULARY", self.model.vocabulary), ("STRIDE", logits.stride), ("MAX_EDITS", MAX_EDITS)])
            .argument("logits", logits.values)
            .argument("unedited", self.per_row(scratch::UNEDITED_LOGITS, MAX_EDITS))
            .argument("sampled_tokens", tokens)
            .argument("samples", Region::Samples);
        self.push(launch);
    }
}
