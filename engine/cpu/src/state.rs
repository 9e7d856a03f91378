//! What sequences carry from step to step: pages of the attention cache, and a slot each.

use std::ops::Range;

use pronghorn_model::{Attention, CacheTypes, Indexer, Limits, MAX_DRAFT_DEPTH, Mixer, Model, PAGE_TOKENS};

use crate::MAX_DRAFT_TOKENS;
use crate::kernels::tiles::SIDE;
use crate::paged::Paged;
use crate::slot::Slot;

pub struct State {
    /// One for each layer; empty for those without attention.
    pub caches: Vec<Cache>,
    pub slots: Vec<Slot>,
    /// The values of a slot that each layer's mixer owns.
    pub ranges: Vec<Range<usize>>,
    pub ngram_range: Range<usize>,
    /// The last token's hidden state, for the draft block. Empty if there is none.
    pub hidden_range: Range<usize>,
}

#[derive(Default)]
pub struct Cache {
    pub keys: Paged,
    pub values: Paged,
    /// A row for each finished block of tokens.
    pub index_keys: Paged,
}

impl Cache {
    pub fn take_saturations(&mut self) -> u64 {
        let all = [&mut self.keys, &mut self.values, &mut self.index_keys];
        all.into_iter().map(|paged| std::mem::take(&mut paged.saturations)).sum()
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        for paged in [&mut self.keys, &mut self.values, &mut self.index_keys] {
            paged.copy_page(from, to);
        }
    }
}

/// The rows and width of a page of keys, of values and of index keys.
fn page_shapes(attention: &Attention) -> [(usize, usize); 3] {
    let tokens = (PAGE_TOKENS, attention.kv_heads * attention.head_size);
    let blocks = attention.indexer.as_ref().map(|indexer| (PAGE_TOKENS / indexer.block_tokens, indexer.head_size));
    [tokens, tokens, blocks.unwrap_or_default()]
}

pub fn page_bytes(model: &Model, types: CacheTypes) -> usize {
    let types = [types.keys, types.values, types.index_keys()];
    let parts = model.attention_layers().flat_map(|attention| types.into_iter().zip(page_shapes(attention)));
    parts.map(|(cache_type, (rows, width))| cache_type.bytes(rows * width)).sum()
}

/// The raw index keys that a slot keeps by position: those of a block, and of all tokens that may yet be taken back.
pub fn index_ring(indexer: &Indexer) -> usize {
    indexer.block_tokens + MAX_DRAFT_TOKENS + MAX_DRAFT_DEPTH
}

/// The values that each layer's mixer has in a slot, then the n-gram embedding, and then the last hidden state.
fn slot_sizes(model: &Model, has_draft_block: bool) -> impl Iterator<Item = usize> {
    let mixers = model.layers.iter().map(|layer| match &layer.mixer {
        Mixer::Attention(attention) => {
            attention.indexer.as_ref().map_or(0, |indexer| index_ring(indexer) * indexer.head_size)
        }
        Mixer::DeltaNet(net) => (net.taps - 1) * net.channels() + net.value_heads * net.head_size * net.head_size,
    });
    let residual = model.streams * model.width;
    let ngram = model.ngram().map_or(0, |ngram| ngram.size() - 1 + ngram.reach() * residual);
    mixers.chain([ngram, if has_draft_block { residual } else { 0 }])
}

/// If there is a draft block, `model` has its layer too.
pub fn slot_bytes(model: &Model, has_draft_block: bool) -> usize {
    size_of::<f32>() * slot_sizes(model, has_draft_block).sum::<usize>()
}

impl State {
    /// If there is a draft block, `model` has its layer too.
    pub fn new(model: &Model, has_draft_block: bool, limits: &Limits, types: CacheTypes) -> Self {
        let caches = model.layers.iter().map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => {
                let [keys, values, index_keys] = page_shapes(attention);
                let chosen_together = attention.indexer.as_ref().map_or(PAGE_TOKENS, |indexer| indexer.block_tokens);
                let [key_rotation, value_rotation] = types.rotations(attention.head_size);
                let index_rotation =
                    attention.indexer.as_ref().map_or(1, |indexer| types.rotations(indexer.head_size)[0]);
                Cache {
                    keys: Paged::of_type(types.keys, key_rotation, limits.pages, keys, chosen_together.min(SIDE)),
                    values: Paged::of_type(types.values, value_rotation, limits.pages, values, 1),
                    index_keys: Paged::of_type(types.index_keys(), index_rotation, limits.pages, index_keys, 1),
                }
            }
            Mixer::DeltaNet(_) => Cache::default(),
        });
        let mut ranges = Vec::new();
        let mut values = 0;
        for size in slot_sizes(model, has_draft_block) {
            ranges.push(values..values + size);
            values += size;
        }
        let slots = (0..limits.slots).map(|_| Slot::new(values));
        let hidden_range = ranges.pop().unwrap_or_default();
        let ngram_range = ranges.pop().unwrap_or_default();
        Self { caches: caches.collect(), slots: slots.collect(), ranges, ngram_range, hidden_range }
    }
}
