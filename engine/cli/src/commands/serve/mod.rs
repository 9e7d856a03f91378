//! `serve`: the server, with llama-server's flags.

pub mod budgets;
mod chat;
pub mod compatible;
mod defaults;
mod embeddings;
mod file_type;
mod http;
pub mod images;
mod media;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pronghorn_model::Size;
use pronghorn_runtime::Settings;
use pronghorn_server::{Offer, Server};

use crate::device::{DeviceFlags, Workload};
use crate::drafts::DraftFlags;
use crate::flags::{Loaded, ModelFlags, SamplingFlags, count};
use crate::llama::parse_switch;
use crate::source::SourceFlags;

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// The model's name in replies, and any others after commas [its path]
    #[arg(short, long, env = "LLAMA_ARG_ALIAS")]
    alias: Option<String>,
    /// Labels for /v1/models, separated by commas
    #[arg(long)]
    tags: Option<String>,
    /// Tokens in the pool that all requests share; 0 is as many as fit
    #[arg(short, long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u32).range(..1 << 30), env = "LLAMA_ARG_CTX_SIZE")]
    ctx_size: u32,
    /// Requests that run at once; -1 is 32 on a GPU and 4 on a CPU, if they fit
    #[arg(long, alias = "np", value_name = "N", default_value = "-1", allow_negative_numbers = true, value_parser = clap::value_parser!(i16).range(-1..=1024), env = "LLAMA_ARG_N_PARALLEL")]
    parallel: i16,
    /// The most tokens that one request may hold [the model's context]
    #[arg(long, value_name = "N", value_parser = count(1 << 30), env = "LLAMA_ARG_KV_UNIFIED_PER_SLOT")]
    kv_unified_per_slot: Option<usize>,
    /// Off: an unset -c is the model's context, whether or not that fits
    #[arg(long, value_name = "on|off", default_value = "on", num_args = 0..=1, default_missing_value = "on", value_parser = parse_switch, action = clap::ArgAction::Set, env = "LLAMA_ARG_FIT")]
    fit: bool,
    /// Refuse to start if fitting leaves a request fewer tokens than this
    #[arg(long, value_name = "N")]
    fit_ctx: Option<usize>,
    /// The most tokens in an answer, unless its request says; -1 is no limit
    #[arg(
        short,
        long,
        alias = "predict",
        value_name = "N",
        default_value = "-1",
        allow_negative_numbers = true,
        env = "LLAMA_ARG_N_PREDICT"
    )]
    n_predict: i64,
    /// MiB of host memory for snapshots of recurrent state; -1 is no limit
    #[arg(
        long,
        alias = "cram",
        value_name = "MIB",
        default_value = "8192",
        allow_negative_numbers = true,
        env = "LLAMA_ARG_CACHE_RAM"
    )]
    cache_ram: i32,
    /// Compute every prompt whole, unless its request says otherwise
    #[arg(long, value_parser = parse_switch, env = "LLAMA_ARG_NO_CACHE_PROMPT")]
    no_cache_prompt: bool,
    /// Answers that may wait for a slot before requests get a 429
    #[arg(long, value_name = "N", default_value = "1024")]
    max_queue: u16,
    /// A folder in which /slots may save and restore
    #[arg(long, value_name = "FOLDER")]
    slot_save_path: Option<PathBuf>,
    /// Show the devices that --device takes, and exit
    #[arg(long)]
    list_devices: bool,
    #[command(flatten)]
    http: http::HttpFlags,
    #[command(flatten)]
    chat: chat::ChatFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    images: images::ImageFlags,
    #[command(flatten)]
    media: media::MediaFlags,
    #[command(flatten)]
    defaults: defaults::RequestDefaults,
    #[command(flatten)]
    embeddings: embeddings::EmbeddingFlags,
    #[command(flatten)]
    pub compatible: compatible::Compatible,
}

fn list_devices() -> Result<()> {
    let mut out = io::stdout();
    writeln!(out, "Available devices:")?;
    match pronghorn_placement::open_gpu(false) {
        Ok(gpu) => writeln!(out, "  CUDA0: {} ({} free)", gpu.card().name, Size(gpu.free_bytes()?))?,
        Err(error) => tracing::info!("{error}"),
    }
    Ok(writeln!(out, "  cpu")?)
}

fn names(list: Option<String>) -> Vec<String> {
    list.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect()
}

impl Serve {
    pub fn run(mut self) -> Result<()> {
        if self.list_devices {
            return list_devices();
        }
        if let Some(folder) = &self.slot_save_path {
            ensure!(folder.is_dir(), "--slot-save-path: {} is not a folder", folder.display());
        }
        self.media.check()?;
        let http = self.http.settings()?;
        let place = format!("{}:{}", http.host, http.port);
        let server = Server::bind(http).with_context(|| format!("cannot listen on {place}"))?;

        let mut file = self.source.open(&self.model)?;
        let classifier = file.take_tensor(embeddings::CLASSIFIER);
        let loaded = Loaded::new(file)?;
        let drafts = self.drafts.plan(&loaded, self.model.hf_repo.as_deref(), self.source.wishes())?;
        let (model, metadata) = (&loaded.model, loaded.file.metadata());
        self.compatible.apply(&mut self.device, model)?;
        let mut offer = Offer::new(
            loaded.file.path().display().to_string(),
            model.context_length,
            loaded.tokenizer()?,
            self.sampling.sampler(metadata)?,
        );
        let search = || images::search_hub(self.model.hf_repo.as_deref(), self.source.wishes());
        let images = self.images.plan(&loaded, search)?;
        self.chat.apply(&mut offer, metadata)?;
        self.defaults.apply(&mut offer)?;
        self.embeddings.apply(&mut offer, metadata, model, classifier)?;
        offer.aliases = names(self.alias);
        offer.tags = names(self.tags);
        offer.file_type = file_type::name(metadata).into();
        offer.slot_folder = self.slot_save_path;
        let listed_name = self.model.model.filter(|path| !path.exists()).map(|name| name.display().to_string());
        offer.name = offer.aliases.first().cloned().or(self.model.hf_repo).or(listed_name).unwrap_or(offer.name);
        offer.fixed_seed = self.sampling.seed().is_some();
        offer.max_tokens = self.n_predict.try_into().unwrap_or(usize::MAX);
        (offer.reuse_prompts, offer.queue) = (!self.no_cache_prompt, self.max_queue.into());

        let mut workload = Workload::default();
        let pool = Some(self.ctx_size as usize).filter(|&tokens| tokens > 0);
        workload.pool = pool.or((!self.fit).then_some(model.context_length));
        workload.slots = usize::try_from(self.parallel).ok().filter(|&slots| slots > 0);
        workload.context = self.kv_unified_per_slot.map(|tokens| tokens.min(model.context_length));
        let wanted_snapshots = usize::try_from(self.cache_ram).map_or(usize::MAX, |mebibytes| mebibytes << 20);
        workload.snapshot_bytes = wanted_snapshots;
        drafts.make_room(&mut workload);
        images.make_room(&mut workload, &mut self.device);
        let longest = workload.context.unwrap_or(model.context_length);
        let least = self.fit_ctx.filter(|_| workload.pool.is_none()).map(|wanted| wanted.min(longest));
        let placement = self.device.place(model, workload)?;
        if let Some(least) = least {
            let fitted = placement.limits.context;
            ensure!(
                fitted >= least,
                "--fit-ctx asks for {least} tokens, but {fitted} were fitted; set -c, or a smaller -np"
            );
        }
        offer.placement = placement.describe();
        offer.memory_plan = Some(placement.plan);
        let snapshot_budget = placement.snapshot_bytes;
        let usual_batch_tokens = placement.usual_batch_tokens;
        offer.images = images.start(&placement)?.map(|cache| self.media.offer(cache)).transpose()?;
        let mut backend = placement.start()?;
        if model.is_recurrent() && snapshot_budget < wanted_snapshots {
            tracing::info!("--cache-ram is held to {}, which is what the host has to spare", Size(snapshot_budget));
        }
        if snapshot_budget < backend.snapshot_bytes() {
            tracing::info!("--cache-ram holds no snapshot of this model, so every prompt is computed whole");
        }
        let mut settings = Settings::of(model, snapshot_budget);
        settings.usual_batch_tokens = usual_batch_tokens;
        settings.drafting = drafts.drafting(&*backend);
        Ok(server.serve(offer, &mut *backend, settings)?)
    }
}
