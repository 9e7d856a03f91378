//! Speculative decoding: guessing a stream's next tokens, and choosing how many guesses are worth verifying.
//!
//! A draft is kept only where the sampler draws the same token, and a draw's seed depends on its position alone. So
//! drafts change how soon a text comes, and never which text.

mod acceptance;
mod cost;
mod lookup;
mod synthetic;

pub(crate) use acceptance::{Acceptance, Outcome};
pub(crate) use cost::StepCosts;
pub(crate) use lookup::Lookup;
pub use synthetic::SyntheticRates;

/// How the scheduler drafts. The backend's abilities and limits may make drafts shorter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Drafting {
    /// The longest draft from the model's draft block: 0 for none.
    pub block_depth: usize,
    /// The longest draft from a lookup: 0 for none.
    pub lookup_tokens: usize,
    /// A lookup needs at least this many of the last tokens to have occurred before.
    pub match_tokens: usize,
    /// Whether a draft is cut to the length that gives most tokens a second, down to none.
    pub adaptive: bool,
    pub synthetic_rates: Option<SyntheticRates>,
}

impl Drafting {
    pub fn new(block_depth: usize, lookup_tokens: usize) -> Self {
        Self { block_depth, lookup_tokens, match_tokens: lookup::KEY_TOKENS, adaptive: true, synthetic_rates: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guess {
    pub token: u32,
    /// That this guess and all before it are right.
    pub chance: f32,
}

/// Guesses for one request.
pub trait Drafter {
    /// At most `most` tokens that may follow `tokens`, which only grow from call to call.
    fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<Guess>;
}

/// The draft tokens of a request in one step, or summed over steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftCounts {
    pub drafted: usize,
    pub accepted: usize,
}

impl std::ops::AddAssign for DraftCounts {
    fn add_assign(&mut self, more: Self) {
        self.drafted += more.drafted;
        self.accepted += more.accepted;
    }
}
