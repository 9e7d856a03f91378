//! Where everything goes in memory. Programs ask for addresses as they are written, and the sum is the memory plan.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use pronghorn_gguf::Format;
use pronghorn_model::Matrix;

use crate::formats::{self, Tiling};
use crate::launch::{Argument, Region};
use crate::scratch::Buffer;

const ALIGNMENT: usize = 256;

pub enum Upload {
    Bytes(Vec<u8>),
    Tiles(Matrix, Order),
}

/// Of a matrix's rows on the card: see kernels/pack.cu.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Natural,
    /// For results that are the next matmul's input.
    AsInput,
    /// For the gated residual's `up`.
    ByStreams,
}

impl Order {
    /// With the padding, which is at least to pairs of tiles.
    pub fn rows(self, rows: usize) -> usize {
        match self {
            Self::Natural => rows.next_multiple_of(32),
            Self::AsInput => padded(rows),
            Self::ByStreams => 4 * padded(rows / 4),
        }
    }

    pub fn packed_bytes(self, format: Format, rows: usize, columns: usize) -> usize {
        self.rows(rows) / 16 * Tiling::of(format).tile_bytes(columns)
    }
}

/// The stride of a matmul's input: see kernels/input.cuh.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(128)
}

/// Where a column lies in a row of a matmul's input, as in kernels/input.cuh.
pub fn input_index(column: usize) -> usize {
    let pair = column / 2;
    2 * (pair / 64 * 64 + pair % 16 * 4 + pair % 64 / 16) + column % 2
}

/// Tells weights apart. A slice is known by where it lies in the model.
#[derive(PartialEq, Eq, Hash)]
enum Source {
    Slice(*const u8, usize),
    Table(Format),
}

/// What a block keeps in a slot. The numbers are layers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SlotSection {
    DeltaNet(usize),
    IndexKeys(usize),
    Ngram,
    /// For the draft block.
    HiddenStates,
}

#[derive(Default)]
pub struct Layout {
    pub sizes: BTreeMap<Region, usize>,
    /// By offset in `Region::Weights`.
    pub uploads: Vec<(usize, Upload)>,
    weights: HashMap<Source, usize>,
    /// For each attention layer, its range of `Region::Cache`.
    pub caches: BTreeMap<usize, Range<usize>>,
    /// The offset in a slot of each block's state.
    states: HashMap<SlotSection, usize>,
    pub slot_bytes: usize,
}

impl Layout {
    fn append(&mut self, region: Region, bytes: usize) -> usize {
        let size = self.sizes.entry(region).or_default();
        std::mem::replace(size, *size + bytes.next_multiple_of(ALIGNMENT))
    }

    fn weight(&mut self, source: Source, bytes: usize, upload: impl FnOnce() -> Upload) -> Argument {
        let offset = self.weights.get(&source).copied().unwrap_or_else(|| {
            let offset = self.append(Region::Weights, bytes);
            self.uploads.push((offset, upload()));
            self.weights.insert(source, offset);
            offset
        });
        Argument::Address(Region::Weights, offset)
    }

    pub fn tiles(&mut self, matrix: &Matrix, order: Order) -> Argument {
        let bytes = matrix.count() * order.packed_bytes(matrix.format(), matrix.rows(), matrix.columns());
        self.weight(Source::Slice(matrix.bytes(0).as_ptr(), bytes), bytes, || Upload::Tiles(matrix.clone(), order))
    }

    pub fn vector(&mut self, values: &[f32]) -> Argument {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.weight(Source::Slice(bytes.as_ptr(), bytes.len()), bytes.len(), || Upload::Bytes(bytes.to_vec()))
    }

    pub fn table(&mut self, format: Format) -> Argument {
        match Tiling::of(format).table {
            0 => Argument::NULL,
            bytes => self.weight(Source::Table(format), bytes, || Upload::Bytes(formats::table(format))),
        }
    }

    /// A region of at least this size.
    pub fn reserve(&mut self, region: Region, bytes: usize) -> Argument {
        let size = self.sizes.entry(region).or_default();
        *size = bytes.next_multiple_of(ALIGNMENT).max(*size);
        region.into()
    }

    pub fn scratch<T>(&mut self, buffer: Buffer<T>, elements: usize) -> Argument {
        self.reserve(buffer.region(), elements * size_of::<T>())
    }

    pub fn cache(&mut self, layer: usize, bytes: usize) -> Argument {
        if !self.caches.contains_key(&layer) {
            let start = self.append(Region::Cache, bytes);
            self.caches.insert(layer, start..start + bytes);
        }
        Argument::Address(Region::Cache, self.caches[&layer].start)
    }

    /// Where a section lies in slot 0.
    pub fn state(&mut self, section: SlotSection, bytes: usize) -> Argument {
        let offset = *self.states.entry(section).or_insert(self.slot_bytes);
        self.slot_bytes = self.slot_bytes.max(offset + bytes.next_multiple_of(ALIGNMENT));
        Argument::Address(Region::State, offset)
    }
}
