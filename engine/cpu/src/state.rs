//! What sequences carry from step to step: pages of the attention cache, and a slot each.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use pronghorn_model::{Attention, Indexer, Limits, MAX_DRAFT_DEPTH, Mixer, Model, PAGE_TOKENS};

use crate::MAX_DRAFT_TOKENS;
use crate::slot::Slot;

const F16_MOST: f32 = f16::MAX.to_f32_const();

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

/// Of an f16. Zeroed integers cost no memory until they are written.
type Bits = u16;

/// `[pages][rows][width]` halves.
#[derive(Default)]
pub struct Paged {
    bits: Vec<Bits>,
    rows: usize,
    width: usize,
    /// Values that were clipped to f16's range since this was last taken.
    saturations: u64,
}

impl Paged {
    pub const VALUE_BITS: u32 = Bits::BITS;

    fn new(pages: usize, (rows, width): (usize, usize)) -> Self {
        Self { bits: vec![0; pages * rows * width], rows, width, saturations: 0 }
    }

    fn start(&self, pages: &[u32], row: usize) -> usize {
        // The rows of a page divide PAGE_TOKENS, so they are a power of two.
        (pages[row >> self.rows.ilog2()] as usize * self.rows + (row & (self.rows - 1))) * self.width
    }

    pub fn write(&mut self, pages: &[u32], row: usize, values: &[f32]) {
        let start = self.start(pages, row);
        let values = &values[..self.width];
        self.saturations += values.iter().filter(|value| value.abs() > F16_MOST).count() as u64;
        let bounded: Vec<f32> = values.iter().map(|value| value.clamp(-F16_MOST, F16_MOST)).collect();
        bytemuck::cast_slice_mut::<u16, f16>(&mut self.bits[start..][..self.width]).convert_from_f32_slice(&bounded);
    }

    pub fn read(&self, pages: &[u32], row: usize, column: usize, out: &mut [f32]) {
        let bits = &self.bits[self.start(pages, row) + column..][..out.len()];
        if let Some(avx2) = crate::avx2::Avx2::detect().filter(|_| out.len().is_multiple_of(8)) {
            return avx2.widen(bits, out);
        }
        bytemuck::cast_slice::<u16, f16>(bits).convert_to_f32_slice(out);
    }
}

impl Cache {
    pub fn take_saturations(&mut self) -> u64 {
        let all = [&mut self.keys, &mut self.values, &mut self.index_keys];
        all.into_iter().map(|paged| std::mem::take(&mut paged.saturations)).sum()
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        for paged in [&mut self.keys, &mut self.values, &mut self.index_keys] {
            let page = paged.rows * paged.width;
            paged.bits.copy_within(from * page..(from + 1) * page, to * page);
        }
    }
}

/// The rows and width of a page of keys, of values and of index keys.
fn page_shapes(attention: &Attention) -> [(usize, usize); 3] {
    let tokens = (PAGE_TOKENS, attention.kv_heads * attention.head_size);
    let blocks = attention.indexer.as_ref().map(|indexer| (PAGE_TOKENS / indexer.block_tokens, indexer.head_size));
    [tokens, tokens, blocks.unwrap_or_default()]
}

pub fn page_bytes(model: &Model) -> usize {
    model.attention_layers().flat_map(page_shapes).map(|(rows, width)| 2 * rows * width).sum()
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
    pub fn new(model: &Model, has_draft_block: bool, limits: &Limits) -> Self {
        let caches = model.layers.iter().map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => {
                let [keys, values, index_keys] = page_shapes(attention).map(|shape| Paged::new(limits.pages, shape));
                Cache { keys, values, index_keys }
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
