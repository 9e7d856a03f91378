//! One step's work: a ragged batch of sequences, and the positions at which a token is wanted.

use std::collections::HashSet;

use crate::{BackendError, Limits, LogitEdit, Mask, PAGE_TOKENS, Sampling};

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
    /// An index into that sequence's new tokens. The draw is of the token that follows it.
    pub offset: usize,
    pub choice: Choice,
    /// If set, the draw has its log-probability and this many of the likeliest tokens.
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

/// Log-probabilities are the model's own, before edits and temperature.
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
        let lengths = self.sequences.iter().map(|sequence| sequence.tokens.len());
        let starts: Vec<_> = lengths.scan(0, |next, length| Some(std::mem::replace(next, *next + length))).collect();
        self.outputs.iter().map(|output| starts[output.sequence] + output.offset).collect()
    }

    /// Backends call this first, and may then trust every index in the batch.
    pub fn check(&self, limits: &Limits, vocabulary: usize) -> Result<(), BackendError> {
        let require =
            |holds: bool, problem: &str| holds.then_some(()).ok_or_else(|| BackendError::Invalid(problem.into()));
        let known = |token: &u32| (*token as usize) < vocabulary;
        require((1..=limits.batch_tokens).contains(&self.tokens()), "the batch is empty or has too many tokens")?;
        require(self.outputs.len() <= limits.batch_outputs, "the batch has too many outputs")?;
        let mut slots = HashSet::new();
        for Sequence { tokens, position, slot, pages } in &self.sequences {
            let end = position.saturating_add(tokens.len());
            require(!tokens.is_empty(), "a sequence has no new tokens")?;
            require(tokens.iter().all(known), "a token is outside the vocabulary")?;
            require(*slot < limits.slots && slots.insert(slot), "a slot is out of range or is used twice")?;
            require(end <= limits.context, "a sequence is longer than the context")?;
            require(pages.len() >= end.div_ceil(PAGE_TOKENS), "a sequence has too few pages")?;
            require(pages.iter().all(|&page| (page as usize) < limits.pages), "a page is out of range")?;
        }
        for output in &self.outputs {
            let sequence = self.sequences.get(output.sequence);
            require(sequence.is_some_and(|sequence| output.offset < sequence.tokens.len()), "an output has no token")?;
            require(output.logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS, "too many log-probabilities are asked for")?;
            match &output.choice {
                Choice::Forced(token) => require(known(token), "a forced token is outside the vocabulary")?,
                Choice::Sample { edits, allowed, .. } => {
                    require(
                        allowed.iter().all(|mask| mask.words().len() == vocabulary.div_ceil(32)),
                        "a mask is for another vocabulary",
                    )?;
                    require(edits.len() <= MAX_EDITS, "an output has too many logit edits")?;
                    require(edits.iter().all(|edit| known(&edit.token)), "an edit is outside the vocabulary")?;
                }
            }
        }
        Ok(())
    }
}
