//! `run`: one answer, or an interactive chat.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use pronghorn_chat::{Chat, Conversation, Message, Role, TextStream, Tokenizer};
use pronghorn_runtime::{Event, Request, Sampler, Scheduler, Settings};

use crate::device::{DeviceFlags, Workload};
use crate::flags::{ModelFlags, SamplingFlags, count};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Without one, each line of stdin is a turn of a chat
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
}

struct Speaker<'a> {
    scheduler: Scheduler<'a>,
    tokenizer: &'a Tokenizer,
    sampler: Sampler,
    max_tokens: usize,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let loaded = self.model.load()?;
        let (tokenizer, sampler) = (loaded.tokenizer()?, self.sampling.sampler(loaded.file.metadata())?);
        let stored = || Chat::stored(loaded.file.metadata())?.context("the file has no chat template; use --raw");
        let chat = (!self.raw).then(stored).transpose()?;
        let workload = Workload { pool: self.ctx_size, slots: Some(1), context: None };
        let mut backend = self.device.place(&loaded.model, workload)?.start()?;
        let settings =
            Settings::of(&loaded.model, if self.prompt.is_some() { 0 } else { 3 * backend.snapshot_bytes() });
        let scheduler = Scheduler::new(&mut *backend, settings);
        let max_tokens = self.n_predict.try_into().unwrap_or(usize::MAX);
        let mut speaker = Speaker { scheduler, tokenizer: &tokenizer, sampler, max_tokens };

        let Some(chat) = chat else {
            return speaker.answer(tokenizer.encode_prompt(&self.prompt.unwrap_or_default()), Vec::new()).map(drop);
        };
        let mut conversation = Conversation::default();
        conversation.messages.extend(self.system_prompt.map(|text| Message::new(Role::System, text)));
        let mut take_turn = |text: String| -> Result<()> {
            conversation.messages.push(Message::new(Role::User, text));
            let prompt = chat.prompt(&tokenizer, &conversation)?;
            let answer = speaker.answer(prompt.tokens, prompt.boundaries.last().copied().into_iter().collect())?;
            conversation.messages.push(Message::new(Role::Assistant, answer));
            Ok(())
        };
        if let Some(text) = self.prompt {
            return take_turn(text);
        }
        loop {
            write!(io::stderr(), "> ")?;
            match io::stdin().lines().next().transpose().context("cannot read stdin")? {
                None => return Ok(writeln!(io::stderr())?),
                Some(line) if line.trim().is_empty() => {}
                Some(line) => take_turn(line)?,
            }
        }
    }
}

impl Speaker<'_> {
    fn answer(&mut self, prompt: Vec<u32>, checkpoints: Vec<usize>) -> Result<String> {
        let mut read = prompt.len();
        let mut request = Request::new(prompt, self.max_tokens, self.sampler.clone());
        (request.endings, request.checkpoints) = (self.tokenizer.endings().to_vec(), checkpoints);
        self.scheduler.submit(request)?;

        let (mut stream, mut answer, mut out) = (TextStream::default(), String::new(), io::stdout());
        let (start, mut first_token, mut generated) = (Instant::now(), None, 0);
        while !self.scheduler.is_idle() {
            for (_, event) in self.scheduler.step()?.events {
                match event {
                    Event::Started { cached } => read -= cached,
                    Event::Token(draw) => {
                        first_token.get_or_insert_with(Instant::now);
                        generated += 1;
                        let text = stream.push(self.tokenizer.piece(draw.token));
                        write!(out, "{text}")?;
                        out.flush()?;
                        answer += &text;
                    }
                    Event::PromptToken(_) | Event::Finished(_) => {}
                }
            }
        }
        writeln!(out, "{}", stream.finish())?;
        if let Some(first_token) = first_token {
            let reading = read as f64 / (first_token - start).as_secs_f64();
            let writing = f64::from(generated - 1) / first_token.elapsed().as_secs_f64();
            tracing::info!("read {read} tokens at {reading:.1} a second, wrote {generated} at {writing:.1} a second");
        }
        Ok(answer)
    }
}
