//! Launches of kernels/gemm.cu.

use super::Writer;
use super::product::{Operand, Plan, Product};
use crate::formats::{Tiling, as_packed};
use crate::launch::Launch;

/// The pairs of tiles in a job.
const JOB_PAIRS: usize = 8;
const MOST_STAGES: usize = 6;
/// For the barriers, the jobs' descriptions and aligning the stages.
const OTHER_SHARED_BYTES: usize = 6 << 10;

impl Product<'_> {
    fn row_blocks(&self) -> usize {
        self.operands.iter().map(|operand| self.pairs(operand).div_ceil(JOB_PAIRS)).sum()
    }
}

impl Writer<'_> {
    /// Whether the step has tokens enough for wide products.
    pub(super) fn is_wide(&self) -> bool {
        self.card.hopper && self.rows() >= 256
    }

    /// The tokens in a job and the parts, by a rough count of cycles.
    fn divide_jobs(&self, product: &Product) -> (usize, usize) {
        let row_blocks = product.row_blocks();
        let rounds = product.input_stride / 128;
        let cycles = |&(tokens, parts): &(usize, usize)| {
            let waves = (row_blocks * self.rows().div_ceil(tokens) * parts).div_ceil(self.card.multiprocessors);
            let adding = (parts - 1) * row_blocks * self.rows() / 4;
            waves * (2 * rounds.div_ceil(2 * parts) * (600 + 14 * tokens) + 30 * tokens) + adding
        };
        let most_parts = if product.may_cut { (rounds / 2).clamp(1, 8) } else { 1 };
        let choices = [128, 64].into_iter().flat_map(|tokens| (1..=most_parts).map(move |parts| (tokens, parts)));
        choices.min_by_key(cycles).unwrap_or((128, 1))
    }

    /// None where kernels/matmul.cu is the faster.
    pub(super) fn gemm(&mut self, product: &Product) -> Option<Plan> {
        let (tokens, parts) =
            product.routing.map_or_else(|| self.divide_jobs(product), |routing| (routing.group_tokens, 1));
        // Fewer tokens will do if the matrix has many rows.
        let is_tall = self.card.hopper
            && self.rows() >= 64
            && self.rows() * product.row_blocks() >= 48 * self.card.multiprocessors;
        if !(self.is_wide() || is_tall) || tokens < 64 {
            return None;
        }
        let matrices = || product.operands.iter().flat_map(Operand::both);
        let tilings: Vec<_> = matrices().map(|matrix| Tiling::of(matrix.format())).collect();
        let weights = |(operand, sides): (&Operand, &[Tiling])| {
            product.pairs(operand).min(JOB_PAIRS)
                * sides.iter().map(|side| 16 * side.head + 64 * side.body).sum::<usize>()
        };
        let stage_bytes =
            256 * tokens + product.operands.iter().zip(tilings.chunks(2)).map(weights).max()?.next_multiple_of(1024);

        // A format's table is loaded once, by the first matrix that has it.
        let formats: Vec<_> = matrices().map(|matrix| matrix.format()).collect();
        let owner = |index: usize| formats.iter().position(|format| *format == formats[index]).unwrap_or(index);
        let table_bytes: Vec<_> =
            (0..formats.len()).map(|index| if owner(index) == index { tilings[index].table } else { 0 }).collect();
        let tables_at = (0..formats.len()).map(|index| table_bytes[..owner(index)].iter().sum::<usize>());
        let all_tables: usize = table_bytes.iter().sum();
        let stages = ((self.card.shared_bytes - OTHER_SHARED_BYTES - all_tables) / stage_bytes).min(MOST_STAGES);

        let launch = Launch::new("gemm", [self.card.multiprocessors, 1], 384)
            .shared(1024 + stages * stage_bytes + all_tables)
            .constants([("TOKENS", tokens), ("STAGES", stages), ("STAGE_BYTES", stage_bytes)])
            .array("heads", tilings.iter().map(|tiling| 16 * tiling.head))
            .array("bodies", tilings.iter().map(|tiling| 64 * tiling.body))
            .array("tables_at", tables_at)
            .array("table_bytes", table_bytes.iter().copied());
        let kind = |operand: &Operand| {
            let [a, b] = operand.both().map(|matrix| as_packed(matrix.format()));
            format!("Kind<{a}, {b}, {}>", operand.routed)
        };
        Some(Plan { launch, parts, kinds: product.operands.iter().map(kind).collect() })
    }
}
