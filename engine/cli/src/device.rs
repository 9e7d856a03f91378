//! The flags that choose a device, and the advice when a model does not fit it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use pronghorn_model::Model;
use pronghorn_placement::{Device, Error, Estimate, Placement, Preferences};
use pronghorn_runtime::{DoesNotFit, Remedy};

pub use pronghorn_placement::Workload;

use crate::cache_types::CacheFlags;
use crate::flags::count;

/// The prefix cache's share of the host's memory, as in llama-server.
pub const DEFAULT_SNAPSHOT_BYTES: usize = 8 << 30;
/// Advice on --fit-target leaves this much for a context.
const FIT_MARGIN_MIB: usize = 128;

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
    /// Its rows are read from the file as they are needed
    Disk,
}

#[derive(Args, Clone)]
pub struct DeviceFlags {
    #[arg(long, alias = "dev", value_enum, default_value = "auto", env = "LLAMA_ARG_DEVICE")]
    pub device: DeviceKind,
    /// CPU threads [one for each physical core]
    #[arg(short, long, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..=1024), env = "LLAMA_ARG_THREADS")]
    threads: Option<i64>,
    /// The CPU's instruction set: avx512-vnni, avx512, avx-vnni, avx2, neon-i8mm, neon-dotprod or scalar [the best it has]
    #[arg(long, value_name = "NAME")]
    cpu_isa: Option<pronghorn_cpu::InstructionSet>,
    /// Where the GPU keeps an n-gram table [the first of these that has room]
    #[arg(long, value_enum)]
    pub ngram_table: Option<TablePlace>,
    /// The most tokens in one step [256 on a CPU; 2048 on a GPU, or 8192 for long prompts]
    #[arg(long, alias = "ub", value_name = "N", value_parser = count(1 << 15), env = "LLAMA_ARG_UBATCH")]
    ubatch_size: Option<usize>,
    #[arg(skip)]
    pub batch_bound: Option<usize>,
    #[command(flatten)]
    cache: CacheFlags,
    /// MiB of the device's memory to leave free
    #[arg(long, alias = "fitt", value_name = "MIB", default_value = "1024", env = "LLAMA_ARG_FIT_TARGET")]
    fit_target: u32,
    /// Act as if the card had only this much memory, such as 12G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub card_memory: Option<usize>,
    /// Act as if the host had only this much memory available
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub host_memory: Option<usize>,
    /// The most that routed experts may take of the card.
    #[arg(skip)]
    pub expert_bytes: Option<usize>,
    #[arg(skip)]
    pub host_layers: usize,
    #[arg(skip)]
    pub encoder_on_cpu: bool,
    /// The flags that decide the size of the KV cache, in a command that has no `-c`.
    #[arg(skip)]
    pub sizing_flags: Option<&'static str>,
    /// Use only the GPU instructions and limits that all supported cards have
    #[arg(long)]
    portable: bool,
    /// Give a request the same logits alone, in a crowd, from the cache and with drafts, at some cost in a GPU's speed
    #[arg(long)]
    pub deterministic: bool,
}

impl DeviceFlags {
    pub fn place(&self, model: &Arc<Model>, workload: Workload) -> Result<Placement> {
        pronghorn_placement::place(model, &self.preferences(model), workload).map_err(|error| self.with_advice(error))
    }

    pub fn estimate(&self, model: &Arc<Model>, workload: Workload, card_bytes: usize) -> Result<Estimate> {
        pronghorn_placement::estimate(model, &self.preferences(model), workload, card_bytes)
            .map_err(|error| self.with_advice(error))
    }

    /// Adds the flags that would get past an error.
    fn with_advice(&self, error: Error) -> anyhow::Error {
        match &error {
            Error::Gpu(pronghorn_cuda::Error::Unsupported(_)) => anyhow!("{error}; use --device cpu"),
            Error::TooLittleMemory { shortfall, fits_with_larger_host, .. } => {
                let or_ram = if *fits_with_larger_host { "; it would also fit with more free RAM" } else { "" };
                anyhow!("{error}: {}{or_ram}", self.way_to_fit(shortfall))
            }
            Error::TooLittleHostMemory { .. } => anyhow!("{error}: leave --ngram-table and -ngl unset"),
            _ => error.into(),
        }
    }

    fn way_to_fit(&self, shortfall: &DoesNotFit) -> String {
        let missing_mib = shortfall.missing_bytes().div_ceil(1 << 20);
        let fit_target = (self.fit_target as usize).checked_sub(missing_mib + FIT_MARGIN_MIB);
        match (shortfall.remedy(), self.sizing_flags, fit_target) {
            (Remedy::SmallerPool { .. } | Remedy::OneSlot { .. }, Some(flags), _) => format!("lower {flags}"),
            (Remedy::SmallerPool { tokens }, ..) => format!("use -c {tokens}"),
            (Remedy::OneSlot { tokens }, ..) => format!("use -np 1 -c {tokens}"),
            // The CPU can leave its weights in the file, so only a batch's buffers must fit.
            _ if shortfall.needed().weights == 0 => "use a smaller -ub".into(),
            // The reserve may exceed the free memory by any amount, so no value can be suggested.
            _ if shortfall.missing_bytes() == shortfall.needed().total() => {
                format!(
                    "free some memory, or lower --fit-target from {}, which reserves all that is left",
                    self.fit_target
                )
            }
            (.., Some(target)) => format!("use a smaller quantisation, or --fit-target {target}"),
            _ => "use a smaller quantisation".into(),
        }
    }

    fn preferences(&self, model: &Model) -> Preferences {
        let mut preferences = Preferences::default();
        preferences.device = match self.device {
            DeviceKind::Auto => Device::Auto,
            DeviceKind::Cpu => Device::Cpu,
            DeviceKind::Cuda => Device::Cuda,
        };
        preferences.threads = self.threads.and_then(|count| count.try_into().ok()).filter(|&count| count > 0);
        preferences.instruction_set = self.cpu_isa;
        match self.ngram_table {
            None => {}
            Some(TablePlace::Device) => preferences.table_place = Some(pronghorn_placement::TablePlace::Device),
            Some(TablePlace::Host) => preferences.table_place = Some(pronghorn_placement::TablePlace::Host),
            Some(TablePlace::Disk) => preferences.table_on_disk = true,
        }
        preferences.card_bytes = self.card_memory;
        preferences.host_bytes = self.host_memory;
        preferences.expert_bytes = self.expert_bytes;
        preferences.host_layers = self.host_layers;
        preferences.encoder_on_cpu = self.encoder_on_cpu;
        preferences.batch_tokens = self.ubatch_size;
        preferences.max_batch_tokens = self.batch_bound;
        preferences.reserved_bytes = (self.fit_target as usize) << 20;
        preferences.cache_types = self.cache.types(model);
        preferences.portable = self.portable;
        preferences.deterministic = self.deterministic;
        preferences
    }
}

/// A number and a unit. As on a card's box, a G or a GB is 1,024 MiB.
pub fn parse_size(text: &str) -> Result<usize> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
    let unit_bytes: Option<u64> = match unit.to_ascii_uppercase().as_str() {
        "M" | "MB" | "MIB" => Some(1 << 20),
        "G" | "GB" | "GIB" => Some(1 << 30),
        "T" | "TB" | "TIB" => Some(1 << 40),
        _ => None,
    };
    let number = number.trim().parse::<f64>().ok();
    let (number, unit_bytes) = number.zip(unit_bytes).context("expected a number and a unit, such as 12G or 7500M")?;
    ensure!(number > 0.0, "the size must be above 0");
    Ok((number * unit_bytes as f64) as usize)
}
