//! A step is one copy of its descriptor, then the graphs of a body, a head and a draft. Two steps may be under way at once.

use std::sync::Arc;

use pronghorn_gguf::Format;
use pronghorn_model::{
    Abilities, Backend, BackendError, Batch, CacheType, CacheTypes, Drafts, Draw, ExpertCounts, Input, KernelTime,
    Limits, Model, Saturations, Snapshot, Step, Ticket,
};

use crate::descriptor::{Descriptor, DraftTokens, KeySplits, StepPlan};
use crate::driver::{Gpu, Graph, Stream};
use crate::flight::{EXPERT_COUNTS_BYTES, Flight};
use crate::kernels::Kernels;
use crate::launch::Region;
use crate::layout::{input_index, padded};
use crate::memory::{HostRegions, Memory};
use crate::program::{Blueprint, ProgramKind, head_input};
use crate::slots::SlotLog;
use crate::snapshots::{Snapshots, Supply};
use crate::{CudaOptions, PROMPT_ALIGNMENT, Result, STEPS_IN_FLIGHT, TablePlace, graphs, image_rows, profile, scratch};

type Answer<T> = std::result::Result<T, BackendError>;

pub struct CudaBackend {
    model: Arc<Model>,
    limits: Limits,
    pub(crate) blueprint: Blueprint,
    /// One for each of the blueprint's programs.
    graphs: Vec<Graph>,
    descriptor: Descriptor,
    /// Step `n` uses the one at `n % STEPS_IN_FLIGHT`.
    flights: Vec<Flight>,
    submitted: u64,
    /// The number of the last step collected, until its drafts are taken.
    collected: Option<u64>,
    slots: Vec<SlotLog>,
    snapshots: Snapshots,
    saturations: Saturations,
    expert_counts: Option<ExpertCounts>,
    profile: Option<Vec<KernelTime>>,
    pub(crate) memory: Memory,
    _kernels: Kernels,
    pub(crate) gpu: Gpu,
}

impl CudaBackend {
    /// With no room for drafts.
    pub fn new(gpu: Gpu, model: Arc<Model>, limits: Limits, table_place: TablePlace) -> Result<Self> {
        Self::with_options(gpu, model, limits, CudaOptions { table_place, ..CudaOptions::default() })
    }

    pub fn with_options(gpu: Gpu, model: Arc<Model>, limits: Limits, options: CudaOptions) -> Result<Self> {
        let mut blueprint = Blueprint::new(&model, &limits, &gpu.card, &options)?;
        // The compiler takes much memory for a while, so it runs before the weights take theirs.
        let mut kernels = Kernels::load(&gpu, blueprint.variants())?;
        tracing::debug!("the kernels are loaded");
        let on_host = HostRegions::claim(&gpu, &blueprint.layout, options.max_pinned_bytes)?;
        if on_host.unpinned != blueprint.layout.unpinned {
            blueprint = Blueprint::with_unpinned(&model, &limits, &gpu.card, &options, &on_host.unpinned)?;
            kernels = Kernels::load(&gpu, blueprint.variants())?;
        }
        tracing::debug!("the host's memory is claimed");
        // Pinning slows the steps that run beside it, so the first buffers are pinned while the weights load.
        let supply = Supply::start(gpu.context(), blueprint.layout.slot_bytes, &limits, &options);
        let memory = Memory::load(&gpu, &kernels, model.ngram(), &blueprint.layout, on_host)?;
        tracing::debug!("the weights are on the card");
        let graphs = blueprint.programs.iter().map(|program| graphs::record(&gpu, &kernels, &memory, &model, program));
        let graphs = graphs.collect::<Result<_>>()?;
        let descriptor_bytes = blueprint.layout.sizes[&Region::Step];
        let image_bytes = blueprint.layout.sizes.get(&scratch::IMAGE_ROWS.region()).copied();
        let flight =
            |index| Flight::new(&gpu, descriptor_bytes, image_bytes, index * blueprint.samples_per_step(&limits));
        let flights = (0..STEPS_IN_FLIGHT).map(flight).collect::<Result<_>>()?;
        gpu.finish()?;
        tracing::debug!("the graphs are recorded");
        let snapshots = Snapshots::new(&gpu, memory.address(Region::State), supply, &limits, &options)?;
        Ok(Self {
            model,
            limits,
            expert_counts: (!blueprint.layout.expert_cache.layers.is_empty()).then(ExpertCounts::default),
            blueprint,
            graphs,
            descriptor: Descriptor::default(),
            flights,
            submitted: 0,
            collected: None,
            slots: vec![SlotLog::default(); limits.slots],
            snapshots,
            saturations: Saturations::default(),
            profile: None,
            memory,
            _kernels: kernels,
            gpu,
        })
    }

    /// The smallest programs that have room: a body, a head if there are outputs, and a draft if there are proposals.
    fn programs_for(&self, step: &Step, key_splits: &KeySplits) -> [Option<usize>; 3] {
        let find = |kind: ProgramKind, rows: usize| {
            let mut programs = self.blueprint.programs.iter();
            programs.position(|program| program.kind == kind && (1..=program.rows).contains(&rows))
        };
        let tokens = step.tokens();
        let special = if tokens == step.pieces.len() {
            find(ProgramKind::Decode, tokens)
        } else if key_splits.prompt.is_empty() && step.pieces.iter().all(|piece| piece.is_decode()) {
            find(ProgramKind::Verify, tokens)
        } else {
            None
        };
        let body = special.or_else(|| find(ProgramKind::Mixed, tokens));
        let head = find(ProgramKind::Head, step.outputs.len());
        let draft = find(ProgramKind::Draft { depth: step.draft_depth }, step.proposals.len());
        [body, head, draft]
    }

    fn slot_address(&self, slot: usize) -> Answer<u64> {
        if slot >= self.limits.slots {
            return Err(BackendError::Invalid(format!("no slot {slot}")));
        }
        Ok(self.memory.address(Region::State) + (slot * self.snapshot_bytes()) as u64)
    }

    /// That of the last step submitted.
    fn last_flight(&self) -> &Flight {
        &self.flights[(self.submitted as usize + STEPS_IN_FLIGHT - 1) % STEPS_IN_FLIGHT]
    }

    /// That of a step, unless a later step has taken it over.
    fn flight_index(&self, number: u64) -> Answer<usize> {
        if !(self.submitted.saturating_sub(STEPS_IN_FLIGHT as u64)..self.submitted).contains(&number) {
            return Err(BackendError::Invalid("the step is not one of the last two".into()));
        }
        Ok(number as usize % STEPS_IN_FLIGHT)
    }

    fn check_output(&self, output: usize) -> Answer<()> {
        let exists = output < self.last_flight().outputs();
        if exists { Ok(()) } else { Err(BackendError::Invalid(format!("no output {output}"))) }
    }

    fn check_proposal(&self, proposal: usize, guesses: usize) -> Answer<()> {
        let last = self.last_flight();
        let exists = proposal < last.proposals && guesses <= last.draft_depth;
        if exists { Ok(()) } else { Err(BackendError::Invalid(format!("no proposal {proposal} of depth {guesses}"))) }
    }

    fn read_logits(&self, logits: scratch::Buffer<f32>, row: usize) -> Answer<Vec<f32>> {
        let offset = size_of::<f32>() * row * self.model.vocabulary.next_multiple_of(32);
        Ok(self.gpu.read(self.memory.address(logits.region()) + offset as u64, self.model.vocabulary)?)
    }

    fn add_to_profile(&mut self, programs: [Option<usize>; 3], step: &Step, decode_keys: usize) -> Result<()> {
        let Some(times) = &mut self.profile else { return Ok(()) };
        let region = scratch::STAMPS.region();
        let stamps =
            self.gpu.read(self.memory.address(region), self.blueprint.layout.sizes[&region] / size_of::<u64>())?;
        let programs: Vec<_> = programs.iter().flatten().map(|&index| &self.blueprint.programs[index]).collect();
        profile::add_step(times, &programs, &stamps, step, decode_keys);
        Ok(())
    }
}

impl Backend for CudaBackend {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn abilities(&self) -> Abilities {
        let mut abilities = Abilities::default();
        abilities.draft_tokens = self.blueprint.draft_tokens;
        abilities.overlap = true;
        abilities.overlap_drafts = true;
        abilities.prompt_alignment = self.blueprint.attention.fixed.map_or(0, |_| PROMPT_ALIGNMENT);
        abilities.hidden_states = true;
        abilities.image_width = if self.blueprint.takes_images { self.model.width } else { 0 };
        abilities.draft_depth = self.blueprint.draft_depth;
        abilities.proposals = self.blueprint.proposals;
        abilities
    }

    fn step(&mut self, batch: &Batch) -> Answer<Vec<Draw>> {
        let ticket = self.submit(&batch.into())?;
        self.collect(ticket)
    }

    fn submit(&mut self, step: &Step) -> Answer<Ticket> {
        step.check(&self.limits, self.model.vocabulary, self.abilities())?;
        for piece in &step.pieces {
            match piece.input {
                Input::Sampled(output) => self.check_output(output)?,
                Input::Drafted { proposal, guesses, .. } => self.check_proposal(proposal, guesses)?,
                _ => {}
            }
        }
        let number = self.submitted;
        let flight_index = number as usize % STEPS_IN_FLIGHT;
        let key_splits = KeySplits::new(&self.blueprint.attention, &step.pieces);
        let programs @ [body, head, draft] = self.programs_for(step, &key_splits);
        let log_steps: Vec<_> = step.pieces.iter().map(|piece| self.slots[piece.slot].add(piece)).collect();
        let plan = StepPlan {
            shape: &self.blueprint.attention,
            key_splits: &key_splits,
            log_steps: &log_steps,
            pending_parts: body.map_or(0, |body| self.blueprint.programs[body].pending_parts),
            first_sample: self.flights[flight_index].first_sample,
            draft_tokens: DraftTokens::new(&self.limits),
            streams: self.model.streams,
            takes_images: self.blueprint.takes_images,
        };
        self.descriptor.write(step, &plan);

        let (flight, bytes) = (&mut self.flights[flight_index], self.descriptor.bytes());
        flight.begin(step)?;
        flight.outbox.bytes()[..bytes.len()].copy_from_slice(bytes);
        self.gpu.send(self.memory.address(Region::Step), &flight.outbox, bytes.len())?;
        if let Some(outbox) = &mut flight.image_outbox {
            image_rows::send(&self.gpu, step, outbox, self.memory.address(scratch::IMAGE_ROWS.region()))?;
        }
        for piece in step.pieces.iter().filter(|piece| piece.position == 0 && self.snapshot_bytes() > 0) {
            self.gpu.clear(self.slot_address(piece.slot)?, self.snapshot_bytes())?;
        }
        [body, head].into_iter().flatten().try_for_each(|program| self.gpu.replay(&self.graphs[program]))?;
        let flight = &mut self.flights[flight_index];
        if self.expert_counts.is_some() {
            let totals = self.memory.address(scratch::EXPERT_COUNTS.region());
            self.gpu.fetch(&mut flight.expert_counts, 0, totals, EXPERT_COUNTS_BYTES)?;
        }
        self.gpu.mark(Stream::Main, &flight.sampled)?;
        if let Some(draft) = draft {
            self.gpu.replay(&self.graphs[draft])?;
            self.gpu.mark(Stream::Main, &flight.drafted)?;
        }
        self.submitted += 1;
        self.add_to_profile(programs, step, key_splits.decode_keys)?;
        Ok(Ticket::pending(number))
    }

    fn collect(&mut self, ticket: Ticket) -> Answer<Vec<Draw>> {
        let Err(number) = ticket.redeem() else {
            return Err(BackendError::Invalid("the ticket is not one of this backend's".into()));
        };
        let flight = &self.flights[self.flight_index(number)?];
        let samples = flight.await_samples(&self.memory.on_host[&Region::Samples], &mut self.saturations)?;
        if let Some(counts) = &mut self.expert_counts {
            flight.read_expert_counts(counts);
        }
        self.collected = Some(number);
        Ok(samples)
    }

    fn take_back(&mut self, slot: usize, tokens: usize) -> Answer<()> {
        self.slot_address(slot)?;
        self.slots[slot].take_back(slot, tokens)
    }

    fn logits(&mut self, output: usize) -> Answer<Vec<f32>> {
        self.check_output(output)?;
        self.read_logits(scratch::LOGITS, output)
    }

    fn hidden_state(&mut self, output: usize) -> Answer<Vec<f32>> {
        self.check_output(output)?;
        if self.last_flight().proposals > 0 {
            return Err(BackendError::Invalid("the draft block has overwritten the step's hidden states".into()));
        }
        let mut values = vec![0.0; padded(self.model.width)];
        let bytes = size_of::<scratch::Half>() * values.len();
        let address = self.memory.address(head_input(&self.model)) + (output * bytes) as u64;
        Format::F16.decode(&self.gpu.read::<u8>(address, bytes)?, &mut values);
        Ok((0..self.model.width).map(|column| values[input_index(column)]).collect())
    }

    fn take_drafts(&mut self) -> Answer<Drafts> {
        let Some(number) = self.collected.take() else { return Ok(Drafts::default()) };
        Ok(self.flights[self.flight_index(number)?].await_drafts(&self.memory.on_host[&Region::Samples])?)
    }

    fn draft_logits(&mut self, proposal: usize) -> Answer<Vec<f32>> {
        self.check_proposal(proposal, 1)?;
        self.read_logits(scratch::DRAFT_LOGITS, proposal)
    }

    fn snapshot(&mut self, slot: usize) -> Answer<Snapshot> {
        let address = self.slot_address(slot)?;
        self.slots[slot].make_final();
        Ok(self.snapshots.save(&self.gpu, address, self.slots[slot])?)
    }

    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Answer<()> {
        let address = self.slot_address(slot)?;
        self.slots[slot] = self.snapshots.restore(&self.gpu, address, snapshot)?;
        Ok(())
    }

    fn snapshot_bytes(&self) -> usize {
        self.blueprint.layout.slot_bytes
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Answer<()> {
        if from.max(to) as usize >= self.limits.pages {
            return Err(BackendError::Invalid("a page is out of range".into()));
        }
        for cache in self.blueprint.layout.caches.values() {
            let bytes = cache.len() / self.limits.pages;
            let page = |page: u32| self.memory.address(Region::Cache) + (cache.start + page as usize * bytes) as u64;
            self.gpu.copy(page(to), page(from), bytes)?;
        }
        Ok(())
    }

    fn saturations(&self) -> u64 {
        self.saturations.total()
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.expert_counts
    }

    /// Each is read from what was planned and allocated, not from what was asked for.
    fn decisions(&self) -> Vec<(&'static str, String)> {
        let layout = &self.blueprint.layout;
        let mut decisions = vec![("kernels", if self.gpu.card.hopper { "native" } else { "portable" }.into())];
        let launches = || self.blueprint.programs.iter().flat_map(|program| &program.launches);
        let compiled_type = |constant| {
            let bits = launches().find_map(|launch| launch.variant.constant(constant))?;
            CacheType::ALL.iter().copied().find(|cache_type| cache_type.bits() == bits)
        };
        if let Some((keys, values)) = compiled_type("KEY_BITS").zip(compiled_type("VALUE_BITS")) {
            decisions.push(("cache-type", CacheTypes::new(keys, values).to_string()));
        }
        let gathers = launches().any(|launch| launch.variant.constant("INDEX_HEADS").is_some_and(|heads| heads > 0));
        decisions.push(("sparse-attention", if gathers { "gather" } else { "none" }.into()));
        if let Some(&bytes) = layout.sizes.get(&Region::NgramTable) {
            let on_host = self.memory.on_host.contains_key(&Region::NgramTable);
            decisions.push(("ngram-residency", if on_host { "host-quantized" } else { "device-quantized" }.into()));
            decisions.push(("table-bytes", if on_host { 0 } else { bytes }.to_string()));
        } else if self.model.ngram().is_some() {
            decisions.push(("ngram-residency", "disk-quantized".into()));
            decisions.push(("table-bytes", "0".into()));
        }
        if let Some(layer) = layout.expert_cache.layers.values().next() {
            decisions.push(("expert-slots", format!("{}/{}", layer.own_slots, layer.experts())));
            decisions.push(("unpinned-layers", layout.unpinned.layers.len().to_string()));
        }
        decisions.extend(self.blueprint.attention.fixed.map(|_| ("deterministic", "on".into())));
        decisions
    }

    fn start_profile(&mut self) {
        self.profile = Some(Vec::new());
    }

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take().unwrap_or_default()
    }
}

impl Drop for CudaBackend {
    /// A step that was never collected may still be using the memory.
    fn drop(&mut self) {
        self.gpu.finish().ok();
    }
}
