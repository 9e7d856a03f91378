//! A step from its submission until its samples are applied.
//!
//! While a step of streams runs, the next may be submitted ahead, with the tokens that the device will have sampled.
//! Those tokens are provisional: a stream that turns out to have ended is withdrawn, and its token is taken back.

use std::time::Instant;

use pronghorn_model::{BackendError, Draw, Input, Piece, Step, Ticket};

use super::block_drafts::{BlockDraft, DraftPasses};
use super::plan::Share;
use super::task::Draft;
use super::{Scheduler, StepReport};
use crate::RequestId;

pub struct Flight {
    ticket: Ticket,
    members: Vec<Member>,
    /// Whether every member is decoding, rather than reading a prompt.
    decodes: bool,
    draft_depth: usize,
    submitted: Instant,
}

struct Member {
    /// None once the task has been withdrawn.
    id: Option<RequestId>,
    /// Of the task's own tokens.
    count: usize,
    draft: Draft,
    outputs: usize,
    /// Its index among the step's proposals, if the draft block drafts for it.
    proposal: Option<usize>,
}

impl Scheduler<'_> {
    pub(super) fn submit_step(&mut self, shares: Vec<Share>) -> Result<Flight, BackendError> {
        let with_draft = |share: &Share| {
            let task = &self.running[share.index];
            [&task.tokens[task.computed..][..share.count], &share.draft].concat()
        };
        let inputs: Vec<_> = shares.iter().map(with_draft).collect();
        let decodes = shares.iter().all(|share| self.running[share.index].is_decoding());
        let mut step = Step::default();
        let mut members = Vec::new();
        let rates = self.settings.drafting.and_then(|drafting| drafting.synthetic_rates);
        for (Share { index, count, draft, depth }, input) in shares.into_iter().zip(&inputs) {
            let task = &self.running[index];
            let outputs = task.outputs(step.pieces.len(), count, &draft);
            let piece = Piece::new(task.input(input), task.computed, task.slot, &task.pages);
            step.pieces.push(piece.with_provisional(draft.len()).with_images(&task.request.images));
            let draft = task.draft(draft, rates);
            let proposal = (depth > 0).then_some(step.proposals.len());
            if depth > 0 {
                step.draft_depth = depth;
                step.proposals.push(task.proposal(step.outputs.len(), &draft, depth));
            }
            members.push(Member { id: Some(task.id), count, draft, outputs: outputs.len(), proposal });
            step.outputs.extend(outputs);
        }
        let submitted = Instant::now();
        let flight =
            Flight { ticket: self.backend.submit(&step)?, members, decodes, draft_depth: step.draft_depth, submitted };
        self.receive_drafts()?;
        Ok(flight)
    }

    /// Submits the step after `current`, if nothing about it depends on the tokens that `current` will sample.
    pub(super) fn submit_ahead(
        &mut self,
        current: &Flight,
        listen: impl FnOnce(Instant) -> bool,
    ) -> Result<Option<Flight>, BackendError> {
        let is_plain = current.decodes
            && current.draft_depth == 0
            && current.members.iter().all(|member| member.draft.tokens.is_empty());
        let may_start_a_task = self.may_admit && !self.waiting.is_empty();
        if !self.abilities.overlap || !is_plain || may_start_a_task {
            return Ok(None);
        }
        // A plain step has one output for each member, and the members are in the order of `running`.
        let present: Vec<_> = (0..).zip(&current.members).filter(|(_, member)| member.id.is_some()).collect();
        if present.len() != self.running.len() || !self.running.iter().all(|task| task.can_run_ahead()) {
            return Ok(None);
        }
        // Drafts for the tokens known so far are the sign that the next step will want some too.
        let streams: Vec<_> = (0..self.running.len()).collect();
        if !self.speculate(&streams).is_none() {
            return Ok(None);
        }
        let spare_time = self.costs.spare_time(current.members.len());
        if listen(self.start_of(current) + spare_time) || !streams.iter().all(|&index| self.grow_ahead(index, 1) == 1) {
            return Ok(None);
        }

        let mut step = Step::default();
        let mut members = Vec::new();
        for (task, (output, _)) in self.running.iter().zip(present) {
            step.outputs.push(task.output_ahead(step.pieces.len()));
            let piece = Piece::new(Input::Sampled(output), task.tokens.len(), task.slot, &task.pages);
            step.pieces.push(piece.with_provisional(1).with_images(&task.request.images));
            members.push(Member { id: Some(task.id), count: 1, draft: Draft::default(), outputs: 1, proposal: None });
        }
        let submitted = Instant::now();
        Ok(Some(Flight { ticket: self.backend.submit(&step)?, members, decodes: true, draft_depth: 0, submitted }))
    }

    /// When the backend began the oldest step that has not been collected.
    fn start_of(&self, flight: &Flight) -> Instant {
        flight.submitted.max(self.last_collected)
    }

    /// Takes a running task out of the step that was submitted ahead, if it is in one.
    pub(super) fn withdraw(&mut self, index: usize) -> Result<(), BackendError> {
        let task = &self.running[index];
        let Some(ahead) = &mut self.ahead else { return Ok(()) };
        let Some(member) = ahead.members.iter_mut().find(|member| member.id == Some(task.id)) else { return Ok(()) };
        member.id = None;
        if ahead.members.iter().all(|member| member.id.is_none()) {
            self.ahead = None;
        }
        self.backend.take_back(task.slot, 1)
    }

    /// Waits for a step, and moves its tasks on.
    pub(super) fn apply(&mut self, flight: Flight, report: &mut StepReport) -> Result<(), BackendError> {
        let began = self.start_of(&flight);
        let mut samples = self.backend.collect(flight.ticket)?;
        self.draw_on_host(&flight.members, &mut samples)?;
        self.last_collected = Instant::now();
        let mut time = self.last_collected - began;
        let (streams, rows, depth) = (flight.members.len(), samples.len(), flight.draft_depth);
        self.advance_members(flight.members, samples, depth, report)?;
        self.passes = (depth > 0).then_some(DraftPasses { streams, depth });
        if !self.abilities.overlap_drafts {
            time = time.saturating_sub(self.receive_drafts()?);
        }
        if flight.decodes {
            self.costs.record(streams, rows, time);
        }
        Ok(())
    }

    fn advance_members(
        &mut self,
        members: Vec<Member>,
        mut samples: Vec<Draw>,
        draft_depth: usize,
        report: &mut StepReport,
    ) -> Result<(), BackendError> {
        // From the youngest, so that retiring a task does not move those still to be seen.
        let mut index = self.running.len();
        for Member { id, count, draft, outputs, proposal } in members.into_iter().rev() {
            let outputs_before = samples.len().saturating_sub(outputs);
            let samples = samples.split_off(outputs_before);
            let Some(found) = self.running[..index].iter().rposition(|task| Some(task.id) == id) else { continue };
            index = found;
            let task = &mut self.running[index];
            if task.request.pooling.is_some() {
                for output in outputs_before..outputs_before + outputs {
                    report.hidden_states.push((task.id, self.backend.hidden_state(output)?));
                }
            }
            let was_decoding = task.is_decoding();
            let progress = task.advance(count, &draft, samples, &mut report.events);
            // A task that is held may have stopped short of where the new draft starts.
            if let Some(proposal) = proposal.filter(|_| !task.held) {
                task.block_draft = BlockDraft::unseen(proposal, draft_depth);
            }
            report.sequences += 1;
            report.longest = report.longest.max(task.computed);
            if was_decoding {
                report.decoded_tokens += count + progress.drafts.accepted;
            } else {
                report.prompt_tokens += count;
            }
            if !draft.tokens.is_empty() {
                report.drafts.push((task.id, progress.drafts));
                self.backend.take_back(task.slot, draft.tokens.len() - progress.drafts.accepted)?;
            }
            self.settle(index, progress.finished)?;
        }
        Ok(())
    }

    /// Replaces the samples of tasks whose filters the backend lacks. No step runs ahead beside such a task, so the
    /// backend still has this step's logits.
    fn draw_on_host(&mut self, members: &[Member], samples: &mut [Draw]) -> Result<(), BackendError> {
        for task in self.running.iter().filter(|task| task.request.sampler.filters.are_on()) {
            let Some(at) = members.iter().position(|member| member.id == Some(task.id)) else { continue };
            let first: usize = members[..at].iter().map(|member| member.outputs).sum();
            for (index, output) in (first..).zip(task.outputs(at, members[at].count, &members[at].draft.tokens)) {
                samples[index] = task.request.sampler.filters.draw(&self.backend.logits(index)?, output);
            }
        }
        Ok(())
    }

    /// What follows a step for one of its tasks.
    fn settle(&mut self, index: usize, finished: bool) -> Result<(), BackendError> {
        if finished {
            return self.retire(index);
        }
        if self.running[index].held {
            self.withdraw(index)?;
        }
        let task = &mut self.running[index];
        if task.checkpoints.remove(&task.computed) || task.has_just_read_prompt() && !self.settings.recurrent {
            self.remember(index)?;
        }
        Ok(())
    }
}
