//! `run`: one answer, or an interactive chat.

mod attachment;
mod command;
mod saved;
mod screen;
mod session;
mod speaker;
mod terminal;

use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use encoding_rs_io::DecodeReaderBytes;
use pronghorn_chat::{Chat, Place};
use pronghorn_model::Images;
use pronghorn_runtime::{Scheduler, Settings};

use super::serve::compatible::Compatible;
use super::serve::images::{self, ImageFlags};
use crate::device::{DeviceFlags, Workload};
use crate::drafts::DraftFlags;
use crate::flags::{Loaded, ModelFlags, SamplingFlags};
use crate::source::{SourceFlags, read_text};
use attachment::Attachment;
use session::{NO_ENCODER, Session};
use speaker::Speaker;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Without one, a terminal gets a chat, and each line of a pipe is a turn
    #[arg(short, long, allow_hyphen_values = true, group = "text")]
    prompt: Option<String>,
    /// A file that holds the prompt
    #[arg(short, long, value_name = "FILE", group = "text")]
    file: Option<PathBuf>,
    /// A picture that goes with the first message; several may be given, or listed with commas
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// A system message
    #[arg(long, alias = "sys", value_name = "TEXT", conflicts_with = "raw")]
    system_prompt: Option<String>,
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "system_prompt"])]
    system_prompt_file: Option<PathBuf>,
    /// The most tokens in an answer; -1 is no limit
    #[arg(short, long, value_name = "N", default_value = "-1", allow_negative_numbers = true)]
    n_predict: i64,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, requires = "text")]
    raw: bool,
    /// The context, in tokens; 0 is as much as fits
    #[arg(short, long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u32).range(..=1 << 30))]
    ctx_size: u32,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    pub compatible: Compatible,
}

/// The line break that ends a file is no part of its text.
fn read_prompt(path: &Path) -> Result<String> {
    Ok(read_text(path)?.lines().collect::<Vec<_>>().join("\n"))
}

impl Run {
    pub fn run(mut self) -> Result<()> {
        self.prompt = self.file.as_deref().map(read_prompt).transpose()?.or(self.prompt);
        self.system_prompt = self.system_prompt_file.as_deref().map(read_prompt).transpose()?.or(self.system_prompt);
        let attachments = Attachment::read_lists(&self.image)?;
        let loaded = Loaded::new(self.source.open(&self.model)?)?;
        let drafts = self.drafts.plan(&loaded, self.model.hf_repo.as_deref(), self.source.wishes())?;
        // One answer to a text needs no encoder.
        let may_see = self.prompt.is_none() || !attachments.is_empty();
        let repository = self.model.hf_repo.as_deref().filter(|_| may_see);
        let images = self.images.plan(&loaded, || images::search_hub(repository, self.source.wishes()))?;
        ensure!(attachments.is_empty() || images.has_encoder(), "--image: {NO_ENCODER}");
        self.compatible.apply(&mut self.device, &loaded.model)?;
        let (tokenizer, sampler) = (loaded.tokenizer()?, self.sampling.sampler(loaded.file.metadata())?);
        let stored = || Chat::stored(loaded.file.metadata())?.context("the file has no chat template; use --raw");
        let chat = (!self.raw).then(stored).transpose()?;
        let mut workload = Workload::new(Some(self.ctx_size as usize).filter(|&tokens| tokens > 0), Some(1), None);
        drafts.make_room(&mut workload);
        images.make_room(&mut workload, &mut self.device);
        let placement = self.device.place(&loaded.model, workload)?;
        let image_cache = images.start(&placement)?;
        let mut backend = placement.start()?;
        let context = backend.limits().context;
        let mut settings =
            Settings::of(&loaded.model, if self.prompt.is_some() { 0 } else { 3 * backend.snapshot_bytes() });
        settings.drafting = drafts.drafting(&*backend);
        let scheduler = Scheduler::new(&mut *backend, settings);
        let max_tokens = self.n_predict.try_into().unwrap_or(usize::MAX);
        let mut speaker = Speaker { scheduler, tokenizer: &tokenizer, sampler, max_tokens, context, stop: None };

        let Some(chat) = chat else {
            let prompt = tokenizer.encode_prompt(&self.prompt.unwrap_or_default());
            return speaker.answer(prompt, Images::default(), Vec::new(), Place::Answer).map(drop);
        };
        let mut session = Session::new(chat, speaker, self.system_prompt, image_cache);
        attachments.into_iter().try_for_each(|image| session.attach(image).map(drop))?;
        if let Some(text) = self.prompt {
            return session.take_turn(&text);
        }
        if io::stdin().is_terminal() {
            return terminal::chat(session);
        }
        for line in BufReader::new(DecodeReaderBytes::new(io::stdin())).lines() {
            let line = line.context("cannot read stdin")?;
            if !line.trim().is_empty() {
                session.take_turn(&line)?;
            }
        }
        Ok(())
    }
}
