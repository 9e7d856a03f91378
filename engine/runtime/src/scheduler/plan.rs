//! What each running task computes in the next step.

use super::drafts::Speculation;
use super::{Scheduler, Task};

/// One task's part of a step.
pub struct Share {
    /// An index into the running tasks.
    pub index: usize,
    /// Of the task's own tokens.
    pub count: usize,
    pub draft: Vec<u32>,
    /// How deep the draft block drafts for it: 0, or the same as for the others.
    pub depth: usize,
}

impl Scheduler<'_> {
    /// In the order of `running`.
    pub(super) fn plan(&mut self) -> Vec<Share> {
        let ready = self.take_turns();
        let counts = self.share_out(ready).into_iter().enumerate().filter(|&(_, count)| count > 0);
        let mut shares: Vec<_> =
            counts.map(|(index, count)| Share { index, count, draft: Vec::new(), depth: 0 }).collect();
        if shares.iter().all(|share| self.running[share.index].is_decoding()) {
            let streams: Vec<_> = shares.iter().map(|share| share.index).collect();
            let Speculation { drafts, depth } = self.speculate(&streams);
            for (share, mut draft) in shares.iter_mut().zip(drafts) {
                let depth = if self.running[share.index].wants_block_draft() { depth } else { 0 };
                let room = self.grow_ahead(share.index, draft.len() + depth);
                draft.truncate(room);
                share.depth = if room == draft.len() + depth { depth } else { 0 };
                share.draft = draft;
            }
        }
        shares
    }

    /// The running tasks that may be in the next step. Where prompts and streams cannot share one, they alternate.
    fn take_turns(&mut self) -> Vec<usize> {
        let ready = (0..self.running.len()).filter(|&index| !self.running[index].held);
        let (prompts, others): (Vec<_>, Vec<_>) = ready.partition(|&index| {
            let task = &self.running[index];
            task.alignment.is_some_and(|alignment| alignment.is_in_prompt(task.computed))
        });
        self.prompts_went_last = !prompts.is_empty() && (others.is_empty() || !self.prompts_went_last);
        if self.prompts_went_last { prompts } else { others }
    }

    /// The most tokens in the next step. A stream or a short prompt keeps it to the usual size.
    fn batch_tokens(&self) -> usize {
        let least_remaining = self.running.iter().map(Task::remaining).min().unwrap_or(0);
        let usual = self.settings.usual_batch_tokens.max(self.limits.slots).max(self.abilities.prompt_alignment);
        (least_remaining * self.running.len()).max(usual).min(self.limits.batch_tokens)
    }

    /// How many tokens each running task computes. After the streams, the oldest prompt gets half of the room, so it
    /// cannot starve, and then the shortest go first, so they are not stuck.
    fn share_out(&self, mut order: Vec<usize>) -> Vec<usize> {
        let mut counts = vec![0; self.running.len()];
        order.sort_by_key(|&index| (self.running[index].remaining() > 1, self.running[index].awaited_tokens()));
        let (streams, prompts) = order.split_at(order.partition_point(|&index| self.running[index].remaining() == 1));
        let batch_tokens = self.batch_tokens();
        let half = batch_tokens.saturating_sub(streams.len()).div_ceil(2).max(self.abilities.prompt_alignment);
        let oldest = prompts.iter().min().map(|&index| (index, half));
        let turns = streams
            .iter()
            .map(|&index| (index, 1))
            .chain(oldest)
            .chain(prompts.iter().map(|&index| (index, usize::MAX)));

        let (mut tokens, mut outputs) = (batch_tokens, self.limits.batch_outputs);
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
}
