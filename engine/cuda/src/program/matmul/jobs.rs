//! How a matmul of many tokens is divided into jobs, for kernels/gemm.cu and its portable twin.

use super::{Matmul, ROUND_COLUMNS};
use crate::program::builder::{Builder, Role};

/// The pairs of tiles in a job.
pub const JOB_PAIRS: usize = 8;
pub const MIN_JOB_TOKENS: usize = 64;
/// These kernels win from this many tokens in a step.
const MIN_STEP_TOKENS: usize = 256;
/// A round is 128 columns. It costs a fixed number of cycles and some for each token, and a job's epilogue costs more.
const ROUND_CYCLES: usize = 600;
const TOKEN_CYCLES: usize = 14;
const EPILOGUE_TOKEN_CYCLES: usize = 30;
const MAX_PARTS: usize = 8;

impl Matmul<'_> {
    pub(super) fn row_blocks(&self) -> usize {
        self.operands.iter().map(|operand| self.pairs(operand).div_ceil(JOB_PAIRS)).sum()
    }
}

impl<M> Builder<'_, M> {
    /// Whether the step has tokens enough for kernels/gemm.cu or its twin.
    pub fn has_tokens_for_gemm(&self) -> bool {
        self.role().map_or(self.rows >= MIN_STEP_TOKENS, |role| role == Role::Prompt)
    }

    /// The tokens in a job and the parts, by a rough count of cycles.
    pub(super) fn divide_jobs(&self, matmul: &Matmul) -> (usize, usize) {
        if let Some(routing) = matmul.routing {
            return (routing.group_tokens, 1);
        }
        let row_blocks = matmul.row_blocks();
        let rounds = matmul.input.stride / ROUND_COLUMNS;
        let cycles = |&(tokens, parts): &(usize, usize)| {
            let waves = (row_blocks * self.rows.div_ceil(tokens) * parts).div_ceil(self.card.multiprocessors);
            let adding = (parts - 1) * row_blocks * self.rows / 4;
            let job_rounds = 2 * rounds.div_ceil(2 * parts);
            waves * (job_rounds * (ROUND_CYCLES + TOKEN_CYCLES * tokens) + EPILOGUE_TOKEN_CYCLES * tokens) + adding
        };
        let max_parts = if self.role().is_none() { (rounds / 2).clamp(1, MAX_PARTS.min(matmul.most_parts)) } else { 1 };
        let choices = [128, 64].into_iter().flat_map(|tokens| (1..=max_parts).map(move |parts| (tokens, parts)));
        choices.min_by_key(cycles).unwrap_or((128, 1))
    }
}
