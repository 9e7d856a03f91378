//! What a matmul of few tokens asks into the L2 cache as it ends: see kernels/prefetch.cuh.

use super::{Matmul, Routing};
use crate::launch::{Argument, Launch, Region};
use crate::program::ProgramKind;
use crate::program::builder::Builder;

/// The most that a matmul prefetches for the next kernel, and of the next matmul's weights.
const MAX_NEXT_KERNEL_BYTES: usize = 12 << 20;
const MAX_CACHED_EXPERT_BYTES: usize = 6 << 20;
/// More would still be on its way when the router ends, and would hold the router up.
const MAX_NEXT_LAYER_BYTES: usize = 8 << 20;
const MAX_NEXT_WEIGHT_BYTES: usize = 6 << 20;
const MAX_EARLY_EXPERT_BYTES: usize = 20 << 20;
/// The shares of the experts that a step must be likely to use, to prefetch any of those bytes and to prefetch all.
const MIN_SHARE_FOR_EARLY_EXPERTS: f64 = 0.35;
const FULL_SHARE_FOR_EARLY_EXPERTS: f64 = 0.7;
const LINE_BYTES: usize = 128;
/// Each prefetch takes at most this part of the L2 cache, since a line that is evicted unread is loaded twice.
const L2_DIVISOR: usize = 4;
/// While a missed expert crosses the link, or while the experts are chosen, little else passes through the cache.
const QUIET_L2_DIVISOR: usize = 2;

/// What the next kernel will read.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub what: &'static str,
    pub start: Argument,
    /// Of one page, state or expert.
    pub size: usize,
}

impl<M> Builder<'_, M> {
    /// Whether the experts' gate and up matmul prefetches the next layer's KV cache, rather than their down matrices.
    pub fn prefetches_next_layer(&self) -> bool {
        self.card.hopper && self.rows == 1
    }

    fn is_decoding(&self) -> bool {
        !matches!(self.kind, ProgramKind::Mixed | ProgramKind::Head)
    }

    /// Adds what kernels/prefetch.cuh needs.
    pub(super) fn with_prefetches(&self, launch: Launch, matmul: &Matmul, prefetch: Option<Prefetch>) -> Launch {
        let most_bytes = match matmul.routing {
            Some(routing) if routing.cached.is_some() => self.prefetch_limit(MAX_CACHED_EXPERT_BYTES),
            Some(_) if self.prefetches_next_layer() => self.prefetch_limit(MAX_NEXT_LAYER_BYTES),
            _ => self.prefetch_limit(MAX_NEXT_KERNEL_BYTES),
        };
        let launch = match prefetch.filter(|_| self.is_decoding()) {
            Some(Prefetch { what, start, size }) => launch
                .define("PREFETCH_NEXT", what)
                .constants([("PREFETCH_BYTES", most_bytes)])
                .argument("prefetch", start)
                .argument("prefetch_size", size),
            None => launch.define("PREFETCH_NEXT", "NOTHING"),
        };
        // On Hopper the next matmul starts early and loads its own weights.
        if self.card.hopper { launch } else { self.with_weight_prefetch(launch) }
    }

    /// What kernels/grouped_matmul.cu prefetches of every gate or up matrix, each of which has `matrix_bytes`, before
    /// it knows which it needs. The more of them a step is likely to use, the more it pays.
    pub(super) fn early_expert_bytes(&self, routing: &Routing, matrix_bytes: usize) -> usize {
        let share = routing.share_used(self.rows);
        if routing.cached.is_some() || self.is_on_host || share < MIN_SHARE_FOR_EARLY_EXPERTS {
            return 0;
        }
        let most_bytes = MAX_EARLY_EXPERT_BYTES.min(self.card.l2_bytes / QUIET_L2_DIVISOR);
        let all_bytes = (most_bytes as f64 * (share / FULL_SHARE_FOR_EARLY_EXPERTS).min(1.0)) as usize;
        (all_bytes / (2 * routing.experts)).min(matrix_bytes) / LINE_BYTES * LINE_BYTES
    }

    /// The next matmul's weights are filled in when it is written.
    pub(super) fn with_weight_prefetch(&self, launch: Launch) -> Launch {
        match self.is_decoding() {
            true => launch
                .switch("PREFETCH_WEIGHTS", true)
                .argument("next_weights", Argument::NULL)
                .argument("next_weight_bytes", Argument::NULL)
                .argument("miss_weight_bytes", Argument::NULL),
            false => launch,
        }
    }

    /// Has the last matmul prefetch `weights`, which are the first matrix of the launch that is about to be pushed.
    pub(super) fn link_prefetches(&mut self, launch: &Launch, matmul: &Matmul, weights: Argument) {
        let is_on_card = matches!(weights, Argument::Address(Region::Weights, _));
        // The experts take longest in a routed matmul, and they are not known in time.
        if let Some(last) = self.prefetcher.filter(|_| is_on_card && matmul.routing.is_none()) {
            // A matmul's matrices lie one after another.
            let all_bytes = matmul.traffic().fixed;
            // A matmul that starts early has time to load this much by itself.
            let loads_in_time = self.card.hopper && all_bytes <= MAX_NEXT_KERNEL_BYTES;
            let bytes = if loads_in_time { 0 } else { all_bytes.min(self.prefetch_limit(MAX_NEXT_WEIGHT_BYTES)) };
            self.launch_mut(last).set_argument("next_weights", weights);
            self.launch_mut(last).set_argument("next_weight_bytes", bytes);
            let bytes_on_a_miss = all_bytes.min(self.card.l2_bytes / QUIET_L2_DIVISOR);
            self.launch_mut(last).set_argument("miss_weight_bytes", bytes_on_a_miss);
        }
        self.prefetcher = launch.has_argument("next_weights").then(|| self.launch_count());
    }

    fn prefetch_limit(&self, most_bytes: usize) -> usize {
        most_bytes.min(self.card.l2_bytes / L2_DIVISOR)
    }
}
