//! The draft (MTP) block that the hybrids ship, and what a step asks of it.
//!
//! The block's row at position `p` pairs token `p` with the hidden state of token `p − 1`, and predicts token `p + 1`.
//! Row 0 has a hidden state of zeros. Every step fills the block's cache from the trunk's hidden states. A draft then
//! runs the block on the token just sampled, and again on each guess with the block's own hidden state. The block
//! sees an image only through those hidden states: its tokens have the placeholder's embedding.

use std::time::Duration;

use crate::{Entry, Layer, Matrix, Model};

/// The most tokens that the block drafts in one step.
pub const MAX_DRAFT_DEPTH: usize = 7;

#[derive(Clone)]
#[non_exhaustive]
pub struct DraftBlock {
    /// The trunk's, unless the block has its own.
    pub embedding: Matrix,
    pub embedding_norm: Vec<f32>,
    /// `[streams][width]`. A hidden state is the result of the output's norm, or under the gated residual the raw streams.
    pub hidden_norm: Vec<f32>,
    /// Makes each stream of the residual from the normalised embedding, followed by that stream of the hidden state.
    pub projection: Matrix,
    /// Always an attention layer. Backends number it after the trunk's.
    pub layer: Layer,
    pub output_entry: Entry,
    /// The trunk's, unless the block has its own.
    pub output: Matrix,
}

impl DraftBlock {
    /// The trunk with the block's layer as its last. That model has the caches and the state of both.
    pub fn after(&self, trunk: &Model) -> Model {
        let mut whole = trunk.clone();
        whole.layers.push(self.layer.clone());
        whole
    }

    /// Every matrix that the block multiplies and `trunk` does not.
    pub fn matrices<'a>(&'a self, trunk: &Model) -> Vec<&'a Matrix> {
        let mut all = vec![&self.projection];
        all.extend(self.layer.matrices());
        all.extend(self.output_entry.matrices());
        all.extend((self.output.name() != trunk.output.name()).then_some(&self.output));
        all
    }
}

/// Asks for a draft of what follows a decode piece, once the piece's own draft has been verified.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Proposal {
    /// The first of the piece's outputs, which has one for each of its tokens. Guesses are sampled with its settings and
    /// edits, or greedily if it is forced.
    pub output: usize,
    /// For the samples after that output's, one for each position: as many as the piece's draft and the new one have.
    /// With the seeds that will verify it, a draft passes more often than the likeliest token would.
    pub seeds: Vec<u64>,
    /// For benchmarks: how many of the piece's draft tokens count as right, whatever is sampled.
    pub accepted: Option<usize>,
}

impl Proposal {
    pub fn new(output: usize, seeds: Vec<u64>) -> Self {
        Self { output, seeds, accepted: None }
    }
}

/// What the block drafted in one step.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Drafts {
    /// For each proposal, the guesses that follow its first sample to differ from the piece's draft.
    pub tokens: Vec<Vec<u32>>,
    /// How long they took.
    pub time: Duration,
}
