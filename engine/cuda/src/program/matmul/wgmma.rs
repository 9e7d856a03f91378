//! Launches of kernels/gemm.cu.

use super::jobs::{JOB_PAIRS, MIN_JOB_TOKENS};
use super::{Epilogue, Matmul, Operand, Plan, ROUND_COLUMNS};
use crate::formats::Tiling;
use crate::launch::Launch;
use crate::program::builder::Builder;
use crate::program::experts::BACKGROUND_BLOCKS;
use crate::scratch::Half;

/// The stages share all the room that there is, and each takes as many rounds of a job as fit.
const MAX_STAGES: usize = 4;
/// The jobs of experts with few tokens gain more from larger stages than from a fourth.
const MAX_EXPERT_STAGES: usize = 3;
/// That of wgmma's panels.
const STAGE_ALIGNMENT: usize = 1024;
/// For the barriers, the jobs' descriptions and aligning the stages.
const OTHER_SHARED_BYTES: usize = 6 << 10;
/// The kernel wins in smaller steps too, if each multiprocessor has this many tokens times blocks of rows.
const MIN_TOKEN_ROW_BLOCKS: usize = 40;
/// So it does from this many tokens for a mixer's output, whose columns it can split.
const MIN_OUTPUT_TOKENS: usize = 128;

/// The numbers of tokens that an expert's job may multiply, if it has at most `tokens`.
fn job_widths(tokens: usize) -> &'static [&'static str] {
    if tokens == MIN_JOB_TOKENS { &["64", "48", "32", "16"] } else { &["128", "96", "64", "32"] }
}

impl<M> Builder<'_, M> {
    /// Each takes a whole multiprocessor, so some are left to the copies that go on in the background.
    pub fn persistent_blocks(&self) -> usize {
        let left = if self.background.is_empty() { 0 } else { BACKGROUND_BLOCKS.min(self.card.multiprocessors / 2) };
        self.card.multiprocessors - left
    }

    /// None where kernels/matmul.cu is the faster.
    pub fn plan_wgmma(&mut self, matmul: &Matmul) -> Option<Plan> {
        // Fewer tokens will do if the matrix has many rows.
        let is_tall = self.rows >= MIN_JOB_TOKENS
            && self.rows * matmul.row_blocks() >= MIN_TOKEN_ROW_BLOCKS * self.card.multiprocessors;
        let is_wide = self.rows >= MIN_OUTPUT_TOKENS && matmul.epilogue == Epilogue::BlockOutput;
        let wins_early = self.role().is_none() && (is_tall || is_wide);
        if !self.card.hopper || !(self.has_tokens_for_gemm() || wins_early) {
            return None;
        }
        let (tokens, parts) = self.divide_jobs(matmul);
        if tokens < MIN_JOB_TOKENS {
            return None;
        }
        let matrices = || matmul.operands.iter().flat_map(Operand::both);
        let tilings: Vec<_> = matrices().map(|matrix| Tiling::of(matrix.any_format())).collect();
        let weights = |(operand, sides): (&Operand, &[Tiling])| {
            matmul.pairs(operand).min(JOB_PAIRS)
                * sides.iter().map(|side| 16 * side.head + 64 * side.body).sum::<usize>()
        };
        let round_bytes = size_of::<Half>() * ROUND_COLUMNS * tokens
            + matmul.operands.iter().zip(tilings.chunks(2)).map(weights).max()?;

        // A format's table is loaded once, by the first matrix that has it.
        let formats: Vec<_> = matrices().map(|matrix| matrix.any_format()).collect();
        let owner = |index: usize| formats.iter().position(|format| *format == formats[index]).unwrap_or(index);
        let table_bytes: Vec<_> =
            (0..formats.len()).map(|index| if owner(index) == index { tilings[index].table } else { 0 }).collect();
        let table_at = |index: usize| table_bytes[..owner(index)].iter().sum::<usize>();
        let all_tables: usize = table_bytes.iter().sum();

        let ring_bytes = self.card.shared_bytes - OTHER_SHARED_BYTES - all_tables;
        let most_stages = if matmul.routing.is_some() { MAX_EXPERT_STAGES } else { MAX_STAGES };
        let stages = (ring_bytes / round_bytes.next_multiple_of(STAGE_ALIGNMENT)).min(most_stages);
        let stage_bytes = ring_bytes / stages / STAGE_ALIGNMENT * STAGE_ALIGNMENT;

        let launch = Launch::new("gemm", [self.persistent_blocks(), 1], 384)
            .shared(all_tables + STAGE_ALIGNMENT + stages * stage_bytes)
            .constants([("TOKENS", tokens), ("STAGES", stages), ("STAGE_BYTES", stage_bytes)])
            .constants([("TABLES_BYTES", all_tables)])
            .constants([("WIDTH_COUNT", job_widths(tokens).len())])
            .define("JOB_WIDTHS", job_widths(tokens).join(", "))
            .array("heads", tilings.iter().map(|tiling| 16 * tiling.head))
            .array("bodies", tilings.iter().map(|tiling| 64 * tiling.body))
            .array("tables_at", (0..formats.len()).map(table_at))
            .array("table_bytes", table_bytes.iter().copied());
        let kind = |(index, operand): (usize, &Operand)| operand.kind(&[table_at(2 * index), table_at(2 * index + 1)]);
        Some(Plan { launch, parts, kinds: matmul.operands.iter().enumerate().map(kind).collect() })
    }
}
