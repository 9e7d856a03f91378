//! The DRY penalty ("don't repeat yourself"), on tokens that would extend a repetition of earlier text.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Keeps a penalty finite, as the backends need it to be.
const LARGEST_PENALTY: f32 = 1e6;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Dry {
    /// A token that would follow `n` repeated ones loses `multiplier × base^(n − allowed_length)`. 0 is off.
    pub multiplier: f32,
    pub base: f32,
    pub allowed_length: usize,
    /// How many of the latest tokens it sees.
    pub window: usize,
    /// Tokens that are never penalised, and that no repetition runs through.
    pub breakers: Arc<BTreeSet<u32>>,
}

impl Default for Dry {
    fn default() -> Self {
        Self { multiplier: 0.0, base: 1.75, allowed_length: 2, window: 64, breakers: Arc::default() }
    }
}

impl Dry {
    pub fn is_on(&self) -> bool {
        self.multiplier != 0.0 && self.base >= 1.0 && self.window > 0
    }

    /// For the token that follows `tokens` and then `draft`, the largest first.
    pub(crate) fn penalties(&self, tokens: &[u32], draft: &[u32]) -> Vec<(u32, f32)> {
        if !self.is_on() {
            return Vec::new();
        }
        let latest_first: Vec<u32> = tokens.iter().chain(draft).rev().take(self.window).copied().collect();
        let unbroken = latest_first.iter().take_while(|token| !self.breakers.contains(token)).count();
        let mut longest = BTreeMap::new();
        for (back, length) in shared_lengths(&latest_first).into_iter().enumerate().skip(1) {
            let (follower, length) = (latest_first[back - 1], length.min(unbroken));
            if length >= self.allowed_length && !self.breakers.contains(&follower) {
                longest.entry(follower).and_modify(|most: &mut usize| *most = length.max(*most)).or_insert(length);
            }
        }
        let penalty = |length: usize| {
            (self.multiplier * self.base.powf((length - self.allowed_length) as f32)).min(LARGEST_PENALTY)
        };
        let mut penalties: Vec<_> = longest.into_iter().map(|(token, length)| (token, penalty(length))).collect();
        penalties.sort_by(|a, b| b.1.total_cmp(&a.1));
        penalties
    }
}

/// For each start but the first, how far the tokens from there equal those from the first. This is the Z algorithm,
/// which takes linear time.
fn shared_lengths(tokens: &[u32]) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    // The match that reaches furthest so far.
    let mut known = 0..0;
    for start in 1..tokens.len() {
        let mut length = if known.contains(&start) { lengths[start - known.start].min(known.end - start) } else { 0 };
        while start + length < tokens.len() && tokens[length] == tokens[start + length] {
            length += 1;
        }
        if start + length > known.end {
            known = start..start + length;
        }
        lengths[start] = length;
    }
    lengths
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;

    #[test]
    fn the_penalty_grows_with_the_repetition_that_a_token_would_extend() {
        let dry = Dry { multiplier: 0.5, base: 2.0, ..Dry::default() };
        let (tokens, draft) = ([1, 2, 3, 4, 7, 3, 4, 8, 4, 9, 1, 2], [3, 4]);
        assert_eq!(dry.penalties(&tokens, &draft), [(7, 2.0), (8, 0.5)]);
        assert_eq!(Dry { window: 12, ..dry.clone() }.penalties(&tokens, &draft), [(7, 0.5), (8, 0.5)]);
        assert_eq!(Dry { breakers: BTreeSet::from([1, 8]).into(), ..dry }.penalties(&tokens, &draft), [(7, 1.0)]);
    }

    #[test]
    fn shared_lengths_equal_a_plain_count() {
        let mut random = Random::new(1);
        for _ in 0..500 {
            let tokens: Vec<u32> = (0..30).map(|_| random.below(2) as u32).collect();
            let count = |start: usize| tokens.iter().zip(&tokens[start..]).take_while(|(a, b)| a == b).count();
            assert_eq!(shared_lengths(&tokens)[1..], (1..30).map(count).collect::<Vec<_>>());
        }
    }
}
