//! Launches of kernels/matvec.cu.
//!
//! A launch takes microseconds, so it is fastest when all its blocks are resident at once and each warp has few rounds.
//! As for the other kernels, the choice depends only on the sizes and the card.

use super::{Absorbed, Epilogue, Matmul, Operand, PAIR_ROWS, Plan, ROUND_COLUMNS};
use crate::formats::Tiling;
use crate::launch::Launch;
use crate::program::builder::{Builder, Role};

/// The columns of an `mma`.
pub const MAX_MATVEC_TOKENS: usize = 8;
const MAX_K_WARPS: usize = 8;
const MAX_ROW_WARPS: usize = 4;
/// A block takes more than one pair of tiles if that leaves it with at most this many warps.
const MAX_WARPS_FOR_SEVERAL_PAIRS: usize = 6;
/// A launch that would need more rounds to be resident at once runs in waves instead, with about `STREAMING_ROUNDS`.
const MAX_ROUNDS: usize = 5;
const STREAMING_ROUNDS: usize = 4;
/// A matrix too small to give every multiprocessor a block is cut into this many parts, if each keeps so many warps.
const SMALL_MATRIX_PARTS: usize = 4;
const SMALL_MATRIX_K_WARPS: usize = 4;
const MAX_LARGE_BLOCK_TOKENS: usize = 4;
/// With this many pairs for each multiprocessor, as in the output head, kernels/matmul.cu is as fast or faster.
const PLENTY_OF_PAIRS: usize = 32;
/// At least this many blocks must fit a multiprocessor's shared memory.
const MIN_RESIDENT_BLOCKS: usize = 3;

/// The registers of a multiprocessor for each lane, and those that a thread needs beside its weights.
const LANE_REGISTERS: usize = 2048;
const OTHER_REGISTERS: usize = 44;
/// The warps on a multiprocessor, from the most that gains anything down.
const RESIDENT_WARPS: [usize; 3] = [24, 16, 8];

/// The constants of the same names in the kernel.
#[derive(Clone, Copy)]
struct Shape {
    k_warps: usize,
    parts: usize,
    depth: usize,
}

impl Shape {
    fn row_warps(self) -> usize {
        (MAX_WARPS_FOR_SEVERAL_PAIRS / self.k_warps).clamp(1, MAX_ROW_WARPS)
    }

    fn warps(self) -> usize {
        self.row_warps() * self.k_warps
    }

    fn first_blocks(self, matmul: &Matmul) -> Vec<usize> {
        matmul.first_blocks(|_| self.row_warps(), self.parts)
    }
}

/// The registers that a thread's weights of one round take: four runs, and their heads.
fn round_registers(operand: &Operand) -> usize {
    let [a, b] = operand.both().map(|matrix| Tiling::of(matrix.any_format()));
    [a, b].iter().map(|tiling| 2 * (tiling.body.div_ceil(4) + tiling.head.div_ceil(4))).sum()
}

fn resident_warps(operand: &Operand, depth: usize) -> usize {
    let registers = OTHER_REGISTERS + depth * round_registers(operand);
    RESIDENT_WARPS.into_iter().find(|warps| warps * registers <= LANE_REGISTERS).unwrap_or(1)
}

impl Matmul<'_> {
    fn computes_input(&self) -> bool {
        matches!(self.absorbs, Some(Absorbed::LowRank(_) | Absorbed::Norm(_)))
    }

    fn computes_norm(&self) -> bool {
        matches!(self.absorbs, Some(Absorbed::Norm(_)))
    }

    /// Of a step's `rows` tokens, those that one block takes: see kernels/add_norm.cuh.
    fn matvec_tokens(&self, rows: usize) -> usize {
        if self.computes_norm() { 1 } else { rows }
    }

    /// The operand with the most weights to read.
    fn main_operand(&self) -> &Operand<'_> {
        let largest = self.operands.iter().max_by_key(|operand| (operand.routed, self.pairs(operand)));
        largest.expect("a matmul has a matrix")
    }
}

impl<M> Builder<'_, M> {
    fn prefers_matvec(&self, matmul: &Matmul) -> bool {
        let is_plenty = matmul.pairs(matmul.main_operand()) >= PLENTY_OF_PAIRS * self.card.multiprocessors;
        let suits_several_tokens = match self.card.hopper {
            // Bulk copies stream the other matrices as fast. A mixer's kernels can start beside this one's small blocks.
            true => matmul.most_parts > 1 || matmul.epilogue == Epilogue::Store,
            false => matmul.routing.is_none(),
        };
        self.rows <= MAX_MATVEC_TOKENS && !is_plenty && (self.rows == 1 || suits_several_tokens)
    }

    fn fastest_matvec(&self, matmul: &Matmul, fixed_parts: Option<usize>) -> Shape {
        let (main, multiprocessors) = (matmul.main_operand(), self.card.multiprocessors);
        let tokens = matmul.matvec_tokens(self.rows);
        // Each further block of a router that computes the norm would do that again.
        let is_small = matmul.pairs(main) * SMALL_MATRIX_PARTS <= multiprocessors && !matmul.computes_norm();
        // Fewer parts are quicker to add up, and an early start hides how long a large block takes to load.
        let has_large_blocks = is_small && tokens <= MAX_LARGE_BLOCK_TOKENS && self.card.hopper;
        let most_k_warps = if has_large_blocks { 2 * MAX_K_WARPS } else { MAX_K_WARPS };
        let with_rounds = |rounds: usize, depth: usize| {
            let shares = main.rounds().div_ceil(rounds);
            let least_parts = if is_small { SMALL_MATRIX_PARTS.min(shares / SMALL_MATRIX_K_WARPS) } else { 1 };
            let parts = fixed_parts.unwrap_or(shares.div_ceil(most_k_warps).max(least_parts).min(matmul.most_parts));
            Shape { k_warps: shares.div_ceil(parts), parts, depth }
        };
        // With the early start, a shared expert's blocks load their weights during routing, and soon make room.
        let has_early_blocks = self.card.hopper && tokens == 1 && main.routed && matmul.operands.len() > 1;
        let is_one_wave = |shape: &Shape| {
            let resident = resident_warps(main, shape.depth) / shape.warps() * multiprocessors;
            let first_blocks = shape.first_blocks(matmul);
            let blocks = first_blocks[matmul.operands.len()] - first_blocks[usize::from(has_early_blocks)];
            shape.k_warps <= most_k_warps && blocks <= resident
        };
        if tokens == 1 && main.rounds() <= MAX_K_WARPS {
            // Half the warps leave more of the experts' down matmul room to start beside the one before it.
            let is_halved = matmul.routing.is_some() && matmul.epilogue == Epilogue::Down && main.rounds() % 2 == 0;
            return if is_halved { with_rounds(2, 2) } else { with_rounds(1, 1) };
        }
        let rounds_and_depths = [(1, 1), (2, 2), (2, 1)].into_iter().chain((3..=MAX_ROUNDS).map(|rounds| (rounds, 2)));
        let mut shapes = rounds_and_depths.map(|(rounds, depth)| with_rounds(rounds, depth));
        shapes.find(is_one_wave).unwrap_or_else(|| {
            let shares = (main.rounds() / STREAMING_ROUNDS).max(1);
            let parts = fixed_parts.unwrap_or(shares.div_ceil(MAX_K_WARPS).min(matmul.most_parts));
            Shape { k_warps: shares.div_ceil(parts).min(MAX_K_WARPS), parts, depth: 2 }
        })
    }

    /// None where kernels/matmul.cu is the faster. Only this kernel can compute its own input.
    pub fn plan_matvec(&mut self, matmul: &Matmul) -> Option<Plan> {
        if !matmul.computes_input() && !self.prefers_matvec(matmul) {
            return None;
        }
        let is_fixed = self.role() == Some(Role::Decode);
        let order = is_fixed.then(|| self.shapes.decode_order(matmul, self.card));
        let shape = self.fastest_matvec(matmul, order.map(|order| order.parts));
        // As `Share` in the kernel.
        let rounds = |operand: &Operand| {
            let has_heads = operand.both().iter().any(|matrix| Tiling::of(matrix.any_format()).head > 0);
            let unit = if is_fixed && has_heads { 2 } else { 1 };
            ((operand.rounds() / unit).div_ceil(shape.parts) * unit).div_ceil(shape.k_warps)
        };
        let rows = matmul.matvec_tokens(self.rows);
        let tokens = rows.next_power_of_two();
        let shared_bytes = |operand: &Operand| {
            let warp_rounds = shape.warps() * rounds(operand);
            let input_rounds = if matmul.computes_input() { operand.rounds() } else { warp_rounds };
            let sums = if is_fixed { warp_rounds * tokens * PAIR_ROWS } else { 0 };
            operand.table_bytes() + input_rounds * tokens * ROUND_COLUMNS * size_of::<u16>() + sums * size_of::<f32>()
        };
        let shared_bytes = matmul.operands.iter().map(shared_bytes).max()?;
        if !matmul.computes_input() && MIN_RESIDENT_BLOCKS * shared_bytes > self.card.shared_bytes {
            return None;
        }

        let first_blocks = shape.first_blocks(matmul);
        let blocks = [first_blocks[matmul.operands.len()], self.rows / rows];
        let main = matmul.main_operand();
        let resident_warps = match blocks[0] * blocks[1] <= self.card.multiprocessors {
            true => shape.warps(),
            false => resident_warps(main, shape.depth.min(rounds(main))),
        };
        // An operand of a wider format than the main one may have registers for only one round.
        let kind = |operand: &Operand| {
            let room = (LANE_REGISTERS / resident_warps - OTHER_REGISTERS) / round_registers(operand);
            operand.kind(&[rounds(operand), shape.depth.min(rounds(operand)).min(room).max(1)])
        };
        let launch = Launch::new("matvec", blocks, 32 * shape.warps())
            .resident((resident_warps / shape.warps()).max(1))
            .shared(shared_bytes)
            .constants([("TOKENS", tokens), ("K_WARPS", shape.k_warps)])
            .constants([("COMPUTES_INPUT", matmul.computes_input().into()), ("IN_FIXED_ORDER", is_fixed.into())])
            .constants([("ORDER_K_WARPS", order.map_or(1, |order| order.k_warps))])
            .argument("rows", rows)
            .array("first_block", first_blocks);
        // With Hopper's early start the memory is idle only during routing, and other prefetches get in the way.
        let prefetch = matmul.prefetch.filter(|_| !self.card.hopper || matmul.routing.is_some());
        let launch = self.with_prefetches(launch, matmul, prefetch);
        Some(Plan { launch, parts: shape.parts, kinds: matmul.operands.iter().map(kind).collect() })
    }
}
