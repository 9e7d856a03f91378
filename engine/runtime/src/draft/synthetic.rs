//! Acceptance by the toss of a coin, for benchmarks on weights that cannot draft. The text is then meaningless.

use pronghorn_gguf::Random;
use pronghorn_model::MAX_DRAFT_DEPTH;

/// Rate `i` is the chance that a draft's first `i + 1` tokens are all accepted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyntheticRates {
    rates: [f32; MAX_DRAFT_DEPTH],
    count: usize,
}

impl SyntheticRates {
    pub fn new(rates: &[f32]) -> Result<Self, String> {
        if !(1..=MAX_DRAFT_DEPTH).contains(&rates.len()) {
            return Err(format!("there must be 1 to {MAX_DRAFT_DEPTH} rates, not {}", rates.len()));
        }
        if !rates.iter().all(|rate| (0.0..=1.0).contains(rate)) || !rates.is_sorted_by(|a, b| a >= b) {
            return Err("the rates must be from 0 to 1, and must never rise".into());
        }
        let mut all = [0.0; MAX_DRAFT_DEPTH];
        all[..rates.len()].copy_from_slice(rates);
        Ok(Self { rates: all, count: rates.len() })
    }

    pub fn rates(&self) -> &[f32] {
        &self.rates[..self.count]
    }

    /// How many tokens of a draft pass. As the rates never rise, one toss decides for all.
    pub(crate) fn accepted(&self, seed: u64, draft_tokens: usize) -> usize {
        let toss = Random::new(seed).uniform(0.0, 1.0);
        self.rates().iter().take(draft_tokens).take_while(|&&rate| toss < rate).count()
    }
}
