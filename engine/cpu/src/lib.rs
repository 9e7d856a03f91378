//! The CPU backend: weights repacked in panels, 8-bit dot products and a pool of threads.
//!
//! Each token's arithmetic is the same whatever else is in its batch and however many threads there are.

mod attention;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_avx2.rs")]
mod avx2;
mod delta_net;
mod feed_forward;
mod heads;
mod math;
mod matmul;
mod ngram;
mod panel;
mod pool;
mod repack;
mod residual;
mod rounded;
mod state;
mod step;

use std::sync::Arc;

use pronghorn_model::{
    Backend, BackendError, Batch, Draw, KernelTime, Limits, MemoryPlan, Model, Snapshot, draw, forward,
};

use matmul::Multiplier;
use state::State;
use step::Step;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CpuOptions {
    pub threads: usize,
    /// Multiply in f32 by the scalar decoders' weights: the slow twin of every fast kernel.
    pub exact: bool,
    /// The memory that weights may take. What does not fit stays in the file, and is repacked at every use.
    pub weight_bytes: usize,
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self {
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            exact: false,
            weight_bytes: usize::MAX,
        }
    }
}

pub struct CpuBackend {
    model: Arc<Model>,
    limits: Limits,
    multiplier: Multiplier,
    state: State,
    /// `[outputs][vocabulary]` of the last step.
    logits: Vec<f32>,
    profile: Option<Vec<KernelTime>>,
}

/// Weights count at their size in the file, and the cache is claimed from the system only as it fills.
pub fn plan(model: &Model, limits: &Limits) -> MemoryPlan {
    let tied = model.output.name() == model.embedding.name();
    let matrices = model.matrices().into_iter().chain((!tied).then_some(&model.embedding));
    let inner = model.matrices().into_iter().filter(|matrix| matrix.name() != model.output.name());
    let widest = inner.map(|matrix| matrix.rows()).max().unwrap_or(0);
    MemoryPlan {
        weights: matrices.map(|matrix| matrix.total_bytes()).sum(),
        ngram_table: 0,
        cache: limits.pages * state::page_bytes(model),
        state: limits.slots * state::slot_bytes(model),
        scratch: 4 * (6 * widest * limits.batch_tokens + 2 * model.vocabulary * limits.batch_outputs),
    }
}

impl CpuBackend {
    pub fn new(model: Arc<Model>, limits: Limits, options: CpuOptions) -> Result<Self, BackendError> {
        let mut multiplier = Multiplier::new(options.threads, options.exact)
            .map_err(|error| BackendError::Device(format!("cannot start {} threads: {error}", options.threads)))?;
        multiplier.repack(&model.matrices(), options.weight_bytes);
        Ok(Self { state: State::new(&model, &limits), model, limits, multiplier, logits: Vec::new(), profile: None })
    }

    fn slot(&mut self, slot: usize) -> Result<&mut [f32], BackendError> {
        let found = self.state.slots.get_mut(slot).ok_or_else(|| BackendError::Invalid(format!("no slot {slot}")));
        found.map(Vec::as_mut_slice)
    }
}

impl Backend for CpuBackend {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<Vec<Draw>, BackendError> {
        batch.check(&self.limits, self.model.vocabulary)?;
        let mut step = Step::new(&self.model, batch, &self.multiplier, &mut self.state, self.profile.as_mut());
        let Ok(()) = forward(&self.model, &mut step);
        self.logits = step.logits;
        let rows = self.logits.chunks(self.model.vocabulary).zip(&batch.outputs);
        Ok(self.multiplier.pool.map(rows, |(logits, output)| draw(logits, output)))
    }

    fn logits(&mut self, output: usize) -> Result<Vec<f32>, BackendError> {
        let row = self.logits.chunks(self.model.vocabulary).nth(output);
        row.map(<[f32]>::to_vec).ok_or_else(|| BackendError::Invalid(format!("no output {output}")))
    }

    fn snapshot(&mut self, slot: usize) -> Result<Snapshot, BackendError> {
        Ok(Snapshot::new(self.slot(slot)?.to_vec()))
    }

    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<(), BackendError> {
        let slot = self.slot(slot)?;
        slot.copy_from_slice(snapshot.contents::<Vec<f32>>(|saved| saved.len() == slot.len())?);
        Ok(())
    }

    fn snapshot_bytes(&self) -> usize {
        state::slot_bytes(&self.model)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), BackendError> {
        if from.max(to) as usize >= self.limits.pages {
            return Err(BackendError::Invalid("a page is out of range".into()));
        }
        self.state.caches.iter_mut().for_each(|cache| cache.copy_page(from as usize, to as usize));
        Ok(())
    }

    fn start_profile(&mut self) {
        self.profile = Some(Vec::new());
    }

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take().unwrap_or_default()
    }
}
