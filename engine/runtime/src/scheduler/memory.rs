//! How running tasks get and give up their pages and slots, and what they leave in the prefix cache.

use pronghorn_model::{BackendError, PAGE_TOKENS};

use super::block_drafts::BlockDraft;
use super::{Scheduler, Task};
use crate::pages::Holder;
use crate::prefix::Entry;

impl Scheduler<'_> {
    /// Gives every running task pages for all its tokens, and returns how many had to be paused for that.
    pub(super) fn grow_or_pause(&mut self) -> Result<usize, BackendError> {
        let (mut index, mut pauses) = (0, 0);
        while index < self.running.len() {
            if self.grow(index) {
                index += 1;
            } else {
                self.pause(self.running.len() - 1)?;
                pauses += 1;
            }
        }
        Ok(pauses)
    }

    pub(super) fn grow(&mut self, index: usize) -> bool {
        while self.running[index].pages.len() * PAGE_TOKENS < self.running[index].tokens.len() {
            let Some(page) = self.take_page() else { return false };
            self.running[index].pages.push(page);
        }
        true
    }

    /// Gets a task pages for up to `extra` tokens that may yet be taken back, and returns for how many it has them.
    /// That must pause no task, so a spare page is left for each.
    pub(super) fn grow_ahead(&mut self, index: usize, extra: usize) -> usize {
        let length = self.running[index].tokens.len();
        let extra = extra.min(self.limits.context - length);
        while self.running[index].pages.len() * PAGE_TOKENS < length + extra
            && self.pages.available() >= self.running.len()
        {
            let Some(page) = self.take_page() else { break };
            self.running[index].pages.push(page);
        }
        extra.min(self.running[index].pages.len() * PAGE_TOKENS - length)
    }

    pub(super) fn take_page(&mut self) -> Option<u32> {
        while self.pages.free() == 0 && self.cache.shrink(&mut self.pages) {}
        self.pages.take()
    }

    pub(super) fn pause(&mut self, index: usize) -> Result<(), BackendError> {
        self.remember(index)?;
        let mut task = self.release(index);
        task.block_draft = BlockDraft::default();
        self.waiting.push_paused(task);
        Ok(())
    }

    /// Ends a task, leaving what it computed in the cache.
    pub(super) fn retire(&mut self, index: usize) -> Result<(), BackendError> {
        self.withdraw(index)?;
        // The snapshots of many answers would push out the one that the next answer forks from.
        let task = &self.running[index];
        let has_forked = task.computed > task.fork_length() && self.has_waiting_forks(task);
        let serves_others = task.shareable(task.computed) == task.computed;
        if !self.settings.recurrent || serves_others && !has_forked {
            self.remember(index)?;
        }
        self.acceptance = self.release(index).acceptance;
        Ok(())
    }

    fn release(&mut self, index: usize) -> Task {
        let mut task = self.running.remove(index);
        self.pages.release(&std::mem::take(&mut task.pages), Holder::Sequence);
        self.free_slots.push(task.slot);
        self.may_admit = true;
        task
    }

    pub(super) fn snapshot_room(&self) -> usize {
        if self.settings.recurrent {
            self.settings.snapshot_budget / self.backend.snapshot_bytes().max(1)
        } else {
            usize::MAX
        }
    }

    /// Puts what a running task has computed in the cache.
    pub(super) fn remember(&mut self, index: usize) -> Result<(), BackendError> {
        let (task, room) = (&self.running[index], self.snapshot_room());
        // The answers to one prompt get their snapshot even if the budget has room for none.
        let forks = task.computed == task.fork_length() && self.has_waiting_forks(task);
        if task.computed == 0 || room == 0 && !forks {
            return Ok(());
        }
        self.may_admit = true;
        if forks {
            for other in self.waiting.iter_mut().filter(|other| other.shares_prompt(task)) {
                other.request.reuse = true;
            }
        }
        let prefix = task.prefix(task.computed);
        if let Some((known, _)) = self.cache.find(&prefix).usable.filter(|&(_, length)| length == task.computed) {
            self.cache.touch(known);
            return Ok(());
        }
        self.cache.make_room(room, &mut self.pages);
        let snapshot = self.settings.recurrent.then(|| self.backend.snapshot(task.slot)).transpose()?;
        let pages = task.pages[..task.computed.div_ceil(PAGE_TOKENS)].to_vec();
        self.cache.insert(Entry { prefix, pages, snapshot }, &mut self.pages);
        Ok(())
    }
}
