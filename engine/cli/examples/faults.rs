//! How far planted faults move a model's logits, in the accuracy gates' measure: what a gate's `sensitive_kl` is set
//! from. It runs on the CPU in f32, so that rounding adds nothing.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use pronghorn_checks::config::{Accuracy, Config};
use pronghorn_checks::legs::compare;
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_gguf::{Gguf, Random};
use pronghorn_model::{
    Backend, Batch, DeltaNet, Experts, FeedForward, Indexer, Limits, Mixer, Model, Output, PAGE_TOKENS, Sequence,
};

const BATCH_TOKENS: usize = 512;

#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    /// The length of the random prompt
    tokens: usize,
    /// Plant only the faults whose names contain this
    #[arg(default_value = "")]
    filter: String,
}

struct Trial {
    model: Model,
    /// Whether the scored positions find a blank page in place of the first, as under a window.
    loses_a_page: bool,
}

impl Trial {
    fn experts(&mut self) -> impl Iterator<Item = &mut Experts> {
        self.model.layers.iter_mut().filter_map(|layer| match &mut layer.feed {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense(_) => None,
        })
    }

    fn nets(&mut self) -> impl Iterator<Item = &mut DeltaNet> {
        self.model.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Mixer::DeltaNet(net) => Some(net),
            Mixer::Attention(_) => None,
        })
    }

    fn indexers(&mut self) -> impl Iterator<Item = &mut Option<Indexer>> {
        self.model.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Mixer::Attention(attention) => Some(&mut attention.indexer).filter(|indexer| indexer.is_some()),
            Mixer::DeltaNet(_) => None,
        })
    }

    /// The logits of the last `scored` positions.
    fn run(self, tokens: &[u32], scored: usize) -> Result<Vec<Vec<f32>>> {
        let (first_scored, blank) = (tokens.len() - scored, tokens.len().div_ceil(PAGE_TOKENS));
        let limits = Limits {
            slots: 1,
            pages: blank + 1,
            batch_tokens: BATCH_TOKENS,
            batch_outputs: scored,
            context: tokens.len(),
        };
        let mut options = CpuOptions::default();
        options.exact = true;
        let mut backend = CpuBackend::new(self.model.into(), limits, options)?;
        let mut pages: Vec<_> = (0..blank as u32).collect();
        for (position, tokens) in (0..).step_by(BATCH_TOKENS).zip(tokens[..first_scored].chunks(BATCH_TOKENS)) {
            let sequences = vec![Sequence { tokens, position, slot: 0, pages: &pages }];
            backend.step(&Batch { sequences, outputs: Vec::new() })?;
        }
        if self.loses_a_page {
            pages[0] = blank as u32;
        }
        let sequences =
            vec![Sequence { tokens: &tokens[first_scored..], position: first_scored, slot: 0, pages: &pages }];
        backend.step(&Batch { sequences, outputs: (0..scored).map(|offset| Output::greedy(0, offset)).collect() })?;
        (0..scored).map(|output| Ok(backend.logits(output)?)).collect()
    }
}

/// Each returns how many places it changed.
type Plant = fn(&mut Trial) -> usize;

const FAULTS: &[(&str, Plant)] = &[
    ("the first page of keys lost", |trial| {
        trial.loses_a_page = true;
        1
    }),
    ("the last chosen expert dropped", |trial| trial.experts().map(|experts| experts.used -= 1).count()),
    ("the shared expert dropped", |trial| trial.experts().filter_map(|experts| experts.shared.take()).count()),
    ("DeltaNet's decay doubled", |trial| trial.nets().flat_map(|net| &mut net.decay).map(|rate| *rate *= 2.0).count()),
    ("dense attention for sparse", |trial| trial.indexers().filter_map(Option::take).count()),
    ("the n-gram hash wrong", |trial| {
        let ngrams = trial.model.layers.iter_mut().flat_map(|layer| &mut layer.ngram);
        ngrams.map(|ngram| ngram.multipliers[1] += 2).count()
    }),
];

fn main() -> Result<()> {
    let Arguments { model, tokens: length, filter } = Arguments::parse();
    let Accuracy { positions, top_tokens, .. } = Config::parse(include_str!("../../../.agents/gates.yaml"))?.accuracy;
    ensure!(length >= positions + PAGE_TOKENS, "the prompt needs at least {} tokens", positions + PAGE_TOKENS);
    let (model, mut random) = (Model::load(&Gguf::open_any_format(model)?)?, Random::new(0));
    let tokens: Vec<_> = (0..length).map(|_| random.below(model.vocabulary) as u32).collect();
    let fresh = || Trial { model: model.clone(), loses_a_page: false };

    let sound = fresh().run(&tokens, positions)?;
    for (fault, plant) in FAULTS.iter().filter(|(fault, _)| fault.contains(&filter)) {
        let mut trial = fresh();
        if plant(&mut trial) > 0 {
            let faulty = trial.run(&tokens, positions)?;
            let total: f64 =
                sound.iter().zip(&faulty).map(|(sound, faulty)| compare(sound, faulty, top_tokens).1).sum();
            println!("{:9.2e}  {fault}", total / positions as f64);
        }
    }
    Ok(())
}
