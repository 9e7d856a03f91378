//! `logits`: the model's raw output, for comparing engines.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pronghorn_gguf::Random;
use pronghorn_model::{Backend, Batch, Output, PAGE_TOKENS, Sequence};

use crate::device::{DeviceFlags, Workload};
use crate::flags::{Loaded, ModelFlags, count};
use crate::rope::RopeFlags;
use crate::source::{read_text, require_no_model};

#[derive(Args)]
pub struct Logits {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Token ids, separated by whitespace; a `;` starts another list, whose logits follow
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// Receives little-endian f32, positions x vocabulary
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Feed the positions that are written at most this many at a time
    #[arg(long, value_name = "N", default_value = "512", value_parser = count(1 << 30))]
    chunk: usize,
    /// Write only the last N positions
    #[arg(long, value_name = "N", value_parser = count(1 << 30))]
    last: Option<usize>,
    /// Share every batch with C - 1 sequences of random tokens; with several, everything is written for each in turn
    #[arg(long, value_name = "C", value_delimiter = ',', default_value = "1", value_parser = count(1024))]
    parallel: Vec<usize>,
}

/// Until a list has this many tokens left, the sequences beside it are one token long, so a long list stays cheap.
const SHARED_IN_FULL: usize = 512;

impl Logits {
    pub fn run(mut self) -> Result<()> {
        require_no_model(&self.out)?;
        ensure!(
            !self.device.deterministic,
            "--deterministic is for run and serve; logits cuts its steps as --chunk says"
        );
        let mut file = self.model.open()?;
        self.rope.apply(file.metadata_mut())?;
        let model = Loaded::new(file)?.model;
        let lists = self.read_lists(model.vocabulary)?;
        let longest = lists.iter().map(Vec::len).max().unwrap_or(1);
        let (slots, context) =
            (self.parallel.iter().copied().max().unwrap_or(1), longest.next_multiple_of(PAGE_TOKENS));
        let pool = context + (slots - 1) * self.shared_tokens(longest).next_multiple_of(PAGE_TOKENS);
        let workload = Workload::new(Some(pool), Some(slots), Some(context));
        self.device.sizing_flags = Some("--parallel, or the length of the longest list");
        let mut placement = self.device.place(&model, workload)?;
        let limits = &mut placement.limits;
        limits.batch_outputs =
            (self.chunk.min(self.last.unwrap_or(longest)).min(longest) + slots - 1).min(limits.batch_tokens);

        let failed = || format!("cannot write {}", self.out.display());
        let mut out = BufWriter::new(std::fs::File::create(&self.out).with_context(failed)?);
        let mut backend = placement.start()?;
        for (&parallel, tokens) in self.parallel.iter().flat_map(|count| lists.iter().map(move |list| (count, list))) {
            self.feed(&mut *backend, tokens, parallel, model.vocabulary, |row| {
                out.write_all(bytemuck::cast_slice(&row)).with_context(failed)
            })?;
        }
        out.flush().with_context(failed)
    }

    /// How many of a list's last positions the other sequences keep pace with.
    fn shared_tokens(&self, length: usize) -> usize {
        self.last.unwrap_or(length).max(SHARED_IN_FULL).min(length)
    }

    fn read_lists(&self, vocabulary: usize) -> Result<Vec<Vec<u32>>> {
        let name = self.tokens.display();
        let text = read_text(&self.tokens)?;
        let parse = |word: &str| {
            let known = word.parse().ok().filter(|&token: &u32| (token as usize) < vocabulary);
            known.with_context(|| format!("{name}: {word} is not a token id below {vocabulary}"))
        };
        let lists = text.split(';').map(|list| list.split_whitespace().map(parse).collect());
        let lists: Vec<Vec<u32>> = lists.collect::<Result<_>>()?;
        ensure!(lists.iter().all(|list| !list.is_empty()), "{name} holds no tokens, or a list with none");
        Ok(lists)
    }

    /// The positions that are not written go as fast as the backend allows. The sequence of `tokens` comes last in each
    /// batch, so that a fault in finding its rows shows.
    fn feed(
        &self,
        backend: &mut dyn Backend,
        tokens: &[u32],
        parallel: usize,
        vocabulary: usize,
        mut take: impl FnMut(Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let (limits, others) = (backend.limits(), parallel - 1);
        let first_wanted = tokens.len().saturating_sub(self.last.unwrap_or(usize::MAX));
        let first_shared = tokens.len() - self.shared_tokens(tokens.len());
        let (mut next_page, lengths) =
            (0.., std::iter::repeat_n(tokens.len() - first_shared, others).chain([tokens.len()]));
        let pages: Vec<Vec<u32>> =
            lengths.map(|length| next_page.by_ref().take(length.div_ceil(PAGE_TOKENS)).collect()).collect();
        let (mut random, mut position) = (Random::new(0), 0usize);
        while position < tokens.len() {
            let (wanted, shared) = (position >= first_wanted, position >= first_shared);
            let length = match (wanted, shared) {
                (true, _) => self.chunk.min(limits.batch_outputs - others).min(tokens.len() - position),
                (_, true) => first_wanted - position,
                _ => first_shared - position,
            };
            let length = length.min(if shared { limits.batch_tokens / parallel } else { limits.batch_tokens - others });
            let others_length = if shared { length } else { 1 };
            let noise: Vec<u32> = (0..others * others_length).map(|_| random.below(vocabulary) as u32).collect();
            let pieces = noise.chunks(others_length).map(|tokens| (tokens, position.saturating_sub(first_shared)));
            let pieces = pieces.chain([(&tokens[position..][..length], position)]).zip(&pages).enumerate();
            let sequences =
                pieces.map(|(slot, ((tokens, position), pages))| Sequence { tokens, position, slot, pages }).collect();
            let mut outputs: Vec<_> = (0..others).map(|other| Output::greedy(other, others_length - 1)).collect();
            let rows = if wanted { length } else { 0 };
            outputs.extend((0..rows).map(|offset| Output::greedy(others, offset)));
            backend.step(&Batch { sequences, outputs })?;
            (others..others + rows).try_for_each(|output| take(backend.logits(output)?))?;
            position += length;
        }
        Ok(())
    }
}
