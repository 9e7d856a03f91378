//! Launches of kernels/matmul.cu.

use super::shape::{MAX_STAGES, Problem, Shape, max_warps};
use super::sum_order::SumOrder;
use super::{Matmul, Plan};
use crate::launch::Launch;
use crate::program::builder::{Builder, Role};

impl<M> Builder<'_, M> {
    fn choose_shape(&mut self, matmul: &Matmul) -> (Problem, Shape) {
        match self.role() {
            None => self.shapes.fastest(matmul, self.rows, self.card),
            Some(Role::Prompt) => self.shapes.in_order(matmul, self.rows, SumOrder::PLAIN, self.card),
            Some(Role::Decode) => {
                let order = self.shapes.decode_order(matmul, self.card);
                self.shapes.in_order(matmul, self.rows, order, self.card)
            }
        }
    }

    pub fn plan_mma(&mut self, matmul: &Matmul) -> Plan {
        let (problem, shape) = self.choose_shape(matmul);
        let (token_groups, warps) = (self.rows.div_ceil(shape.tokens), shape.row_warps * shape.k_warps);

        let first_blocks =
            matmul.first_blocks(|index| shape.of(&problem.works[index]).row_warps, token_groups * shape.parts);
        let mut kinds = Vec::new();
        for (operand, work) in matmul.operands.iter().zip(&problem.works) {
            let spread = shape.spread_of(work);
            let shape = shape.of(work);
            kinds.push(operand.kind(&[spread, shape.stages(work), shape.prefetches(work).into()]));
        }
        let launch = Launch::new("matmul", [first_blocks[kinds.len()], 1], 32 * warps)
            .resident(max_warps(shape.tokens) / warps)
            .shared(shape.shared_bytes(&problem.works))
            .constants([("TOKENS", shape.tokens), ("MAIN_K_WARPS", shape.k_warps), ("MAX_STAGES", MAX_STAGES)])
            .constants([("ONCE", (self.rows <= shape.tokens || shape.tokens <= 16).into())])
            // `accumulate_by_run` rounds differently, and the rest of the batch decides whether a token gets it.
            .constants([("MAY_GO_BY_RUN", (shape.tokens <= 8 && self.role().is_none()).into())])
            .constants([("IN_FIXED_ORDER", (self.role() == Some(Role::Decode)).into())])
            .array("first_block", first_blocks)
            .argument("token_groups", token_groups);
        let launch = self.with_prefetches(launch, matmul, matmul.prefetch);
        Plan { launch, parts: shape.parts, kinds }
    }
}
