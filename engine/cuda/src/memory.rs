//! A layout made real: its regions allocated and filled.

use std::collections::BTreeMap;

use pronghorn_model::{Model, addresses};

use crate::driver::{Buffer, Gpu, Pinned};
use crate::kernels::Kernels;
use crate::launch::Region;
use crate::layout::{Layout, Upload};
use crate::upload::{self, Uploader};
use crate::{Result, TablePlace};

#[derive(Default)]
pub struct Memory {
    on_card: BTreeMap<Region, Buffer>,
    pub on_host: BTreeMap<Region, Pinned>,
}

impl TablePlace {
    pub(crate) fn keeps_on_host(self, region: Region) -> bool {
        region == Region::Samples || region == Region::NgramTable && self == Self::Host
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
