//! Placing a model on a card.

use pronghorn_cuda::{CudaOptions, Gpu, TablePlace, plan_with_options};
use pronghorn_model::Limits;

use crate::{Defaults, Demand, Error, Placement, Target};

const DEFAULTS: Defaults = Defaults { slots: 32, batch_tokens: 2048, max_pool: usize::MAX };

pub fn open_gpu(portable: bool) -> Result<Gpu, pronghorn_cuda::Error> {
    let mut gpu = Gpu::open()?;
    if portable {
        gpu.make_portable();
    }
    Ok(gpu)
}

pub fn place(gpu: Gpu, demand: &Demand) -> Result<Placement, Error> {
    let model = demand.model;
    let sizes = demand.sizes(&DEFAULTS);
    let free = gpu.free_bytes()?.saturating_sub(demand.preferences.reserved_bytes);
    let options_for = |table_place| {
        let mut options = CudaOptions::default();
        options.table_place = table_place;
        options.draft_tokens = demand.workload.draft_tokens;
        options.draft_block = demand.workload.draft_block.clone();
        options.draft_depth = demand.workload.draft_depth;
        options
    };
    let plan = |limits: &Limits, table_place| plan_with_options(gpu.card(), model, limits, options_for(table_place));
    // What the kernels cannot do shows in any plan, so the search need not expect errors.
    let least = Limits { slots: 1, pages: 1, batch_tokens: sizes.batch_tokens, batch_outputs: 1, context: 1 };
    plan(&least, TablePlace::Device)?;
    let fit = |table_place| demand.fit(&sizes, free, |limits| plan(limits, table_place).unwrap_or_default());

    let table_place = match demand.preferences.table_place {
        Some(table_place) => table_place,
        None if model.ngram().is_some() => choose_table_place(fit(TablePlace::Device).ok(), fit(TablePlace::Host).ok()),
        None => TablePlace::Device,
    };
    let limits = fit(table_place);
    let limits = limits.map_err(|shortfall| Error::TooLittleMemory { device: gpu.card().name.clone(), shortfall })?;
    let plan = plan(&limits, table_place)?;
    Ok(Placement { model: model.clone(), target: Target::Cuda(gpu, options_for(table_place)), limits, plan })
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
