//! Launches of kernels/gemm.cu.

use super::jobs::{JOB_PAIRS, MIN_JOB_TOKENS};
use super::{Matmul, Operand, Plan};
use crate::formats::Tiling;
use crate::launch::Launch;
use crate::program::builder::Builder;
use crate::program::experts::BACKGROUND_BLOCKS;

const MAX_STAGES: usize = 6;
/// For the barriers, the jobs' descriptions and aligning the stages.
const OTHER_SHARED_BYTES: usize = 6 << 10;
/// The kernel wins in smaller steps too, if each multiprocessor has this many tokens times blocks of rows.
const MIN_TOKEN_ROW_BLOCKS: usize = 48;

impl<M> Builder<'_, M> {
    /// Each takes a whole multiprocessor, so some are left to the copies that go on in the background.
    pub fn persistent_blocks(&self) -> usize {
        let left = if self.background.is_empty() { 0 } else { BACKGROUND_BLOCKS.min(self.card.multiprocessors / 2) };
        self.card.multiprocessors - left
    }

    /// None where kernels/matmul.cu is the faster.
    pub fn plan_wgmma(&mut self, matmul: &Matmul) -> Option<Plan> {
        // Fewer tokens will do if the matrix has many rows.
        let is_tall = self.role().is_none()
            && self.rows >= MIN_JOB_TOKENS
            && self.rows * matmul.row_blocks() >= MIN_TOKEN_ROW_BLOCKS * self.card.multiprocessors;
        if !self.card.hopper || !(self.has_tokens_for_gemm() || is_tall) {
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
        Some(Plan { launch, parts, kinds: matmul.operands.iter().map(|operand| operand.kind(&[])).collect() })
    }
}
