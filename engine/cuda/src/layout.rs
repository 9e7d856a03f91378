//! Where everything goes in memory. Programs ask for addresses as they are written, and the sum is the memory plan.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use pronghorn_gguf::AnyFormat;
use pronghorn_model::{Matrix, Model};

use crate::expert_cache::{CacheLayout, ordered_matrices};
use crate::formats::{self, Tiling};
use crate::launch::{Argument, Region};
use crate::scratch::Buffer;
use crate::{CudaOptions, TablePlace};

pub const ALIGNMENT: usize = 256;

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

    pub fn packed_bytes(self, format: AnyFormat, rows: usize, columns: usize) -> usize {
        self.rows(rows) / 16 * Tiling::of(format).tile_bytes(columns)
    }

    /// Of all of a tensor's matrices, packed.
    pub fn total_bytes(self, matrix: &Matrix) -> usize {
        matrix.count() * self.packed_bytes(matrix.any_format(), matrix.rows(), matrix.columns())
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
    Table(AnyFormat),
    /// Of a cached layer's experts.
    Places(usize),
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

/// What kernels cannot read where it lies, so that the host must copy it for them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Unpinned {
    /// The layers whose experts are in pageable memory.
    pub layers: BTreeSet<usize>,
    /// Whether the n-gram table stays in its file.
    pub table: bool,
}

#[derive(Default)]
pub struct Layout {
    pub sizes: BTreeMap<Region, usize>,
    /// What the program that is being written has reserved.
    pub reserved: BTreeMap<Region, usize>,
    /// Each with its region and its offset there.
    pub uploads: Vec<(Region, usize, Upload)>,
    weights: HashMap<Source, Argument>,
    /// It has no layers if all experts are on the card.
    pub expert_cache: CacheLayout,
    pub unpinned: Unpinned,
    table_on_host: bool,
    /// For each attention layer, its range of `Region::Cache`.
    pub caches: BTreeMap<usize, Range<usize>>,
    /// The offset in a slot of each block's state.
    states: HashMap<SlotSection, usize>,
    pub slot_bytes: usize,
}

impl Layout {
    pub fn new(model: &Model, options: &CudaOptions, unpinned: &Unpinned) -> Self {
        let mut layout = Self {
            unpinned: Unpinned { table: unpinned.table || options.table_on_disk, ..unpinned.clone() },
            table_on_host: options.table_place == TablePlace::Host,
            ..Self::default()
        };
        if let Some(sizes) = options.expert_cache {
            let cache = CacheLayout::new(sizes, model, options.draft_block.as_deref());
            layout.reserve(Region::ExpertSlots, cache.slot_bytes());
            layout.reserve(Region::Staging, cache.staging_bytes());
            for (&index, layer) in &cache.layers {
                layout.reserve(Region::HostExperts(index), layer.host_bytes());
            }
            layout.expert_cache = cache;
        }
        layout
    }

    pub fn is_on_host(&self, region: Region) -> bool {
        match region {
            Region::HostWeights | Region::HostExperts(_) | Region::Requests | Region::Bounce | Region::Samples => true,
            Region::NgramTable => self.table_on_host,
            _ => false,
        }
    }

    /// Every matrix that is packed into tiles.
    pub fn matrices(&self) -> impl Iterator<Item = (&Matrix, Order)> {
        let uploaded = self.uploads.iter().filter_map(|(_, _, upload)| match upload {
            Upload::Tiles(matrix, order) => Some((matrix, *order)),
            Upload::Bytes(_) => None,
        });
        uploaded.chain(self.expert_cache.layers.values().flat_map(|layer| ordered_matrices(&layer.routed)))
    }

    fn append(&mut self, region: Region, bytes: usize) -> usize {
        let size = self.sizes.entry(region).or_default();
        std::mem::replace(size, *size + bytes.next_multiple_of(ALIGNMENT))
    }

    /// A weight that is already laid out stays where it is.
    fn weight_in(&mut self, region: Region, source: Source, bytes: usize, upload: impl FnOnce() -> Upload) -> Argument {
        self.weights.get(&source).copied().unwrap_or_else(|| {
            let offset = self.append(region, bytes);
            self.uploads.push((region, offset, upload()));
            self.weights.insert(source, Argument::Address(region, offset));
            Argument::Address(region, offset)
        })
    }

    fn weight(&mut self, source: Source, bytes: usize, upload: impl FnOnce() -> Upload) -> Argument {
        self.weight_in(Region::Weights, source, bytes, upload)
    }

    pub fn tiles(&mut self, matrix: &Matrix, order: Order, on_host: bool) -> Argument {
        let region = if on_host { Region::HostWeights } else { Region::Weights };
        let bytes = order.total_bytes(matrix);
        let source = Source::Slice(matrix.bytes(0).as_ptr(), bytes);
        self.weight_in(region, source, bytes, || Upload::Tiles(matrix.clone(), order))
    }

    /// A cached layer's `Place`s: see kernels/expert_cache.cuh. Unlike other weights, kernels change them.
    pub fn expert_places(&mut self, layer: usize) -> Argument {
        let places = self.expert_cache.layers[&layer].first_places();
        self.weight(Source::Places(layer), places.len(), || Upload::Bytes(places))
    }

    /// Room for the card to request this many items from the host, and for the host's answer.
    pub fn reserve_bounce(&mut self, requests: usize, bytes: usize) -> [Argument; 2] {
        [self.reserve(Region::Requests, (1 + requests) * size_of::<u64>()), self.reserve(Region::Bounce, bytes)]
    }

    pub fn vector(&mut self, values: &[f32]) -> Argument {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.weight(Source::Slice(bytes.as_ptr(), bytes.len()), bytes.len(), || Upload::Bytes(bytes.to_vec()))
    }

    pub fn table(&mut self, format: AnyFormat) -> Argument {
        match Tiling::of(format).table {
            0 => Argument::NULL,
            bytes => self.weight(Source::Table(format), bytes, || Upload::Bytes(formats::table(format))),
        }
    }

    /// A region of at least this size.
    pub fn reserve(&mut self, region: Region, bytes: usize) -> Argument {
        for sizes in [&mut self.sizes, &mut self.reserved] {
            let size = sizes.entry(region).or_default();
            *size = bytes.next_multiple_of(ALIGNMENT).max(*size);
        }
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
