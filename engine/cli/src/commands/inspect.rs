//! `inspect`: what a file holds, and whether and how it fits.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use pronghorn_gguf::Gguf;
use pronghorn_model::{DraftBlock, FeedForward, Size};
use pronghorn_synth::Shape;

use super::serve::images::{self, ImageFlags};
use crate::device::{DEFAULT_SNAPSHOT_BYTES, DeviceFlags, DeviceKind, Workload, parse_size};
use crate::drafts::DEFAULT_DRAFT_DEPTH;
use crate::flags::{Loaded, ModelFlags, count};
use crate::hub::{self, Wishes};
use crate::rope::RopeFlags;
use crate::terminal::printable;

#[derive(Args)]
pub struct Inspect {
    /// A GGUF file, as for -m, or the shape of a published one: qwen3-8b, qwen3-30b-a3b, qwen3.6-35b-a3b or qwen3.8-flash-next
    file: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Plan for this many tokens in all [as many as fit]
    #[arg(short, long, value_name = "N", value_parser = count(1 << 30))]
    ctx_size: Option<usize>,
    /// Plan for this many sequences at once
    #[arg(long, alias = "np", value_name = "N", value_parser = count(1024))]
    parallel: Option<usize>,
    /// Plan for a desktop card of this size, such as 16G. Of a model on the hub, only the header is then fetched
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "card_memory")]
    card: Option<usize>,
    /// Plan for that card in a host with this much memory [what this one has available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "card", conflicts_with = "host_memory")]
    host: Option<usize>,
    #[command(flatten)]
    images: ImageFlags,
}

impl Inspect {
    /// A shape, or a header from the hub, becomes a sparse file that is deleted as soon as it is mapped.
    fn open(&self) -> Result<Gguf> {
        let is_shape = |file: &Path| !file.exists() && Shape::names().iter().any(|name| file == Path::new(name));
        match (&self.file, &self.model) {
            (Some(file), _) if is_shape(file) => {
                let folder = tempfile::tempdir()?;
                let path = folder.path().join("shape.gguf");
                Shape::open(&file.to_string_lossy())?.write_header(&path)?;
                Ok(Gguf::open_any_format(path)?)
            }
            (Some(file), _) => ModelFlags { model: Some(file.clone()), hf_repo: None }.open(),
            (None, ModelFlags { model: None, hf_repo: Some(name) }) if self.card.is_some() => {
                let folder = tempfile::tempdir()?;
                Ok(Gguf::open_any_format(hub::fetch_header(name, folder.path())?)?)
            }
            (None, model) => model.open(),
        }
    }

    /// The mmproj of a model on the hub. As of the model, `--card` needs only its header.
    fn search_hub(&self) -> Result<Option<Gguf>> {
        let repository = self.model.hf_repo.as_deref().filter(|_| self.file.is_none());
        let Some(name) = repository.filter(|_| self.card.is_some()) else {
            return images::search_hub(repository, Wishes::default());
        };
        let folder = tempfile::tempdir()?;
        Ok(hub::fetch_mmproj_header(name, folder.path())?.map(Gguf::open_any_format).transpose()?)
    }

    /// What `serve` would do with no more flags.
    fn placement(&mut self, loaded: &Loaded) -> Result<Vec<String>> {
        let mut workload = Workload::new(self.ctx_size, self.parallel, None);
        workload.snapshot_bytes = DEFAULT_SNAPSHOT_BYTES;
        match DraftBlock::load(&loaded.file, &loaded.model) {
            Ok(block) => workload.draft_block = block.map(Arc::new),
            Err(error) => tracing::warn!("planning without the draft block, which cannot be used: {error}"),
        }
        if workload.draft_block.is_some() {
            workload.draft_depth = DEFAULT_DRAFT_DEPTH;
            workload.draft_tokens = DEFAULT_DRAFT_DEPTH;
        }
        let images = self.images.plan(loaded, || self.search_hub())?;
        images.make_room(&mut workload, &mut self.device);
        let Some(card_bytes) = self.card else { return Ok(self.device.place(&loaded.model, workload)?.describe()) };
        ensure!(self.device.device != DeviceKind::Cpu, "--card contradicts --device cpu");
        self.device.host_memory = self.host.or(self.device.host_memory);
        let estimate = self.device.estimate(&loaded.model, workload, card_bytes)?;
        let mut lines = estimate.placement.describe();
        let largest = estimate.largest_context.unwrap_or(0).max(estimate.placement.limits.context);
        lines.push(match estimate.largest_whole_context {
            Some(whole) if whole < largest => {
                format!("largest context: {largest} tokens, or {whole} with every matrix on the card")
            }
            _ => format!("largest context: {largest} tokens"),
        });
        Ok(lines)
    }

    pub fn run(mut self) -> Result<()> {
        let mut file = self.open()?;
        self.rope.apply(file.metadata_mut())?;
        let loaded = Loaded::new(file)?;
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
            *formats.entry(tensor.any_format()).or_insert(0) += tensor.bytes().len();
        }
        let formats: Vec<_> = formats.into_iter().map(|(format, bytes)| format!("{format} {}", Size(bytes))).collect();
        writeln!(out, "formats: {}", formats.join(", "))?;
        Ok(writeln!(out, "{}", self.placement(&loaded)?.join("\n"))?)
    }
}
