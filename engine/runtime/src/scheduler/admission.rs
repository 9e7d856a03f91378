//! Which waiting task starts next, and from what cached prefix.

use pronghorn_model::{BackendError, PAGE_TOKENS};

use super::{Scheduler, StepReport, Task};
use crate::Event;
use crate::pages::Holder;

/// Where a prompt parts from a cached one, a snapshot is worth its cost if it would save this many tokens next time.
pub const WORTH_A_SNAPSHOT: usize = 256;
/// The tokens that are cheap to compute again are those of one step, but no more than this.
const MAX_CHEAP_TOKENS: usize = 2048;

impl Scheduler<'_> {
    /// Starts as many waiting tasks as there is room for.
    pub(super) fn admit(&mut self, report: &mut StepReport) -> Result<(), BackendError> {
        while self.may_admit {
            let Some(line) = self.waiting.next_line(&self.running) else { break };
            if self.try_start(line, report)? {
                continue;
            }
            let Some(victim) = self.over_its_share(self.waiting.first(line)) else { break };
            self.pause(victim)?;
            report.pauses += 1;
        }
        self.may_admit = false;
        Ok(())
    }

    /// The youngest task of the client with the most slots, if that client would still have as many as `newcomer`'s
    /// after giving one up.
    fn over_its_share(&self, newcomer: &Task) -> Option<usize> {
        let slots = self.running.iter().map(|task| task.slots_of_client(&self.running));
        let (index, most) = slots.enumerate().max_by_key(|&(_, slots)| slots)?;
        (most >= newcomer.slots_of_client(&self.running) + 2).then_some(index)
    }

    /// Starts the first task of a line, or has it follow a running one. Returns false if it lacks a slot or its pages.
    fn try_start(&mut self, line: usize, report: &mut StepReport) -> Result<bool, BackendError> {
        let Some(&slot) = self.free_slots.last() else { return Ok(false) };
        let task = self.waiting.first(line);
        let found = self.cache.find(&task.prefix(task.reusable()));
        report.lookup_tokens += found.tokens_read;
        let usable = found.usable.map_or(0, |(_, length)| length);
        if self.follow(line, usable)? {
            return Ok(true);
        }
        let task = self.waiting.first(line);
        let entry = found.usable.map(|(id, _)| self.cache.entry(id));
        let mut cached = task.alignment.map_or(usable, |alignment| alignment.resumable(usable));
        let source = entry.map_or(&[][..], |entry| &entry.pages[..cached.div_ceil(PAGE_TOKENS)]);
        let (shared, partial) = source.split_at(cached / PAGE_TOKENS);
        let (mut shared, mut partial) = (shared.to_vec(), partial.to_vec());

        // A spare page for each running task keeps a newcomer from being paused at once.
        let needed = task.tokens.len().div_ceil(PAGE_TOKENS);
        if needed - shared.len() + self.pages.idle(&shared) + self.running.len() > self.pages.available() {
            return Ok(false);
        }
        if shared.len() + partial.len() >= self.limits.pages && !partial.is_empty() {
            // The partial page cannot be copied, as the prefix fills the pool.
            shared.clear();
            partial.clear();
            cached = 0;
        }
        if let Some(snapshot) = entry.and_then(|entry| entry.snapshot.as_ref()).filter(|_| cached > 0) {
            self.backend.restore(slot, snapshot)?;
        }
        if let Some((id, _)) = found.usable {
            self.cache.touch(id);
        }

        let Some(mut task) = self.waiting.pop(line) else { return Ok(false) };
        self.free_slots.pop();
        self.pages.hold(&shared, Holder::Sequence);
        self.pages.hold(&partial, Holder::Sequence);
        task.slot = slot;
        task.pages = shared;
        task.computed = cached;
        for &page in &partial {
            let copy = self.take_page().ok_or_else(|| BackendError::Invalid("no page is left for a copy".into()))?;
            self.backend.copy_page(page, copy)?;
            task.pages.push(copy);
        }
        self.pages.release(&partial, Holder::Sequence);
        self.plan_checkpoints(&mut task, found.common);
        if !task.started {
            task.start(self.acceptance);
            report.events.push((task.id, Event::Started { cached }));
        }
        self.running.push(task);
        // The check above left it enough pages.
        self.grow(self.running.len() - 1);
        Ok(true)
    }

    /// Chooses where a starting task's state goes into the cache. It has `common` tokens in common with an entry.
    fn plan_checkpoints(&self, task: &mut Task, common: usize) {
        let mut lengths = Vec::new();
        if self.settings.recurrent && self.snapshot_room() > 0 {
            // A checkpoint before the last token costs a step of its own, and serves only to ask the same again. If
            // the prompt resumes near its end that is cheap anyway, so the snapshot is taken after the prompt instead.
            let end = task.tokens.len();
            let cheap_tokens = self.limits.batch_tokens.clamp(WORTH_A_SNAPSHOT, MAX_CHEAP_TOKENS);
            let resumes_near_end = task.computed > 0 && (2..cheap_tokens).contains(&(end - task.computed));
            let moved = |&length: &usize| if resumes_near_end && length == end - 1 { end } else { length };
            lengths.extend(task.request.checkpoints.iter().map(moved));
            lengths.extend((common >= task.computed + WORTH_A_SNAPSHOT).then_some(common));
        }
        if self.has_waiting_forks(task) {
            lengths.push(task.fork_length());
        }
        task.followed_to = 0;
        let ahead = task.computed + 1..=task.tokens.len();
        task.checkpoints =
            lengths.into_iter().map(|length| task.shareable(length)).filter(|length| ahead.contains(length)).collect();
    }

    pub(super) fn has_waiting_forks(&self, task: &Task) -> bool {
        task.request.fork_group.is_some() && self.waiting.iter().any(|other| other.shares_prompt(task))
    }
}
