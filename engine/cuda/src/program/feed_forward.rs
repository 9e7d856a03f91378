//! The feed-forward: routing, then one launch for all gate and up matrices, and one for all down matrices.

use pronghorn_model::{Experts, Mlp};

use super::Writer;
use super::product::{Ahead, Finish, Operand, Product, Routing};
use super::residual::{PROJECTIONS, RESULTS};
use super::shape::block_tokens;
use crate::launch::{Argument, Launch, Region};
use crate::layout::{Order, padded};

const HIDDEN: Region = Region::Scratch("hidden");

impl Writer<'_> {
    pub(super) fn write_experts(&mut self, block: &Experts, input: Argument) {
        let shared = block.shared.as_ref();
        let matrices: Vec<_> = [&block.router].into_iter().chain(shared.map(|shared| &shared.gate)).collect();
        let logits = self.project("router", Product::of(&matrices, input).cut(), PROJECTIONS);

        let (rows, experts, used) = (self.rows(), block.router.rows(), block.used);
        // Half again the average leaves few experts with a second group, which reads their weights twice.
        let likely = (3 * rows * used).div_ceil(2 * experts).max(rows.min(8));
        let group_tokens = if self.is_wide() && likely > 64 { 128 } else { block_tokens(likely) };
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
        };
        let alone = rows == 1 || rows <= 32 && rows * experts * logits.parts <= 8192;
        let tokens = if alone {
            rows
        } else if rows > self.card.multiprocessors {
            4
        } else {
            1
        };
        let threads = if rows > self.card.multiprocessors {
            128
        } else {
            (tokens * (experts + fan - used)).next_multiple_of(32).min(1024)
        };
        let launch = Launch::new("route", [rows.div_ceil(tokens), 1], threads.max(32 * tokens))
            .constants([("TOKENS", tokens), ("ALONE", alone.into())])
            .constants([("EXPERTS", experts), ("USED", used), ("SHARED", fan - used), ("GROUP_TOKENS", group_tokens)])
            .constants([("PARTS", logits.parts), ("STRIDE", logits.stride), ("GATE_COLUMN", logits.columns[1])])
            .argument("logits", logits.values)
            .argument("counters", routing.counters)
            .argument("groups", routing.groups)
            .argument("members", routing.members)
            .argument("member_stride", member_stride)
            .argument("weights", self.per_row("expert weights", 4 * fan));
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
        let hidden = padded(mlps.iter().map(|mlp| mlp.gate.rows()).max().unwrap_or(0));
        let ahead = routing.and(mlps.last()).map(|Mlp { down, .. }| Ahead {
            what: "EXPERT",
            start: self.layout.tiles(down, Order::Natural),
            size: Order::Natural.packed_bytes(down.format(), down.rows(), down.columns()),
        });
        let widening = operands(|mlp| Operand { second: Some(&mlp.up), ..Operand::plain(&mlp.gate) });
        let widening =
            Product { routing, ahead, ..Product::new(Finish::SwiGlu, widening, input, padded(self.model.width)) };
        self.multiply("gate and up", widening, HIDDEN, hidden);

        let narrowing = Product::new(Finish::Down, operands(|mlp| Operand::plain(&mlp.down)), HIDDEN.into(), hidden);
        let narrowing = Product { routing, may_cut: routing.is_none(), ..narrowing };
        self.program.pending_parts = self.multiply("down", narrowing, RESULTS, self.model.width);
        self.weighted = routing.is_some();
    }
}
