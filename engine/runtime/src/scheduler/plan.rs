//! What each running task computes in the next step.

use super::Scheduler;
use super::drafts::Speculation;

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
        let counts = self.share_out().into_iter().enumerate().filter(|&(_, count)| count > 0);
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
}
