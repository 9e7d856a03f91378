//! What the host holds for a step until it has ended, and reading the step's results.

use std::time::Duration;

use pronghorn_model::{Drafts, Draw, ExpertCounts, Saturations, Step};

use crate::Result;
use crate::descriptor::structs::Sampled;
use crate::driver::{Event, Gpu, HostMemory};

pub const EXPERT_COUNTS_BYTES: usize = size_of::<[u64; 3]>();

pub struct Flight {
    pub outbox: HostMemory,
    /// None unless the backend takes images.
    pub image_outbox: Option<HostMemory>,
    /// The expert cache's totals once the outputs are sampled.
    pub expert_counts: HostMemory,
    /// The outputs have been sampled.
    pub sampled: Event,
    /// The draft block's passes, which follow, have ended.
    pub drafted: Event,
    /// Where its samples start, among those of all flights. Its drafts follow them, pass by pass.
    pub first_sample: usize,
    /// As each output asked.
    logprobs: Vec<Option<usize>>,
    pub proposals: usize,
    pub draft_depth: usize,
}

impl Flight {
    pub fn new(gpu: &Gpu, descriptor_bytes: usize, image_bytes: Option<usize>, first_sample: usize) -> Result<Self> {
        Ok(Self {
            outbox: gpu.pin(descriptor_bytes)?,
            image_outbox: image_bytes.map(|bytes| gpu.pin(bytes)).transpose()?,
            expert_counts: gpu.pin(EXPERT_COUNTS_BYTES)?,
            sampled: gpu.event()?,
            drafted: gpu.event()?,
            first_sample,
            logprobs: Vec::new(),
            proposals: 0,
            draft_depth: 0,
        })
    }

    /// Takes on a step, once the card has read all that the last one sent.
    pub fn begin(&mut self, step: &Step) -> Result<()> {
        self.sampled.wait()?;
        self.logprobs = step.outputs.iter().map(|output| output.logprobs).collect();
        self.proposals = step.proposals.len();
        self.draft_depth = step.draft_depth;
        Ok(())
    }

    pub fn outputs(&self) -> usize {
        self.logprobs.len()
    }

    /// `all` is the memory in which the sampler leaves every flight's samples.
    pub fn await_samples(&self, all: &HostMemory, saturations: &mut Saturations) -> Result<Vec<Draw>> {
        self.sampled.wait()?;
        let mut samples = Vec::with_capacity(self.outputs());
        for (index, &logprobs) in (self.first_sample..).zip(&self.logprobs) {
            let sampled: Sampled = all.read(index);
            // The card's count wraps, and an earlier step may be collected after a later one.
            let more = sampled.saturations.wrapping_sub(saturations.total() as u32).cast_signed();
            saturations.add(more.try_into().unwrap_or(0));
            let top = sampled.top_tokens.into_iter().zip(sampled.top_logprobs).take(logprobs.unwrap_or(0)).collect();
            samples.push(Draw { token: sampled.token, logprob: logprobs.map_or(0.0, |_| sampled.logprob), top });
        }
        Ok(samples)
    }

    /// The samples must have been awaited.
    pub fn read_expert_counts(&self, counts: &mut ExpertCounts) {
        [counts.hits, counts.misses, counts.fetched_bytes] = self.expert_counts.read::<[u64; 3]>(0);
    }

    pub fn await_drafts(&self, all: &HostMemory) -> Result<Drafts> {
        let mut drafts = Drafts::default();
        let Some(last_pass) = self.draft_depth.checked_sub(1) else { return Ok(drafts) };
        self.drafted.wait()?;
        let read = |index: usize| -> Sampled { all.read(self.first_sample + index) };
        let guess = |proposal: usize, pass: usize| read(self.outputs() + pass * self.proposals + proposal);
        let draft = |proposal| (0..self.draft_depth).map(|pass| guess(proposal, pass).token).collect();
        drafts.tokens = (0..self.proposals).map(draft).collect();
        drafts.time = Duration::from_nanos(guess(0, last_pass).nanoseconds.wrapping_sub(read(0).nanoseconds).into());
        Ok(drafts)
    }
}
