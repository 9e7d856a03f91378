//! What the host knows of each slot: the length of DeltaNet's log (kernels/delta.cuh), and what can be taken back.
//!
//! Everything else in a slot is a ring indexed by position, so taking tokens back needs no work on the card.

use pronghorn_model::{BackendError, Piece};

/// The state is stored once this many final updates are in the log. Each store saved costs every later token a replay.
pub const FOLD_PERIOD: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct SlotLog {
    /// The updates that the stored state lacks: fewer than `FOLD_PERIOD` if none was provisional.
    logged: usize,
    provisional: usize,
}

/// What one piece finds in the log, and does to it.
#[derive(Clone, Copy)]
pub struct LogStep {
    pub logged: usize,
    /// The piece's tokens after which the state is stored and the log starts again.
    pub fold_after: Option<usize>,
}

/// The room that the log needs.
pub fn log_entries(max_provisional: usize) -> usize {
    FOLD_PERIOD - 1 + max_provisional
}

impl SlotLog {
    pub fn add(&mut self, piece: &Piece) -> LogStep {
        let logged = if piece.position == 0 { 0 } else { self.logged };
        let final_tokens = piece.token_count() - piece.provisional;
        let folds = !piece.is_decode() || logged + final_tokens >= FOLD_PERIOD;
        self.logged = if folds { piece.provisional } else { logged + piece.token_count() };
        self.provisional = piece.provisional;
        LogStep { logged, fold_after: folds.then_some(final_tokens) }
    }

    pub fn take_back(&mut self, slot: usize, tokens: usize) -> Result<(), BackendError> {
        BackendError::check_take_back(slot, tokens, self.provisional)?;
        self.logged -= tokens;
        self.provisional -= tokens;
        Ok(())
    }

    pub fn make_final(&mut self) {
        self.provisional = 0;
    }
}
