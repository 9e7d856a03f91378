//! The feed-forward: routing, then one launch for all gate and up matrices, and one for all down matrices. Where
//! kernels/grouped_matmul.cu takes the experts, one launch does the work of both.

use pronghorn_model::{Entry, Experts, Mixer, Mlp};

use super::ProgramKind;
use super::builder::{Builder, Role};
use super::experts::CachedExperts;
use super::matmul::{
    Absorbed, Activations, CODEBOOK_GROUP_TOKENS, Epilogue, MAX_GROUP_TOKENS, MIN_JOB_TOKENS, Matmul, Operand,
    Prefetch, Routing, block_tokens,
};
use super::route::route;
use crate::formats::Tiling;
use crate::layout::{Order, padded};
use crate::scratch;

/// In steps of up to this many tokens, other kernels than `route` may do the routing, and they leave no token out. The
/// size of a group affects how its sums round, so `route` must then do the same.
const MAX_ROWS_ROUTING_ALL: usize = 32;
/// One warp adds up all the parts of a token's logits.
const MAX_ROUTER_PARTS: usize = 4;
/// Up to an average of 48 tokens for each expert, jobs of 64 measure faster.
const MIN_TOKENS_FOR_WIDE_JOBS: usize = 73;

/// Of the gate and up matmul, and of the down matmul.
fn mlp_operands<'a>(mlps: &[&'a Mlp], last_is_routed: bool) -> [Vec<Operand<'a>>; 2] {
    let operands = |matrices: fn(&Mlp) -> Operand| {
        let routed = |index| last_is_routed && index + 1 == mlps.len();
        mlps.iter().enumerate().map(|(index, mlp)| Operand { routed: routed(index), ..matrices(mlp) }).collect()
    };
    let gate_and_up = operands(|mlp| Operand { second: Some(&mlp.up), ..Operand::plain(&mlp.gate) });
    [gate_and_up, operands(|mlp| Operand::plain(&mlp.down))]
}

impl Builder<'_> {
    pub fn add_experts(&mut self, layer: usize, entry: &Entry, block: &Experts) {
        let shared = block.shared.as_ref();
        let matrices: Vec<_> = [&block.router].into_iter().chain(shared.map(|shared| &shared.gate)).collect();
        let (input, norm) = match entry {
            Entry::Norm(weights) if self.can_absorb_norm(&matrices) => {
                let (input, norm) = self.defer_norm(weights);
                (input, Some(norm))
            }
            _ => (self.block_input(entry), None),
        };
        let absorbs = norm.as_ref().map(Absorbed::Norm);
        let router = Matmul { most_parts: MAX_ROUTER_PARTS, absorbs, ..Matmul::of(&matrices, input) };
        let logits = self.project("router", router, scratch::PROJECTIONS);
        let mut routing = self.routing(layer, block);
        let weights = self.per_row(scratch::EXPERT_WEIGHTS, routing.experts_per_token);
        let route = route(self.rows, self.card, &routing, &logits, weights);
        let mlps: Vec<_> = shared.map(|shared| &shared.mlp).into_iter().chain([&block.routed]).collect();
        let operands = mlp_operands(&mlps, true).concat();
        let is_grouped = self.takes_whole_experts(&operands, &routing);
        if is_grouped {
            // That kernel reads nothing early but weights, which it can then prefetch for longer.
            self.release_at_once();
        }
        let matmuls_can_route = self.rows == 1 || self.can_group_tokens(&operands, &routing);
        let mut absorbs = None;
        if self.layout.expert_cache.layers.contains_key(&layer) {
            routing.cached = Some(self.fetch_experts(layer, &routing, route));
        } else if matmuls_can_route {
            absorbs = Some(Absorbed::Route(&route));
        } else {
            self.push(route.clone());
        }
        if is_grouped {
            let matmul = Matmul { routing: Some(routing), absorbs, ..Matmul::new(Epilogue::Down, operands, input) };
            self.end_block("experts", matmul);
        } else {
            let prefetch = match self.prefetches_next_layer() {
                true => self.next_layer_prefetch(layer).filter(|_| routing.cached.is_none()),
                false => self.down_prefetch(&routing, &block.routed),
            };
            self.add_mlps(&mlps, Some(routing), absorbs, prefetch, input);
        }
        self.expert_layer_ends.push(self.launch_count());
    }

    fn routing(&mut self, layer: usize, block: &Experts) -> Routing {
        let (rows, experts, used) = (self.rows, block.router.rows(), block.used);
        // Half again the average leaves few experts with a second group, which reads their weights twice.
        let likely = (3 * rows * used).div_ceil(2 * experts).max(rows.min(8));
        let likely = match self.role() {
            Some(Role::Decode) => likely.min(MAX_GROUP_TOKENS),
            Some(Role::Prompt) if self.has_tokens_for_gemm() => likely.max(MIN_JOB_TOKENS),
            _ => likely,
        };
        let has_codebook = Tiling::of(block.routed.gate.any_format()).table > 0;
        let group_tokens = match likely {
            3..=CODEBOOK_GROUP_TOKENS if has_codebook && self.role().is_none() => CODEBOOK_GROUP_TOKENS,
            MIN_TOKENS_FOR_WIDE_JOBS.. if self.has_tokens_for_gemm() => 128,
            // kernels/gemm.cu takes a half-empty job faster than kernels/matmul.cu takes a block of 32 tokens.
            17.. if self.card.hopper && self.has_tokens_for_gemm() => MIN_JOB_TOKENS,
            _ => block_tokens(likely),
        };
        let further_groups = if rows > group_tokens { rows * used / group_tokens } else { 0 };
        let max_groups = (rows * used).min(experts + further_groups);
        let member_stride = rows.next_multiple_of(group_tokens);
        let only_head_follows = layer + 1 == self.model.layers.len() && !self.has_draft_block;
        Routing {
            experts,
            used,
            experts_per_token: used + usize::from(block.shared.is_some()),
            group_tokens,
            max_groups,
            member_stride,
            only_wanted: self.kind == ProgramKind::Mixed && only_head_follows && rows > MAX_ROWS_ROUTING_ALL,
            cached: None,
            counters: self.counters(1 + experts),
            groups: self.layout.scratch(scratch::GROUPS, max_groups),
            members: self.layout.scratch(scratch::MEMBERS, experts * member_stride),
        }
    }

    fn next_layer_prefetch(&mut self, layer: usize) -> Option<Prefetch> {
        let Mixer::Attention(attention) = &self.model.layers.get(layer + 1)?.mixer else { return None };
        Some(self.page_prefetch(layer + 1, attention))
    }

    /// What the gate and up matmul prefetches of the same experts' down matrices.
    fn down_prefetch(&mut self, routing: &Routing, Mlp { down, .. }: &Mlp) -> Option<Prefetch> {
        let start = match routing.cached {
            // Without the early start, the kernel waits for its prefetches for longer than they save the next one.
            None if self.is_on_host || !self.card.hopper => return None,
            None => self.layout.tiles(down, Order::Natural, false),
            // With Hopper's early start it gains nothing.
            Some(_) if self.card.hopper => return None,
            Some(CachedExperts { offsets: [_, _, down], .. }) => down.into(),
        };
        let size = Order::Natural.packed_bytes(down.any_format(), down.rows(), down.columns());
        Some(Prefetch { what: "EXPERT", start, size })
    }

    /// If there is a routing, it applies to the last MLP. `prefetch` is for the gate and up matmul.
    pub fn add_mlps(
        &mut self,
        mlps: &[&Mlp],
        routing: Option<Routing>,
        absorbs: Option<Absorbed>,
        prefetch: Option<Prefetch>,
        input: Activations,
    ) {
        let [gate_and_up, down] = mlp_operands(mlps, routing.is_some());
        let gate_and_up = Matmul { routing, prefetch, absorbs, ..Matmul::new(Epilogue::SwiGlu, gate_and_up, input) };
        let hidden_stride = padded(mlps.iter().map(|mlp| mlp.gate.rows()).max().unwrap_or(0));
        let hidden = self.multiply_into_input("gate and up", gate_and_up, scratch::HIDDEN, hidden_stride);

        let down = Matmul::new(Epilogue::Down, down, hidden);
        let down = if routing.is_some() { Matmul { routing, absorbs, ..down } } else { down.split_k() };
        self.end_block("down", down);
    }
}
