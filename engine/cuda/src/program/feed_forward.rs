//! The feed-forward: routing, then one launch for all gate and up matrices, and one for all down matrices.

use pronghorn_model::{Experts, Mlp};

use super::Writer;
use super::matmul::{Finish, Operand, Product, Routing};
use super::residual::{PROJECTIONS, RESULTS};
use super::shape::block_tokens;
use crate::launch::{Argument, Launch, Region};

const HIDDEN: Region = Region::Scratch("hidden");

impl Writer<'_> {
    pub(super) fn write_experts(&mut self, block: &Experts, input: Argument) {
        let shared = block.shared.as_ref();
        let matrices: Vec<_> = [&block.router].into_iter().chain(shared.map(|shared| &shared.gate)).collect();
        let logits = self.project("router", &matrices, input, PROJECTIONS, true);

        let (rows, experts, used) = (self.rows(), block.router.rows(), block.used);
        // Half again the average leaves few experts with a second group, which reads their weights twice.
        let group_tokens = block_tokens((3 * rows * used).div_ceil(2 * experts).max(rows.min(8)));
        let most_groups = (rows * used).min(experts + if rows > group_tokens { rows * used / group_tokens } else { 0 });
        let (fan, member_stride) = (used + usize::from(shared.is_some()), rows.next_multiple_of(group_tokens));
        let routing = Routing {
            experts,
            used,
            fan,
            group_tokens,
            most_groups,
            member_stride,
            counters: self.counters(1 + experts),
            groups: self.layout.scratch("groups", 8 * most_groups),
            members: self.layout.scratch("members", 4 * experts * member_stride),
            weights: self.per_row("expert weights", 4 * fan),
        };
        let threads = if rows > self.card.multiprocessors { 128 } else { (experts + 1).next_multiple_of(32).min(1024) };
        let launch = Launch::new("route", [rows, 1], threads)
            .constants([("EXPERTS", experts), ("USED", used), ("SHARED", fan - used), ("GROUP_TOKENS", group_tokens)])
            .constants([("PARTS", logits.parts), ("STRIDE", logits.stride), ("GATE_COLUMN", logits.columns[1])])
            .argument("logits", logits.values)
            .argument("counters", routing.counters)
            .argument("groups", routing.groups)
            .argument("members", routing.members)
            .argument("member_stride", member_stride)
            .argument("weights", routing.weights);
        self.push(launch);

        let mlps: Vec<_> = shared.map(|shared| &shared.mlp).into_iter().chain([&block.routed]).collect();
        self.write_mlps(&mlps, Some(routing), input);
    }

    /// If there is a routing, it applies to the last MLP.
    pub(super) fn write_mlps(&mut self, mlps: &[&Mlp], routing: Option<Routing>, input: Argument) {
        let operands = |matrices: fn(&Mlp) -> Operand| {
            let routed = |index| routing.is_some() && index + 1 == mlps.len();
            mlps.iter().enumerate().map(|(index, mlp)| Operand { routed: routed(index), ..matrices(mlp) }).collect()
        };
        let (width, hidden) = (self.model.width, mlps.iter().map(|mlp| mlp.gate.rows()).max().unwrap_or(0));
        let widening = operands(|mlp| Operand { second: Some(&mlp.up), ..Operand::plain(&mlp.gate) });
        self.multiply(
            "gate and up",
            Product { routing, ..Product::new(Finish::SwiGlu, widening, input, width) },
            HIDDEN,
            hidden,
        );

        let narrowing = Product {
            routing,
            factors: routing.map_or(Argument::NULL, |routing| routing.weights),
            may_cut: routing.is_none(),
            ..Product::new(Finish::Down, operands(|mlp| Operand::plain(&mlp.down)), HIDDEN.into(), hidden)
        };
        self.program.pending_parts = self.multiply("down", narrowing, RESULTS, width);
    }
}
