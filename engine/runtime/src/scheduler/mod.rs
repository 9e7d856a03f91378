//! Continuous batching over one pool of pages.
//!
//! Clients take turns to start a request, once its prompt's pages can be had. Every step decodes a token for each
//! stream, and fills the rest with pieces of prompts. When the pool runs out, the youngest request is paused, so the
//! oldest always moves and any one request may use the whole pool.

mod admission;
mod memory;
mod queue;
mod task;

use pronghorn_model::{Backend, BackendError, Batch, Limits, Model, Sequence};

use crate::pages::Pages;
use crate::prefix::PrefixCache;
use crate::{Event, Guidance, Refusal, Request, RequestId};
use queue::Queue;
use task::Task;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub vocabulary: usize,
    /// Whether sequences can be resumed only from snapshots.
    pub recurrent: bool,
    /// Host memory for snapshots.
    pub snapshot_budget: usize,
}

impl Settings {
    pub fn new(vocabulary: usize, recurrent: bool, snapshot_budget: usize) -> Self {
        Self { vocabulary, recurrent, snapshot_budget }
    }

    pub fn of(model: &Model, snapshot_budget: usize) -> Self {
        Self::new(model.vocabulary, model.is_recurrent(), snapshot_budget)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Held by running requests.
    pub pages: usize,
    /// Held only by the prefix cache.
    pub cached_pages: usize,
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct StepReport {
    pub events: Vec<(RequestId, Event)>,
    pub sequences: usize,
    pub prompt_tokens: usize,
    pub decoded_tokens: usize,
    pub pauses: usize,
    /// The length that the longest sequence reached.
    pub longest: usize,
    /// Tokens hashed or compared to find cached prefixes for waiting requests.
    pub lookup_tokens: usize,
}

pub struct Scheduler<'a> {
    backend: &'a mut dyn Backend,
    limits: Limits,
    settings: Settings,
    /// In the order in which they got their slots.
    running: Vec<Task>,
    waiting: Queue,
    /// Whether the queue or the cache has changed, or a task has left, since admission was last tried. Nothing else
    /// can make room, so a request that waits costs the other steps nothing.
    may_admit: bool,
    free_slots: Vec<usize>,
    pages: Pages,
    cache: PrefixCache,
    next_id: RequestId,
}

impl<'a> Scheduler<'a> {
    pub fn new(backend: &'a mut dyn Backend, settings: Settings) -> Self {
        let limits = backend.limits();
        Self {
            backend,
            limits,
            settings,
            running: Vec::new(),
            waiting: Queue::default(),
            may_admit: false,
            free_slots: (0..limits.slots).rev().collect(),
            pages: Pages::new(limits.pages),
            cache: PrefixCache::default(),
            next_id: 0,
        }
    }

    pub fn submit(&mut self, request: Request) -> Result<RequestId, Refusal> {
        request.check(self.limits.context, self.settings.vocabulary)?;
        self.next_id += 1;
        self.waiting.push_new(Task::new(self.next_id, request, self.limits.context));
        self.may_admit = true;
        Ok(self.next_id)
    }

    /// Ends a request with no further events. What it computed stays cached. An unknown id is ignored.
    pub fn cancel(&mut self, id: RequestId) -> Result<(), BackendError> {
        self.waiting.remove(id);
        self.may_admit = true;
        self.running.iter().position(|task| task.id == id).map_or(Ok(()), |index| self.retire(index))
    }

    /// Lets a request that has drawn under [`Guidance::Once`] go on. An unknown id is ignored.
    pub fn guide(&mut self, id: RequestId, guidance: Guidance) {
        if let Some(task) = self.running.iter_mut().chain(self.waiting.iter_mut()).find(|task| task.id == id) {
            (task.request.guidance, task.held) = (guidance, false);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: self.limits.pages - self.pages.available(),
            cached_pages: self.pages.available() - self.pages.free(),
        }
    }

    /// Runs one batch, if there is any work.
    pub fn step(&mut self) -> Result<StepReport, BackendError> {
        let mut report = StepReport { pauses: self.grow_or_pause()?, ..StepReport::default() };
        self.admit(&mut report)?;
        let shares = self.share_out();
        if shares.is_empty() {
            return Ok(report);
        }

        let (mut batch, mut output_counts) = (Batch::default(), Vec::new());
        for &(index, count) in &shares {
            let task = &self.running[index];
            let outputs = task.outputs(batch.sequences.len(), count);
            output_counts.push(outputs.len());
            batch.outputs.extend(outputs);
            let tokens = &task.tokens[task.computed..][..count];
            batch.sequences.push(Sequence { tokens, position: task.computed, slot: task.slot, pages: &task.pages });
            *(if task.is_decoding() { &mut report.decoded_tokens } else { &mut report.prompt_tokens }) += count;
            report.longest = report.longest.max(task.computed + count);
        }
        report.sequences = shares.len();
        let mut draws = self.backend.step(&batch)?.into_iter();

        // From the youngest, so that retiring a task does not move those still to be seen.
        let results =
            shares.into_iter().zip(output_counts).map(|(share, count)| (share, draws.by_ref().take(count).collect()));
        for ((index, count), draws) in results.collect::<Vec<_>>().into_iter().rev() {
            let task = &mut self.running[index];
            if task.advance(count, draws, &mut report.events) {
                self.retire(index)?;
            } else if task.checkpoints.remove(&task.computed) || task.has_just_read_prompt() && !self.settings.recurrent
            {
                self.remember(index)?;
            }
        }
        Ok(report)
    }

    /// How many tokens each running task computes in this step, in the order of `running`. After the streams, the
    /// oldest prompt gets half of the room, so it cannot starve, and then the shortest go first, so they are not stuck.
    fn share_out(&self) -> Vec<(usize, usize)> {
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
        counts.into_iter().enumerate().filter(|&(_, count)| count > 0).collect()
    }
}
