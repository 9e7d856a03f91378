//! The memory that a plan for a card may fill.

use pronghorn_cuda::Gpu;

use crate::{Demand, Error, host};

/// Of the host's memory, for the system and the rest of this process.
pub const HOST_RESERVE: usize = 2 << 30;
/// A machine whose card shares its memory can hang when that runs out, so the system is left more.
const INTEGRATED_RESERVE_SHARE: usize = 16;
/// Snapshots get at most this share of such a machine's memory, whatever their budget.
const INTEGRATED_SNAPSHOT_SHARE: usize = 8;
/// About what the driver takes on a desktop card before anything is allocated.
const DRIVER_BYTES: usize = 400 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub card: usize,
    /// For weights that are kept on the host.
    pub host: usize,
    /// Set aside for snapshots, beyond whatever those weights leave.
    pub snapshots: usize,
}

impl Room {
    pub fn of(gpu: &Gpu, demand: &Demand) -> Result<Self, Error> {
        let preferences = demand.preferences;
        let host = host::free_memory(preferences);
        if gpu.card().integrated {
            return Ok(Self::shared(host.min(preferences.card_bytes.unwrap_or(usize::MAX)), demand));
        }
        let bound = preferences.card_bytes.unwrap_or(usize::MAX).saturating_sub(gpu.used_bytes()?);
        Ok(Self::separate(gpu.free_bytes()?.min(bound), host, demand))
    }

    /// For a card and a host of these sizes, on which nothing else runs.
    pub fn imagined(card_bytes: usize, host_bytes: usize, demand: &Demand) -> Self {
        Self::separate(card_bytes.saturating_sub(DRIVER_BYTES), host_bytes, demand)
    }

    fn separate(card: usize, host: usize, demand: &Demand) -> Self {
        let card = card.saturating_sub(demand.preferences.reserved_bytes);
        Self { card, host: host.saturating_sub(HOST_RESERVE), snapshots: 0 }
    }

    /// The driver's own figure is of no use here, as it counts the page cache as taken.
    fn shared(available: usize, demand: &Demand) -> Self {
        let system = HOST_RESERVE.max(available / INTEGRATED_RESERVE_SHARE) + demand.preferences.reserved_bytes;
        let wanted = if demand.model.is_recurrent() { demand.workload.snapshot_bytes } else { 0 };
        let snapshots = wanted.min(available / INTEGRATED_SNAPSHOT_SHARE);
        Self { card: available.saturating_sub(system + snapshots), host: 0, snapshots }
    }
}
