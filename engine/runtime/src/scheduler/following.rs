//! Requests that arrive together often begin alike, as agents do with their system prompt. One of them, the leader,
//! reads that part and leaves it in the prefix cache. Its followers wait for that instead of repeating the work.

use pronghorn_model::BackendError;

use super::admission::WORTH_A_SNAPSHOT;
use super::{Scheduler, Task};

impl Scheduler<'_> {
    /// Has a running task cache what it shares with the first task of a line, if that is well more than the `cached`
    /// tokens that the cache already offers. Returns whether it found such a leader.
    pub(super) fn follow(&mut self, line: usize, cached: usize) -> Result<bool, BackendError> {
        let task = self.waiting.first(line);
        // A task follows only once, so that it cannot be kept waiting by one leader after another.
        if task.follows.is_some() || self.snapshot_room() == 0 {
            return Ok(false);
        }
        let offers = self.running.iter().map(|leader| self.can_cache_for(leader, task)).enumerate();
        let best = offers.max_by_key(|&(index, length)| (length, self.running[index].computed));
        let Some((index, length)) = best.filter(|&(_, length)| length >= cached + WORTH_A_SNAPSHOT) else {
            return Ok(false);
        };
        let leader = &mut self.running[index];
        self.waiting.first_mut(line).follows = Some((leader.id, length));
        if length > leader.computed {
            leader.checkpoints.insert(length);
            leader.followed_to = leader.followed_to.max(length);
        } else {
            self.remember(index)?;
        }
        Ok(true)
    }

    /// How many of the follower's tokens the leader could put in the cache, now or later in its prompt.
    fn can_cache_for(&self, leader: &Task, follower: &Task) -> usize {
        if !leader.is_reading_prompt() {
            return 0;
        }
        let length = leader.shareable(follower.reusable_from(leader));
        // Recurrent state cannot be rewound.
        if self.settings.recurrent && length < leader.computed { 0 } else { length }
    }
}
