//! `serve`: the server, with llama-server's flags.

mod chat;
mod compatible;
mod http;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::BoolishValueParser;
use pronghorn_runtime::Settings;
use pronghorn_server::{Offer, Server};

use crate::device::{DeviceFlags, Workload};
use crate::drafts::DraftFlags;
use crate::flags::{ModelFlags, SamplingFlags, count};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// The model's name in replies [its path]
    #[arg(short, long, env = "LLAMA_ARG_ALIAS")]
    alias: Option<String>,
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
    #[arg(long, value_name = "on|off", default_value = "on", num_args = 0..=1, default_missing_value = "on", value_parser = BoolishValueParser::new(), action = clap::ArgAction::Set, env = "LLAMA_ARG_FIT")]
    fit: bool,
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
    #[arg(long, value_parser = BoolishValueParser::new(), env = "LLAMA_ARG_NO_CACHE_PROMPT")]
    no_cache_prompt: bool,
    /// Answers that may wait for a slot before requests get a 429
    #[arg(long, value_name = "N", default_value = "1024")]
    max_queue: u16,
    #[command(flatten)]
    http: http::HttpFlags,
    #[command(flatten)]
    chat: chat::ChatFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    compatible: compatible::Compatible,
}

impl Serve {
    pub fn run(mut self) -> Result<()> {
        self.compatible.check()?;
        let http = self.http.settings()?;
        let place = format!("{}:{}", http.host, http.port);
        let server = Server::bind(http).with_context(|| format!("cannot listen on {place}"))?;

        let loaded = self.model.load()?;
        let drafts = self.drafts.plan(&loaded, self.model.hf_repo.as_deref())?;
        let (model, metadata) = (&loaded.model, loaded.file.metadata());
        self.compatible.apply(&mut self.device, model)?;
        let mut offer = Offer::new(
            loaded.file.path().display().to_string(),
            model.context_length,
            loaded.tokenizer()?,
            self.sampling.sampler(metadata)?,
        );
        self.chat.apply(&mut offer, metadata)?;
        let listed_name = self.model.model.filter(|path| !path.exists()).map(|name| name.display().to_string());
        offer.name = self.alias.or(self.model.hf_repo).or(listed_name).unwrap_or(offer.name);
        offer.fixed_seed = self.sampling.seed().is_some();
        offer.max_tokens = self.n_predict.try_into().unwrap_or(usize::MAX);
        (offer.reuse_prompts, offer.queue) = (!self.no_cache_prompt, self.max_queue.into());

        let mut workload = Workload::default();
        let pool = Some(self.ctx_size as usize).filter(|&tokens| tokens > 0);
        workload.pool = pool.or((!self.fit).then_some(model.context_length));
        workload.slots = usize::try_from(self.parallel).ok().filter(|&slots| slots > 0);
        workload.context = self.kv_unified_per_slot.map(|tokens| tokens.min(model.context_length));
        drafts.make_room(&mut workload);
        let placement = self.device.place(model, workload)?;
        offer.placement = placement.describe();
        offer.memory_plan = Some(placement.plan);
        let mut backend = placement.start()?;
        let snapshot_budget = usize::try_from(self.cache_ram).map_or(usize::MAX, |mebibytes| mebibytes << 20);
        if snapshot_budget < backend.snapshot_bytes() {
            tracing::info!("--cache-ram holds no snapshot of this model, so every prompt is computed whole");
        }
        let mut settings = Settings::of(model, snapshot_budget);
        settings.drafting = drafts.drafting(&*backend);
        Ok(server.serve(offer, &mut *backend, settings)?)
    }
}
