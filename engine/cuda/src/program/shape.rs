//! How a product is divided among blocks and warps.

use super::matmul::{Operand, Product};
use crate::Card;
use crate::formats::{Tiling, as_packed};

/// The constants of the same names in kernels/matmul.cu.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub tokens: usize,
    pub row_warps: usize,
    pub k_warps: usize,
    pub parts: usize,
    /// The shared memory that a block's stages should keep within.
    budget: usize,
}

/// The rows of activations that a block takes, if there are `rows` for each matrix.
pub fn block_tokens(rows: usize) -> usize {
    if rows <= 2 { 2 } else { rows.next_power_of_two().clamp(8, 64) }
}

impl Operand<'_> {
    fn tilings(&self) -> [Tiling; 2] {
        self.both().map(|matrix| Tiling::of(matrix.format()))
    }

    /// What a warp takes in one round.
    fn round_columns(&self) -> usize {
        self.tilings().map(Tiling::unit_columns).into_iter().max().unwrap_or(128)
    }

    fn units(&self) -> usize {
        self.first.columns().div_ceil(self.round_columns())
    }

    fn table_bytes(&self) -> usize {
        let ([a, b], [first, second]) = (self.both().map(|matrix| as_packed(matrix.format())), self.tilings());
        first.table + if a == b { 0 } else { second.table }
    }
}

impl Shape {
    pub fn choose(product: &Product, rows: usize, card: &Card) -> Self {
        let tokens = product.routing.map_or(block_tokens(rows), |routing| routing.group_tokens);
        let warps_of = |operand: &Operand| match product.routing.filter(|_| operand.routed) {
            Some(routing) => {
                let groups = (routing.share_used(rows) * routing.experts as f64) as usize;
                operand.pairs() * groups.max(rows * routing.used / tokens)
            }
            None => operand.pairs() * rows.div_ceil(tokens),
        };
        let warps: usize = product.operands.iter().map(warps_of).sum();
        let main = product.operands.iter().max_by_key(|operand| warps_of(operand)).unwrap_or(&product.operands[0]);

        // Columns are shared out only as far as is needed to keep every multiprocessor supplied with warps.
        let (wanted, most_k_warps, fewest_row_warps) = match tokens {
            ..=8 => (12, 10, 1),
            16 => (8, 4, 2),
            32 => (8, 4, 2),
            _ => (4, 2, 8),
        };
        let sharers = (wanted * card.multiprocessors).div_ceil(warps).min(main.units());
        let blocks = warps.div_ceil(fewest_row_warps);
        let parts =
            if product.may_cut { (card.multiprocessors / blocks).clamp(1, sharers.div_ceil(2)).min(16) } else { 1 };
        let units = main.units().div_ceil(parts);
        let limit = card.shared_bytes - 1024;
        let shapes = (1..=sharers.div_ceil(parts).min(most_k_warps)).rev().map(|most| {
            let k_warps = units.div_ceil(units.div_ceil(most));
            let row_warps = (4 / k_warps).max(fewest_row_warps);
            // A grid that is all resident at once may use whatever memory that leaves it.
            let resident = (warps.div_ceil(row_warps) * parts).div_ceil(card.multiprocessors).clamp(2, 4);
            let mut shape = Self { tokens, row_warps, k_warps, parts, budget: card.shared_bytes / resident - 1024 };
            shape.budget =
                shape.budget.max(main.table_bytes() + shape.rounds(main).min(2) * shape.stage_bytes(main)).min(limit);
            shape
        });
        let fits = |shape: &Self| shape.shared_bytes(&product.operands) <= limit && shape.stages(main) > 1;
        let smallest = Self { tokens, row_warps: 2, k_warps: 1, parts, budget: limit };
        shapes.into_iter().find(fits).unwrap_or(smallest)
    }

    fn rounds(&self, operand: &Operand) -> usize {
        operand.units().div_ceil(self.parts).div_ceil(self.k_warps)
    }

    fn stage_bytes(&self, operand: &Operand) -> usize {
        let columns = operand.round_columns();
        let weights: usize = operand.tilings().iter().map(|tiling| tiling.tile_bytes(columns)).sum();
        self.row_warps * self.k_warps * weights + self.tokens * (2 * self.k_warps * columns + 64)
    }

    /// One more than the rounds means that all are loaded at the start, and the last stage is never used.
    pub fn stages(&self, operand: &Operand) -> usize {
        let room = (self.budget.saturating_sub(operand.table_bytes()) / self.stage_bytes(operand)).max(1);
        if self.rounds(operand) <= room.min(6) { self.rounds(operand) + 1 } else { room.min(6) }
    }

    pub fn shared_bytes(&self, operands: &[Operand]) -> usize {
        let stages = |operand| self.stages(operand).min(self.rounds(operand)) * self.stage_bytes(operand);
        let sums = if self.k_warps > 1 { 1024 * self.tokens.div_ceil(8) * self.row_warps * self.k_warps } else { 0 };
        operands.iter().map(|operand| operand.table_bytes() + stages(operand)).fold(sums, usize::max)
    }
}
