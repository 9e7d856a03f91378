//! Launches of kernels/grouped_matmul.cu.

use pronghorn_gguf::AnyFormat::{Q4_K, Q5_K, Q6_K};

use super::matvec::MAX_MATVEC_TOKENS;
use super::{Matmul, Operand, PAIR_ROWS, Plan};
use crate::formats::Tiling;
use crate::launch::{Launch, RESERVED_SHARED_BYTES};
use crate::program::builder::Builder;

/// In a larger step, kernels/matmul.cu has waves enough to hide its start and its end, and is as fast.
const MAX_STEP_TOKENS: usize = 16;
const WARP_COLUMNS: usize = 256;
/// On a multiprocessor. More would leave too few registers for a warp's activations.
const MAX_WARPS: usize = 16;
const MAX_STAGES: usize = 4;
/// The routed experts must load one job during another.
const MIN_ROUTED_STAGES: usize = 2;
/// For the barriers and the output rows.
const OTHER_SHARED_BYTES: usize = 256;
/// What a job counts as when the jobs are shared out among the blocks. A shared expert usually has a wider format.
const ROUTED_JOB_COST: usize = 2;
const SHARED_JOB_COST: usize = 3;

/// Of one pair of tiles.
fn job_bytes(operand: &Operand) -> usize {
    operand.both().iter().map(|matrix| Tiling::of(matrix.any_format()).tile_bytes(matrix.columns())).sum()
}

/// The kernel has few warps, so it wins only where reading the weights takes longer than dequantising them.
fn is_memory_bound(operand: &Operand) -> bool {
    match operand.routed {
        true => operand.both().iter().all(|matrix| matches!(matrix.any_format(), Q4_K | Q5_K | Q6_K)),
        false => operand.table_bytes() == 0,
    }
}

impl<M> Builder<'_, M> {
    /// None where the kernel cannot take the matmul, or another is the faster.
    pub fn plan_grouped(&self, matmul: &Matmul) -> Option<Plan> {
        let tokens = matmul.routing?.group_tokens;
        let columns = matmul.operands[0].first.columns();
        let suits = |operand: &Operand| operand.first.columns() == columns && is_memory_bound(operand);
        let has_few_tokens = (2..=MAX_STEP_TOKENS).contains(&self.rows) && tokens <= MAX_MATVEC_TOKENS;
        if !self.card.hopper || self.role().is_some() || !has_few_tokens || !matmul.operands.iter().all(suits) {
            return None;
        }
        let k_warps = columns / WARP_COLUMNS;
        // Those of two jobs.
        let sums_bytes = 2 * k_warps * tokens * PAIR_ROWS * size_of::<f32>();
        let ring_bytes = |resident: usize| {
            let share = (self.card.shared_bytes + RESERVED_SHARED_BYTES) / resident;
            share.saturating_sub(RESERVED_SHARED_BYTES + OTHER_SHARED_BYTES + sums_bytes)
        };
        let stages = |operand: &Operand, resident: usize| (ring_bytes(resident) / job_bytes(operand)).min(MAX_STAGES);
        let fits = |&resident: &usize| {
            let least = |operand: &Operand| if operand.routed { MIN_ROUTED_STAGES } else { 1 };
            matmul.operands.iter().all(|operand| stages(operand, resident) >= least(operand))
        };
        let resident = (1..=MAX_WARPS / k_warps).rev().find(fits)?;

        let kind = |operand: &Operand| operand.kind(&[matmul.pairs(operand), stages(operand, resident)]);
        let job_cost = |operand: &Operand| if operand.routed { ROUTED_JOB_COST } else { SHARED_JOB_COST };
        // A block takes its whole share of the memory, so that no multiprocessor gets more blocks than another.
        let launch = Launch::new("grouped_matmul", [resident * self.card.multiprocessors, 1], 32 * k_warps)
            .resident(resident)
            .shared(ring_bytes(resident))
            .constants([("TOKENS", tokens), ("K_WARPS", k_warps), ("MAX_STAGES", MAX_STAGES)])
            .array("job_cost", matmul.operands.iter().map(job_cost));
        Some(Plan { launch, parts: 1, kinds: matmul.operands.iter().map(kind).collect() })
    }
}
