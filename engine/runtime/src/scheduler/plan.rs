//! What each running task computes in the next step.

use super::Scheduler;
use crate::draft::Guess;

/// One task's part of a step.
pub struct Share {
    /// An index into the running tasks.
    pub index: usize,
    /// Of the task's own tokens.
    pub count: usize,
    pub draft: Vec<u32>,
}

impl Scheduler<'_> {
    /// In the order of `running`.
    pub(super) fn plan(&mut self) -> Vec<Share> {
        let counts = self.share_out().into_iter().enumerate().filter(|&(_, count)| count > 0);
        let mut shares: Vec<_> = counts.map(|(index, count)| Share { index, count, draft: Vec::new() }).collect();
        if shares.iter().all(|share| self.running[share.index].is_decoding()) {
            let streams: Vec<_> = shares.iter().map(|share| share.index).collect();
            for (share, mut draft) in shares.iter_mut().zip(self.choose_drafts(&streams)) {
                draft.truncate(self.grow_ahead(share.index, draft.len()));
                share.draft = draft;
            }
        }
        shares
    }

    /// How many tokens each running task computes. After the streams, the oldest prompt gets half of the room, so it
    /// cannot starve, and then the shortest go first, so they are not stuck.
    fn share_out(&self) -> Vec<usize> {
        let mut counts = vec![0; self.running.len()];
        let mut order: Vec<usize> = (0..counts.len()).filter(|&index| !self.running[index].held).collect();
        order.sort_by_key(|&index| self.running[index].remaining());
        let (streams, prompts) = order.split_at(order.partition_point(|&index| self.running[index].remaining() == 1));
        let half = self.limits.batch_tokens.saturating_sub(streams.len()).div_ceil(2);
        let oldest = prompts.iter().min().map(|&index| (index, half));
        let turns = streams
            .iter()
            .map(|&index| (index, 1))
            .chain(oldest)
            .chain(prompts.iter().map(|&index| (index, usize::MAX)));

        let (mut tokens, mut outputs) = (self.limits.batch_tokens, self.limits.batch_outputs);
        for (index, most) in turns {
            let task = &self.running[index];
            let done = task.computed + counts[index];
            let more = task.next_piece(done, most.min(tokens), outputs);
            counts[index] += more;
            tokens -= more;
            outputs -= task.wanted_positions(done..done + more).count();
        }
        counts
    }

    /// A draft, perhaps empty, for each of the running tasks that make up a step of `streams` alone. The likeliest
    /// guesses of all streams are taken first.
    pub(super) fn choose_drafts(&mut self, streams: &[usize]) -> Vec<Vec<u32>> {
        let mut drafts = vec![Vec::new(); streams.len()];
        let Some(drafting) = self.settings.drafting else { return drafts };
        let spare_rows = self.limits.batch_tokens.min(self.limits.batch_outputs).saturating_sub(streams.len());
        let longest = drafting.draft_tokens.min(self.abilities.draft_tokens).min(spare_rows);
        let mut guesses: Vec<(usize, Guess)> = Vec::new();
        for (stream, &index) in streams.iter().enumerate() {
            guesses.extend(self.running[index].guess(longest).into_iter().map(|guess| (stream, guess)));
        }
        // The sort is stable and a stream's chances never rise, so each stream's guesses keep their order.
        guesses.sort_by(|(_, a), (_, b)| b.chance.total_cmp(&a.chance));
        guesses.truncate(spare_rows);
        if drafting.adaptive {
            let chances: Vec<_> = guesses.iter().map(|(_, guess)| guess.chance).collect();
            guesses.truncate(self.costs.best_count(streams.len(), &chances));
        }
        for (stream, guess) in guesses {
            drafts[stream].push(guess.token);
        }
        drafts
    }
}
