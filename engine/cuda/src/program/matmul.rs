//! Launches of kernels/matmul.cu.

use super::product::{Ahead, Plan, Product};
use super::shape::{MOST_STAGES, Problem, most_warps};
use super::{Purpose, Writer};
use crate::formats::as_packed;
use crate::launch::Launch;

impl Writer<'_> {
    pub(super) fn matmul(&mut self, product: &Product) -> Plan {
        let problem = Problem::new(product, self.rows());
        let shape = *self.shapes.entry(problem.clone()).or_insert_with(|| problem.solve(self.card));
        let (token_groups, warps) = (self.rows().div_ceil(shape.tokens), shape.row_warps * shape.k_warps);

        let (mut kinds, mut first_blocks) = (Vec::new(), vec![0]);
        for (operand, work) in product.operands.iter().zip(&problem.works) {
            let [a, b] = operand.both().map(|matrix| as_packed(matrix.format()));
            kinds.push(format!(
                "Kind<{a}, {b}, {}, {}, {}>",
                operand.routed,
                shape.stages(work),
                shape.prefetches(work)
            ));
            let routing = product.routing.filter(|_| operand.routed);
            let groups = routing.map_or(token_groups * shape.parts, |routing| routing.most_groups);
            first_blocks
                .push(first_blocks[kinds.len() - 1] + groups * product.pairs(operand).div_ceil(shape.row_warps));
        }
        let launch = Launch::new("matmul", [first_blocks[kinds.len()], 1], 32 * warps)
            .resident(most_warps(shape.tokens) / warps)
            .shared(shape.shared_bytes(&problem.works))
            .constants([("TOKENS", shape.tokens), ("ROW_WARPS", shape.row_warps), ("K_WARPS", shape.k_warps)])
            .constants([
                ("MOST_STAGES", MOST_STAGES),
                ("ONCE", (self.rows() <= shape.tokens || shape.tokens <= 16).into()),
            ])
            .array("first_block", first_blocks)
            .argument("token_groups", token_groups);
        let launch = match product.ahead.filter(|_| self.card.hopper && self.program.purpose == Purpose::Decode) {
            Some(Ahead { what, start, size }) => {
                (launch.define("AHEAD", what)).argument("ahead", start).argument("ahead_size", size)
            }
            None => launch.define("AHEAD", "NOTHING"),
        };
        Plan { launch, parts: shape.parts, kinds }
    }
}
