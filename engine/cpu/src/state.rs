//! What sequences carry from step to step: pages of the attention cache, and a slot each.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use pronghorn_model::{Attention, Indexer, Limits, MAX_DRAFT_DEPTH, Mixer, Model, PAGE_TOKENS};

use crate::MAX_DRAFT_TOKENS;
use crate::isa::{Isa, with_simd};
use crate::kernels::tiles::{Row, SIDE};
use crate::simd::Simd;
use crate::slot::Slot;

const F16_MOST: f32 = f16::MAX.to_f32_const();
/// The tokens that every published model's indexer chooses together.
const USUAL_BLOCK: usize = 4;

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

/// `[pages][rows / block][width][block]` halves.
#[derive(Default)]
pub struct Paged {
    bits: Vec<Bits>,
    rows: usize,
    width: usize,
    /// Keys are stored by column within a block of rows that are read together. The others have blocks of one row.
    block: usize,
    /// Values that were clipped to f16's range since this was last taken.
    saturations: u64,
}

impl Paged {
    pub const VALUE_BITS: u32 = Bits::BITS;

    pub fn new(pages: usize, (rows, width): (usize, usize), block: usize) -> Self {
        Self { bits: vec![0; pages * rows * width], rows, width, block, saturations: 0 }
    }

    /// Of a row's block.
    fn start(&self, pages: &[u32], row: usize) -> usize {
        // Both a page's rows and a block's divide PAGE_TOKENS, so they are powers of two.
        (pages[row >> self.rows.ilog2()] as usize * self.rows + (row & (self.rows - self.block))) * self.width
    }

    pub fn write(&mut self, pages: &[u32], row: usize, values: &[f32]) {
        let start = self.start(pages, row) + row % self.block;
        let values = &values[..self.width];
        self.saturations += values.iter().filter(|value| value.abs() > F16_MOST).count() as u64;
        let bounded: Vec<f32> = values.iter().map(|value| value.clamp(-F16_MOST, F16_MOST)).collect();
        if self.block == 1 {
            let row = &mut self.bits[start..][..self.width];
            return bytemuck::cast_slice_mut::<Bits, f16>(row).convert_from_f32_slice(&bounded);
        }
        let mut halves = vec![f16::ZERO; self.width];
        halves.convert_from_f32_slice(&bounded);
        self.bits[start..].iter_mut().step_by(self.block).zip(halves).for_each(|(bits, half)| *bits = half.to_bits());
    }

    /// For blocks of one row.
    pub fn read(&self, isa: Isa, pages: &[u32], row: usize, out: &mut [f32]) {
        widen(isa, &self.bits[self.start(pages, row)..][..self.width], out);
    }

    /// For blocks of one row. Reads some columns of up to SIDE rows as `[strips of columns][SIDE rows]`.
    pub fn read_tiles(&self, isa: Isa, pages: &[u32], rows: &[usize], columns: Range<usize>, out: &mut [Row]) {
        let whole = if columns.len().is_multiple_of(SIDE) { isa } else { Isa::Scalar };
        let stored = rows.iter().map(|&row| &self.bits[self.start(pages, row)..][columns.clone()]).enumerate();
        with_simd!(
            whole,
            |simd| for (index, halves) in stored {
                for (strip, halves) in halves.as_chunks::<SIDE>().0.iter().enumerate() {
                    widen_vectors(simd, halves, &mut out[strip * SIDE + index]);
                }
            },
            scalar => for (index, halves) in stored {
                for (strip, halves) in halves.chunks(SIDE).enumerate() {
                    widen_each(halves, &mut out[strip * SIDE + index]);
                }
            }
        )
    }

    /// Reads up to SIDE rows as `[columns][SIDE]`, from column `first` on. They are whole blocks, but for the
    /// end of the last. Lanes past the rows get any values.
    pub fn read_columns(&self, isa: Isa, pages: &[u32], rows: &[usize], first: usize, out: &mut [Row]) {
        let (block, columns) = (self.block, out.len());
        let stored = |row| &self.bits[self.start(pages, row) + first * block..][..columns * block];
        if block == SIDE {
            return widen(isa, stored(rows[0]), out.as_flattened_mut());
        }
        let mut gathered = vec![[0; SIDE]; columns];
        for (lane, &row) in rows.iter().enumerate().step_by(block) {
            match block {
                // A known length is copied by one instruction.
                USUAL_BLOCK => copy_to_lanes(stored(row), USUAL_BLOCK, &mut gathered, lane),
                _ => copy_to_lanes(stored(row), block, &mut gathered, lane),
            }
        }
        widen(isa, gathered.as_flattened(), out.as_flattened_mut());
    }
}

#[inline(always)]
fn copy_to_lanes(stored: &[Bits], block: usize, columns: &mut [[Bits; SIDE]], lane: usize) {
    for (column, stored) in columns.iter_mut().zip(stored.chunks_exact(block)) {
        column[lane..][..block].copy_from_slice(stored);
    }
}

fn widen(isa: Isa, halves: &[Bits], out: &mut [f32]) {
    with_simd!(isa, |simd| widen_vectors(simd, halves, out), scalar => widen_each(halves, out))
}

#[inline(always)]
fn widen_vectors<S: Simd>(simd: S, halves: &[Bits], out: &mut [f32]) {
    for (halves, out) in halves.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
        simd.store(simd.load_f16(bytemuck::cast_slice(halves)), out);
    }
    if !halves.len().is_multiple_of(S::LANES) {
        let whole = halves.len() / S::LANES * S::LANES;
        widen_each(&halves[whole..], &mut out[whole..]);
    }
}

fn widen_each(halves: &[Bits], out: &mut [f32]) {
    bytemuck::cast_slice::<Bits, f16>(halves).convert_to_f32_slice(&mut out[..halves.len()]);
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
                let [keys, values, index_keys] = page_shapes(attention);
                let chosen_together = attention.indexer.as_ref().map_or(PAGE_TOKENS, |indexer| indexer.block_tokens);
                Cache {
                    keys: Paged::new(limits.pages, keys, chosen_together.min(SIDE)),
                    values: Paged::new(limits.pages, values, 1),
                    index_keys: Paged::new(limits.pages, index_keys, 1),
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
