//! The CUDA backend. Kernels are compiled at run time for the model's own sizes, so building this needs no CUDA.

mod backend;
mod compile;
mod descriptor;
mod driver;
mod formats;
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

use pronghorn_model::{BackendError, DraftBlock, Limits, MemoryPlan, Model};

pub use backend::CudaBackend;
pub use driver::Gpu;

use launch::Region;

/// The host may prepare and queue one step while another runs.
const STEPS_IN_FLIGHT: usize = 2;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there is no usable GPU: {0}")]
    NoGpu(String),
    #[error("NVRTC, which compiles the GPU's kernels, was not found; install it with `pip install '{wheel}'`")]
    NoCompiler { wheel: &'static str },
    #[error("{0} is not supported on the GPU")]
    Unsupported(String),
    #[error("kernel {kernel} did not compile:\n{log}")]
    Compile { kernel: &'static str, log: String },
    #[error("{length} bytes of host memory could not be had: {cause}")]
    HostMemory { length: usize, cause: std::io::Error },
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
    /// Bytes a second, by the memory's specification.
    pub bandwidth: f64,
    /// Whether to use Hopper's bulk copies, and to start a kernel before the one before it has ended.
    pub hopper: bool,
}

impl Card {
    const PORTABLE_SHARED_BYTES: usize = 99 << 10;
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
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { table_place: TablePlace::Device, draft_tokens: 0, draft_block: None, draft_depth: 0 }
    }
}

/// The memory on the card that [`CudaBackend::new`] allocates.
pub fn plan(card: &Card, model: &Model, limits: &Limits, table_place: TablePlace) -> Result<MemoryPlan> {
    plan_with_options(card, model, limits, CudaOptions { table_place, ..CudaOptions::default() })
}

/// The memory on the card that [`CudaBackend::with_options`] allocates.
pub fn plan_with_options(card: &Card, model: &Model, limits: &Limits, options: CudaOptions) -> Result<MemoryPlan> {
    let mut plan = MemoryPlan::default();
    let sizes = program::Blueprint::new(model, limits, card, &options)?.layout.sizes;
    for (region, bytes) in sizes.into_iter().filter(|&(region, _)| !options.table_place.keeps_on_host(region)) {
        *match region {
            Region::Weights => &mut plan.weights,
            Region::NgramTable => &mut plan.ngram_table,
            Region::Cache => &mut plan.cache,
            Region::State => &mut plan.state,
            Region::Step | Region::Samples | Region::Scratch(_) | Region::Padded(..) => &mut plan.scratch,
        } += bytes;
    }
    Ok(plan)
}
