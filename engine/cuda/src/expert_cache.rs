//! The memory of the expert cache.
//!
//! An expert is its packed gate, up and down matrices, one after another. The host has every expert that is not fixed on
//! the card. On the card each layer has slots of its own, and all layers share one or two staging buffers, each with room
//! for the experts that a layer's own slots lack. Layers also borrow slots: see program/borrowed_slots.rs.

use std::collections::BTreeMap;

use pronghorn_model::{DraftBlock, FeedForward, Matrix, Mlp, Model};

use crate::layout::{ALIGNMENT, Order};

/// The sizes of a cache on the card for experts that are kept in the host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertCache {
    /// The experts of each layer that the card holds at all times.
    pub slots: usize,
    /// How many of those slots never change, so that the host needs no copy of their experts.
    pub fixed: usize,
    /// Whether there is a second staging buffer, so that a prompt can fetch one layer's experts during the layer before.
    pub streaming: bool,
}

impl ExpertCache {
    /// With streaming, and nothing fixed.
    pub fn new(slots: usize) -> Self {
        Self { slots, fixed: 0, streaming: true }
    }

    pub fn card_bytes(self, model: &Model, block: Option<&DraftBlock>) -> usize {
        let layout = CacheLayout::new(self, model, block);
        layout.slot_bytes() + layout.staging_bytes()
    }

    pub fn host_bytes(self, model: &Model, block: Option<&DraftBlock>) -> usize {
        CacheLayout::new(self, model, block).layers.values().map(CachedLayer::host_bytes).sum()
    }
}

/// As in kernels/expert_cache.cuh.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Place {
    expert: u32,
    score: f32,
    is_loaded: u32,
}

#[derive(Clone)]
pub struct CachedLayer {
    pub routed: Mlp,
    /// Of one expert.
    pub bytes: usize,
    /// Where the gate, up and down matrices start in an expert.
    pub offsets: [usize; 3],
    pub own_slots: usize,
    pub fixed: usize,
    /// In `Region::ExpertSlots`.
    pub slots_at: usize,
}

/// The gate, up and down matrices, each with the order of its rows on the card.
pub fn ordered_matrices(mlp: &Mlp) -> [(&Matrix, Order); 3] {
    [(&mlp.gate, Order::AsInput), (&mlp.up, Order::AsInput), (&mlp.down, Order::Natural)]
}

impl CachedLayer {
    fn new(cache: ExpertCache, routed: &Mlp, slots_at: usize) -> Self {
        let [gate, up, down] = ordered_matrices(routed).map(|(matrix, order)| {
            order.packed_bytes(matrix.any_format(), matrix.rows(), matrix.columns()).next_multiple_of(ALIGNMENT)
        });
        let own_slots = cache.slots.min(routed.gate.count());
        Self {
            routed: routed.clone(),
            bytes: gate + up + down,
            offsets: [0, gate, gate + up],
            own_slots,
            fixed: cache.fixed.min(own_slots),
            slots_at,
        }
    }

    pub fn experts(&self) -> usize {
        self.routed.gate.count()
    }

    /// The experts that its own slots lack.
    pub fn absent(&self) -> usize {
        self.experts() - self.own_slots
    }

    pub fn host_bytes(&self) -> usize {
        (self.experts() - self.fixed) * self.bytes
    }

    /// The layer starts with its first experts in its own slots, which are never empty afterwards.
    pub fn first_places(&self) -> Vec<u8> {
        let place = |expert| Place { expert: expert as u32, score: 0.0, is_loaded: (expert < self.own_slots).into() };
        bytemuck::cast_slice(&(0..self.experts()).map(place).collect::<Vec<_>>()).to_vec()
    }
}

#[derive(Clone, Default)]
pub struct CacheLayout {
    /// By layer. The draft block's layer follows the trunk's.
    pub layers: BTreeMap<usize, CachedLayer>,
    pub buffers: usize,
    /// Of one staging buffer.
    pub buffer_bytes: usize,
}

impl CacheLayout {
    pub fn new(cache: ExpertCache, model: &Model, block: Option<&DraftBlock>) -> Self {
        let mut layout = Self { buffers: 1 + usize::from(cache.streaming), ..Self::default() };
        for (index, layer) in model.layers.iter().chain(block.map(|block| &block.layer)).enumerate() {
            if let FeedForward::Experts(experts) = &layer.feed {
                let cached = CachedLayer::new(cache, &experts.routed, layout.slot_bytes());
                layout.buffer_bytes = layout.buffer_bytes.max(cached.absent() * cached.bytes);
                layout.layers.insert(index, cached);
            }
        }
        layout
    }

    pub fn slot_bytes(&self) -> usize {
        self.layers.values().map(|layer| layer.own_slots * layer.bytes).sum()
    }

    pub fn staging_bytes(&self) -> usize {
        self.buffers * self.buffer_bytes
    }
}
