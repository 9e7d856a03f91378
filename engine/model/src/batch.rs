//! The outputs of a step, and the plain form of one: a ragged batch of tokens that are all known and final.

use crate::{Abilities, BackendError, Limits, LogitEdit, Mask, Sampling, Step};

pub const MAX_TOP_LOGPROBS: usize = 20;
/// For one output.
pub const MAX_EDITS: usize = 8192;

#[derive(Default)]
pub struct Batch<'a> {
    pub sequences: Vec<Sequence<'a>>,
    pub outputs: Vec<Output>,
}

pub struct Sequence<'a> {
    /// The new tokens: one, or a piece of a prompt.
    pub tokens: &'a [u32],
    /// How many tokens came before them. At 0, whatever the slot held is forgotten.
    pub position: usize,
    pub slot: usize,
    /// Enough for the old tokens and the new.
    pub pages: &'a [u32],
}

#[derive(Clone)]
pub struct Output {
    /// An index into the batch's sequences.
    pub sequence: usize,
    /// An index into that sequence's new tokens. The sample is of the token that follows it.
    pub offset: usize,
    pub choice: Choice,
    /// If set, the sample has its log-probability and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

#[derive(Clone)]
pub enum Choice {
    /// `edits` names no token twice.
    Sample { sampling: Sampling, seed: u64, edits: Vec<LogitEdit>, allowed: Option<Mask> },
    /// The next token is known, and only its log-probability is wanted.
    Forced(u32),
}

impl Output {
    pub fn greedy(sequence: usize, offset: usize) -> Self {
        let choice = Choice::Sample { sampling: Sampling::GREEDY, seed: 0, edits: Vec::new(), allowed: None };
        Self { sequence, offset, choice, logprobs: None }
    }
}

/// A sampled token. Log-probabilities are the model's own, before edits and temperature.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draw {
    pub token: u32,
    pub logprob: f32,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Batch<'_> {
    pub fn tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }

    /// The row, among all the batch's tokens, of each output.
    pub fn output_rows(&self) -> Vec<usize> {
        Step::from(self).output_rows()
    }

    /// Backends call this first, and may then trust every index in the batch.
    pub fn check(&self, limits: &Limits, vocabulary: usize) -> Result<(), BackendError> {
        Step::from(self).check(limits, vocabulary, Abilities::default())
    }
}
