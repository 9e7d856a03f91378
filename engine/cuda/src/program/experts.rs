//! Bringing a layer's missed experts from the host, between its routing and its matmuls.

use super::builder::Builder;
use super::matmul::Routing;
use super::{Background, GatherSource, HostGather};
use crate::Card;
use crate::expert_cache::CachedLayer;
use crate::launch::{Argument, Launch, Region};
use crate::scratch;

/// In larger steps an expert has several groups of tokens, and each would read it across the link again.
const MAX_DIRECT_ROWS: usize = 32;
/// With this many tokens for each expert a step needs nearly all of them, so they are fetched before the routing is known.
const STREAMED_TOKENS_PER_EXPERT: usize = 20;
pub const COPY_THREADS: usize = 256;
/// Enough to fill the link, and few enough to leave the card to the layer that is running.
pub const BACKGROUND_BLOCKS: usize = 16;
/// The pinned memory through which experts pass if they could not be pinned themselves.
const BOUNCE_BYTES: usize = 128 << 20;

/// How missed experts reach the card, as in kernels/cache_experts.cu.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fetch {
    /// The matmuls read them from the host, beside the hits, and fill the cache as they go.
    Direct,
    /// A kernel copies them before the matmuls.
    OnDemand,
    /// All that the layer lacks are copied in the background, while earlier layers run.
    Streamed,
    /// As `OnDemand`, but the host must first copy them into pinned memory.
    ThroughBounce,
}

/// A launch of kernels/cache_experts.cu.
pub struct CacheLaunch {
    /// Among its program's launches.
    pub index: usize,
    pub layer: usize,
    pub fetch: Fetch,
}

/// How a matmul finds cached experts.
#[derive(Clone, Copy)]
pub struct CachedExperts {
    /// A `Location` for each expert: see kernels/expert_cache.cuh.
    pub locations: Argument,
    /// Where the gate, up and down matrices start in an expert.
    pub offsets: [usize; 3],
    pub fills_cache: bool,
    /// Whether the step has one token, whose experts' locations are listed in the order of their ranks.
    pub by_rank: bool,
}

pub fn copy_weights(items: &str, blocks: usize) -> Launch {
    Launch::new("copy_weights", [blocks, 1], COPY_THREADS).define("ITEMS", items)
}

/// Hopper's persistent kernels leave it whole multiprocessors. Elsewhere its blocks are small enough to run beside those
/// of kernels/portable_gemm.cu, which leave room for four warps of 64 registers.
fn background_copy(card: &Card) -> Launch {
    const THREADS: usize = 128;
    const RESIDENT: usize = 8;
    if card.hopper {
        return copy_weights("ABSENT", BACKGROUND_BLOCKS);
    }
    let blocks = (BACKGROUND_BLOCKS * COPY_THREADS / THREADS).min(card.multiprocessors);
    Launch::new("copy_weights", [blocks, 1], THREADS).resident(RESIDENT).define("ITEMS", "ABSENT")
}

impl Builder<'_> {
    /// For a layer that has a cache. `route` comes first, as a launch of its own or as part of the cache's.
    pub fn fetch_experts(&mut self, index: usize, routing: &Routing, route: Launch) -> CachedExperts {
        let layer = self.layout.expert_cache.layers[&index].clone();
        let fetch = self.choose_fetch(index, routing);
        let warps = layer.experts().div_ceil(32);
        // The cache's one block has a warp for each token.
        let routes = fetch == Fetch::Direct && self.rows <= warps;
        let by_rank = routes && self.rows == 1;
        if !routes {
            self.push(route.clone());
        }
        let buffer = if fetch == Fetch::Streamed { self.expert_layer_ends.len() % 2 } else { 0 };
        let staging = Argument::Address(Region::Staging, buffer * self.layout.expert_cache.buffer_bytes);
        let places = self.layout.expert_places(index);
        let host = if fetch == Fetch::ThroughBounce { Argument::NULL } else { Region::HostExperts(index).into() };
        let with_layer = |launch: Launch| {
            launch
                .argument("places", places)
                .argument("host", host)
                .argument("staging", staging)
                .argument("bytes", layer.bytes)
                .argument("own_slots", layer.own_slots)
                .argument("fixed", layer.fixed)
        };
        if fetch == Fetch::Streamed {
            let launch = with_layer(background_copy(self.card)).argument("experts", layer.experts());
            // The layer before the last was the last to read this staging buffer.
            let after = self.expert_layer_ends.iter().rev().nth(1).copied().unwrap_or(0);
            self.background.push(Background { launch, after, before: self.launch_count() });
            self.finish_earlier_launches();
        }

        let bounce_experts = (BOUNCE_BYTES / layer.bytes).clamp(1, layer.experts());
        let [requests, bounce] = match fetch {
            Fetch::ThroughBounce => self.layout.reserve_bounce(layer.experts(), bounce_experts * layer.bytes),
            _ => [Argument::NULL; 2],
        };
        let passing_experts = if by_rank { routing.used } else { 0 };
        let locations = self.layout.scratch(scratch::EXPERT_LOCATIONS, layer.experts());
        let launch = with_layer(Launch::new("cache_experts", [1, 1], 32 * warps))
            .switch("ROUTES", routes)
            .switch("BY_RANK", by_rank)
            .constants([("EXPERTS", layer.experts()), ("FETCH", fetch as usize)])
            .argument("counters", routing.counters)
            .argument("slots", Argument::Address(Region::ExpertSlots, layer.slots_at))
            // These two are set when all programs have been written.
            .argument("borrowed", Argument::NULL)
            .argument("borrowed_slots", Argument::NULL)
            .argument("locations", locations)
            .argument("copies", self.layout.scratch(scratch::COPIES, layer.experts()))
            .argument("copy_count", self.layout.scratch(scratch::COPY_COUNT, 1))
            .argument("requests", requests)
            .argument("bounce", bounce)
            .argument("bounce_experts", bounce_experts)
            .argument("passing", self.layout.scratch(scratch::PASSING_EXPERTS, passing_experts * layer.bytes))
            .argument("totals", self.layout.scratch(scratch::EXPERT_COUNTS, 1));
        self.cache_launches.push(CacheLaunch { index: self.launch_count(), layer: index, fetch });
        self.push(if routes { launch.absorb(&route) } else { launch });

        match fetch {
            Fetch::Direct => {}
            Fetch::OnDemand | Fetch::Streamed => self.copy_listed(&layer, 0, layer.experts()),
            Fetch::ThroughBounce => {
                let most_misses = layer.absent().min(self.rows * routing.used);
                for first in (0..most_misses).step_by(bounce_experts) {
                    self.gather_on_host(GatherSource::Experts(index), layer.bytes, first..first + bounce_experts);
                    self.copy_listed(&layer, first, bounce_experts);
                }
            }
        }
        CachedExperts { locations, offsets: layer.offsets, fills_cache: fetch == Fetch::Direct, by_rank }
    }

    fn choose_fetch(&self, layer: usize, routing: &Routing) -> Fetch {
        let needs_nearly_all = self.rows * routing.used >= STREAMED_TOKENS_PER_EXPERT * routing.experts;
        // Every pass through the draft block changes the same cache, so none can fetch during the one before.
        let may_stream = self.layout.expert_cache.buffers > 1
            && self.layout.unpinned.layers.is_empty()
            && layer < self.model.layers.len();
        if self.layout.unpinned.layers.contains(&layer) {
            Fetch::ThroughBounce
        } else if self.rows <= MAX_DIRECT_ROWS {
            Fetch::Direct
        } else if may_stream && needs_nearly_all {
            Fetch::Streamed
        } else {
            Fetch::OnDemand
        }
    }

    fn copy_listed(&mut self, layer: &CachedLayer, first: usize, limit: usize) {
        let launch = copy_weights("LISTED", self.card.multiprocessors)
            .argument("copies", scratch::COPIES.region())
            .argument("copy_count", scratch::COPY_COUNT.region())
            .argument("bytes", layer.bytes)
            .argument("first", first)
            .argument("limit", limit);
        self.push(launch);
    }

    /// Has the host copy these of the items that the last launch requested, before the next launch.
    pub fn gather_on_host(&mut self, source: GatherSource, item_bytes: usize, requests: std::ops::Range<usize>) {
        self.gathers.push(HostGather { source, item_bytes, requests, before: self.launch_count() });
        self.finish_earlier_launches();
    }
}
