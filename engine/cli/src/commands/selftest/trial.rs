//! The same steps on the GPU and on the CPU in f32, with a bound on the error of every row of logits.
//!
//! Rounding can tip a router or an indexer at a near tie, which rightly changes the logits. So only a model's last
//! layer may have such choices, and a token whose logits are compared is drawn again until it is far from a tie.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaOptions, Gpu};
use pronghorn_gguf::Random;
use pronghorn_model::{Backend, CacheTypes, Input, Limits, Model, Output, PAGE_TOKENS, Piece, Step};

/// What f16 operands leave of relative error in the logits, with room to spare.
const TOLERANCE: f32 = 0.01;
/// That rounding also tips a few of a quantised cache's values to the next level, which is further with fewer bits.
const EIGHT_BIT_TOLERANCE: f32 = 0.02;
const FOUR_BIT_TOLERANCE: f32 = 0.08;
/// In standard deviations of the scores, which rounding moves by about a tenth of this.
const LEAST_MARGIN: f32 = 0.02;
const MAX_DRAWS: usize = 500;
const MAX_DRAFT_TOKENS: usize = 15;

/// One slot's new tokens in a step.
#[derive(Clone, Copy, Default)]
pub struct Feed {
    /// Tokens of a prompt, whose logits are not asked for.
    unscored: usize,
    scored: usize,
    /// Drafts that are taken back after the step. The CPU never sees them.
    rejected: usize,
}

impl Feed {
    pub const DECODE: Self = Self::prompt(1);

    pub const fn prompt(tokens: usize) -> Self {
        Self { unscored: tokens - 1, scored: 1, rejected: 0 }
    }

    pub const fn verify(accepted: usize, rejected: usize) -> Self {
        Self { unscored: 0, scored: 1 + accepted, rejected }
    }

    fn tokens(&self) -> usize {
        self.unscored + self.scored + self.rejected
    }
}

struct Slot {
    pages: Vec<u32>,
    /// Before the step.
    position: usize,
    /// Of the step: its tokens, and the CPU's logits for those that are scored.
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

struct Trial {
    gpu: CudaBackend,
    cpu: CpuBackend,
    slots: Vec<Slot>,
    random: Random,
    vocabulary: usize,
    tolerance: f32,
}

/// Each step has a feed for each of the first slots. Returns a note of the worst error.
pub fn run(gpu: Gpu, model: Model, steps: &[Vec<Feed>]) -> Result<String> {
    run_with_cache(gpu, model, steps, CacheTypes::default())
}

/// Both backends get a cache of these types.
pub fn run_with_cache(gpu: Gpu, model: Model, steps: &[Vec<Feed>], cache_types: CacheTypes) -> Result<String> {
    let mut trial = Trial::new(gpu, model.into(), steps, cache_types)?;
    let mut errors = Vec::new();
    for feeds in steps {
        trial.step_on_cpu(feeds)?;
        errors.extend(trial.step_on_gpu(feeds)?);
    }
    let worst = errors.iter().copied().fold(0.0, f32::max);
    Ok(format!("{} rows are off by at most {worst:.4}", errors.len()))
}

impl Trial {
    fn new(gpu: Gpu, model: Arc<Model>, steps: &[Vec<Feed>], cache_types: CacheTypes) -> Result<Self> {
        let slot_count = steps.iter().map(Vec::len).max().unwrap_or(1);
        let length = |slot: usize| steps.iter().filter_map(|feeds| feeds.get(slot)).map(Feed::tokens).sum::<usize>();
        let page_counts: Vec<_> = (0..slot_count).map(|slot| length(slot).div_ceil(PAGE_TOKENS)).collect();
        let most =
            |count: fn(&Feed) -> usize| steps.iter().map(|feeds| feeds.iter().map(count).sum()).max().unwrap_or(1);
        let limits = Limits {
            slots: slot_count,
            pages: page_counts.iter().sum(),
            batch_tokens: most(Feed::tokens),
            batch_outputs: most(|feed| feed.scored + feed.rejected),
            context: page_counts.iter().max().map_or(0, |pages| pages * PAGE_TOKENS),
        };
        let mut random = Random::new(2);
        let mut free_pages: Vec<u32> = (0..limits.pages as u32).collect();
        let slot = |&pages: &usize| Slot {
            pages: (0..pages).map(|_| free_pages.swap_remove(random.below(free_pages.len()))).collect(),
            position: 0,
            tokens: Vec::new(),
            logits: Vec::new(),
        };
        let slots = page_counts.iter().map(slot).collect();

        let mut gpu_options = CudaOptions::default();
        gpu_options.draft_tokens =
            if limits.batch_outputs > slot_count || most(|feed| feed.rejected) > 0 { MAX_DRAFT_TOKENS } else { 0 };
        gpu_options.cache_types = cache_types;
        let mut cpu_options = CpuOptions::default();
        cpu_options.exact = true;
        cpu_options.cache_types = cache_types;
        let tolerance = match cache_types.keys.bits().min(cache_types.values.bits()) {
            4 => FOUR_BIT_TOLERANCE,
            8 => EIGHT_BIT_TOLERANCE,
            _ => TOLERANCE,
        };
        Ok(Self {
            gpu: CudaBackend::with_options(gpu, model.clone(), limits, gpu_options)?,
            cpu: CpuBackend::new(model.clone(), limits, cpu_options)?,
            slots,
            random,
            vocabulary: model.vocabulary,
            tolerance,
        })
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random.below(self.vocabulary) as u32).collect()
    }

    /// Chooses the step's tokens. The CPU's arithmetic does not depend on how they are batched.
    fn step_on_cpu(&mut self, feeds: &[Feed]) -> Result<()> {
        for (index, feed) in feeds.iter().enumerate() {
            self.slots[index].tokens = self.random_tokens(feed.unscored);
            self.slots[index].logits.clear();
        }
        let prompts = self.slots[..feeds.len()].iter().enumerate().filter(|(_, slot)| !slot.tokens.is_empty());
        let pieces: Vec<_> = prompts.map(|(index, slot)| slot.piece(index)).collect();
        if !pieces.is_empty() {
            let ticket = self.cpu.submit(&Step::new(pieces, Vec::new()))?;
            self.cpu.collect(ticket)?;
        }
        for _ in 0..MAX_DRAWS {
            let lacks_tokens = |&index: &usize| self.slots[index].logits.len() < feeds[index].scored;
            let lacking: Vec<_> = (0..feeds.len()).filter(lacks_tokens).collect();
            if lacking.is_empty() {
                return Ok(());
            }
            self.try_a_token_each(&lacking)?;
        }
        bail!("every token that was tried is near a tie")
    }

    fn try_a_token_each(&mut self, slots: &[usize]) -> Result<()> {
        let candidates = self.random_tokens(slots.len());
        let mut step = Step::default();
        for (&index, token) in slots.iter().zip(candidates.chunks(1)) {
            let Slot { pages, position, tokens, .. } = &self.slots[index];
            step.outputs.push(Output::greedy(step.pieces.len(), 0));
            step.pieces
                .push(Piece::new(Input::Tokens(token), position + tokens.len(), index, pages).with_provisional(1));
        }
        let ticket = self.cpu.submit(&step)?;
        self.cpu.collect(ticket)?;
        for (output, (&index, &token)) in slots.iter().zip(&candidates).enumerate() {
            if self.cpu.margins()[output] < LEAST_MARGIN {
                self.cpu.take_back(index, 1)?;
            } else {
                self.slots[index].tokens.push(token);
                self.slots[index].logits.push(self.cpu.logits(output)?);
            }
        }
        Ok(())
    }

    /// Returns each scored row's error.
    fn step_on_gpu(&mut self, feeds: &[Feed]) -> Result<Vec<f32>> {
        for (index, feed) in feeds.iter().enumerate() {
            let rejected = self.random_tokens(feed.rejected);
            self.slots[index].tokens.extend(rejected);
        }
        let mut step = Step::default();
        for (index, (feed, slot)) in feeds.iter().zip(&self.slots).enumerate() {
            step.pieces.push(slot.piece(index).with_provisional(feed.scored - 1 + feed.rejected));
            step.outputs.extend((0..feed.scored).map(|offset| Output::greedy(index, feed.unscored + offset)));
        }
        let tokens = step.tokens();
        let ticket = self.gpu.submit(&step)?;
        self.gpu.collect(ticket)?;

        let mut errors = Vec::new();
        for (index, (feed, slot)) in feeds.iter().zip(&mut self.slots).enumerate() {
            for exact in &slot.logits {
                let error = relative_error(&self.gpu.logits(errors.len())?, exact);
                ensure!(
                    error < self.tolerance,
                    "the logits are off by {error:.4} at depth {}, in a step of {tokens} tokens for {} sequences",
                    slot.position,
                    feeds.len()
                );
                errors.push(error);
            }
            self.gpu.take_back(index, feed.rejected)?;
            slot.position += feed.unscored + feed.scored;
        }
        Ok(errors)
    }
}

impl Slot {
    fn piece(&self, index: usize) -> Piece<'_> {
        Piece::new(Input::Tokens(&self.tokens), self.position, index, &self.pages)
    }
}

fn relative_error(got: &[f32], exact: &[f32]) -> f32 {
    let off: f32 = got.iter().zip(exact).map(|(got, exact)| (got - exact).powi(2)).sum();
    let size: f32 = exact.iter().map(|exact| exact * exact).sum();
    (off / size).sqrt()
}
