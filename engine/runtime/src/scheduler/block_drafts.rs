//! Getting the draft block's guesses from the backend.
//!
//! A GPU gives a step's samples before its draft block has finished. The next step is prepared and submitted in that
//! time, with [`UNSEEN`] for each guess, so the card does not wait for the host.

use std::time::{Duration, Instant};

use pronghorn_model::BackendError;

use super::Scheduler;

/// Stands for a guess that only the device has so far.
pub const UNSEEN: u32 = u32::MAX;

/// What the draft block guesses will follow a task's tokens.
#[derive(Default)]
pub struct BlockDraft {
    pub tokens: Vec<u32>,
    /// Its index among the last step's proposals, while its tokens are all [`UNSEEN`].
    pub proposal: Option<usize>,
}

impl BlockDraft {
    pub fn unseen(proposal: usize, depth: usize) -> Self {
        Self { tokens: vec![UNSEEN; depth], proposal: Some(proposal) }
    }
}

/// One step's passes through the draft block.
pub struct DraftPasses {
    pub streams: usize,
    pub depth: usize,
}

impl Scheduler<'_> {
    /// Waits for the last step's drafts, unless they have been received. Returns how long their passes took.
    pub(super) fn receive_drafts(&mut self) -> Result<Duration, BackendError> {
        let Some(DraftPasses { streams, depth }) = self.passes.take() else { return Ok(Duration::ZERO) };
        let mut drafts = self.backend.take_drafts()?;
        self.last_collected = Instant::now();
        self.costs.record_passes(streams, depth, drafts.time);
        for task in &mut self.running {
            if let Some(proposal) = task.block_draft.proposal.take() {
                task.block_draft.tokens = drafts.tokens.get_mut(proposal).map(std::mem::take).unwrap_or_default();
            }
        }
        Ok(drafts.time)
    }

    /// Receives them now if the next step cannot be written without some task's guesses.
    pub(super) fn receive_drafts_if_needed(&mut self) -> Result<(), BackendError> {
        let is_synthetic = self.settings.drafting.is_some_and(|drafting| drafting.synthetic_rates.is_some());
        let mut waiting_for_draft = self.running.iter().filter(|task| task.block_draft.proposal.is_some());
        // Penalties count the guesses, and a coin must not accept one that ends the text.
        if waiting_for_draft.any(|task| task.request.sampler.reads_history() || is_synthetic && task.can_guess_ending())
        {
            self.receive_drafts()?;
        }
        Ok(())
    }
}
