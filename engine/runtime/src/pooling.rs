//! From the hidden states of a prompt's tokens to its embedding.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Every token's state, one after another.
    None,
    Mean,
    First,
    Last,
}

impl Pooling {
    /// The positions whose states it needs, in a prompt of so many `tokens`.
    pub fn positions(self, tokens: usize) -> Range<usize> {
        match self {
            Self::None | Self::Mean => 0..tokens,
            Self::First => 0..1,
            Self::Last => tokens - 1..tokens,
        }
    }

    /// Adds the state of the next of those positions to an `embedding` that began empty.
    pub fn add(self, embedding: &mut Vec<f32>, state: &[f32], tokens: usize) {
        if self != Self::Mean {
            return embedding.extend(state);
        }
        embedding.resize(state.len(), 0.0);
        for (mean, value) in embedding.iter_mut().zip(state) {
            *mean += value / tokens as f32;
        }
    }
}
