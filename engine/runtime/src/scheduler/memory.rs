//! How tasks get and give up their pages and slots, and how they use the prefix cache.

use pronghorn_model::{BackendError, PAGE_TOKENS};

use super::{Scheduler, Task};
use crate::pages::Holder;
use crate::prefix::Entry;
use crate::{Event, RequestId};

/// Where a prompt parts from a cached one, a snapshot is worth its cost if it would save this many tokens next time.
const WORTH_A_SNAPSHOT: usize = 256;

impl Scheduler<'_> {
    /// Starts the first waiting task, if there is room.
    pub(super) fn admit_next(&mut self, events: &mut Vec<(RequestId, Event)>) -> Result<bool, BackendError> {
        let (Some(task), Some(&slot)) = (self.waiting.front(), self.free_slots.last()) else { return Ok(false) };
        let found = self.cache.find(task.reusable());
        let (entry, mut cached) =
            found.usable.map_or((None, 0), |(index, length)| (Some(self.cache.entry(index)), length));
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
            (shared, partial, cached) = (Vec::new(), Vec::new(), 0);
        }
        if let Some(snapshot) = entry.and_then(|entry| entry.snapshot.as_ref()).filter(|_| cached > 0) {
            self.backend.restore(slot, snapshot)?;
        }
        found.usable.inspect(|&(index, _)| self.cache.touch(index));

        let Some(mut task) = self.waiting.pop_front() else { return Ok(false) };
        self.free_slots.pop();
        self.pages.hold(&shared, Holder::Sequence);
        self.pages.hold(&partial, Holder::Sequence);
        (task.slot, task.pages, task.computed) = (slot, shared, cached);
        for &page in &partial {
            let copy = self.take_page().ok_or_else(|| BackendError::Invalid("no page is left for a copy".into()))?;
            self.backend.copy_page(page, copy)?;
            task.pages.push(copy);
        }
        self.pages.release(&partial, Holder::Sequence);
        if self.settings.recurrent && self.snapshot_room() > 0 {
            let parting = (found.common >= cached + WORTH_A_SNAPSHOT).then_some(found.common);
            let lengths = task.request.checkpoints.iter().copied().chain(parting);
            task.checkpoints = lengths.filter(|length| (cached + 1..=task.tokens.len()).contains(length)).collect();
        }
        if !std::mem::replace(&mut task.started, true) {
            events.push((task.id, Event::Started { cached }));
        }
        self.running.push(task);
        Ok(self.grow(self.running.len() - 1))
    }

    /// Gives every running task pages for all its tokens, and returns how many had to be paused for that.
    pub(super) fn grow_or_pause(&mut self) -> Result<usize, BackendError> {
        let (mut index, mut pauses) = (0, 0);
        while index < self.running.len() {
            if self.grow(index) {
                index += 1;
            } else {
                let youngest = self.retire(self.running.len() - 1)?;
                self.waiting.push_front(youngest);
                pauses += 1;
            }
        }
        Ok(pauses)
    }

    fn grow(&mut self, index: usize) -> bool {
        while self.running[index].pages.len() * PAGE_TOKENS < self.running[index].tokens.len() {
            let Some(page) = self.take_page() else { return false };
            self.running[index].pages.push(page);
        }
        true
    }

    fn take_page(&mut self) -> Option<u32> {
        while self.pages.free() == 0 && self.cache.shrink(&mut self.pages) {}
        self.pages.take()
    }

    /// Takes a task off the device, leaving what it computed in the cache.
    pub(super) fn retire(&mut self, index: usize) -> Result<Task, BackendError> {
        self.remember(index)?;
        let mut task = self.running.remove(index);
        self.pages.release(&std::mem::take(&mut task.pages), Holder::Sequence);
        self.free_slots.push(task.slot);
        Ok(task)
    }

    fn snapshot_room(&self) -> usize {
        if self.settings.recurrent {
            self.settings.snapshot_budget / self.backend.snapshot_bytes().max(1)
        } else {
            usize::MAX
        }
    }

    pub(super) fn remember(&mut self, index: usize) -> Result<(), BackendError> {
        let (task, room) = (&self.running[index], self.snapshot_room());
        if task.computed == 0 || room == 0 {
            return Ok(());
        }
        let tokens = &task.tokens[..task.computed];
        if let Some((known, _)) = self.cache.find(tokens).usable.filter(|&(_, length)| length == tokens.len()) {
            self.cache.touch(known);
            return Ok(());
        }
        self.cache.make_room(room, &mut self.pages);
        let snapshot = self.settings.recurrent.then(|| self.backend.snapshot(task.slot)).transpose()?;
        let pages = task.pages[..task.computed.div_ceil(PAGE_TOKENS)].to_vec();
        self.cache.insert(Entry { tokens: tokens.to_vec(), pages, snapshot }, &mut self.pages);
        Ok(())
    }
}
