//! Samplers that the backends lack. A request that uses one has its logits copied to the host and drawn from again, and no
//! step runs ahead beside it.

use pronghorn_gguf::Random;
use pronghorn_model::{Choice, Draw, Mask, Output, Sampling, draw};

/// They join the others in llama.cpp's order: top-n-sigma, top-k, typical, top-p, min-p, XTC, and then the temperature.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Filters {
    /// Keeps the logits that are within so many standard deviations of the largest. 0 or less is off.
    pub top_n_sigma: f32,
    /// Keeps this much of the probability, from the tokens whose surprise is nearest to the entropy. 1 is off.
    pub typical_p: f32,
    /// How often XTC ("exclude top choices") drops all but the least likely of the tokens at or above its threshold.
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
    /// Whether log-probabilities are those that the token was drawn with, rather than the model's own.
    pub reports_final_odds: bool,
}

impl Default for Filters {
    fn default() -> Self {
        Self { top_n_sigma: -1.0, typical_p: 1.0, xtc_probability: 0.0, xtc_threshold: 0.1, reports_final_odds: false }
    }
}

/// Tokens with their logits, the largest first.
type Candidates = Vec<(u32, f32)>;

impl Filters {
    pub fn are_on(&self) -> bool {
        self.top_n_sigma > 0.0 || self.typical_p < 1.0 || self.xtc_probability > 0.0 || self.reports_final_odds
    }

    /// In place of the backend's draw for `output`.
    pub(crate) fn draw(&self, logits: &[f32], output: Output) -> Draw {
        let Choice::Sample { sampling, seed, edits, allowed } = &output.choice else { return draw(logits, &output) };
        let mut edited = logits.to_vec();
        edits.iter().for_each(|edit| edited[edit.token as usize] = edit.apply(logits[edit.token as usize]));
        let is_possible =
            |&(token, logit): &(u32, f32)| logit.is_finite() && allowed.as_ref().is_none_or(|mask| mask.allows(token));
        let candidates: Candidates = (0..).zip(edited).filter(is_possible).collect();
        if candidates.is_empty() {
            return draw(logits, &output);
        }
        let kept = self.keep(candidates, sampling, *seed);

        let mut words = vec![0; logits.len().div_ceil(32)];
        kept.iter().for_each(|&(token, _)| words[token as usize / 32] |= 1 << (token % 32));
        let choice = Choice::Sample {
            sampling: Sampling { temperature: sampling.temperature, ..Sampling::GREEDY },
            seed: *seed,
            edits: edits.clone(),
            allowed: Some(Mask::new(logits.len(), &words)),
        };
        let mut drawn = draw(logits, &Output { choice, ..output });
        if let Some(count) = output.logprobs.filter(|_| self.reports_final_odds) {
            report_odds(&mut drawn, &kept, sampling.temperature, count);
        }
        drawn
    }

    /// At least one is kept.
    fn keep(&self, mut kept: Candidates, sampling: &Sampling, seed: u64) -> Candidates {
        if self.top_n_sigma > 0.0 {
            let logits = || kept.iter().map(|&(_, logit)| f64::from(logit));
            let mean = logits().sum::<f64>() / kept.len() as f64;
            let deviation = (logits().map(|logit| (logit - mean).powi(2)).sum::<f64>() / kept.len() as f64).sqrt();
            let least = logits().fold(f64::MIN, f64::max) - f64::from(self.top_n_sigma) * deviation;
            kept.retain(|&(_, logit)| f64::from(logit) >= least);
        }
        let by_logit = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if (1..kept.len()).contains(&sampling.top_k) {
            kept.select_nth_unstable_by(sampling.top_k, by_logit);
            kept.truncate(sampling.top_k);
        }
        kept.sort_unstable_by(by_logit);

        if self.typical_p < 1.0 {
            let odds = softmax(&kept, 1.0);
            let entropy: f64 = odds.iter().filter(|&&odds| odds > 0.0).map(|odds| -odds * odds.ln()).sum();
            let distance = |odds: f64| (-odds.ln() - entropy).abs();
            let mut nearest: Vec<_> = kept.into_iter().zip(odds).collect();
            nearest.sort_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
            nearest.truncate(count_to_reach(nearest.iter().map(|entry| entry.1), self.typical_p));
            kept = nearest.into_iter().map(|entry| entry.0).collect();
            kept.sort_unstable_by(by_logit);
        }
        if sampling.top_p < 1.0 {
            kept.truncate(count_to_reach(softmax(&kept, 1.0).into_iter(), sampling.top_p));
        }
        let least = kept[0].1 + sampling.min_p.ln();
        kept.retain(|&(_, logit)| logit >= least);

        let chance = Random::new(seed).bits() as f64 / u64::MAX as f64;
        if chance < f64::from(self.xtc_probability) {
            let likely =
                softmax(&kept, 1.0).into_iter().take_while(|&odds| odds >= f64::from(self.xtc_threshold)).count();
            kept.drain(..likely.saturating_sub(1));
        }
        kept
    }
}

fn softmax(kept: &Candidates, temperature: f32) -> Vec<f64> {
    let weights: Vec<_> = kept.iter().map(|&(_, logit)| f64::from((logit - kept[0].1) / temperature).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

/// How many of `odds` it takes to reach `wanted`, and at least one.
fn count_to_reach(odds: impl Iterator<Item = f64>, wanted: f32) -> usize {
    let mut total = 0.0;
    let falls_short = |odds: &f64| {
        total += odds;
        total < f64::from(wanted)
    };
    odds.take_while(falls_short).count() + 1
}

fn report_odds(drawn: &mut Draw, kept: &Candidates, temperature: f32, count: usize) {
    let odds = if temperature > 0.0 { softmax(kept, temperature) } else { vec![1.0] };
    let possible = kept.iter().zip(odds).filter(|&(_, odds)| odds as f32 > 0.0);
    drawn.top = possible.map(|(&(token, _), odds)| (token, odds.ln() as f32)).collect();
    drawn.logprob = drawn.top.iter().find(|entry| entry.0 == drawn.token).map_or(f32::MIN, |entry| entry.1);
    drawn.top.truncate(count);
}

#[cfg(test)]
mod tests {
    use super::*;

    const ODDS: [f32; 5] = [0.05, 0.4, 0.3, 0.15, 0.1];

    fn draws(filters: Filters, sampling: Sampling) -> Vec<Draw> {
        let one = |seed| {
            let choice = Choice::Sample { sampling, seed, edits: Vec::new(), allowed: None };
            filters.draw(&ODDS.map(f32::ln), Output { choice, logprobs: Some(5), ..Output::greedy(0, 0) })
        };
        (0..4000).map(|seed| one(Random::new(seed).bits())).collect()
    }

    #[test]
    fn tokens_are_drawn_in_the_shares_that_the_filters_leave() {
        let (off, plain) = (Filters::default(), Sampling { temperature: 1.0, ..Sampling::GREEDY });
        let xtc = |xtc_probability| Filters { xtc_probability, xtc_threshold: 0.2, ..off };
        for (filters, sampling, weights) in [
            (xtc(1.0), plain, [0.05, 0.0, 0.3, 0.15, 0.1]),
            (xtc(0.5), plain, [0.05 * 4.0 / 3.0, 0.2, 0.4, 0.2, 0.1 * 4.0 / 3.0]),
            // Of the likeliest three, the third has 0.18, and is below the threshold.
            (xtc(1.0), Sampling { top_k: 3, ..plain }, [0.0, 0.0, 0.3, 0.15, 0.0]),
            // The entropy is 1.39, and the surprises are 3.0, 0.92, 1.20, 1.90 and 2.30.
            (Filters { typical_p: 0.2, ..off }, plain, [0.0, 0.0, 1.0, 0.0, 0.0]),
            (Filters { typical_p: 0.8, ..off }, plain, [0.0, 0.4, 0.3, 0.15, 0.0]),
            // The standard deviation is 0.75.
            (Filters { top_n_sigma: 1.0, ..off }, plain, [0.0, 0.4, 0.3, 0.0, 0.0]),
            (off, Sampling { top_p: 0.9, min_p: 0.3, ..plain }, [0.0, 0.4, 0.3, 0.15, 0.0]),
        ] {
            let draws = draws(filters, sampling);
            for (token, weight) in (0..).zip(weights) {
                let share = draws.iter().filter(|draw| draw.token == token).count() as f32 / draws.len() as f32;
                assert!(
                    (share - weight / weights.iter().sum::<f32>()).abs() < 0.025,
                    "{filters:?}: {token} has {share}"
                );
            }
            assert!((draws[0].top[0].1.exp() - 0.4).abs() < 1e-6);
        }
    }

    #[test]
    fn the_final_odds_are_those_after_the_filters_and_the_temperature() {
        let filters = Filters { reports_final_odds: true, ..Filters::default() };
        let top = &draws(filters, Sampling { temperature: 0.5, top_k: 2, ..Sampling::GREEDY })[0].top;
        let hundredths: Vec<_> = top.iter().map(|&(token, logprob)| (token, (100.0 * logprob.exp()).round())).collect();
        assert_eq!(hundredths, [(1, 64.0), (2, 36.0)]);
    }
}
