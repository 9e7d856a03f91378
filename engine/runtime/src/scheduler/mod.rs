//! Continuous batching over one pool of pages.
//!
//! Clients take turns to start a request, once its prompt's pages can be had. Every step decodes a token for each
//! stream, and fills the rest with pieces of prompts. When the pool runs out, the youngest request is paused, so the
//! oldest always moves and any one request may use the whole pool.

mod admission;
mod alignment;
mod block_drafts;
mod drafts;
mod flight;
mod following;
mod memory;
mod plan;
mod queue;
mod task;

use std::time::Instant;

use pronghorn_model::{Abilities, Backend, BackendError, ExpertCounts, Limits, Model};

use crate::draft::{Acceptance, Lookup, StepCosts};
use crate::pages::Pages;
use crate::prefix::PrefixCache;
use crate::{DraftCounts, Drafter, Drafting, Event, Guidance, Refusal, Request, RequestId};
use alignment::Alignment;
use block_drafts::DraftPasses;
use flight::Flight;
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
    pub drafting: Option<Drafting>,
    /// A step has more tokens than this only if every running request has an equal share of them left to read. Larger
    /// steps read prompts faster, but would hold up streams and short prompts.
    pub usual_batch_tokens: usize,
}

impl Settings {
    pub fn new(vocabulary: usize, recurrent: bool, snapshot_budget: usize) -> Self {
        Self { vocabulary, recurrent, snapshot_budget, drafting: None, usual_batch_tokens: usize::MAX }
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
    /// None unless the backend has a cache of experts.
    pub experts: Option<ExpertCounts>,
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
    /// For the requests that had drafts.
    pub drafts: Vec<(RequestId, DraftCounts)>,
    /// For the requests that have a [pooling](Request::pooling), in the order of their positions.
    pub hidden_states: Vec<(RequestId, Vec<f32>)>,
}

type NewDrafter<'a> = Box<dyn Fn() -> Box<dyn Drafter> + 'a>;

pub struct Scheduler<'a> {
    backend: &'a mut dyn Backend,
    limits: Limits,
    abilities: Abilities,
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
    /// The step that is under way between calls of `step`.
    ahead: Option<Flight>,
    /// The last step's passes through the draft block, until their guesses have been received.
    passes: Option<DraftPasses>,
    /// Tasks that were given a mask since the last step. A sample taken ahead for one of them has not seen it.
    newly_guided: Vec<RequestId>,
    /// Where prompts and streams cannot share a step, whether the prompts had the last.
    prompts_went_last: bool,
    last_collected: Instant,
    costs: StepCosts,
    /// Of the task that ended last. New tasks start from it.
    acceptance: Acceptance,
    new_drafter: Option<NewDrafter<'a>>,
}

impl<'a> Scheduler<'a> {
    pub fn new(backend: &'a mut dyn Backend, settings: Settings) -> Self {
        let limits = backend.limits();
        let lookups =
            |drafting: Drafting| -> NewDrafter { Box::new(move || Box::new(Lookup::new(drafting.match_tokens))) };
        Self {
            abilities: backend.abilities(),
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
            ahead: None,
            passes: None,
            newly_guided: Vec::new(),
            prompts_went_last: false,
            last_collected: Instant::now(),
            costs: StepCosts::default(),
            acceptance: Acceptance::default(),
            new_drafter: settings.drafting.map(lookups),
        }
    }

    /// Later requests get their guesses from one of these each, in place of lookups, if the settings have drafting.
    pub fn set_drafter(&mut self, new_drafter: impl Fn() -> Box<dyn Drafter> + 'a) {
        self.new_drafter = Some(Box::new(new_drafter));
    }

    pub fn submit(&mut self, request: Request) -> Result<RequestId, Refusal> {
        request.check(self.limits.context, self.settings.vocabulary)?;
        if request.pooling.is_some() && !self.abilities.hidden_states {
            return Err(Refusal::Invalid("this backend gives no embeddings".into()));
        }
        if !request.images.is_empty() && self.abilities.image_width == 0 {
            return Err(Refusal::Invalid("this backend takes no images".into()));
        }
        request.images.check(request.prompt.len(), self.abilities.image_width).map_err(Refusal::Invalid)?;
        // A prompt could never go on by a whole chunk.
        if self.limits.batch_tokens.min(self.limits.batch_outputs) < self.abilities.prompt_alignment {
            return Err(Refusal::Invalid("this backend's steps are too small for it to be deterministic".into()));
        }
        self.next_id += 1;
        let drafter = self.new_drafter.as_ref().map(|new_drafter| new_drafter());
        let alignment = Alignment::new(self.abilities.prompt_alignment, request.prompt.len());
        self.waiting.push_new(Task::new(self.next_id, request, self.limits.context, alignment, drafter));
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
            if !task.held && guidance != Guidance::Free {
                self.newly_guided.push(id);
            }
            task.request.guidance = guidance;
            task.held = false;
        }
    }

    /// Each running request, with how many of its tokens are cached or computed.
    pub fn progress(&self) -> impl Iterator<Item = (RequestId, usize)> {
        self.running.iter().map(|task| (task.id, task.computed))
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
            experts: self.backend.expert_counts(),
        }
    }

    /// Completes one step, if there is any work. The next may be under way when this returns.
    pub fn step(&mut self) -> Result<StepReport, BackendError> {
        self.step_listening(|_| false)
    }

    /// The same, for a caller to whom requests may come meanwhile. Before the next step is submitted ahead, `listen` may
    /// wait for one until the given time, which leaves the backend no pause. If it returns true, no step is submitted
    /// ahead, so a request that the caller then submits is in time for the next.
    pub fn step_listening(&mut self, listen: impl FnOnce(Instant) -> bool) -> Result<StepReport, BackendError> {
        let mut report = StepReport::default();
        for id in std::mem::take(&mut self.newly_guided) {
            self.running.iter().position(|task| task.id == id).map_or(Ok(()), |index| self.withdraw(index))?;
        }
        let flight = match self.ahead.take() {
            Some(flight) => flight,
            None => {
                report.pauses = self.grow_or_pause()?;
                self.admit(&mut report)?;
                self.receive_drafts_if_needed()?;
                let shares = self.plan();
                if shares.is_empty() {
                    return Ok(report);
                }
                self.submit_step(shares)?
            }
        };
        self.ahead = self.submit_ahead(&flight, listen)?;
        self.apply(flight, &mut report)?;
        Ok(report)
    }
}
