//! What a matmul of few tokens asks into the L2 cache as it ends: see kernels/prefetch.cuh.

use super::Matmul;
use crate::launch::{Argument, Launch, Region};
use crate::program::ProgramKind;
use crate::program::builder::Builder;

/// The most that a matmul prefetches for the next kernel, and of the next matmul's weights.
const MAX_NEXT_KERNEL_BYTES: usize = 12 << 20;
const MAX_CACHED_EXPERT_BYTES: usize = 6 << 20;
/// More would still be on its way when the router ends, and would hold the router up.
const MAX_NEXT_LAYER_BYTES: usize = 8 << 20;
const MAX_NEXT_WEIGHT_BYTES: usize = 6 << 20;
/// kernels/grouped_matmul.cu spreads its requests over its last jobs, so it can ask for more.
const MAX_GROUPED_BYTES: usize = 20 << 20;
/// Each prefetch takes at most this part of the L2 cache, since a line that is evicted unread is loaded twice.
const L2_DIVISOR: usize = 4;
/// While a missed expert crosses the link, or as kernels/grouped_matmul.cu ends, little else passes through the cache.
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
        let is_grouped = launch.variant.kernel == "grouped_matmul";
        let most_bytes = match matmul.routing {
            Some(routing) if routing.cached.is_some() => self.prefetch_limit(MAX_CACHED_EXPERT_BYTES),
            Some(_) if self.prefetches_next_layer() => self.prefetch_limit(MAX_NEXT_LAYER_BYTES),
            Some(_) if is_grouped => MAX_GROUPED_BYTES.min(self.card.l2_bytes / QUIET_L2_DIVISOR),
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
            let bytes = match self.card.hopper {
                false => all_bytes.min(self.prefetch_limit(MAX_NEXT_WEIGHT_BYTES)),
                // A matmul that starts early has time to load this much by itself.
                true if all_bytes <= MAX_NEXT_KERNEL_BYTES => 0,
                true => self.prefetch_limit(MAX_NEXT_KERNEL_BYTES),
            };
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
