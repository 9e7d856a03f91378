//! Which guesses a step of streams verifies, and how deep the draft block then drafts.

use super::Scheduler;
use crate::Drafting;
use crate::draft::Guess;

/// What a step of streams does about drafts.
#[derive(Default)]
pub struct Speculation {
    /// To verify: one for each stream, perhaps empty.
    pub drafts: Vec<Vec<u32>>,
    /// Of the drafts that the block makes for the next step.
    pub depth: usize,
}

impl Speculation {
    pub fn is_none(&self) -> bool {
        self.depth == 0 && self.drafts.iter().all(Vec::is_empty)
    }
}

impl Scheduler<'_> {
    /// `streams` are the running tasks that make up the step.
    pub(super) fn speculate(&mut self, streams: &[usize]) -> Speculation {
        let Some(drafting) = self.settings.drafting else { return Speculation::default() };
        let spare_rows = self.limits.batch_tokens.min(self.limits.batch_outputs).saturating_sub(streams.len());
        let depth = self.choose_depth(&drafting, streams, spare_rows);
        Speculation { drafts: self.choose_drafts(&drafting, streams, spare_rows, depth), depth }
    }

    /// The depth at which step after step would give the most tokens a second.
    fn choose_depth(&self, drafting: &Drafting, streams: &[usize], spare_rows: usize) -> usize {
        let tasks = || streams.iter().map(|&index| &self.running[index]).filter(|task| task.wants_block_draft());
        let proposals = tasks().count();
        // Several streams behind a cache of experts are bound by its misses, and guesses add misses. Those slow later
        // steps too, by what they evict, which the times of steps do not show.
        let adds_misses = streams.len() > 1 && self.backend.expert_counts().is_some();
        if adds_misses || !(1..=self.abilities.proposals).contains(&proposals) {
            return 0;
        }
        let deepest = drafting.block_depth.min(self.abilities.draft_depth).min(spare_rows / proposals);
        if !drafting.adaptive {
            return deepest;
        }
        let mut gains = vec![0.0; deepest];
        for task in tasks() {
            gains.iter_mut().zip(task.acceptance.chances()).for_each(|(gain, chance)| *gain += chance);
        }
        self.costs.best_depth(streams.len(), proposals, &gains)
    }

    /// The likeliest guesses of all streams are taken first.
    fn choose_drafts(
        &mut self,
        drafting: &Drafting,
        streams: &[usize],
        spare_rows: usize,
        depth: usize,
    ) -> Vec<Vec<u32>> {
        let longest = self.abilities.draft_tokens.min(spare_rows);
        let mut guesses: Vec<(usize, Guess)> = Vec::new();
        for (stream, &index) in streams.iter().enumerate() {
            let own = self.running[index].guess(longest, drafting.lookup_tokens);
            guesses.extend(own.into_iter().map(|guess| (stream, guess)));
        }
        // The sort is stable and a stream's chances never rise, so each stream's guesses keep their order.
        guesses.sort_by(|(_, a), (_, b)| b.chance.total_cmp(&a.chance));
        guesses.truncate(spare_rows);
        if drafting.adaptive {
            let chances: Vec<_> = guesses.iter().map(|(_, guess)| guess.chance).collect();
            guesses.truncate(self.costs.best_count(streams.len(), &chances, depth));
        }
        let mut drafts = vec![Vec::new(); streams.len()];
        for (stream, guess) in guesses {
            drafts[stream].push(guess.token);
        }
        drafts
    }
}
