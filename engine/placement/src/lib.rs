//! Chooses a device and the sizes that fit it, and starts its backend. Nothing above this crate names a backend's sizes
//! or options, and nothing in it names a flag: errors give sizes and causes, and the caller words the advice.

mod cpu;
mod describe;
mod encoder;
mod gpu;
mod host;
mod offload;
mod room;

use std::sync::Arc;

use pronghorn_cpu::{CpuBackend, CpuOptions, InstructionSet};
use pronghorn_cuda::{Card, CudaBackend, CudaOptions, Gpu};
use pronghorn_model::{
    Backend, BackendError, CacheTypes, DraftBlock, Encoder, Limits, MemoryPlan, Model, Size, Vision,
};
use pronghorn_runtime::{DoesNotFit, RequestedSizes, fit};

pub use gpu::open_gpu;
pub use pronghorn_cuda::TablePlace;

use encoder::EncoderPlacement;
use gpu::Planner;
use room::Room;

/// The most draft tokens in one step, over all its streams. Each takes a row of logits.
const MAX_DRAFT_ROWS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The GPU if there is one.
    #[default]
    Auto,
    Cpu,
    Cuda,
}

/// What the user has chosen. Whatever is unset is chosen here.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Preferences {
    pub device: Device,
    pub threads: Option<usize>,
    pub instruction_set: Option<InstructionSet>,
    pub table_place: Option<TablePlace>,
    pub batch_tokens: Option<usize>,
    /// Bounds the tokens in a step, whether they are set or not.
    pub max_batch_tokens: Option<usize>,
    /// Of the device's memory, to leave free.
    pub reserved_bytes: usize,
    /// Use only the GPU instructions and limits that all supported cards have.
    pub portable: bool,
    /// Make a GPU's logits independent of the batch, as the CPU's always are.
    pub deterministic: bool,
    /// Leave the n-gram table in its file, whatever `table_place` says.
    pub table_on_disk: bool,
    /// Act as if the card had no more memory than this, in all.
    pub card_bytes: Option<usize>,
    /// Act as if the host had no more available than this.
    pub host_bytes: Option<usize>,
    /// The most that routed experts may take of the card. The smallest cache stands even if it is larger.
    pub expert_bytes: Option<usize>,
    /// The fewest layers whose other matrices stay on the host.
    pub host_layers: usize,
    pub cache_types: CacheTypes,
    /// Encode images on the CPU, even if the model is on a card.
    pub encoder_on_cpu: bool,
}

/// What a command needs room for. Unset sizes are fitted.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Workload {
    /// The tokens that all sequences together may hold.
    pub pool: Option<usize>,
    pub slots: Option<usize>,
    /// The longest sequence, if not the model's own context.
    pub context: Option<usize>,
    /// The longest draft.
    pub draft_tokens: usize,
    /// Whether its steps are timed, so that no loading may be left to them.
    pub is_benchmark: bool,
    pub draft_block: Option<Arc<DraftBlock>>,
    /// The longest draft from that block.
    pub draft_depth: usize,
    /// Of the host's memory, for the prefix cache.
    pub snapshot_bytes: usize,
    /// The encoder of its images, if it has any.
    pub vision: Option<Arc<Vision>>,
    /// Of the largest image.
    pub image_tokens: usize,
}

impl Workload {
    /// With no drafts.
    pub fn new(pool: Option<usize>, slots: Option<usize>, context: Option<usize>) -> Self {
        Self { pool, slots, context, ..Self::default() }
    }
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{device} has too little memory: {shortfall}")]
    TooLittleMemory { device: String, shortfall: DoesNotFit, fits_with_larger_host: bool },
    #[error("the weights that are to stay on the host need {}, but it has {} to spare", Size(*.needed), Size(*.free))]
    TooLittleHostMemory { needed: usize, free: usize },
    #[error(transparent)]
    Gpu(#[from] pronghorn_cuda::Error),
    #[error(transparent)]
    Backend(#[from] BackendError),
}

pub struct Placement {
    model: Arc<Model>,
    target: Target,
    encoder: Option<EncoderPlacement>,
    pub limits: Limits,
    /// Less than the limit if that is meant only for long prompts that have the device to themselves.
    pub usual_batch_tokens: usize,
    pub plan: MemoryPlan,
    /// What a GPU's backend holds on the host.
    pub host_bytes: usize,
    /// The workload's, or less if the host has no room for that.
    pub snapshot_bytes: usize,
}

enum Target {
    Cpu(CpuOptions, Option<Arc<DraftBlock>>),
    /// An imagined card has no `gpu`.
    Cuda {
        card: Box<Card>,
        gpu: Option<Gpu>,
        options: CudaOptions,
    },
}

/// The sizes that a kind of device gets when none are set.
struct Defaults {
    slots: usize,
    batch_tokens: usize,
    max_pool: usize,
}

/// A model, and what is asked for it.
struct Demand<'a> {
    model: &'a Arc<Model>,
    preferences: &'a Preferences,
    workload: Workload,
}

pub fn place(model: &Arc<Model>, preferences: &Preferences, workload: Workload) -> Result<Placement, Error> {
    let demand = Demand { model, preferences, workload };
    if preferences.device == Device::Cpu {
        return cpu::place(&demand);
    }
    match open_gpu(preferences.portable) {
        Err(error @ pronghorn_cuda::Error::NoGpu(_)) if preferences.device == Device::Auto => {
            tracing::info!("using the CPU, as {error}");
            cpu::place(&demand)
        }
        opened => {
            let gpu = opened?;
            Planner::new(gpu.card().clone(), Room::of(&gpu, &demand)?, &demand)?.place(Some(gpu))
        }
    }
}

/// What a machine that is not here would do with a model.
#[non_exhaustive]
pub struct Estimate {
    /// It cannot be started.
    pub placement: Placement,
    /// The longest that one sequence can be with every matrix on the card.
    pub largest_whole_context: Option<usize>,
    /// The longest with as few on the card as the host allows.
    pub largest_context: Option<usize>,
}

/// Plans for a desktop card of `card_bytes`, on a host of `preferences.host_bytes` or else like this one.
pub fn estimate(
    model: &Arc<Model>,
    preferences: &Preferences,
    workload: Workload,
    card_bytes: usize,
) -> Result<Estimate, Error> {
    let alone = Demand { model, preferences, workload: Workload { pool: None, slots: Some(1), ..workload.clone() } };
    let demand = Demand { model, preferences, workload };
    let host_bytes = preferences.host_bytes.unwrap_or_else(|| host::free_memory(preferences));
    let room = Room::imagined(card_bytes, host_bytes, &demand);
    let mut card = Card::typical();
    card.name = format!("a card of {}", Size(card_bytes));
    let placement = Planner::new(card.clone(), room, &demand)?.place(None)?;
    let [whole, offloaded] = Planner::new(card, room, &alone)?.largest_contexts();
    Ok(Estimate { placement, largest_whole_context: whole, largest_context: whole.max(offloaded) })
}

impl Demand<'_> {
    fn sizes(&self, defaults: &Defaults) -> RequestedSizes {
        let Workload { pool, slots, context, .. } = self.workload;
        let context = context.unwrap_or(self.model.context_length);
        let batch_tokens = self.preferences.batch_tokens.unwrap_or(defaults.batch_tokens);
        let least_step = if self.preferences.deterministic { pronghorn_cuda::PROMPT_ALIGNMENT } else { 1 };
        RequestedSizes {
            pool,
            slots,
            default_pool: defaults.max_pool.min(context * slots.unwrap_or(defaults.slots)),
            default_slots: defaults.slots,
            context,
            batch_tokens: batch_tokens.min(self.preferences.max_batch_tokens.unwrap_or(usize::MAX)).max(least_step),
        }
    }

    /// The largest limits within the requested sizes whose `plan` fits `free` bytes, with outputs for the drafts.
    fn fit(
        &self,
        sizes: &RequestedSizes,
        free: usize,
        plan: impl Fn(&Limits) -> MemoryPlan,
    ) -> Result<Limits, DoesNotFit> {
        let with_drafts = |limits: &Limits| {
            let draft_rows = MAX_DRAFT_ROWS.min(limits.slots * self.workload.draft_tokens);
            let outputs = (limits.slots + draft_rows).min(limits.batch_tokens);
            Limits { batch_outputs: limits.batch_outputs.max(outputs), ..*limits }
        };
        fit(sizes, free, |limits| plan(&with_drafts(limits))).map(|limits| with_drafts(&limits))
    }
}

impl Placement {
    /// The device's highest bytes a second, where that is known.
    pub fn bandwidth(&self) -> Option<f64> {
        match &self.target {
            Target::Cpu(..) => None,
            Target::Cuda { card, .. } => Some(card.bandwidth),
        }
    }

    /// None unless the workload has images.
    pub fn start_encoder(&self) -> Result<Option<Box<dyn Encoder>>, Error> {
        self.encoder.as_ref().map(EncoderPlacement::start).transpose()
    }

    pub fn cache_types(&self) -> CacheTypes {
        match &self.target {
            Target::Cpu(options, _) => options.cache_types,
            Target::Cuda { options, .. } => options.cache_types,
        }
    }

    pub fn start(self) -> Result<Box<dyn Backend>, Error> {
        self.describe().iter().for_each(|line| tracing::info!("{line}"));
        let backend: Box<dyn Backend> = match self.target {
            Target::Cpu(options, block) => {
                Box::new(CpuBackend::with_draft_block(self.model, block, self.limits, options)?)
            }
            Target::Cuda { card, gpu, options } => {
                let gpu = gpu.ok_or_else(|| pronghorn_cuda::Error::NoGpu(format!("{} is only imagined", card.name)))?;
                Box::new(CudaBackend::with_options(gpu, self.model, self.limits, options)?)
            }
        };
        host::keep_freed_memory();
        // `gate run` copies this line into its records.
        let decisions: Vec<_> = backend.decisions().iter().map(|(name, value)| format!("{name}={value}")).collect();
        tracing::debug!("in effect: {}", decisions.join(" "));
        Ok(backend)
    }
}
