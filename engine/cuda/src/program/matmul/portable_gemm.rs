//! Launches of kernels/portable_gemm.cu.

use super::jobs::{JOB_PAIRS, MIN_JOB_TOKENS};
use super::{Matmul, Plan, ROUND_COLUMNS};
use crate::launch::Launch;
use crate::program::builder::Builder;

const STAGES: usize = 2;
/// In smaller groups, experts are faster with kernels/matmul.cu.
const MIN_GROUP_TOKENS: usize = 16;
/// A block takes about as long to start as a round takes, so it makes passes until it has had this many rounds, provided
/// that the launch keeps `MIN_WAVES` of blocks.
const BLOCK_ROUNDS: usize = 16;
const MIN_WAVES: usize = 4;
/// With fewer waves of large blocks, the last would leave much of the card idle.
const MIN_LARGE_WAVES: usize = 2;

#[derive(Clone, Copy)]
struct Block {
    tokens: usize,
    /// Each has one pair of tiles in a pass.
    warps: usize,
    /// The most for a thread.
    registers: usize,
}

impl Block {
    /// Three of them share a multiprocessor.
    const SMALL: Self = Self { tokens: 64, warps: 4, registers: 168 };

    /// Two share a multiprocessor if they have few tokens. Otherwise one leaves room for a block that copies experts in
    /// the background.
    fn large(tokens: usize) -> Self {
        Self { tokens, warps: JOB_PAIRS, registers: if tokens < MIN_JOB_TOKENS { 128 } else { 224 } }
    }
}

impl<M> Builder<'_, M> {
    /// None where another kernel is the faster.
    pub fn plan_portable_gemm(&mut self, matmul: &Matmul) -> Option<Plan> {
        if self.card.hopper || !self.has_tokens_for_gemm() {
            return None;
        }
        let (tokens, parts) = self.divide_jobs(matmul);
        if tokens < MIN_GROUP_TOKENS {
            return None;
        }
        let first_blocks = |block: Block, passes: usize| {
            matmul.first_blocks(|_| passes * block.warps, self.rows.div_ceil(block.tokens) * parts)
        };
        let blocks = |block, passes| first_blocks(block, passes)[matmul.operands.len()];
        let waves = |block, passes| blocks(block, passes) / self.card.multiprocessors;
        let large = Block::large(tokens);
        let is_short = matmul.routing.is_none() && parts == 1 && waves(large, 1) < MIN_LARGE_WAVES;
        let block = if is_short { Block::SMALL } else { large };
        let rounds = (matmul.input.stride / ROUND_COLUMNS).div_ceil(parts);
        let most_passes = BLOCK_ROUNDS.div_ceil(rounds);
        let passes = (2..=most_passes).rev().find(|&passes| waves(block, passes) >= MIN_WAVES).unwrap_or(1);

        let table_bytes = matmul.operands.iter().map(|operand| operand.table_bytes()).max()?;
        let launch = Launch::new("portable_gemm", [blocks(block, passes), 1], 32 * block.warps)
            .shared(table_bytes + STAGES * block.tokens * ROUND_COLUMNS * size_of::<u16>())
            .constants([("TOKENS", block.tokens), ("REGISTERS", block.registers)])
            .array("first_block", first_blocks(block, passes))
            .argument("token_groups", self.rows.div_ceil(block.tokens))
            .argument("passes", passes);
        Some(Plan {
            launch,
            parts,
            kinds: matmul.operands.iter().map(|operand| operand.kind(&[operand.rounds()])).collect(),
        })
    }
}
