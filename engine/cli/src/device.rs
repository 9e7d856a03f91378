//! The flags that choose a device, and the advice when a model does not fit it.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use pronghorn_model::Model;
use pronghorn_placement::{Device, Error, Placement, Preferences};
use pronghorn_runtime::Remedy;

pub use pronghorn_placement::Workload;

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
    /// CPU threads [one for each physical core]
    #[arg(short, long, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..=1024), env = "LLAMA_ARG_THREADS")]
    threads: Option<i64>,
    /// The CPU's instruction set: avx512-vnni, avx512, avx-vnni, avx2, neon-i8mm, neon-dotprod or scalar [the best it has]
    #[arg(long, value_name = "NAME")]
    cpu_isa: Option<pronghorn_cpu::InstructionSet>,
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

impl DeviceFlags {
    pub fn place(&self, model: &Arc<Model>, workload: Workload) -> Result<Placement> {
        pronghorn_placement::place(model, &self.preferences(), workload).map_err(with_advice)
    }

    fn preferences(&self) -> Preferences {
        let mut preferences = Preferences::default();
        preferences.device = match self.device {
            DeviceKind::Auto => Device::Auto,
            DeviceKind::Cpu => Device::Cpu,
            DeviceKind::Cuda => Device::Cuda,
        };
        preferences.threads = self.threads.and_then(|count| count.try_into().ok()).filter(|&count| count > 0);
        preferences.instruction_set = self.cpu_isa;
        preferences.table_place = self.ngram_table.map(|place| match place {
            TablePlace::Device => pronghorn_placement::TablePlace::Device,
            TablePlace::Host => pronghorn_placement::TablePlace::Host,
        });
        preferences.batch_tokens = self.ubatch_size;
        preferences.max_batch_tokens = self.batch_bound;
        preferences.reserved_bytes = (self.fit_target as usize) << 20;
        preferences.portable = self.portable;
        preferences
    }
}

/// Adds the flags that would get past an error.
fn with_advice(error: Error) -> anyhow::Error {
    match &error {
        Error::Gpu(pronghorn_cuda::Error::Unsupported(_)) => anyhow!("{error}; use --device cpu"),
        Error::TooLittleMemory { shortfall, .. } => match shortfall.remedy() {
            Remedy::SmallerPool { tokens } => anyhow!("{error}: use -c {tokens}"),
            Remedy::OneSlot { tokens } => anyhow!("{error}: use -np 1 -c {tokens}"),
            _ => anyhow!("{error}: use a smaller quantisation"),
        },
        _ => error.into(),
    }
}
