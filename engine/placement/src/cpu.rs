//! Placing a model in the host's memory.

use std::path::Path;

use procfs::process::Process;
use procfs::{Current, Meminfo};
use pronghorn_cpu::CpuOptions;
use pronghorn_model::{Limits, MemoryPlan, Size};

use crate::{Defaults, Demand, Error, Placement, Target};

const DEFAULTS: Defaults = Defaults { slots: 4, batch_tokens: 256, max_pool: 1 << 15 };
/// The hierarchy of control groups version 2.
const UNIFIED_HIERARCHY: u32 = 0;

pub fn place(demand: &Demand) -> Result<Placement, Error> {
    let model = demand.model;
    let block = demand.workload.draft_block.clone();
    let plan = |limits: &Limits| pronghorn_cpu::plan_with_draft_block(model, block.as_deref(), limits);
    // Mapped weights can be paged in and out, so only the rest has to fit.
    let unmapped = |limits: &Limits| MemoryPlan { weights: 0, ..plan(limits) };
    let free = [available_memory(), memory_quota()].into_iter().flatten().min().unwrap_or(usize::MAX);
    let limits = demand.fit(&demand.sizes(&DEFAULTS), free, unmapped);
    let limits = limits.map_err(|shortfall| Error::TooLittleMemory { device: "the host".into(), shortfall })?;
    let plan = plan(&limits);
    if plan.weights > free {
        tracing::warn!(
            "the weights ({}) exceed free memory, so they will be read from disk again and again",
            Size(plan.weights)
        );
    }
    let mut options = CpuOptions::default();
    options.threads = demand.preferences.threads.unwrap_or(options.threads);
    options.instruction_set = demand.preferences.instruction_set;
    options.chosen_instruction_set()?;
    options.waits_for_experts = demand.workload.is_benchmark;
    options.weight_bytes = (free - unmapped(&limits).total()).saturating_sub(demand.preferences.reserved_bytes);
    Ok(Placement { model: model.clone(), target: Target::Cpu(options, block), limits, plan })
}

fn available_memory() -> Option<usize> {
    Meminfo::current().ok()?.mem_available?.try_into().ok()
}

/// The lowest limit of the control groups that the process is in.
fn memory_quota() -> Option<usize> {
    let groups = Process::myself().ok()?.cgroups().ok()?;
    let group = groups.into_iter().find(|group| group.hierarchy == UNIFIED_HIERARCHY)?;
    let folder = Path::new("/sys/fs/cgroup").join(group.pathname.trim_start_matches('/'));
    let limit = |folder: &Path| std::fs::read_to_string(folder.join("memory.max")).ok()?.trim().parse().ok();
    folder.ancestors().filter_map(limit).min()
}

/// The CPU takes each step's activations from the heap. Left alone, glibc returns them to the system at once, and every
/// page faults again at the next step.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 256 << 20)] {
        // SAFETY: `mallopt` takes plain numbers, and changes only where later allocations come from.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
