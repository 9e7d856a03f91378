//! How often each token occurs in the window that the penalties see, kept from step to step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

#[derive(Clone, Copy, Default)]
struct Occurrences {
    count: usize,
    last_position: usize,
}

pub struct TokenCounts {
    window: usize,
    /// The counts are of the last `window` of this many tokens.
    length: usize,
    tokens: HashMap<u32, Occurrences>,
}

impl TokenCounts {
    pub fn new(window: usize) -> Self {
        Self { window, length: 0, tokens: HashMap::new() }
    }

    /// Catches up with a sequence that has only grown since the last call. It reads the tokens that enter the window
    /// and those that leave it, and no others.
    pub fn update(&mut self, tokens: &[u32]) {
        let old_start = self.length.saturating_sub(self.window);
        let new_start = tokens.len().saturating_sub(self.window);
        for token in &tokens[old_start..new_start.min(self.length)] {
            match self.tokens.get_mut(token) {
                Some(seen) if seen.count > 1 => seen.count -= 1,
                _ => drop(self.tokens.remove(token)),
            }
        }
        for (position, &token) in tokens.iter().enumerate().skip(new_start.max(self.length)) {
            let seen = self.tokens.entry(token).or_default();
            seen.count += 1;
            seen.last_position = position;
        }
        self.length = tokens.len();
    }

    /// The `most` latest distinct tokens of the window with their counts, in no order, as if `draft` followed `tokens`.
    /// `tokens` are those of the last update.
    pub fn latest(&self, tokens: &[u32], draft: &[u32], most: usize) -> Vec<(u32, usize)> {
        debug_assert_eq!(tokens.len(), self.length);
        let old_start = tokens.len().saturating_sub(self.window);
        let new_start = (tokens.len() + draft.len()).saturating_sub(self.window);
        let counted = |token| self.tokens.get(&token).copied().unwrap_or_default();

        // The few tokens whose counts the draft changes.
        let mut changed = BTreeMap::new();
        for &token in &tokens[old_start..new_start.min(tokens.len())] {
            changed.entry(token).or_insert_with(|| counted(token)).count -= 1;
        }
        for (position, &token) in (tokens.len()..).zip(draft).filter(|&(position, _)| position >= new_start) {
            let seen = changed.entry(token).or_insert_with(|| counted(token));
            seen.count += 1;
            seen.last_position = position;
        }

        let unchanged = self.tokens.iter().filter(|(token, _)| !changed.contains_key(token));
        let mut present: Vec<_> = unchanged.chain(&changed).filter(|(_, seen)| seen.count > 0).collect();
        if present.len() > most {
            present.select_nth_unstable_by_key(most, |(_, seen)| Reverse(seen.last_position));
            present.truncate(most);
        }
        present.into_iter().map(|(&token, seen)| (token, seen.count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;

    fn recounted(tokens: &[u32], window: usize, most: usize) -> BTreeMap<u32, usize> {
        let mut counts = BTreeMap::new();
        for &token in tokens.iter().rev().take(window) {
            if counts.len() < most || counts.contains_key(&token) {
                *counts.entry(token).or_default() += 1;
            }
        }
        counts
    }

    #[test]
    fn running_counts_equal_a_recount_with_and_without_a_draft() {
        let mut random = Random::new(1);
        let mut some_tokens = |most| (0..random.below(most)).map(|_| random.below(12) as u32).collect::<Vec<_>>();
        for window in [0, 1, 3, 20, usize::MAX] {
            let (mut counts, mut tokens) = (TokenCounts::new(window), Vec::new());
            for round in 0..300 {
                tokens.extend(some_tokens(if round % 50 == 0 { 60 } else { 4 }));
                counts.update(&tokens);
                let (draft, most) = (some_tokens(6), 1 + round % 13);
                let found: BTreeMap<_, _> = counts.latest(&tokens, &draft, most).into_iter().collect();
                assert_eq!(found, recounted(&[&tokens[..], &draft].concat(), window, most));
            }
        }
    }

    #[test]
    fn tokens_that_stay_in_the_window_are_read_once() {
        let mut counts = TokenCounts::new(usize::MAX);
        counts.update(&[7; 16_000]);
        // Were the old tokens read again, they would count as nines.
        let overwritten = [9; 16_001];
        counts.update(&overwritten);
        let found: BTreeMap<_, _> = counts.latest(&overwritten, &[], 10).into_iter().collect();
        assert_eq!(found, [(7, 16_000), (9, 1)].into());
    }
}
