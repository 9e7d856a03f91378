//! One layer's keys, values or index keys: how they lie in pages, and reading them as f32.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use pronghorn_model::{CACHE_RUN, CacheType};

use crate::isa::{Isa, with_simd};
use crate::kernels::CACHE_LINE;
use crate::kernels::tiles::{Row, SIDE};
use crate::quantise::{self, hadamard};
use crate::simd::Simd;

const F16_MOST: f32 = f16::MAX.to_f32_const();
/// The tokens that every published model's indexer chooses together.
const USUAL_BLOCK: usize = 4;
const _: () = assert!(SIDE == CACHE_RUN, "a strip of columns has one scale");

/// Of an f16. Zeroed integers cost no memory until they are written.
type Bits = u16;

/// `[pages][rows / block][width][block]`
#[derive(Default)]
struct Grid<Item> {
    items: Vec<Item>,
    rows: usize,
    width: usize,
    /// Keys are stored by column within a block of rows that are read together. The others have blocks of one row.
    block: usize,
}

impl<Item: Pod> Grid<Item> {
    fn new(pages: usize, rows: usize, width: usize, block: usize) -> Self {
        Self { items: vec![Item::zeroed(); pages * rows * width], rows, width, block }
    }

    /// Of a row's block.
    #[inline(always)]
    fn start(&self, pages: &[u32], row: usize) -> usize {
        // Both a page's rows and a block's divide PAGE_TOKENS, so they are powers of two.
        (pages[row >> self.rows.ilog2()] as usize * self.rows + (row & (self.rows - self.block))) * self.width
    }

    /// `[columns][block]` of a row's block.
    #[inline(always)]
    fn block_of(&self, pages: &[u32], row: usize, columns: &Range<usize>) -> &[Item] {
        &self.items[self.start(pages, row) + columns.start * self.block..][..columns.len() * self.block]
    }

    #[inline(always)]
    fn prefetch(&self, simd: impl Simd, pages: &[u32], rows: &[usize], columns: &Range<usize>) {
        for &row in rows.iter().step_by(self.block) {
            for line in self.block_of(pages, row, columns).chunks(CACHE_LINE / size_of::<Item>()) {
                simd.prefetch(line.as_ptr().cast());
            }
        }
    }

    fn write(&mut self, pages: &[u32], row: usize, items: &[Item]) {
        let start = self.start(pages, row) + row % self.block;
        if self.block == 1 {
            return self.items[start..][..self.width].copy_from_slice(items);
        }
        self.items[start..].iter_mut().step_by(self.block).zip(items).for_each(|(stored, item)| *stored = *item);
    }

    /// `[columns][SIDE]` of up to SIDE rows. Blocks of fewer rows than that are copied to `gathered`.
    fn lanes<'a>(
        &'a self,
        pages: &[u32],
        rows: &[usize],
        columns: Range<usize>,
        gathered: &'a mut Vec<[Item; SIDE]>,
    ) -> &'a [[Item; SIDE]] {
        if self.block == SIDE {
            return self.block_of(pages, rows[0], &columns).as_chunks().0;
        }
        gathered.resize(columns.len(), [Item::zeroed(); SIDE]);
        for (lane, &row) in rows.iter().enumerate().step_by(self.block) {
            let stored = self.block_of(pages, row, &columns);
            match self.block {
                // A known length is copied by one instruction.
                USUAL_BLOCK => copy_to_lanes(stored, USUAL_BLOCK, gathered, lane),
                block => copy_to_lanes(stored, block, gathered, lane),
            }
        }
        gathered
    }

    fn copy_page(&mut self, from: usize, to: usize) {
        let page = self.rows * self.width;
        self.items.copy_within(from * page..(from + 1) * page, to * page);
    }
}

#[derive(Default)]
pub struct Paged {
    cache_type: CacheType,
    /// The values, or if they are quantised, the scale of each run.
    halves: Grid<Bits>,
    /// The integers of quantised values, as [`quantise::run`] leaves them.
    codes: Grid<u8>,
    /// The size of the Hadamard matrix by which rows are stored, and read, rotated.
    rotation: usize,
    /// Values that were clipped to f16's range since this was last taken.
    pub saturations: u64,
}

impl Paged {
    /// In f16.
    pub fn new(pages: usize, shape: (usize, usize), block: usize) -> Self {
        Self::of_type(CacheType::F16, 1, pages, shape, block)
    }

    pub fn of_type(
        cache_type: CacheType,
        rotation: usize,
        pages: usize,
        (rows, width): (usize, usize),
        block: usize,
    ) -> Self {
        let (halves, codes) = match cache_type.is_quantised() {
            true => (cache_type.scales(width), width * cache_type.bits() / 8),
            false => (width, 0),
        };
        let (halves, codes) = (Grid::new(pages, rows, halves, block), Grid::new(pages, rows, codes, block));
        Self { cache_type, halves, codes, rotation, saturations: 0 }
    }

    /// Takes whole heads into the basis in which rows are stored, or out of it.
    pub fn rotate(&self, heads: &mut [f32]) {
        hadamard(heads, self.rotation);
    }

    pub fn write(&mut self, pages: &[u32], row: usize, values: &[f32]) {
        let is_quantised = self.cache_type.is_quantised();
        let mut values = values[..self.halves.width * if is_quantised { CACHE_RUN } else { 1 }].to_vec();
        self.rotate(&mut values);
        let most = if is_quantised { quantise::MOST } else { F16_MOST };
        self.saturations += values.iter().filter(|value| value.abs() > most).count() as u64;
        values.iter_mut().for_each(|value| *value = value.clamp(-most, most));
        if is_quantised {
            let mut codes = vec![0; self.codes.width];
            let runs = values.as_chunks().0.iter().zip(codes.chunks_mut(self.run_bytes()));
            values = runs.map(|(run, codes)| quantise::run(run, codes)).collect();
            self.codes.write(pages, row, &codes);
        }
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(&values);
        self.halves.write(pages, row, bytemuck::cast_slice(&halves));
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        self.halves.copy_page(from, to);
        self.codes.copy_page(from, to);
    }

    /// Of a quantised run's integers.
    fn run_bytes(&self) -> usize {
        CACHE_RUN * self.cache_type.bits() / 8
    }

    /// Where some quantised columns have their scales, and their integers.
    fn quantised_columns(&self, columns: Range<usize>) -> [Range<usize>; 2] {
        [1, self.run_bytes()].map(|each| columns.start / CACHE_RUN * each..columns.end / CACHE_RUN * each)
    }

    /// Asks for some columns of these rows from memory. One head's are too scattered for the processor to foresee.
    pub fn prefetch(&self, isa: Isa, pages: &[u32], rows: &[usize], columns: Range<usize>) {
        with_simd!(
            isa,
            |simd| if self.cache_type.is_quantised() {
                let [runs, bytes] = self.quantised_columns(columns);
                self.halves.prefetch(simd, pages, rows, &runs);
                self.codes.prefetch(simd, pages, rows, &bytes);
            } else {
                self.halves.prefetch(simd, pages, rows, &columns);
            },
            scalar => ()
        )
    }

    /// For f16 or `q8_0` in blocks of one row.
    pub fn read(&self, isa: Isa, pages: &[u32], row: usize, out: &mut [f32]) {
        let halves = self.halves.block_of(pages, row, &(0..self.halves.width));
        if self.cache_type.is_quantised() {
            let codes = self.codes.block_of(pages, row, &(0..self.codes.width));
            isa.dequantise_bytes(bytemuck::cast_slice(halves), codes, out);
        } else {
            widen(isa, halves, out);
        }
    }

    /// For blocks of one row. Reads some columns of up to SIDE rows as `[strips of columns][SIDE rows]`.
    pub fn read_tiles(&self, isa: Isa, pages: &[u32], rows: &[usize], columns: Range<usize>, out: &mut [Row]) {
        if self.cache_type.is_quantised() {
            let [runs, bytes] = self.quantised_columns(columns);
            let mut codes: [&[u8]; SIDE] = [&[]; SIDE];
            codes.iter_mut().zip(rows).for_each(|(codes, &row)| *codes = self.codes.block_of(pages, row, &bytes));
            return isa.dequantise_rows(&self.scales(isa, pages, rows, runs), &codes[..rows.len()], out);
        }
        let whole = if columns.len().is_multiple_of(SIDE) { isa } else { Isa::Scalar };
        let stored = rows.iter().map(|&row| &self.halves.items[self.halves.start(pages, row)..][columns.clone()]);
        with_simd!(
            whole,
            |simd| for (index, halves) in stored.enumerate() {
                for (strip, halves) in halves.as_chunks::<SIDE>().0.iter().enumerate() {
                    widen_vectors(simd, halves, &mut out[strip * SIDE + index]);
                }
            },
            scalar => for (index, halves) in stored.enumerate() {
                for (strip, halves) in halves.chunks(SIDE).enumerate() {
                    widen_each(halves, &mut out[strip * SIDE + index]);
                }
            }
        )
    }

    /// Reads up to SIDE rows as `[columns][SIDE]`, from column `first` on. They are whole blocks, but for the
    /// end of the last. Lanes past the rows get any values.
    pub fn read_columns(&self, isa: Isa, pages: &[u32], rows: &[usize], first: usize, out: &mut [Row]) {
        let columns = first..first + out.len();
        if self.cache_type.is_quantised() {
            let [runs, bytes] = self.quantised_columns(columns);
            let scales = self.scales(isa, pages, rows, runs);
            return isa.dequantise_columns(&scales, self.codes.lanes(pages, rows, bytes, &mut Vec::new()), out);
        }
        widen(isa, self.halves.lanes(pages, rows, columns, &mut Vec::new()).as_flattened(), out.as_flattened_mut());
    }

    /// `[runs][SIDE rows]`
    fn scales(&self, isa: Isa, pages: &[u32], rows: &[usize], runs: Range<usize>) -> Vec<Row> {
        let mut scales = vec![[0.0; SIDE]; runs.len()];
        widen(isa, self.halves.lanes(pages, rows, runs, &mut Vec::new()).as_flattened(), scales.as_flattened_mut());
        scales
    }
}

#[inline(always)]
fn copy_to_lanes<Item: Copy>(stored: &[Item], block: usize, columns: &mut [[Item; SIDE]], lane: usize) {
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

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;
    use pronghorn_model::PAGE_TOKENS;

    use super::*;

    const PAGES: [u32; 2] = [1, 0];
    const HEAD: usize = 128;

    /// By the definition of Sylvester's matrix.
    fn rotated(head: &[f32], size: usize) -> Vec<f32> {
        let sign = |i: usize, j: usize| if (i & j).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let value = |at: usize| (0..size).map(|j| sign(at % size, j) * head[at / size * size + j]).sum::<f32>();
        (0..head.len()).map(|at| value(at) / (size as f32).sqrt()).collect()
    }

    fn assert_is_nearest_level(cache_type: CacheType, got: &[f32], exact: &[f32], what: &str) {
        for (got, exact) in got.chunks(CACHE_RUN).zip(exact.chunks(CACHE_RUN)) {
            let extreme = exact.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
            let (step, top) =
                if cache_type == CacheType::Q8_0 { (extreme / 127.0, 127.0) } else { (extreme / -8.0, 7.0) };
            // The scale is rounded to f16.
            let slack = extreme.abs() / 1024.0;
            for (got, exact) in got.iter().zip(exact) {
                assert!((got - (got / step).round() * step).abs() < slack, "{what}: {got} is not a level");
                assert!(
                    (got - (exact / step).min(top) * step).abs() < step.abs() / 2.0 + slack,
                    "{what}: {got}, {exact}"
                );
            }
        }
    }

    #[test]
    fn every_instruction_set_reads_the_nearest_levels_of_the_rotated_rows() {
        let mut random = Random::new(7);
        let mut draw = |row| (0..2 * HEAD).map(|_| random.normal() * (1 + row % 5) as f32).collect::<Vec<_>>();
        let rows: Vec<_> = (0..2 * PAGE_TOKENS).map(&mut draw).collect();
        let (dense, sparse) =
            (Vec::from_iter(96..125), Vec::from_iter([8..16, 60..72, 100..103].into_iter().flatten()));
        for cache_type in [CacheType::Q8_0, CacheType::Q4_0] {
            for (block, rotation, chosen) in [(SIDE, HEAD, &dense), (USUAL_BLOCK, HEAD, &sparse), (1, 64, &sparse)] {
                let mut paged = Paged::of_type(cache_type, rotation, PAGES.len(), (PAGE_TOKENS, 2 * HEAD), block);
                rows.iter().enumerate().for_each(|(row, values)| paged.write(&PAGES, row, values));
                for (set, isa) in Isa::available() {
                    let mut out = [[0.0; SIDE]; HEAD];
                    match block {
                        1 => paged.read_tiles(isa, &PAGES, chosen, HEAD..2 * HEAD, &mut out),
                        _ => paged.read_columns(isa, &PAGES, chosen, HEAD, &mut out),
                    }
                    for (index, &row) in chosen.iter().enumerate() {
                        let value = |at: usize| match block {
                            1 => out[at / SIDE * SIDE + index][at % SIDE],
                            _ => out[at][index],
                        };
                        let (got, exact) =
                            (Vec::from_iter((0..HEAD).map(value)), rotated(&rows[row][HEAD..], rotation));
                        assert_is_nearest_level(cache_type, &got, &exact, &format!("{set}, {cache_type:?}, {block}"));
                    }
                }
            }
        }
    }

    #[test]
    fn quantising_keeps_zeros_and_nan_and_counts_what_it_clips() {
        for cache_type in [CacheType::Q8_0, CacheType::Q4_0] {
            let mut paged = Paged::of_type(cache_type, CACHE_RUN, 1, (PAGE_TOKENS, CACHE_RUN), 1);
            for (row, first) in [0.0, f32::NAN, 1e9].into_iter().enumerate() {
                paged.write(&[0], row, &[&[first], &[0.0; CACHE_RUN - 1][..]].concat());
            }
            let mut out = [[1.0; SIDE]; SIDE];
            paged.read_tiles(Isa::Scalar, &[0], &[0, 1, 2], 0..CACHE_RUN, &mut out);
            assert!(out[0] == [0.0; SIDE] && out[1].iter().all(|value| value.is_nan()), "{cache_type:?}");
            assert!(out[2] == [quantise::MOST; SIDE] && paged.saturations > 0, "{cache_type:?}");
        }
    }
}
