//! A blueprint made real: its kernels on the card, and its regions allocated and filled.

use std::collections::{BTreeMap, HashMap, HashSet};

use pronghorn_model::{Model, addresses};

use crate::compile::Compiler;
use crate::driver::{Buffer, Function, Gpu, Pinned};
use crate::launch::{Argument, Launch, Region, Variant};
use crate::layout::{Layout, Upload};
use crate::program::Blueprint;
use crate::upload::{self, Uploader};
use crate::{Result, TablePlace};

pub struct Kernels(HashMap<Variant, Function>);

impl Blueprint {
    /// Every kernel that it needs, the slow ones to compile first.
    pub fn variants(&self) -> Vec<Variant> {
        let packers = self.layout.uploads.iter().filter_map(|(_, upload)| match upload {
            Upload::Tiles(matrix, order) => Some(upload::pack(matrix.format(), [0; 3], *order, 0, 0).variant),
            Upload::Bytes(_) => None,
        });
        let launches = self.programs.iter().flat_map(|program| &program.launches);
        let distinct: HashSet<&Variant> = launches.map(|launch| &launch.variant).collect();
        let mut variants: Vec<_> = distinct.into_iter().cloned().chain(packers.collect::<HashSet<_>>()).collect();
        variants.sort_by_key(|variant| (variant.kernel != "gemm", variant.kernel != "matmul"));
        variants
    }
}

impl Kernels {
    pub fn load(gpu: &Gpu, variants: Vec<Variant>) -> Result<Self> {
        let cubins = Compiler::new(&gpu.card, gpu.driver_major)?.cubins(&variants.iter().collect::<Vec<_>>())?;
        let functions = variants
            .into_iter()
            .zip(cubins)
            .map(|(variant, cubin)| gpu.load(&cubin, variant.kernel).map(|function| (variant, function)));
        functions.collect::<Result<_>>().map(Self)
    }

    pub fn launch(&self, gpu: &Gpu, launch: &Launch, address: &dyn Fn(Region) -> u64, early: bool) -> Result<()> {
        let resolve = |argument: &Argument| match *argument {
            Argument::Bits(bits) => bits,
            Argument::Address(region, offset) => address(region) + offset as u64,
        };
        gpu.launch(
            &self.0[&launch.variant],
            launch.geometry,
            &launch.arguments.iter().map(resolve).collect::<Vec<_>>(),
            early,
        )
    }
}

#[derive(Default)]
pub struct Memory {
    on_card: BTreeMap<Region, Buffer>,
    pub on_host: BTreeMap<Region, Pinned>,
}

impl TablePlace {
    pub(crate) fn keeps_on_host(self, region: Region) -> bool {
        region == Region::Draws || region == Region::NgramTable && self == Self::Host
    }
}

impl Memory {
    pub fn load(gpu: &Gpu, kernels: &Kernels, model: &Model, layout: &Layout, table_place: TablePlace) -> Result<Self> {
        let mut memory = Self::default();
        for (&region, &bytes) in &layout.sizes {
            if table_place.keeps_on_host(region) {
                memory.on_host.insert(region, gpu.pin(bytes)?);
            } else {
                memory.on_card.insert(region, gpu.allocate(bytes)?);
            }
        }
        let mut uploader = Uploader::new(gpu, &layout.uploads)?;
        for (offset, upload) in &layout.uploads {
            let to = memory.address(Region::Weights) + *offset as u64;
            match upload {
                Upload::Bytes(bytes) => uploader.bytes(to, bytes)?,
                Upload::Tiles(matrix, order) => uploader.tiles(kernels, to, matrix, *order)?,
            }
        }
        if let Some((table, rows)) = model.ngram().map(|ngram| (&ngram.table, ngram.table.bytes(0))) {
            match memory.on_host.get_mut(&Region::NgramTable) {
                Some(pinned) => {
                    for (to, from) in pinned.bytes()[..rows.len()].chunks_mut(1 << 28).zip(rows.chunks(1 << 28)) {
                        upload::copy_on_all_cores(to, from);
                        table.release(addresses(from));
                    }
                }
                None => uploader.unpacked(memory.address(Region::NgramTable), table)?,
            }
        }
        gpu.finish().map(|()| memory)
    }

    pub fn address(&self, region: Region) -> u64 {
        self.on_card.get(&region).map_or_else(|| self.on_host[&region].address(), |buffer| buffer.address)
    }
}
