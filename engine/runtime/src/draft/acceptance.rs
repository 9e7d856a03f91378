//! How often the draft block's guesses have been right of late.

use pronghorn_model::MAX_DRAFT_DEPTH;

/// The chance of a first guess, until the text says otherwise. A deeper guess starts from the one before it.
const PRIOR_CHANCE: f32 = 0.7;
/// Such a starting point counts as this many observations.
const PRIOR_WEIGHT: f32 = 2.0;
/// What an observation's weight shrinks to with each later one of its depth.
const DECAY: f32 = 0.98;
/// And with each step. A block that has stopped drafting thus regains its prior, and is tried again now and then.
const STEP_DECAY: f32 = 0.997;

#[derive(Clone, Copy, Default)]
struct Record {
    hits: f32,
    trials: f32,
}

/// For each depth, of the guesses whose predecessors were all right.
#[derive(Clone, Copy, Default)]
pub struct Acceptance([Record; MAX_DRAFT_DEPTH]);

/// What one step showed of a draft: so many guesses were right, and perhaps the next was wrong.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub right: usize,
    pub then_wrong: bool,
}

impl Acceptance {
    pub fn observe(&mut self, outcome: Outcome) {
        for (depth, record) in self.0.iter_mut().enumerate() {
            let is_hit = depth < outcome.right;
            let is_trial = is_hit || depth == outcome.right && outcome.then_wrong;
            let decay = if is_trial { DECAY } else { STEP_DECAY };
            record.hits = decay * record.hits + f32::from(is_hit);
            record.trials = decay * record.trials + f32::from(is_trial);
        }
    }

    /// For each depth, that its guess and all before it are right.
    pub fn chances(&self) -> [f32; MAX_DRAFT_DEPTH] {
        let mut rate = PRIOR_CHANCE;
        let mut chance = 1.0;
        self.0.map(|record| {
            rate = (record.hits + PRIOR_WEIGHT * rate) / (record.trials + PRIOR_WEIGHT);
            chance *= rate;
            chance
        })
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;
    use crate::SyntheticRates;

    #[test]
    fn chances_approach_the_true_rates() {
        let (rates, mut random) = (SyntheticRates::new(&[0.9, 0.5, 0.4]).unwrap(), Random::new(1));
        let (mut acceptance, mut means) = (Acceptance::default(), [0.0; 3]);
        for _ in 0..5000 {
            let right = rates.accepted(random.bits(), 3);
            acceptance.observe(Outcome { right, then_wrong: right < 3 });
            means.iter_mut().zip(acceptance.chances()).for_each(|(mean, chance)| *mean += chance / 5000.0);
        }
        assert!(means.iter().zip([0.9, 0.5, 0.4]).all(|(mean, rate)| (mean - rate).abs() < 0.03), "{means:?}");
    }

    #[test]
    fn a_block_that_failed_is_hoped_for_again() {
        let mut acceptance = Acceptance::default();
        (0..20).for_each(|_| acceptance.observe(Outcome { right: 0, then_wrong: true }));
        assert!(acceptance.chances()[0] < 0.1);
        (0..1000).for_each(|_| acceptance.observe(Outcome::default()));
        assert!(acceptance.chances()[0] > 0.45);
    }
}
