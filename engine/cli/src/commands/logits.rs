//! `logits`: the model's raw output, for comparing engines.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pronghorn_gguf::Random;
use pronghorn_model::{Backend, Batch, Output, PAGE_TOKENS, Sequence};

use crate::device::{DeviceFlags, Workload};
use crate::flags::{ModelFlags, count};

#[derive(Args)]
pub struct Logits {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Token ids, separated by whitespace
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
    /// Share every batch with C - 1 sequences of random tokens
    #[arg(long, value_name = "C", default_value = "1", value_parser = count(1024))]
    parallel: usize,
}

/// How a list of tokens is fed.
#[derive(Clone, Copy)]
pub struct Feeding {
    /// The positions before `first_wanted` go as fast as the backend allows, and the rest `chunk` at a time.
    pub chunk: usize,
    pub first_wanted: usize,
    pub parallel: usize,
}

impl Logits {
    pub fn run(self) -> Result<()> {
        let model = self.model.load()?.model;
        let text = std::fs::read_to_string(&self.tokens).with_context(|| self.tokens.display().to_string())?;
        let parse = |word: &str| {
            let known = word.parse().ok().filter(|&token: &u32| (token as usize) < model.vocabulary);
            known.with_context(|| {
                format!("{}: {word} is not a token id below {}", self.tokens.display(), model.vocabulary)
            })
        };
        let tokens = text.trim_start_matches('\u{feff}').split_whitespace().map(parse).collect::<Result<Vec<_>>>()?;
        ensure!(!tokens.is_empty(), "{} holds no tokens", self.tokens.display());

        let context = tokens.len().next_multiple_of(PAGE_TOKENS);
        let workload =
            Workload { pool: Some(self.parallel * context), slots: Some(self.parallel), context: Some(context) };
        let mut placement = self.device.place(&model, workload)?;
        let first_wanted = tokens.len().saturating_sub(self.last.unwrap_or(usize::MAX));
        let limits = &mut placement.limits;
        limits.batch_outputs = (self.chunk.min(tokens.len() - first_wanted) + self.parallel).min(limits.batch_tokens);

        let failed = || format!("cannot write {}", self.out.display());
        let mut out = BufWriter::new(std::fs::File::create(&self.out).with_context(failed)?);
        let feeding = Feeding { chunk: self.chunk, first_wanted, parallel: self.parallel };
        feeding.feed(&mut *placement.start()?, &tokens, model.vocabulary, |row| {
            out.write_all(bytemuck::cast_slice(&row)).with_context(failed)
        })?;
        out.flush().with_context(failed)
    }
}

impl Feeding {
    /// The sequence of `tokens` comes last in each batch, so that a fault in finding its rows shows.
    pub fn feed(
        &self,
        backend: &mut dyn Backend,
        tokens: &[u32],
        vocabulary: usize,
        mut take: impl FnMut(Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let (limits, others) = (backend.limits(), self.parallel - 1);
        let each = tokens.len().div_ceil(PAGE_TOKENS) as u32;
        let pages: Vec<Vec<u32>> =
            (0..self.parallel as u32).map(|slot| (slot * each..(slot + 1) * each).collect()).collect();
        let (mut random, mut position) = (Random::new(0), 0);
        while position < tokens.len() {
            let wanted = position >= self.first_wanted;
            let most =
                if wanted { self.chunk.min(limits.batch_outputs - others) } else { self.first_wanted - position };
            let length = most.min(limits.batch_tokens / self.parallel).min(tokens.len() - position);
            let noise: Vec<u32> = (0..others * length).map(|_| random.below(vocabulary) as u32).collect();
            let pieces = noise.chunks(length).chain([&tokens[position..][..length]]).zip(&pages).enumerate();
            let sequences = pieces.map(|(slot, (tokens, pages))| Sequence { tokens, position, slot, pages }).collect();
            let mut outputs: Vec<_> = (0..others).map(|other| Output::greedy(other, length - 1)).collect();
            let rows = if wanted { length } else { 0 };
            outputs.extend((0..rows).map(|offset| Output::greedy(others, offset)));
            backend.step(&Batch { sequences, outputs })?;
            (others..others + rows).try_for_each(|output| take(backend.logits(output)?))?;
            position += length;
        }
        Ok(())
    }
}
