//! Placing a model in the host's memory.

use pronghorn_cpu::CpuOptions;
use pronghorn_model::{Limits, MemoryPlan, Size};

use crate::{Defaults, Demand, EncoderPlacement, Error, Placement, Preferences, Target, host};

const DEFAULTS: Defaults = Defaults { slots: 4, batch_tokens: 256, max_pool: 1 << 15 };

pub fn options(preferences: &Preferences) -> Result<CpuOptions, Error> {
    let mut options = CpuOptions::default();
    options.threads = preferences.threads.unwrap_or(options.threads);
    options.instruction_set = preferences.instruction_set;
    options.chosen_instruction_set()?;
    Ok(options)
}

pub fn place(demand: &Demand) -> Result<Placement, Error> {
    let model = demand.model;
    let block = demand.workload.draft_block.clone();
    let cache_types = demand.preferences.cache_types;
    let plan = |limits: &Limits| pronghorn_cpu::plan_with_draft_block(model, block.as_deref(), limits, cache_types);
    // Mapped weights can be paged in and out, so only the rest has to fit.
    let unmapped = |limits: &Limits| MemoryPlan { weights: 0, ..plan(limits) };
    let encoder = EncoderPlacement::new(demand, None)?;
    let free =
        host::free_memory(demand.preferences).saturating_sub(encoder.as_ref().map_or(0, EncoderPlacement::bytes));
    let limits = demand.fit(&demand.sizes(&DEFAULTS), free, unmapped);
    let limits = limits.map_err(|shortfall| Error::TooLittleMemory {
        device: "the host".into(),
        shortfall,
        fits_with_larger_host: false,
    })?;
    let plan = plan(&limits);
    if plan.weights > free {
        tracing::warn!(
            "the weights ({}) exceed free memory, so they will be read from disk again and again",
            Size(plan.weights)
        );
    }
    let mut options = options(demand.preferences)?;
    options.cache_types = cache_types;
    options.waits_for_experts = demand.workload.is_benchmark;
    options.weight_bytes = (free - unmapped(&limits).total()).saturating_sub(demand.preferences.reserved_bytes);
    let snapshot_bytes = demand.workload.snapshot_bytes;
    Ok(Placement {
        model: model.clone(),
        target: Target::Cpu(options, block),
        encoder,
        limits,
        plan,
        host_bytes: 0,
        snapshot_bytes,
        usual_batch_tokens: limits.batch_tokens,
    })
}
