//! Choosing a device and starting its backend. Nothing else in the engine names one.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, Gpu};
use pronghorn_model::{Backend, Limits, MemoryPlan, Model, Size};
use pronghorn_runtime::{Wishes, fit};

use crate::flags::count;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DeviceKind {
    /// The GPU if there is one
    Auto,
    #[value(alias = "none")]
    Cpu,
    #[value(alias = "CUDA0")]
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum TablePlace {
    Device,
    Host,
}

#[derive(Args, Clone)]
pub struct DeviceFlags {
    #[arg(long, alias = "dev", value_enum, default_value = "auto", env = "LLAMA_ARG_DEVICE")]
    pub device: DeviceKind,
    /// CPU threads [all cores]
    #[arg(short, long, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..=1024), env = "LLAMA_ARG_THREADS")]
    threads: Option<i64>,
    /// Where the GPU keeps an n-gram table [device, if it fits]
    #[arg(long, value_enum)]
    pub ngram_table: Option<TablePlace>,
    /// The most tokens in one step [2048 on a GPU, 256 on a CPU]
    #[arg(long, alias = "ub", value_name = "N", value_parser = count(1 << 15), env = "LLAMA_ARG_UBATCH")]
    ubatch_size: Option<usize>,
    #[arg(skip)]
    pub batch_bound: Option<usize>,
    /// MiB of the device's memory to leave free
    #[arg(long, alias = "fitt", value_name = "MIB", default_value = "1024", env = "LLAMA_ARG_FIT_TARGET")]
    fit_target: u32,
    /// Use only the GPU instructions and limits that all supported cards have
    #[arg(long)]
    portable: bool,
}

/// What a command needs room for. Unset sizes are fitted.
#[derive(Clone, Copy, Default)]
pub struct Workload {
    pub pool: Option<usize>,
    pub slots: Option<usize>,
    /// The longest sequence, if not the model's own context.
    pub context: Option<usize>,
}

pub struct Placement {
    model: Arc<Model>,
    target: Target,
    pub limits: Limits,
    pub plan: MemoryPlan,
}

enum Target {
    Cpu(CpuOptions),
    Cuda(Gpu, pronghorn_cuda::TablePlace),
}

impl DeviceFlags {
    pub fn place(&self, model: &Arc<Model>, workload: Workload) -> Result<Placement> {
        if self.device == DeviceKind::Cpu {
            return self.place_on_cpu(model, workload);
        }
        match open_gpu(self.portable) {
            Err(error @ pronghorn_cuda::Error::NoGpu(_)) if self.device == DeviceKind::Auto => {
                tracing::info!("using the CPU, as {error}");
                self.place_on_cpu(model, workload)
            }
            gpu => self.place_on_gpu(gpu?, model, workload),
        }
    }

    fn place_on_gpu(&self, gpu: Gpu, model: &Arc<Model>, workload: Workload) -> Result<Placement> {
        use pronghorn_cuda::TablePlace::{Device, Host};
        let wishes = self.wishes(model, workload, 32, 2048);
        let free = gpu.free_bytes()?.saturating_sub((self.fit_target as usize) << 20);
        let attempt = |place| {
            let plan = |limits: &Limits| pronghorn_cuda::plan(gpu.card(), model, limits, place);
            // What the kernels cannot do shows in any plan, so the search need not expect errors.
            plan(&Limits { slots: 1, pages: 1, batch_tokens: wishes.batch_tokens, batch_outputs: 1, context: 1 })?;
            let limits = fit(&wishes, free, |limits| plan(limits).unwrap_or_default());
            let limits = limits.with_context(|| format!("{} has too little memory", gpu.card().name))?;
            anyhow::Ok((place, limits, plan(&limits)?))
        };
        let (place, limits, plan) = match self.ngram_table {
            None if model.ngram().is_some() => attempt(Device).or_else(|_| attempt(Host))?,
            None | Some(TablePlace::Device) => attempt(Device)?,
            Some(TablePlace::Host) => attempt(Host)?,
        };
        Ok(Placement { model: model.clone(), target: Target::Cuda(gpu, place), limits, plan })
    }

    fn wishes(&self, model: &Model, workload: Workload, default_slots: usize, default_batch: usize) -> Wishes {
        let context = workload.context.unwrap_or(model.context_length);
        Wishes {
            pool: workload.pool,
            slots: workload.slots,
            default_pool: context * workload.slots.unwrap_or(default_slots),
            default_slots,
            context,
            batch_tokens: self.ubatch_size.unwrap_or(default_batch).min(self.batch_bound.unwrap_or(usize::MAX)),
        }
    }

    fn place_on_cpu(&self, model: &Arc<Model>, workload: Workload) -> Result<Placement> {
        let mut options = CpuOptions::default();
        options.threads =
            self.threads.and_then(|count| count.try_into().ok()).filter(|&count| count > 0).unwrap_or(options.threads);
        let mut wishes = self.wishes(model, workload, 4, 256);
        wishes.default_pool = wishes.default_pool.min(CPU_POOL_TOKENS);
        // Mapped weights can be paged in and out, so only the rest has to fit.
        let unmapped = |limits: &Limits| MemoryPlan { weights: 0, ..pronghorn_cpu::plan(model, limits) };
        let free = [host_memory("/proc/meminfo", "MemAvailable"), memory_quota()]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(usize::MAX);
        let limits = fit(&wishes, free, unmapped).context("the host has too little memory")?;
        let plan = pronghorn_cpu::plan(model, &limits);
        options.weight_bytes = (free - unmapped(&limits).total()).saturating_sub((self.fit_target as usize) << 20);
        if plan.weights > free {
            tracing::warn!(
                "the weights ({}) exceed free memory, so they will be read from disk again and again",
                Size(plan.weights)
            );
        }
        Ok(Placement { model: model.clone(), target: Target::Cpu(options), limits, plan })
    }
}

pub fn open_gpu(portable: bool) -> Result<Gpu, pronghorn_cuda::Error> {
    let mut gpu = Gpu::open()?;
    if portable {
        gpu.make_portable();
    }
    Ok(gpu)
}

/// The CPU's pool when no size is given.
const CPU_POOL_TOKENS: usize = 1 << 15;

/// The CPU takes each step's activations from the heap. Left alone, glibc returns them to the system at once, and every
/// page faults again at the next step.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 256 << 20)] {
        // SAFETY: `mallopt` takes plain numbers, and changes only where later allocations come from.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// The lowest limit of the control groups that the process is in.
fn memory_quota() -> Option<usize> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = Path::new("/sys/fs/cgroup").join(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    group
        .ancestors()
        .filter_map(|group| std::fs::read_to_string(group.join("memory.max")).ok()?.trim().parse().ok())
        .min()
}

/// A figure in bytes from one of the kernel's tables of `Name: 123 kB`.
pub fn host_memory(table: &str, name: &str) -> Option<usize> {
    let text = std::fs::read_to_string(table).ok()?;
    let figure = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.strip_suffix("kB"))?;
    figure.trim().parse::<usize>().ok().map(|kibibytes| kibibytes << 10)
}

impl Placement {
    /// A line for each fact.
    pub fn describe(&self) -> Vec<String> {
        let Limits { slots, pages, batch_tokens, context, .. } = self.limits;
        let (device, table_place) = match &self.target {
            Target::Cpu(options) => (format!("CPU, {} threads", options.threads), "mapped from the file"),
            Target::Cuda(gpu, pronghorn_cuda::TablePlace::Device) => (gpu.card().name.clone(), "on the card"),
            Target::Cuda(gpu, pronghorn_cuda::TablePlace::Host) => (gpu.card().name.clone(), "in pinned host memory"),
        };
        let pool = pages * pronghorn_model::PAGE_TOKENS;
        let mut lines = vec![
            format!("device: {device}"),
            format!("room: {slots} sequences of up to {context} tokens, {pool} in all, {batch_tokens} in a step"),
            format!("memory: {}", self.plan),
        ];
        lines.extend(self.model.ngram().map(|ngram| {
            format!("n-gram table: {} as {}, {table_place}", Size(ngram.table.total_bytes()), ngram.table.format())
        }));
        lines
    }

    /// For the records of `gate run`.
    fn decisions(&self) -> String {
        let residency = match self.target {
            Target::Cpu(_) => "mapped",
            Target::Cuda(_, pronghorn_cuda::TablePlace::Device) => "device-quantized",
            Target::Cuda(_, pronghorn_cuda::TablePlace::Host) => "host-quantized",
        };
        let kernels = match &self.target {
            Target::Cuda(gpu, _) if !gpu.card().hopper => "portable",
            _ => "native",
        };
        format!(
            "kernels={kernels} cache-type=f16 sparse-attention=gather ngram-residency={residency} table-bytes={}",
            self.plan.ngram_table
        )
    }

    /// The device's highest bytes a second, where that is known.
    pub fn bandwidth(&self) -> Option<f64> {
        match &self.target {
            Target::Cpu(_) => None,
            Target::Cuda(gpu, _) => Some(gpu.card().bandwidth),
        }
    }

    pub fn start(self) -> Result<Box<dyn Backend>> {
        self.describe().iter().for_each(|line| tracing::info!("{line}"));
        tracing::debug!("in effect: {}", self.decisions());
        Ok(match self.target {
            Target::Cpu(options) => {
                keep_freed_memory();
                Box::new(CpuBackend::new(self.model, self.limits, options)?)
            }
            Target::Cuda(gpu, place) => Box::new(CudaBackend::new(gpu, self.model, self.limits, place)?),
        })
    }
}
