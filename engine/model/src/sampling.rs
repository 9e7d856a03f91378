//! Choosing a token on the host: the CPU's sampler, and the definition that the GPU's is tested against.
//!
//! The order is edits, the mask, top-k, top-p, min-p, temperature. Each filter sets a threshold, and logits equal to it stay.
//! The sample is the largest of `logit / temperature + noise`, where the Gumbel noise depends only on the seed and the
//! token, so it does not matter in which order the candidates are met.

use std::sync::Arc;

use crate::{Choice, Draw, Output};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// At or below 0, the largest logit wins; the lowest id among equals.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogitEdit {
    pub token: u32,
    /// Added first.
    pub bias: f32,
    /// Then a positive logit is divided by this, and any other multiplied.
    pub repeat: f32,
    /// Subtracted last.
    pub penalty: f32,
}

impl LogitEdit {
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        (if biased > 0.0 { biased / self.repeat } else { biased * self.repeat }) - self.penalty
    }
}

/// The tokens that may be sampled, a bit each.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask(Arc<[u32]>);

impl Mask {
    /// Tokens past the end of `words` are not allowed.
    pub fn new(vocabulary: usize, words: &[u32]) -> Self {
        Self(words.iter().copied().chain(std::iter::repeat(0)).take(vocabulary.div_ceil(32)).collect())
    }

    pub fn words(&self) -> &[u32] {
        &self.0
    }

    pub fn allows(&self, token: u32) -> bool {
        self.0.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }
}

/// Samples the token of one output.
pub fn draw(logits: &[f32], output: &Output) -> Draw {
    let token = match &output.choice {
        Choice::Forced(token) => *token,
        Choice::Sample { sampling, seed, edits, allowed: None } if edits.is_empty() => sample(logits, sampling, *seed),
        Choice::Sample { sampling, seed, edits, allowed } => {
            let mut edited = logits.to_vec();
            edits.iter().for_each(|edit| edited[edit.token as usize] = edit.apply(logits[edit.token as usize]));
            if let Some(mask) = allowed {
                (0..)
                    .zip(&mut edited)
                    .filter(|&(token, _)| !mask.allows(token))
                    .for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
            }
            sample(&edited, sampling, *seed)
        }
    };
    let Some(count) = output.logprobs else { return Draw { token, ..Draw::default() } };
    let most = logits[argmax(logits) as usize];
    let total = most + logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln() as f32;
    let top = largest(logits, count).into_iter().map(|token| (token, logits[token as usize] - total)).collect();
    Draw { token, logprob: logits[token as usize] - total, top }
}

fn best(scores: impl Iterator<Item = f32>) -> u32 {
    let keep_first = |best: (u32, f32), next: (u32, f32)| if next.1 > best.1 { next } else { best };
    (0..).zip(scores).fold((0, f32::NEG_INFINITY), keep_first).0
}

/// The same as [`best`], but it passes over whole chunks with a vectorised comparison.
fn argmax(logits: &[f32]) -> u32 {
    const CHUNK: usize = 64;
    let mut token = 0;
    let mut most = f32::NEG_INFINITY;
    for (first, chunk) in (0..).step_by(CHUNK).zip(logits.chunks(CHUNK)) {
        if chunk.iter().fold(false, |has_larger, &logit| has_larger | (logit > most)) {
            token = first + best(chunk.iter().copied());
            most = logits[token as usize];
        }
    }
    token
}

/// The ids of the `count` largest logits, in order.
fn largest(logits: &[f32], count: usize) -> Vec<u32> {
    let order = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, order);
        tokens.truncate(count);
    }
    tokens.sort_unstable_by(order);
    tokens
}

fn sample(logits: &[f32], sampling: &Sampling, seed: u64) -> u32 {
    let greedy = argmax(logits);
    let most = logits[greedy as usize];
    if sampling.temperature <= 0.0 || !most.is_finite() {
        return greedy;
    }
    let mut threshold = f32::NEG_INFINITY;
    if (1..logits.len()).contains(&sampling.top_k) {
        threshold = logits[largest(logits, sampling.top_k)[sampling.top_k - 1] as usize];
    }
    if sampling.top_p < 1.0 {
        let mut kept: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= threshold).collect();
        kept.sort_unstable_by(|a, b| b.total_cmp(a));
        let weight = |logit: f32| f64::from((logit - most).exp());
        let mut wanted = f64::from(sampling.top_p) * kept.iter().map(|&logit| weight(logit)).sum::<f64>();
        let last = kept.into_iter().find(|&logit| {
            wanted -= weight(logit);
            wanted <= 0.0
        });
        threshold = last.unwrap_or(threshold);
    }
    if sampling.min_p > 0.0 {
        threshold = threshold.max(most + sampling.min_p.min(1.0).ln());
    }
    best((0..).zip(logits).map(|(token, &logit)| {
        if logit >= threshold { (logit - most) / sampling.temperature + gumbel(seed, token) } else { f32::NEG_INFINITY }
    }))
}

fn gumbel(seed: u64, token: u32) -> f32 {
    let mut bits = seed.wrapping_add((u64::from(token) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    // The winners come from the smallest values of `uniform`, where a float has the most precision to offer.
    let uniform = (((bits >> 32) as f32 + 0.5) / 4_294_967_296.0).min(0.999_999_94);
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

    fn assert_shares(sampling: Sampling, edits: &[LogitEdit], expected: [f32; 4]) {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut shares = [0.0; 4];
        let mut seeds = pronghorn_gguf::Random::new(1);
        for _ in 0..20_000 {
            let choice = Choice::Sample { sampling, seed: seeds.bits(), edits: edits.to_vec(), allowed: None };
            shares[draw(&logits, &Output { choice, ..Output::greedy(0, 0) }).token as usize] += 1.0 / 20_000.0;
        }
        let total: f32 = expected.iter().sum();
        let close = shares.iter().zip(expected).all(|(share, weight)| (share - weight / total).abs() < 0.012);
        assert!(close, "{sampling:?}: {shares:?}");
    }

    #[test]
    fn the_greedy_token_is_the_first_of_the_largest_and_never_a_nan() {
        let mut random = pronghorn_gguf::Random::new(2);
        for _ in 0..500 {
            let length = 1 + random.below(400);
            let any_logit = |_| match random.below(100) {
                0..10 => f32::NAN,
                10..20 => f32::NEG_INFINITY,
                value => -(value as f32),
            };
            let logits: Vec<f32> = (0..length).map(any_logit).collect();
            let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let first = logits.iter().position(|&logit| logit == most && most.is_finite());
            assert_eq!(argmax(&logits) as usize, first.unwrap_or(0));
        }
    }

    #[test]
    fn samples_follow_the_filtered_distribution() {
        assert_shares(PLAIN, &[], [1.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling::GREEDY, &[], [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { temperature: 0.5, ..PLAIN }, &[], [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Sampling { top_k: 3, ..PLAIN }, &[], [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, ..PLAIN }, &[], [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, &[], [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { min_p: 0.6, temperature: 0.5, ..PLAIN }, &[], [0.0, 16.0, 0.0, 9.0]);
    }

    #[test]
    fn edits_come_before_the_filters() {
        let ban = LogitEdit { token: 1, bias: f32::NEG_INFINITY, repeat: 1.0, penalty: 0.0 };
        let repeated = LogitEdit { token: 3, bias: 0.0, repeat: 2.0, penalty: -2f32.ln() };
        assert_shares(Sampling { top_k: 2, ..PLAIN }, &[ban, repeated], [0.0, 0.0, 0.2, 0.18]);
    }

    #[test]
    fn logprobs_are_those_of_the_unedited_model() {
        let output = Output { choice: Choice::Forced(0), logprobs: Some(2), ..Output::greedy(0, 0) };
        let sampled = draw(&[1f32, 4.0, 2.0, 3.0].map(f32::ln), &output);
        assert!((sampled.logprob.exp() - 0.1).abs() < 1e-6 && (sampled.top[1].1.exp() - 0.3).abs() < 1e-6);
        assert_eq!(sampled.top.iter().map(|top| top.0).collect::<Vec<_>>(), [1, 3]);
    }
}
