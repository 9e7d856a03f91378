//! What the runtime asks of a device.

use std::any::Any;
use std::fmt;

use crate::{Abilities, Batch, Drafts, Draw, Step, Ticket};

/// The tokens in one page of the attention cache.
pub const PAGE_TOKENS: usize = 64;

/// The sizes that a backend plans its memory for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Sequences that can be under way at once.
    pub slots: usize,
    pub pages: usize,
    pub batch_tokens: usize,
    pub batch_outputs: usize,
    /// The longest that one sequence may grow.
    pub context: usize,
}

/// Bytes on the device, all allocated at the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryPlan {
    pub weights: usize,
    /// Zero unless the table is held on the device.
    pub ngram_table: usize,
    pub cache: usize,
    pub state: usize,
    pub scratch: usize,
}

impl MemoryPlan {
    pub fn total(&self) -> usize {
        self.weights + self.ngram_table + self.cache + self.state + self.scratch
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} (weights {}", Size(self.total()), Size(self.weights))?;
        let rest = [("n-gram table", self.ngram_table), ("cache", self.cache), ("state", self.state)];
        for (name, bytes) in rest.into_iter().filter(|&(_, bytes)| bytes > 0) {
            write!(out, ", {name} {}", Size(bytes))?;
        }
        write!(out, ", scratch {})", Size(self.scratch))
    }
}

/// What a cache of experts has done since the start. An expert counts once in a step, however many tokens chose it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertCounts {
    pub hits: u64,
    pub misses: u64,
    /// From the host, including experts that a prompt fetched ahead and did not use.
    pub fetched_bytes: u64,
}

/// A number of bytes, shown in MiB or GiB.
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mebibytes = self.0 as f64 / f64::from(1 << 20);
        if mebibytes < 1024.0 {
            write!(out, "{mebibytes:.1} MiB")
        } else {
            write!(out, "{:.2} GiB", mebibytes / 1024.0)
        }
    }
}

/// One kind of kernel, summed over the steps profiled.
#[derive(Clone, Debug, Default)]
pub struct KernelTime {
    pub name: String,
    pub calls: usize,
    pub seconds: f64,
    /// The weights, cache and state that it had to move.
    pub bytes: f64,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// Nothing was changed.
    #[error("invalid request to the backend: {0}")]
    Invalid(String),
    /// The backend cannot be used again.
    #[error("{0}")]
    Device(String),
}

impl BackendError {
    /// Refuses to take back more than a slot's `provisional` tokens.
    pub fn check_take_back(slot: usize, tokens: usize, provisional: usize) -> Result<(), Self> {
        if tokens <= provisional {
            return Ok(());
        }
        Err(Self::Invalid(format!("{tokens} tokens cannot be taken back: slot {slot} has {provisional} provisional")))
    }
}

/// A slot's state, in host memory of the backend's choosing. Dropping one lets the next reuse that memory.
pub struct Snapshot(Box<dyn Any>);

impl Snapshot {
    pub fn new(contents: impl Any) -> Self {
        Self(Box::new(contents))
    }

    /// `fits` says whether contents of the right type are of the right model.
    pub fn contents<T: Any>(&self, fits: impl FnOnce(&&T) -> bool) -> Result<&T, BackendError> {
        self.0
            .downcast_ref()
            .filter(fits)
            .ok_or_else(|| BackendError::Invalid("the snapshot is not of this backend".into()))
    }
}

pub trait Backend {
    fn limits(&self) -> Limits;

    /// The scheduler asks for nothing that is not declared here.
    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    /// Runs the batch through the model and returns a sample for each of its outputs.
    fn step(&mut self, batch: &Batch) -> Result<Vec<Draw>, BackendError>;

    /// Starts a step. Whatever is asked of the backend afterwards takes effect after it.
    fn submit(&mut self, step: &Step) -> Result<Ticket, BackendError> {
        self.step(&step.as_batch()?).map(Ticket::ready)
    }

    /// Waits for a step, which must be one of the last two submitted, and returns a sample for each of its outputs.
    fn collect(&mut self, ticket: Ticket) -> Result<Vec<Draw>, BackendError> {
        ticket.redeem().map_err(|_| BackendError::Invalid("the ticket is not of this backend".into()))
    }

    /// Forgets the last `tokens` provisional tokens of a slot, as if they had never been submitted. Those that are
    /// left become final with the slot's next piece or snapshot.
    fn take_back(&mut self, slot: usize, tokens: usize) -> Result<(), BackendError> {
        BackendError::check_take_back(slot, tokens, 0)
    }

    /// The model's logits, before any edits, for an output of the last step submitted.
    fn logits(&mut self, output: usize) -> Result<Vec<f32>, BackendError>;

    /// What the head multiplied for an output of the last step submitted, which had no proposals: the last layer's
    /// result after the final norm.
    fn hidden_state(&mut self, _output: usize) -> Result<Vec<f32>, BackendError> {
        Err(BackendError::Invalid("this backend gives no hidden states".into()))
    }

    /// Waits for the drafts of the last step collected, and hands them over. One more step may have been submitted since.
    fn take_drafts(&mut self) -> Result<Drafts, BackendError> {
        Ok(Drafts::default())
    }

    /// The draft block's logits for the last guess of a proposal, in the last step submitted.
    fn draft_logits(&mut self, proposal: usize) -> Result<Vec<f32>, BackendError> {
        Err(BackendError::Invalid(format!("no proposal {proposal}")))
    }

    /// Everything that a sequence carries beside its pages. Only this backend can restore it.
    fn snapshot(&mut self, slot: usize) -> Result<Snapshot, BackendError>;
    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<(), BackendError>;
    fn snapshot_bytes(&self) -> usize;

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), BackendError>;

    /// How many values have been clipped to f16's range since the start, at the least.
    fn saturations(&self) -> u64 {
        0
    }

    /// As of the last step collected. None unless experts are kept on the host.
    fn expert_counts(&self) -> Option<ExpertCounts> {
        None
    }

    /// The choices in effect that bear on accuracy or speed, as names and values, for the records of gates.
    fn decisions(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Times a plain read of the weights, and returns its bytes a second. None for a device whose rate is specified, or
    /// for a backend that cannot tell.
    fn measure_bandwidth(&self) -> Option<f64> {
        None
    }

    /// Starts timing the kernels of each step.
    fn start_profile(&mut self);
    /// Stops timing, and returns what was seen.
    fn finish_profile(&mut self) -> Vec<KernelTime>;
}
