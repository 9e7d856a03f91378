//! `inspect`: what a file holds, and whether and how it fits.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pronghorn_model::{FeedForward, Size};

use crate::device::{DeviceFlags, Workload};
use crate::flags::{ModelFlags, count};
use crate::terminal::printable;

#[derive(Args)]
pub struct Inspect {
    /// A GGUF file; the same as -m
    file: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Plan for this many tokens in all [as many as fit]
    #[arg(short, long, value_name = "N", value_parser = count(1 << 30))]
    ctx_size: Option<usize>,
    /// Plan for this many sequences at once
    #[arg(long, alias = "np", value_name = "N", value_parser = count(1024))]
    parallel: Option<usize>,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let loaded = self.file.map_or(self.model, |file| ModelFlags { model: Some(file), hf_repo: None }).load()?;
        let (model, mut out) = (&loaded.model, io::stdout());
        let name = loaded.file.metadata().optional::<String>("general.name")?;
        writeln!(out, "model: {} ({})", printable(name.as_deref().unwrap_or("unnamed")), model.architecture)?;
        writeln!(
            out,
            "sizes: width {}, vocabulary {}, context {}",
            model.width, model.vocabulary, model.context_length
        )?;
        let sparse = model.attention_layers().filter(|attention| attention.indexer.is_some()).count();
        let (attention, delta_net) = (model.attention_layers().count(), model.delta_net_layers().count());
        writeln!(out, "layers: {attention} attention ({sparse} sparse), {delta_net} DeltaNet")?;
        if let Some(FeedForward::Experts(experts)) = model.layers.first().map(|layer| &layer.feed) {
            let shared = if experts.shared.is_some() { ", and a shared one" } else { "" };
            writeln!(out, "experts: {} of {}{shared}", experts.used, experts.router.rows())?;
        }
        let mut formats = BTreeMap::new();
        for tensor in loaded.file.tensors() {
            *formats.entry(tensor.format()).or_insert(0) += tensor.bytes().len();
        }
        let formats: Vec<_> = formats.into_iter().map(|(format, bytes)| format!("{format} {}", Size(bytes))).collect();
        writeln!(out, "formats: {}", formats.join(", "))?;
        let placement = self.device.place(model, Workload::new(self.ctx_size, self.parallel, None))?;
        Ok(writeln!(out, "{}", placement.describe().join("\n"))?)
    }
}
