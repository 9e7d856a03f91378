//! The head: logits for the step's outputs, and the sampler.

use pronghorn_model::{FeedForward, MAX_EDITS};

use super::builder::Builder;
use super::matmul::Matmul;
use super::residual::PendingResult;
use crate::descriptor::structs::Sampled;
use crate::launch::{Launch, Region};
use crate::{STEPS_IN_FLIGHT, scratch};

impl Builder<'_> {
    pub fn add_head(&mut self) {
        let model = self.model;
        // The number of parts depends on the body that ran, so the kernel reads it from the descriptor.
        let weighted = model.layers.last().is_some_and(|layer| matches!(layer.feed, FeedForward::Experts(_)));
        self.pending = Some(PendingResult { parts: 0, weighted });
        let input = self.block_input(&model.output_entry);
        let logits = self.project("head", Matmul::of(&[&model.output], input), scratch::LOGITS);
        let sample_bytes = STEPS_IN_FLIGHT * self.limits.batch_outputs * size_of::<Sampled>();
        let launch = Launch::new("sample", [self.rows, 1], 1024)
            .constants([("VOCABULARY", model.vocabulary), ("STRIDE", logits.stride), ("MAX_EDITS", MAX_EDITS)])
            .argument("logits", logits.values)
            .argument("unedited", self.per_row(scratch::UNEDITED_LOGITS, MAX_EDITS))
            .argument("sampled_tokens", self.per_row(scratch::SAMPLED_TOKENS, 1))
            .argument("samples", self.layout.reserve(Region::Samples, sample_bytes));
        self.push(launch);
    }
}
