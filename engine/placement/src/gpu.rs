//! Placing a model on a card.

use std::cell::LazyCell;

use pronghorn_cuda::{Card, CudaOptions, Footprint, Gpu, TablePlace, footprint};
use pronghorn_model::{Limits, PAGE_TOKENS, Size};
use pronghorn_runtime::{DoesNotFit, Remedy};

use crate::room::{HOST_RESERVE, Room};
use crate::{Defaults, Demand, EncoderPlacement, Error, Placement, Target};

const DEFAULTS: Defaults = Defaults { slots: 32, batch_tokens: 2048, max_pool: usize::MAX };
/// Prompts are read faster in steps of this many tokens, because each expert then has enough to fill its tiles. The plan
/// takes the first size that it has memory for.
const LONG_BATCH_TOKENS: [usize; 2] = [8192, 4096];
/// The scratch memory for such steps may take one in so many of the KV cache's pages.
const LONG_BATCH_PAGE_DIVISOR: usize = 16;
/// If only a crowd of short prompts could fill such a step, that memory may also add at most one part in so many to the plan.
const CROWD_BATCH_GROWTH_DIVISOR: usize = 50;
/// Recent snapshots may take one in so many of the bytes that a plan leaves unused on the card.
const SNAPSHOT_SPARE_DIVISOR: usize = 4;
/// Weights leave the card sooner than an unset context falls below this.
pub const LEAST_CONTEXT: usize = 4096;
/// Pinned buffers and snapshots may take this much of the host's reserve.
const BUFFER_BYTES: usize = HOST_RESERVE / 8;
const LEAST_SNAPSHOT_BYTES: usize = HOST_RESERVE / 4;

pub fn open_gpu(portable: bool) -> Result<Gpu, pronghorn_cuda::Error> {
    let mut gpu = Gpu::open()?;
    if portable {
        gpu.make_portable();
    }
    Ok(gpu)
}

/// Where the n-gram table is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    In(TablePlace),
    Disk,
}

impl Table {
    pub fn apply(self, options: &mut CudaOptions) {
        options.table_on_disk = self == Self::Disk;
        if let Self::In(place) = self {
            options.table_place = place;
        }
    }
}

pub struct Choice {
    pub limits: Limits,
    pub options: CudaOptions,
}

pub struct Planner<'a> {
    pub demand: &'a Demand<'a>,
    pub card: Card,
    pub room: Room,
    /// The user's choice.
    pub table: Option<Table>,
    /// Its memory is not part of `room`.
    pub encoder: Option<EncoderPlacement>,
}

impl<'a> Planner<'a> {
    pub const LEAST_LIMITS: Limits = Limits { slots: 1, pages: 1, batch_tokens: 1, batch_outputs: 1, context: 1 };

    pub fn new(card: Card, mut room: Room, demand: &'a Demand) -> Result<Self, Error> {
        let preferences = demand.preferences;
        let table = if preferences.table_on_disk { Some(Table::Disk) } else { preferences.table_place.map(Table::In) };
        let encoder = EncoderPlacement::new(demand, Some(&card))?;
        if let Some(encoder) = &encoder {
            let memory = if encoder.is_on_card() || card.integrated { &mut room.card } else { &mut room.host };
            *memory = memory.saturating_sub(encoder.bytes());
        }
        let planner = Self { demand, card, room, table, encoder };
        // What the kernels cannot do shows in any plan, so the searches need not expect errors.
        let least = Limits { batch_tokens: demand.sizes(&DEFAULTS).batch_tokens, ..Self::LEAST_LIMITS };
        footprint(&planner.card, demand.model, &least, &planner.options(Table::Disk))?;
        Ok(planner)
    }

    /// `gpu` is None if the card is imagined.
    pub fn place(self, gpu: Option<Gpu>) -> Result<Placement, Error> {
        let Choice { limits: usual_limits, mut options } = self.choose()?;
        let limits = self.with_long_batches(&usual_limits, &options).unwrap_or(usual_limits);
        let takes_snapshots = self.demand.model.is_recurrent() && options.snapshot_budget > 0;
        // If weights are on the host, the card is full, or the user wants the rest of it left alone.
        if takes_snapshots && is_whole(&options) && !self.card.integrated {
            let left_over = self.room.card.saturating_sub(self.footprint(&limits, &options).card.total());
            options.idle_card_bytes = left_over / SNAPSHOT_SPARE_DIVISOR;
        }
        let Footprint { card: plan, host_bytes, .. } = footprint(&self.card, self.demand.model, &limits, &options)?;
        let keeps_weights_on_host = !is_whole(&options)
            || self.table_bytes() > 0 && options.table_place == TablePlace::Host && !options.table_on_disk;
        let host_room = if self.card.integrated { self.room.card.saturating_sub(plan.total()) } else { self.room.host };
        if keeps_weights_on_host && host_bytes > host_room + BUFFER_BYTES {
            return Err(Error::TooLittleHostMemory { needed: host_bytes, free: host_room });
        }
        let spare_host_bytes = self.room.snapshots + self.room.host.saturating_sub(host_bytes);
        options.snapshot_budget = options.snapshot_budget.min(spare_host_bytes.max(LEAST_SNAPSHOT_BYTES));
        Ok(Placement {
            model: self.demand.model.clone(),
            encoder: self.encoder,
            limits,
            usual_batch_tokens: usual_limits.batch_tokens,
            plan,
            host_bytes,
            snapshot_bytes: options.snapshot_budget,
            target: Target::Cuda { card: self.card.into(), gpu, options },
        })
    }

    fn choose(&self) -> Result<Choice, Error> {
        let too_little = |device: String| {
            |shortfall: DoesNotFit| {
                let may_be_the_host = shortfall.remedy() == Remedy::SmallerModel && !self.card.integrated;
                let fits_with_larger_host = may_be_the_host && self.fits_with_larger_host();
                Error::TooLittleMemory { device, shortfall, fits_with_larger_host }
            }
        };
        let card = match self.encoder.as_ref().filter(|encoder| encoder.is_on_card()) {
            Some(encoder) => format!("{}, less {} for the vision encoder", self.card.name, Size(encoder.bytes())),
            None => self.card.name.clone(),
        };
        let has_budget = self.demand.preferences.expert_bytes.is_some() || self.demand.preferences.host_layers > 0;
        if self.card.integrated {
            if has_budget {
                tracing::info!("no weights are kept off {}, since its memory is the host's", self.card.name);
            }
            return self.whole().map_err(too_little(card));
        }
        let may_fit = self.footprint(&Self::LEAST_LIMITS, &self.options(Table::Disk)).card.total() <= self.room.card;
        let whole = if may_fit && !has_budget { self.whole().ok() } else { None };
        match whole {
            Some(whole) if self.has_useful_context(&whole.limits) => Ok(whole),
            _ => {
                let device = format!("{card}, with {} of the host's memory to spare,", Size(self.room.host));
                self.offload().or_else(|shortfall| whole.ok_or(shortfall)).map_err(too_little(device))
            }
        }
    }

    /// Limits with larger steps, if the KV cache has room for that many prompt tokens and the card has memory to spare.
    fn with_long_batches(&self, usual: &Limits, options: &CudaOptions) -> Option<Limits> {
        if !is_whole(options) || self.demand.preferences.batch_tokens.is_some() {
            return None;
        }
        let tokens_per_slot = usual.context.min(usual.pages * PAGE_TOKENS / usual.slots);
        let bytes = |limits: &Limits| self.footprint(limits, options).card.total();
        let usual_bytes = LazyCell::new(|| bytes(usual));
        let mut sizes = LONG_BATCH_TOKENS.into_iter().filter(|&size| size <= tokens_per_slot * usual.slots);
        sizes.find_map(|batch_tokens| {
            let long = self.fit(&Defaults { batch_tokens, ..DEFAULTS }, options).ok()?;
            let keeps_pages = long.pages >= usual.pages - usual.pages / LONG_BATCH_PAGE_DIVISOR;
            let keeps_room = keeps_pages && long.slots == usual.slots && long.context == usual.context;
            let grows_little = || bytes(&long) <= *usual_bytes + *usual_bytes / CROWD_BATCH_GROWTH_DIVISOR;
            (keeps_room && (tokens_per_slot >= batch_tokens || grows_little())).then_some(long)
        })
    }

    /// Of one sequence: with all weights on the card, and with as few as the host allows.
    pub fn largest_contexts(&self) -> [Option<usize>; 2] {
        let options = self.options(self.table.unwrap_or(Table::Disk));
        let whole = self.fit(&Defaults { slots: 1, ..DEFAULTS }, &options).ok().map(|limits| limits.context);
        [whole, if self.card.integrated { None } else { self.largest_offloaded_context() }]
    }

    /// With every matrix on the card.
    fn whole(&self) -> Result<Choice, DoesNotFit> {
        let fit = |table| self.fit(&DEFAULTS, &self.options(table));
        let on_card = Table::In(TablePlace::Device);
        let off_card = self.table_off_card(self.room.host);
        let table = match self.table {
            Some(table) => table,
            None if self.table_bytes() == 0 => on_card,
            None if choose_table_place(fit(on_card).ok(), fit(off_card).ok()) == TablePlace::Device => on_card,
            None => off_card,
        };
        Ok(Choice { limits: fit(table)?, options: self.options(table) })
    }

    pub fn has_useful_context(&self, limits: &Limits) -> bool {
        let sizes = self.demand.sizes(&DEFAULTS);
        sizes.pool.is_some() || limits.context >= sizes.context.min(LEAST_CONTEXT)
    }

    fn table_bytes(&self) -> usize {
        self.demand.model.ngram().map_or(0, |ngram| ngram.table.total_bytes())
    }

    pub fn table_off_card(&self, spare_host_bytes: usize) -> Table {
        if self.table_bytes() <= spare_host_bytes { Table::In(TablePlace::Host) } else { Table::Disk }
    }

    pub fn options(&self, table: Table) -> CudaOptions {
        let mut options = CudaOptions::default();
        options.draft_tokens = self.demand.workload.draft_tokens;
        options.draft_block = self.demand.workload.draft_block.clone();
        options.draft_depth = self.demand.workload.draft_depth;
        options.takes_images = self.demand.workload.vision.is_some();
        options.snapshot_budget = self.demand.workload.snapshot_bytes;
        options.deterministic = self.demand.preferences.deterministic;
        options.cache_types = self.demand.preferences.cache_types;
        table.apply(&mut options);
        options
    }

    /// Limits that the kernels cannot reach fit no card.
    pub fn footprint(&self, limits: &Limits, options: &CudaOptions) -> Footprint {
        footprint(&self.card, self.demand.model, limits, options).unwrap_or_else(|_| {
            let mut impossible = Footprint::default();
            impossible.card.scratch = usize::MAX;
            impossible
        })
    }

    pub fn fit(&self, defaults: &Defaults, options: &CudaOptions) -> Result<Limits, DoesNotFit> {
        self.demand.fit(&self.demand.sizes(defaults), self.room.card, |limits| self.footprint(limits, options).card)
    }
}

fn is_whole(options: &CudaOptions) -> bool {
    options.expert_cache.is_none() && options.host_layers == 0
}

/// The n-gram table is a little faster on the card, but not worth a shorter context or fewer slots. The arguments are
/// the limits that fit with the table in each place.
fn choose_table_place(on_device: Option<Limits>, on_host: Option<Limits>) -> TablePlace {
    match (on_device, on_host) {
        (Some(device), Some(host)) if device.context >= host.context && device.slots >= host.slots => {
            TablePlace::Device
        }
        _ => TablePlace::Host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_leaves_the_card_for_context_or_slots_but_not_for_a_larger_pool() {
        let roomy = Limits { slots: 32, pages: 20_000, batch_tokens: 2048, batch_outputs: 32, context: 262_144 };
        let place = |on_device| choose_table_place(on_device, Some(roomy));
        assert_eq!(place(Some(Limits { pages: 5000, ..roomy })), TablePlace::Device);
        assert_eq!(place(Some(Limits { pages: 1, context: 64, ..roomy })), TablePlace::Host);
        assert_eq!(place(Some(Limits { slots: 8, ..roomy })), TablePlace::Host);
        assert_eq!(place(None), TablePlace::Host);
    }
}
