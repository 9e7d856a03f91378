//! `run`: one answer, or an interactive chat.

mod command;
mod saved;
mod screen;
mod session;
mod speaker;
mod terminal;

use std::io::{self, BufRead, BufReader, IsTerminal};

use anyhow::{Context, Result};
use clap::Args;
use encoding_rs_io::DecodeReaderBytes;
use pronghorn_chat::{Chat, Place};
use pronghorn_runtime::{Scheduler, Settings};

use crate::device::{DeviceFlags, Workload};
use crate::drafts::DraftFlags;
use crate::flags::{ModelFlags, SamplingFlags, count};
use session::Session;
use speaker::Speaker;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Without one, a terminal gets a chat, and each line of a pipe is a turn
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A system message
    #[arg(long, alias = "sys", value_name = "TEXT", conflicts_with = "raw")]
    system_prompt: Option<String>,
    /// The most tokens in an answer; -1 is no limit
    #[arg(short, long, value_name = "N", default_value = "-1", allow_negative_numbers = true)]
    n_predict: i64,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, requires = "prompt")]
    raw: bool,
    /// The context, in tokens [as much as fits]
    #[arg(short, long, value_name = "N", value_parser = count(1 << 30))]
    ctx_size: Option<usize>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafts: DraftFlags,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let loaded = self.model.load()?;
        let drafts = self.drafts.plan(&loaded, self.model.hf_repo.as_deref())?;
        let (tokenizer, sampler) = (loaded.tokenizer()?, self.sampling.sampler(loaded.file.metadata())?);
        let stored = || Chat::stored(loaded.file.metadata())?.context("the file has no chat template; use --raw");
        let chat = (!self.raw).then(stored).transpose()?;
        let mut workload = Workload::new(self.ctx_size, Some(1), None);
        drafts.make_room(&mut workload);
        let mut backend = self.device.place(&loaded.model, workload)?.start()?;
        let context = backend.limits().context;
        let mut settings =
            Settings::of(&loaded.model, if self.prompt.is_some() { 0 } else { 3 * backend.snapshot_bytes() });
        settings.drafting = drafts.drafting(&*backend);
        let scheduler = Scheduler::new(&mut *backend, settings);
        let max_tokens = self.n_predict.try_into().unwrap_or(usize::MAX);
        let mut speaker = Speaker { scheduler, tokenizer: &tokenizer, sampler, max_tokens, context, stop: None };

        let Some(chat) = chat else {
            let prompt = tokenizer.encode_prompt(&self.prompt.unwrap_or_default());
            return speaker.answer(prompt, Vec::new(), Place::Answer).map(drop);
        };
        let mut session = Session::new(chat, speaker, self.system_prompt);
        if let Some(text) = self.prompt {
            return session.take_turn(text);
        }
        if io::stdin().is_terminal() {
            return terminal::chat(session);
        }
        for line in BufReader::new(DecodeReaderBytes::new(io::stdin())).lines() {
            let line = line.context("cannot read stdin")?;
            if !line.trim().is_empty() {
                session.take_turn(line)?;
            }
        }
        Ok(())
    }
}
