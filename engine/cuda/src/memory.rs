//! A layout made real: its regions allocated and filled.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use pronghorn_model::{Matrix, Ngram, Size, addresses};

use crate::driver::{Buffer, Gpu, HostMemory};
use crate::expert_cache::{CachedLayer, ordered_matrices};
use crate::kernels::Kernels;
use crate::launch::Region;
use crate::layout::{Layout, Unpinned, Upload};
use crate::upload::{self, Uploader};
use crate::{Error, Result};

/// Where the system caps pinned memory, this much is kept for the transfer and bounce buffers that are pinned later.
const PINNED_HEADROOM: usize = 256 << 20;
/// The file's pages are released after each piece of this size.
const TABLE_PIECE_BYTES: usize = 256 << 20;

/// The large regions on the host. They are claimed before the programs are final, since those depend on what could be
/// pinned.
#[derive(Default)]
pub struct HostRegions {
    regions: BTreeMap<Region, HostMemory>,
    pub unpinned: Unpinned,
}

impl HostRegions {
    pub fn claim(gpu: &Gpu, layout: &Layout, max_pinned_bytes: usize) -> Result<Self> {
        let mut claimed = Self { regions: BTreeMap::new(), unpinned: layout.unpinned.clone() };
        let is_large =
            |region: &Region| matches!(region, Region::HostWeights | Region::HostExperts(_) | Region::NgramTable);
        let regions: Vec<_> =
            layout.sizes.iter().filter(|(region, _)| is_large(region) && layout.is_on_host(**region)).collect();
        if regions.is_empty() {
            return Ok(claimed);
        }
        let context = gpu.context();
        let mut headroom = HostMemory::pageable(PINNED_HEADROOM)?;
        context.pin(&mut headroom).ok();
        let mut refusal = None;
        let mut total_bytes = 0;
        for (&region, &bytes) in regions {
            let mut memory = HostMemory::pageable(bytes)?;
            total_bytes += bytes;
            if total_bytes > max_pinned_bytes {
                refusal = Some(format!("at most {} may be pinned", Size(max_pinned_bytes)));
            }
            // Once the system has refused, a smaller region that it allowed would only take the headroom's place.
            refusal = refusal.or_else(|| context.pin(&mut memory).err().map(|error| error.to_string()));
            match (region, &refusal) {
                (_, None) => {}
                (Region::HostExperts(layer), Some(_)) => _ = claimed.unpinned.layers.insert(layer),
                (Region::NgramTable, Some(cause)) => {
                    tracing::warn!("the n-gram table ({}) stays on disk, as it cannot be pinned: {cause}", Size(bytes));
                    claimed.unpinned.table = true;
                    continue;
                }
                (_, Some(cause)) => {
                    let cause = std::io::Error::other(format!("weights on the host must be pinned, but {cause}"));
                    return Err(Error::HostMemory { length: bytes, cause });
                }
            }
            claimed.regions.insert(region, memory);
        }
        if let Some(cause) = refusal.filter(|_| !claimed.unpinned.layers.is_empty()) {
            tracing::warn!(
                "the experts of {} of {} layers cannot be pinned, so the CPU stages each miss, which is slower: {cause}",
                claimed.unpinned.layers.len(),
                layout.expert_cache.layers.len(),
            );
        }
        Ok(claimed)
    }
}

#[derive(Default)]
pub struct Memory {
    on_card: BTreeMap<Region, Buffer>,
    pub on_host: BTreeMap<Region, Arc<HostMemory>>,
}

/// The regions while they are being filled.
struct Loader<'a> {
    gpu: &'a Gpu,
    kernels: &'a Kernels,
    uploader: Uploader<'a>,
    on_card: BTreeMap<Region, Buffer>,
    on_host: BTreeMap<Region, HostMemory>,
}

impl Memory {
    pub fn load(
        gpu: &Gpu,
        kernels: &Kernels,
        ngram: Option<&Ngram>,
        layout: &Layout,
        claimed: HostRegions,
    ) -> Result<Self> {
        let uploader = Uploader::new(gpu, layout.matrices())?;
        let mut loader = Loader { gpu, kernels, uploader, on_card: BTreeMap::new(), on_host: claimed.regions };
        for (&region, &bytes) in &layout.sizes {
            if !layout.is_on_host(region) {
                loader.on_card.insert(region, gpu.allocate(bytes)?);
            } else if let Entry::Vacant(unclaimed) = loader.on_host.entry(region) {
                unclaimed.insert(gpu.pin(bytes)?);
            }
        }
        for (region, offset, upload) in &layout.uploads {
            loader.load_weight(*region, *offset, upload)?;
        }
        for (&index, layer) in &layout.expert_cache.layers {
            loader.load_experts(index, layer)?;
        }
        ngram.map(|ngram| loader.load_table(&ngram.table)).transpose()?;
        gpu.finish()?;
        let on_host = loader.on_host.into_iter().map(|(region, memory)| (region, Arc::new(memory))).collect();
        Ok(Self { on_card: loader.on_card, on_host })
    }

    pub fn address(&self, region: Region) -> u64 {
        self.on_card.get(&region).map_or_else(|| self.on_host[&region].address(), |buffer| buffer.address)
    }
}

impl Loader<'_> {
    fn load_weight(&mut self, region: Region, offset: usize, upload: &Upload) -> Result<()> {
        let on_card = || self.on_card[&region].address + offset as u64;
        match (upload, self.on_host.get_mut(&region)) {
            (Upload::Bytes(bytes), _) => self.uploader.bytes(on_card(), bytes),
            (Upload::Tiles(matrix, order), None) => self.uploader.tiles(self.kernels, on_card(), matrix, *order),
            (Upload::Tiles(matrix, order), Some(host)) => {
                let matrix_bytes = order.packed_bytes(matrix.any_format(), matrix.rows(), matrix.columns());
                self.uploader.tiles_in_pieces(self.kernels, matrix, *order, |piece| {
                    let at = offset + piece.matrix * matrix_bytes + piece.offset;
                    self.gpu.fetch(host, at, piece.address, piece.bytes)
                })
            }
        }
    }

    /// Only the card can pack weights, so even those that stay on the host pass through it.
    fn load_experts(&mut self, index: usize, layer: &CachedLayer) -> Result<()> {
        let slots = self.on_card[&Region::ExpertSlots].address + layer.slots_at as u64;
        let host = self.on_host.get_mut(&Region::HostExperts(index)).expect("every cached layer has claimed one");
        for ((matrix, order), start) in ordered_matrices(&layer.routed).into_iter().zip(layer.offsets) {
            self.uploader.tiles_in_pieces(self.kernels, matrix, order, |piece| {
                let offset_at = |position: usize| position * layer.bytes + start + piece.offset;
                if piece.matrix < layer.own_slots {
                    self.gpu.copy(slots + offset_at(piece.matrix) as u64, piece.address, piece.bytes)?;
                }
                match piece.matrix.checked_sub(layer.fixed) {
                    Some(position) => self.gpu.fetch(host, offset_at(position), piece.address, piece.bytes),
                    None => Ok(()),
                }
            })?;
        }
        Ok(())
    }

    fn load_table(&mut self, table: &Matrix) -> Result<()> {
        if let Some(buffer) = self.on_card.get(&Region::NgramTable) {
            return self.uploader.unpacked(buffer.address, table);
        }
        let Some(pinned) = self.on_host.get_mut(&Region::NgramTable) else { return Ok(()) };
        let rows = table.bytes(0);
        let pieces = pinned.bytes()[..rows.len()].chunks_mut(TABLE_PIECE_BYTES).zip(rows.chunks(TABLE_PIECE_BYTES));
        for (to, from) in pieces {
            upload::copy_on_all_cores(to, from);
            table.release(addresses(from));
        }
        Ok(())
    }
}
