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
const MAX_NEXT_WEIGHT_BYTES: usize = 4 << 20;
/// Each prefetch takes at most this part of the L2 cache, since a line that is evicted unread is loaded twice.
const L2_DIVISOR: usize = 4;
/// While a missed expert crosses the link, little else passes through the cache.
const MISS_L2_DIVISOR: usize = 2;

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

    /// Adds what kernels/prefetch.cuh needs. The next matmul's weights are filled in when it is written.
    pub(super) fn with_prefetches(&self, launch: Launch, matmul: &Matmul, prefetch: Option<Prefetch>) -> Launch {
        let is_decoding = !matches!(self.kind, ProgramKind::Mixed | ProgramKind::Head);
        let most_bytes = match matmul.routing {
            Some(routing) if routing.cached.is_some() => MAX_CACHED_EXPERT_BYTES,
            Some(_) if self.prefetches_next_layer() => MAX_NEXT_LAYER_BYTES,
            _ => MAX_NEXT_KERNEL_BYTES,
        };
        let launch = match prefetch.filter(|_| is_decoding) {
            Some(Prefetch { what, start, size }) => launch
                .define("PREFETCH_NEXT", what)
                .constants([("PREFETCH_BYTES", self.prefetch_limit(most_bytes))])
                .argument("prefetch", start)
                .argument("prefetch_size", size),
            None => launch.define("PREFETCH_NEXT", "NOTHING"),
        };
        // On Hopper the next matmul starts early and loads its own weights.
        match is_decoding && !self.card.hopper {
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
            let bytes = matmul.order().total_bytes(matmul.operands[0].first);
            let bytes = bytes.min(self.prefetch_limit(MAX_NEXT_WEIGHT_BYTES));
            self.launch_mut(last).set_argument("next_weights", weights);
            self.launch_mut(last).set_argument("next_weight_bytes", bytes);
            // A matmul's matrices lie one after another.
            let bytes_on_a_miss = matmul.traffic().fixed.min(self.card.l2_bytes / MISS_L2_DIVISOR);
            self.launch_mut(last).set_argument("miss_weight_bytes", bytes_on_a_miss);
        }
        self.prefetcher = launch.has_argument("next_weights").then(|| self.launch_count());
    }

    fn prefetch_limit(&self, most_bytes: usize) -> usize {
        most_bytes.min(self.card.l2_bytes / L2_DIVISOR)
    }
}
