//! The CPU backend: weights repacked in panels, 8-bit dot products and a pool of threads.
//!
//! Each token's arithmetic is the same whatever else is in its batch and however many threads there are.

mod attention;
mod bandwidth;
mod board;
mod cores;
mod delta_net;
mod draft;
mod feed_forward;
#[cfg(test)]
mod fixtures;
mod heads;
mod isa;
mod kernels;
mod math;
mod matmul;
mod ngram;
mod paged;
mod panel;
mod pass;
mod pool;
mod quantise;
mod recurrence;
mod repack;
mod residual;
mod rounded;
mod simd;
mod slot;
mod state;
mod vision;

use std::sync::Arc;
use std::time::Instant;

use pronghorn_model::{
    Abilities, Backend, BackendError, Batch, CacheTypes, DraftBlock, Drafts, Draw, KernelTime, Limits, MAX_DRAFT_DEPTH,
    Matrix, MemoryPlan, Model, Saturations, Snapshot, Step, Ticket, draw, forward,
};

pub use isa::InstructionSet;
use isa::Isa;
use matmul::Multiplier;
use pass::Pass;
use slot::Slot;
use state::{Cache, State};
pub use vision::CpuEncoder;

/// As on the GPU. The memory for taking drafts back comes from the heap, and only while they are provisional.
const MAX_DRAFT_TOKENS: usize = 63;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CpuOptions {
    pub threads: usize,
    /// Multiply in f32 by the scalar decoders' weights: the slow twin of every fast kernel.
    pub exact: bool,
    /// The memory that weights may take. What does not fit stays in the file, and is repacked at every use.
    pub weight_bytes: usize,
    /// Unset, the best that the processor has.
    pub instruction_set: Option<InstructionSet>,
    /// Repack every expert before the first step, so that a benchmark times none of it.
    pub waits_for_experts: bool,
    pub cache_types: CacheTypes,
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self {
            threads: cores::default_threads(),
            exact: false,
            weight_bytes: usize::MAX,
            instruction_set: None,
            waits_for_experts: false,
            cache_types: CacheTypes::default(),
        }
    }
}

impl CpuOptions {
    /// Fails if the one that was asked for is not on this processor.
    pub fn chosen_instruction_set(&self) -> Result<InstructionSet, BackendError> {
        let set = self.instruction_set.unwrap_or_else(InstructionSet::best);
        Isa::new(set).map(|_| set)
    }

    fn multiplier(&self) -> Result<Multiplier, BackendError> {
        Multiplier::new(self.threads, Isa::new(self.chosen_instruction_set()?)?, self.exact)
            .map_err(|error| BackendError::Device(format!("cannot start {} threads: {error}", self.threads)))
    }
}

pub struct CpuBackend {
    model: Arc<Model>,
    draft_block: Option<Arc<DraftBlock>>,
    limits: Limits,
    instruction_set: InstructionSet,
    cache_types: CacheTypes,
    multiplier: Multiplier,
    state: State,
    /// `[outputs][width]` of the last step.
    head_inputs: Vec<f32>,
    /// `[outputs][vocabulary]` of the last step.
    logits: Vec<f32>,
    /// `[proposals][vocabulary]` of the last pass through the draft block.
    draft_logits: Vec<f32>,
    drafts: Drafts,
    margins: Vec<f32>,
    saturations: Saturations,
    profile: Option<Vec<KernelTime>>,
}

/// Weights count at their size in the file, and the cache is claimed from the system only as it fills.
pub fn plan(model: &Model, limits: &Limits) -> MemoryPlan {
    plan_with_draft_block(model, None, limits, CacheTypes::default())
}

/// As [`plan`], for [`CpuBackend::with_draft_block`].
pub fn plan_with_draft_block(
    model: &Model,
    block: Option<&DraftBlock>,
    limits: &Limits,
    cache_types: CacheTypes,
) -> MemoryPlan {
    let tied = model.output.name() == model.embedding.name();
    let matrices = matrices(model, block).into_iter().chain((!tied).then_some(&model.embedding));
    let inner = model.matrices().into_iter().filter(|matrix| matrix.name() != model.output.name());
    let widest = inner.map(|matrix| matrix.rows()).max().unwrap_or(0);
    let whole = block.map(|block| block.after(model));
    let whole = whole.as_ref().unwrap_or(model);
    MemoryPlan {
        weights: matrices.map(|matrix| matrix.total_bytes()).sum(),
        ngram_table: 0,
        cache: limits.pages * state::page_bytes(whole, cache_types),
        state: limits.slots * state::slot_bytes(whole, block.is_some()),
        scratch: 4 * (6 * widest * limits.batch_tokens + 2 * model.vocabulary * limits.batch_outputs),
    }
}

/// All that are multiplied.
fn matrices<'a>(model: &'a Model, block: Option<&'a DraftBlock>) -> Vec<&'a Matrix> {
    [model.matrices(), block.map(|block| block.matrices(model)).unwrap_or_default()].concat()
}

impl CpuBackend {
    pub fn new(model: Arc<Model>, limits: Limits, options: CpuOptions) -> Result<Self, BackendError> {
        Self::with_draft_block(model, None, limits, options)
    }

    pub fn with_draft_block(
        model: Arc<Model>,
        draft_block: Option<Arc<DraftBlock>>,
        limits: Limits,
        options: CpuOptions,
    ) -> Result<Self, BackendError> {
        options.cache_types.check(&model).map_err(BackendError::Invalid)?;
        let set = options.chosen_instruction_set()?;
        if set == InstructionSet::Scalar {
            tracing::warn!("without AVX2 or Arm's dot-product instructions, the slow scalar kernels are used");
        }
        let mut multiplier = options.multiplier()?;
        multiplier.repack(&matrices(&model, draft_block.as_deref()), options.weight_bytes, options.waits_for_experts);
        let whole = draft_block.as_ref().map(|block| block.after(&model));
        Ok(Self {
            state: State::new(whole.as_ref().unwrap_or(&model), draft_block.is_some(), &limits, options.cache_types),
            draft_block,
            model,
            limits,
            instruction_set: set,
            cache_types: options.cache_types,
            multiplier,
            head_inputs: Vec::new(),
            logits: Vec::new(),
            draft_logits: Vec::new(),
            drafts: Drafts::default(),
            margins: Vec::new(),
            saturations: Saturations::default(),
            profile: None,
        })
    }

    /// For each output of the last step, how far the last layer's router and indexer were from choosing otherwise, in
    /// standard deviations of their scores. Near zero, other rounding may rightly give other logits.
    pub fn margins(&self) -> &[f32] {
        &self.margins
    }

    fn slot(&mut self, slot: usize) -> Result<&mut Slot, BackendError> {
        self.state.slots.get_mut(slot).ok_or_else(|| BackendError::Invalid(format!("no slot {slot}")))
    }

    fn make_final(&mut self, slot: usize) {
        self.state.slots[slot].make_final(&self.model, &self.state.ranges, &self.multiplier);
    }

    fn run(&mut self, step: &Step) -> Result<Vec<Draw>, BackendError> {
        step.check(&self.limits, self.model.vocabulary, self.abilities())?;
        for piece in &step.pieces {
            if piece.position == 0 {
                self.state.slots[piece.slot].clear();
            }
            self.make_final(piece.slot);
            self.state.slots[piece.slot].add_provisional(piece.provisional);
        }
        let mut pass = Pass::new(&self.model, step, &self.multiplier, &mut self.state, self.profile.as_mut());
        let Ok(()) = forward(&self.model, &mut pass);
        let hidden = std::mem::take(&mut pass.hidden);
        if let Some(block) = &self.draft_block {
            pass.fill_block(block, &hidden);
        }
        self.head_inputs = pass.head_inputs;
        self.logits = pass.logits;
        self.margins = pass.margins.into_values();
        let rows = self.logits.chunks(self.model.vocabulary).zip(&step.outputs);
        let samples = self.multiplier.pool.map(rows, |(logits, output)| draw(logits, output));
        if let Some(block) = self.draft_block.clone() {
            let start = Instant::now();
            self.draft_logits.clear();
            self.drafts.tokens = self.draft(&block, step, &samples, &hidden);
            self.drafts.time = start.elapsed();
        }
        self.saturations.add(self.state.caches.iter_mut().map(Cache::take_saturations).sum());
        Ok(samples)
    }
}

impl Backend for CpuBackend {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn abilities(&self) -> Abilities {
        let mut abilities = Abilities::default();
        abilities.draft_tokens = MAX_DRAFT_TOKENS;
        abilities.hidden_states = true;
        abilities.image_width = self.model.width;
        if self.draft_block.is_some() {
            abilities.draft_depth = MAX_DRAFT_DEPTH;
            abilities.proposals = self.limits.slots;
        }
        abilities
    }

    fn step(&mut self, batch: &Batch) -> Result<Vec<Draw>, BackendError> {
        self.run(&batch.into())
    }

    fn submit(&mut self, step: &Step) -> Result<Ticket, BackendError> {
        self.run(step).map(Ticket::ready)
    }

    fn take_back(&mut self, slot: usize, tokens: usize) -> Result<(), BackendError> {
        let found = self.slot(slot)?;
        BackendError::check_take_back(slot, tokens, found.provisional_tokens())?;
        found.take_back(tokens);
        Ok(())
    }

    fn logits(&mut self, output: usize) -> Result<Vec<f32>, BackendError> {
        let row = self.logits.chunks(self.model.vocabulary).nth(output);
        row.map(<[f32]>::to_vec).ok_or_else(|| BackendError::Invalid(format!("no output {output}")))
    }

    fn hidden_state(&mut self, output: usize) -> Result<Vec<f32>, BackendError> {
        let row = self.head_inputs.chunks(self.model.width).nth(output);
        row.map(<[f32]>::to_vec).ok_or_else(|| BackendError::Invalid(format!("no output {output}")))
    }

    fn take_drafts(&mut self) -> Result<Drafts, BackendError> {
        Ok(std::mem::take(&mut self.drafts))
    }

    fn draft_logits(&mut self, proposal: usize) -> Result<Vec<f32>, BackendError> {
        let row = self.draft_logits.chunks(self.model.vocabulary).nth(proposal);
        row.map(<[f32]>::to_vec).ok_or_else(|| BackendError::Invalid(format!("no proposal {proposal}")))
    }

    fn snapshot(&mut self, slot: usize) -> Result<Snapshot, BackendError> {
        self.slot(slot)?;
        self.make_final(slot);
        Ok(Snapshot::new(self.state.slots[slot].values.clone()))
    }

    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<(), BackendError> {
        let slot = self.slot(slot)?;
        slot.restore(snapshot.contents::<Vec<f32>>(|saved| saved.len() == slot.values.len())?);
        Ok(())
    }

    fn snapshot_bytes(&self) -> usize {
        size_of::<f32>() * self.state.hidden_range.end
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), BackendError> {
        if from.max(to) as usize >= self.limits.pages {
            return Err(BackendError::Invalid("a page is out of range".into()));
        }
        self.state.caches.iter_mut().for_each(|cache| cache.copy_page(from as usize, to as usize));
        Ok(())
    }

    fn saturations(&self) -> u64 {
        self.saturations.total()
    }

    fn decisions(&self) -> Vec<(&'static str, String)> {
        let mut decisions = vec![("kernels", if self.multiplier.is_fast() { "native" } else { "portable" }.into())];
        decisions.push(("instruction-set", self.instruction_set.to_string()));
        decisions.push(("vector-bits", self.instruction_set.bits().to_string()));
        decisions.push(("cache-type", self.cache_types.to_string()));
        let gathers = self.model.attention_layers().any(|attention| attention.indexer.is_some());
        decisions.push(("sparse-attention", if gathers { "gather" } else { "none" }.into()));
        if self.model.ngram().is_some() {
            decisions.extend([("ngram-residency", "mapped".into()), ("table-bytes", 0.to_string())]);
        }
        decisions
    }

    fn measure_bandwidth(&self) -> Option<f64> {
        bandwidth::measure(&self.multiplier.pool, self.multiplier.isa, self.multiplier.all_panels())
    }

    fn start_profile(&mut self) {
        self.profile = Some(Vec::new());
    }

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take().unwrap_or_default()
    }
}
