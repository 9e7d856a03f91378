//! The CUDA backend. Kernels are compiled at run time for the model's own sizes, so building this needs no CUDA.

mod backend;
mod compile;
mod descriptor;
mod driver;
mod encoder;
mod expert_cache;
mod flight;
mod formats;
mod graphs;
mod image_rows;
mod kernels;
mod launch;
mod layout;
mod memory;
mod nvrtc;
mod profile;
mod program;
mod scratch;
mod slots;
mod snapshots;
#[cfg(test)]
mod tests;
mod upload;

use std::sync::Arc;

use pronghorn_model::{BackendError, CacheTypes, DraftBlock, Limits, MemoryPlan, Model};

pub use backend::CudaBackend;
pub use driver::Gpu;
pub use encoder::CudaEncoder;
pub use expert_cache::ExpertCache;

use launch::Region;

/// The host may prepare and queue one step while another runs.
const STEPS_IN_FLIGHT: usize = 2;

/// A deterministic backend needs a prompt's pieces to start at multiples of this.
pub const PROMPT_ALIGNMENT: usize = descriptor::CHUNK_TOKENS;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there is no usable GPU: {0}")]
    NoGpu(String),
    #[error("NVRTC, which compiles the GPU's kernels, was not found; install it with `pip install '{wheel}'`")]
    NoCompiler { wheel: &'static str },
    #[error(
        "this card needs NVRTC {}.{} to compile its kernels, but the newest found is {}.{}; install it with `pip install -U '{wheel}'`",
        needed.0, needed.1, found.0, found.1
    )]
    OldCompiler { found: (i32, i32), needed: (i32, i32), wheel: &'static str },
    #[error("{0} is not supported on the GPU")]
    Unsupported(String),
    #[error("kernel {kernel} did not compile:\n{log}")]
    Compile { kernel: &'static str, log: String },
    #[error("{length} bytes of host memory could not be had: {cause}")]
    HostMemory { length: usize, cause: std::io::Error },
    #[error("the vision encoder's thread failed: {0}")]
    EncoderThread(String),
    #[error("the GPU failed in {call} with {failure}")]
    Driver { call: &'static str, failure: String },
}

type Result<T> = std::result::Result<T, Error>;

impl From<Error> for BackendError {
    fn from(error: Error) -> Self {
        Self::Device(error.to_string())
    }
}

/// What the kernels are shaped for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Card {
    pub name: String,
    /// 90 for compute capability 9.0.
    pub capability: usize,
    pub multiprocessors: usize,
    /// The most that one block may have.
    pub shared_bytes: usize,
    pub l2_bytes: usize,
    /// Bytes a second, by the memory's specification.
    pub bandwidth: f64,
    /// Whether to use Hopper's bulk copies, and to start a kernel before the one before it has ended.
    pub hopper: bool,
    /// Whether its memory is the host's, as on a GB10.
    pub integrated: bool,
}

impl Card {
    const PORTABLE_SHARED_BYTES: usize = 99 << 10;

    /// A mid-range desktop card, for plans made with no card at hand. Other cards' plans differ by a few MiB.
    pub fn typical() -> Self {
        Self {
            name: "a desktop card".into(),
            capability: 89,
            multiprocessors: 60,
            shared_bytes: Self::PORTABLE_SHARED_BYTES,
            l2_bytes: 48 << 20,
            bandwidth: 500e9,
            hopper: false,
            integrated: false,
        }
    }
}

/// Where the n-gram table is kept, in its file's format either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TablePlace {
    Device,
    /// Pinned memory, which the same kernel reads across the bus.
    Host,
}

#[derive(Clone)]
#[non_exhaustive]
pub struct CudaOptions {
    pub table_place: TablePlace,
    /// The most draft tokens in a piece. Each takes room in every slot of a recurrent model, which can have 15.
    pub draft_tokens: usize,
    pub draft_block: Option<Arc<DraftBlock>>,
    /// The most tokens that the block drafts in a step.
    pub draft_depth: usize,
    /// Gives a token the same logits in any company, in steps that keep to [`Abilities::prompt_alignment`].
    ///
    /// [`Abilities::prompt_alignment`]: pronghorn_model::Abilities::prompt_alignment
    pub deterministic: bool,
    /// Leaves the n-gram table in its file, whatever `table_place` says. The host then reads each step's rows.
    pub table_on_disk: bool,
    /// If set, the routed experts are kept on the host, behind a cache of these sizes.
    pub expert_cache: Option<ExpertCache>,
    /// The matrices of this many of the first layers stay on the host, and cross the link at every step.
    pub host_layers: usize,
    /// Keeps the embedding on the host, unless the head shares it.
    pub host_embedding: bool,
    /// Of weights on the host. Past this, as past the system's own cap, the host copies what each step needs.
    pub max_pinned_bytes: usize,
    pub cache_types: CacheTypes,
    /// Whether sequences may have images.
    pub takes_images: bool,
    /// The bytes of RAM that snapshots will be allowed. The backend prepares for them, but does not enforce the limit.
    pub snapshot_budget: usize,
    /// VRAM that nothing else needs, in which the backend may keep recent snapshots.
    pub idle_card_bytes: usize,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            table_place: TablePlace::Device,
            draft_tokens: 0,
            draft_block: None,
            draft_depth: 0,
            deterministic: false,
            table_on_disk: false,
            expert_cache: None,
            host_layers: 0,
            host_embedding: false,
            max_pinned_bytes: usize::MAX,
            cache_types: CacheTypes::default(),
            takes_images: false,
            snapshot_budget: 0,
            idle_card_bytes: 0,
        }
    }
}

/// The memory on the card that [`CudaBackend::new`] allocates.
pub fn plan(card: &Card, model: &Model, limits: &Limits, table_place: TablePlace) -> Result<MemoryPlan> {
    plan_with_options(card, model, limits, CudaOptions { table_place, ..CudaOptions::default() })
}

/// The memory on the card that [`CudaBackend::with_options`] allocates.
pub fn plan_with_options(card: &Card, model: &Model, limits: &Limits, options: CudaOptions) -> Result<MemoryPlan> {
    footprint(card, model, limits, &options).map(|footprint| footprint.card)
}

/// The memory that a backend takes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Footprint {
    /// Its weights include the expert cache.
    pub card: MemoryPlan,
    /// Without snapshots, or the pages of a table on disk, which the system may take back.
    pub host_bytes: usize,
}

pub fn footprint(card: &Card, model: &Model, limits: &Limits, options: &CudaOptions) -> Result<Footprint> {
    let mut footprint = Footprint::default();
    let layout = program::Blueprint::new(model, limits, card, options)?.layout;
    for (&region, &bytes) in &layout.sizes {
        *match region {
            _ if layout.is_on_host(region) => &mut footprint.host_bytes,
            Region::Weights | Region::ExpertSlots | Region::Staging => &mut footprint.card.weights,
            Region::NgramTable => &mut footprint.card.ngram_table,
            Region::Cache => &mut footprint.card.cache,
            Region::State => &mut footprint.card.state,
            _ => &mut footprint.card.scratch,
        } += bytes;
    }
    Ok(footprint)
}
