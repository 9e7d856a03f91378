//! Matmuls that give the same bits for a token whatever its company.
//!
//! Only the way in which a row's columns are divided changes the order of its sum. A deterministic backend keeps one such
//! division for each matrix in all its decode programs, and leaves the rest of each shape free. kernels/matvec.cu
//! divides the columns as it likes within each part, and then adds up its sums in that order.

use std::collections::HashMap;

use super::Matmul;
use super::shape::{Problem, Shape, block_tokens};
use crate::Card;

/// The most tokens in a group of an expert's, in decoding. A division that fits this fits every smaller group.
pub const MAX_GROUP_TOKENS: usize = 16;
/// The batch for which a division is chosen. It must not depend on the backend's limits.
const MIDDLING_ROWS: usize = 32;
/// A block may take fewer tokens than usual, down to this, to make room for more columns.
const LEAST_BLOCK_TOKENS: usize = 8;
/// For each multiprocessor.
const MIN_WARPS: usize = 2;
/// Routers are this small, and so are the gated residual's matrices.
const MAX_SMALL_MATRIX_BYTES: usize = 4 << 20;

/// The constants of the same names in kernels/matmul.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SumOrder {
    pub k_warps: usize,
    pub parts: usize,
}

impl SumOrder {
    /// One warp takes all of a row's columns in turn, as prompts have them.
    pub const PLAIN: Self = Self { k_warps: 1, parts: 1 };
}

/// What has been worked out, for all the programs of a blueprint.
#[derive(Default)]
pub struct Shapes {
    fastest: HashMap<Problem, Shape>,
    in_order: HashMap<(Problem, SumOrder), Option<(f64, Shape)>>,
}

impl Shapes {
    pub fn fastest(&mut self, matmul: &Matmul, rows: usize, card: &Card) -> (Problem, Shape) {
        let mut with_tokens = |tokens| {
            let problem = Problem::new(matmul, rows, tokens);
            let shape = self.solve(&problem, card);
            (problem, shape)
        };
        let (problem, shape) = with_tokens(usual_tokens(matmul, rows));
        // The activations of many tokens can leave a small shared memory no room for warps that share out the columns.
        let has_few_warps = problem.launched_warps(&shape) < MIN_WARPS * card.multiprocessors;
        if has_few_warps && shape.k_warps == 1 && shape.tokens > 2 * LEAST_BLOCK_TOKENS && matmul.routing.is_none() {
            return with_tokens(shape.tokens / 2);
        }
        (problem, shape)
    }

    fn solve(&mut self, problem: &Problem, card: &Card) -> Shape {
        *self.fastest.entry(problem.clone()).or_insert_with(|| problem.solve(card))
    }

    pub fn in_order(&mut self, matmul: &Matmul, rows: usize, order: SumOrder, card: &Card) -> (Problem, Shape) {
        let found = self.best_in_order(matmul, rows, usual_tokens(matmul, rows), order, card);
        let (_, problem, shape) = found.expect("an order is chosen only if it fits every size of block");
        (problem, shape)
    }

    /// With its cycles. An expert's groups are made before the matmul, so their size is not free.
    fn best_in_order(
        &mut self,
        matmul: &Matmul,
        rows: usize,
        most_tokens: usize,
        order: SumOrder,
        card: &Card,
    ) -> Option<(f64, Problem, Shape)> {
        let is_free = |tokens: &usize| matmul.routing.is_none() && *tokens >= LEAST_BLOCK_TOKENS;
        let sizes = std::iter::successors(Some(most_tokens), |tokens| Some(tokens / 2).filter(is_free));
        let solved = sizes.filter_map(|tokens| {
            let problem = Problem::new(matmul, rows, tokens);
            let entry = self.in_order.entry((problem.clone(), order));
            let (cycles, shape) = (*entry.or_insert_with(|| problem.solve_in_order(order, card)))?;
            Some((cycles, problem, shape))
        });
        solved.min_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// The order for all decode programs: the fastest for a middling batch, if the largest has room for it too. Experts
    /// have the only order that kernels/grouped_matmul.cu knows.
    pub fn decode_order(&mut self, matmul: &Matmul, card: &Card) -> SumOrder {
        if matmul.routing.is_some() {
            return SumOrder::PLAIN;
        }
        let problem = Problem::new(matmul, MIDDLING_ROWS, block_tokens(MIDDLING_ROWS));
        let Shape { k_warps, parts, .. } = self.solve(&problem, card);
        let order = SumOrder { k_warps, parts };
        let fits = self.best_in_order(matmul, MIDDLING_ROWS, LEAST_BLOCK_TOKENS, order, card).is_some();
        if fits { order } else { SumOrder::PLAIN }
    }
}

/// The rows of activations that a block takes. Blocks of 64 leave a multiprocessor few warps, so they measure fastest
/// only for more rows than that, and a small matrix needs still more blocks to cover the GPU.
fn usual_tokens(matmul: &Matmul, rows: usize) -> usize {
    let is_small = matmul.traffic().fixed <= MAX_SMALL_MATRIX_BYTES;
    let most = match rows {
        ..=32 if is_small => 16,
        65.. if !is_small => 64,
        _ => 32,
    };
    matmul.routing.map_or(block_tokens(rows).min(most), |routing| routing.group_tokens)
}
