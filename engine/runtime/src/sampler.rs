//! A request's sampling settings, and what they come to for one draw.

use std::collections::BTreeMap;

use pronghorn_gguf::{Metadata, Random};
use pronghorn_model::{Choice, LogitEdit, MAX_EDITS, Mask, Sampling};

use crate::counts::TokenCounts;
use crate::{Dry, Filters};

/// The biased tokens and the penalised ones each get half of a draw's edits.
const MAX_TOKENS: usize = MAX_EDITS / 2;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampler {
    pub sampling: Sampling,
    pub seed: u64,
    /// How many of the latest tokens, the prompt's included, the penalties see.
    pub window: usize,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub bias: BTreeMap<u32, f32>,
    pub dry: Dry,
    pub filters: Filters,
}

impl Default for Sampler {
    fn default() -> Self {
        Self {
            sampling: Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 },
            seed: 0,
            window: 64,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            bias: BTreeMap::new(),
            dry: Dry::default(),
            filters: Filters::default(),
        }
    }
}

impl Sampler {
    /// The defaults, with whatever the model's publisher recommends.
    pub fn recommended(metadata: &Metadata) -> Result<Self, pronghorn_gguf::Error> {
        let mut sampler = Self::default();
        let Sampling { temperature, top_k, top_p, min_p } = &mut sampler.sampling;
        let numbers = [
            ("temp", temperature),
            ("top_p", top_p),
            ("min_p", min_p),
            ("penalty_repeat", &mut sampler.repeat_penalty),
        ];
        for (key, number) in numbers {
            *number = metadata.optional(&format!("general.sampling.{key}"))?.unwrap_or(*number);
        }
        for (key, count, if_negative) in [("top_k", top_k, 0), ("penalty_last_n", &mut sampler.window, usize::MAX)] {
            let stored = metadata.optional::<i32>(&format!("general.sampling.{key}"))?;
            *count = stored.map_or(*count, |stored| stored.try_into().unwrap_or(if_negative));
        }
        Ok(sampler)
    }

    pub fn check(&self) -> Result<(), String> {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let ranges = [
            ("temperature", temperature, -1e6..=1e6),
            ("top_p", top_p, 0.0..=1.0),
            ("min_p", min_p, 0.0..=1.0),
            ("repeat_penalty", self.repeat_penalty, 1e-6..=1e6),
            ("presence_penalty", self.presence_penalty, -1e6..=1e6),
            ("frequency_penalty", self.frequency_penalty, -1e6..=1e6),
            ("dry_multiplier", self.dry.multiplier, 0.0..=1e6),
            ("dry_base", self.dry.base, 0.0..=1e6),
            ("top_n_sigma", self.filters.top_n_sigma, -1e6..=1e6),
            ("typical_p", self.filters.typical_p, 0.0..=1.0),
            ("xtc_probability", self.filters.xtc_probability, 0.0..=1.0),
            ("xtc_threshold", self.filters.xtc_threshold, 0.0..=1.0),
        ];
        let biases = self.bias.values().map(|&bias| ("logit_bias", bias, f32::NEG_INFINITY..=1e6));
        if let Some((name, value, range)) =
            ranges.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value))
        {
            return Err(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end()));
        }
        if self.bias.len() > MAX_TOKENS {
            return Err(format!("logit_bias names more than {MAX_TOKENS} tokens"));
        }
        Ok(())
    }

    fn penalises(&self) -> bool {
        (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)
    }

    /// Whether a choice depends on which tokens came before, and not only on how many.
    pub(crate) fn reads_history(&self) -> bool {
        self.penalises() || self.dry.is_on()
    }

    /// Empty counts for the penalties. They stay empty if there is no penalty.
    pub(crate) fn counts(&self) -> TokenCounts {
        TokenCounts::new(if self.penalises() { self.window } else { 0 })
    }

    /// How to sample the token that follows `tokens` and then `draft`. `counts` are of `tokens` alone.
    pub(crate) fn choice(&self, counts: &TokenCounts, tokens: &[u32], draft: &[u32], allowed: Option<Mask>) -> Choice {
        let mut biases = self.bias.clone();
        let mut edits = Vec::new();
        for (token, count) in counts.latest(tokens, draft, MAX_TOKENS) {
            let bias = biases.remove(&token).unwrap_or(0.0);
            let penalty = self.presence_penalty + count as f32 * self.frequency_penalty;
            edits.push(LogitEdit { token, bias, repeat: self.repeat_penalty, penalty });
        }
        edits.extend(biases.into_iter().map(|(token, bias)| LogitEdit { token, bias, repeat: 1.0, penalty: 0.0 }));
        self.add_dry_penalties(tokens, draft, &mut edits);
        Choice::Sample { sampling: self.sampling, seed: self.seed_at(tokens.len() + draft.len()), edits, allowed }
    }

    /// A sample's seed depends on its position alone, so pausing, batching and drafting cannot change it.
    pub(crate) fn seed_at(&self, position: usize) -> u64 {
        Random::new(Random::new(self.seed).bits() ^ position as u64).bits()
    }

    /// If there is no room for them all, the smallest are left out.
    fn add_dry_penalties(&self, tokens: &[u32], draft: &[u32], edits: &mut Vec<LogitEdit>) {
        let largest_first = self.dry.penalties(tokens, draft);
        let mut unedited: BTreeMap<_, _> = largest_first.iter().copied().collect();
        edits.iter_mut().for_each(|edit| edit.penalty += unedited.remove(&edit.token).unwrap_or(0.0));
        let others = largest_first.into_iter().filter(|(token, _)| unedited.contains_key(token));
        let room = MAX_EDITS - edits.len();
        edits.extend(others.take(room).map(|(token, penalty)| LogitEdit { token, bias: 0.0, repeat: 1.0, penalty }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_count_the_window_and_join_the_biases() {
        let penalties = Sampler {
            window: 3,
            repeat_penalty: 1.5,
            presence_penalty: 1.0,
            frequency_penalty: 0.25,
            ..Sampler::default()
        };
        let sampler = Sampler { bias: [(7, 2.0), (9, -1.0)].into(), ..penalties };
        let mut counts = sampler.counts();
        counts.update(&[9, 7, 5]);
        let Choice::Sample { mut edits, .. } = sampler.choice(&counts, &[9, 7, 5], &[7], None) else { panic!() };
        edits.sort_by_key(|edit| edit.token);
        let edits: Vec<_> = edits.iter().map(|edit| (edit.token, edit.bias, edit.repeat, edit.penalty)).collect();
        assert_eq!(edits, [(5, 0.0, 1.5, 1.25), (7, 2.0, 1.5, 1.5), (9, -1.0, 1.0, 0.0)]);
    }
}
