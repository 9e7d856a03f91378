//! Launches of kernels/gemm.cu.

use super::{Matmul, Operand, Plan};
use crate::formats::{Tiling, as_packed};
use crate::launch::Launch;
use crate::program::builder::{Builder, Role};
use crate::program::experts::BACKGROUND_BLOCKS;

/// The pairs of tiles in a job.
const JOB_PAIRS: usize = 8;
const MAX_STAGES: usize = 6;
/// For the barriers, the jobs' descriptions and aligning the stages.
const OTHER_SHARED_BYTES: usize = 6 << 10;
/// A round is 128 columns. It costs a fixed number of cycles and some for each token, and a job's epilogue costs more.
const ROUND_COLUMNS: usize = 128;
const ROUND_CYCLES: usize = 600;
const TOKEN_CYCLES: usize = 14;
const EPILOGUE_TOKEN_CYCLES: usize = 30;
const MAX_PARTS: usize = 8;
/// The kernel wins from this many tokens in a step, or from a job's fewest if each multiprocessor has enough work.
const MIN_STEP_TOKENS: usize = 256;
pub const MIN_JOB_TOKENS: usize = 64;
const MIN_TOKEN_ROW_BLOCKS: usize = 48;

impl Matmul<'_> {
    fn row_blocks(&self) -> usize {
        self.operands.iter().map(|operand| self.pairs(operand).div_ceil(JOB_PAIRS)).sum()
    }
}

impl<M> Builder<'_, M> {
    /// Whether the step has tokens enough for kernels/gemm.cu.
    pub fn has_tokens_for_wgmma(&self) -> bool {
        self.card.hopper && self.role().map_or(self.rows >= MIN_STEP_TOKENS, |role| role == Role::Prompt)
    }

    /// Each takes a whole multiprocessor, so some are left to the copies that go on in the background.
    pub fn persistent_blocks(&self) -> usize {
        let left = if self.background.is_empty() { 0 } else { BACKGROUND_BLOCKS.min(self.card.multiprocessors / 2) };
        self.card.multiprocessors - left
    }

    /// The tokens in a job and the parts, by a rough count of cycles.
    fn divide_jobs(&self, matmul: &Matmul) -> (usize, usize) {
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

    /// None where kernels/matmul.cu is the faster.
    pub fn plan_wgmma(&mut self, matmul: &Matmul) -> Option<Plan> {
        let (tokens, parts) =
            matmul.routing.map_or_else(|| self.divide_jobs(matmul), |routing| (routing.group_tokens, 1));
        // Fewer tokens will do if the matrix has many rows.
        let is_tall = self.card.hopper
            && self.role().is_none()
            && self.rows >= MIN_JOB_TOKENS
            && self.rows * matmul.row_blocks() >= MIN_TOKEN_ROW_BLOCKS * self.card.multiprocessors;
        if !(self.has_tokens_for_wgmma() || is_tall) || tokens < MIN_JOB_TOKENS {
            return None;
        }
        let matrices = || matmul.operands.iter().flat_map(Operand::both);
        let tilings: Vec<_> = matrices().map(|matrix| Tiling::of(matrix.any_format())).collect();
        let weights = |(operand, sides): (&Operand, &[Tiling])| {
            matmul.pairs(operand).min(JOB_PAIRS)
                * sides.iter().map(|side| 16 * side.head + 64 * side.body).sum::<usize>()
        };
        let stage_bytes =
            256 * tokens + matmul.operands.iter().zip(tilings.chunks(2)).map(weights).max()?.next_multiple_of(1024);

        // A format's table is loaded once, by the first matrix that has it.
        let formats: Vec<_> = matrices().map(|matrix| matrix.any_format()).collect();
        let owner = |index: usize| formats.iter().position(|format| *format == formats[index]).unwrap_or(index);
        let table_bytes: Vec<_> =
            (0..formats.len()).map(|index| if owner(index) == index { tilings[index].table } else { 0 }).collect();
        let tables_at = (0..formats.len()).map(|index| table_bytes[..owner(index)].iter().sum::<usize>());
        let all_tables: usize = table_bytes.iter().sum();
        let stages = ((self.card.shared_bytes - OTHER_SHARED_BYTES - all_tables) / stage_bytes).min(MAX_STAGES);

        let launch = Launch::new("gemm", [self.persistent_blocks(), 1], 384)
            .shared(1024 + stages * stage_bytes + all_tables)
            .constants([("TOKENS", tokens), ("STAGES", stages), ("STAGE_BYTES", stage_bytes)])
            .array("heads", tilings.iter().map(|tiling| 16 * tiling.head))
            .array("bodies", tilings.iter().map(|tiling| 64 * tiling.body))
            .array("tables_at", tables_at)
            .array("table_bytes", table_bytes.iter().copied());
        let kind = |operand: &Operand| {
            let [a, b] = operand.both().map(|matrix| as_packed(matrix.any_format()));
            format!("Kind<{a}, {b}, {}>", operand.routed)
        };
        Some(Plan { launch, parts, kinds: matmul.operands.iter().map(kind).collect() })
    }
}
