//! `selftest`: the GPU's kernels against the CPU's exact arithmetic, on small synthetic models.

mod sampler;
mod trial;

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use clap::Args;
use pronghorn_cuda::Gpu;
use pronghorn_gguf::{AnyFormat, Gguf};
use pronghorn_model::{CacheType, CacheTypes, FeedForward, Model};
use pronghorn_placement::open_gpu;
use pronghorn_synth::{BUILT_IN, Recipe, Shape};

use trial::Feed;

/// Each check leaves most cores idle between its compilations.
const AT_ONCE: usize = 4;
/// The published models' layers repeat with this period, and the last of them has attention.
const LAYER_PERIOD: usize = 4;
const EXPERTS: u32 = 40;
/// Every size of a decode step has kernels of its own.
const SEQUENCE_COUNTS: [usize; 9] = [1, 2, 4, 7, 13, 19, 32, 64, 128];
/// Past the deepest context that is timed for dense attention, in steps of this many tokens.
const DEPTH: usize = 17 * PREFILL_TOKENS;
const PREFILL_TOKENS: usize = 2048;

#[derive(Args)]
pub struct Selftest {
    /// Run only the checks whose names contain this
    filter: Option<String>,
    /// Use only the GPU instructions and limits that all supported cards have
    #[arg(long)]
    portable: bool,
}

enum Check {
    Model(&'static str),
    Depth(&'static str),
    Format(AnyFormat),
    Cache(&'static str, CacheType),
    Sampler,
}

impl Check {
    /// Returns a note of what was seen.
    fn run(&self, portable: bool) -> Result<String> {
        let gpu = open_gpu(portable)?;
        match *self {
            Self::Model(name) => check_model(gpu, name),
            Self::Depth(name) => check_depth(gpu, name),
            Self::Format(format) => check_format(gpu, format),
            Self::Cache(name, cache_type) => check_cache(gpu, name, cache_type),
            Self::Sampler => sampler::run(gpu),
        }
    }
}

impl Selftest {
    pub fn run(self) -> Result<()> {
        tracing::info!("testing {}", open_gpu(self.portable)?.card().name);
        let models = BUILT_IN.iter().rev().map(|&(name, _)| (format!("model {name}"), Check::Model(name)));
        let depths = BUILT_IN.iter().rev().map(|&(name, _)| (format!("depth {name}"), Check::Depth(name)));
        let formats = AnyFormat::ALL.iter().map(|&format| (format!("format {format}"), Check::Format(format)));
        let caches = CacheType::ALL.iter().filter(|cache_type| cache_type.is_quantised()).flat_map(|&cache_type| {
            BUILT_IN.map(|(name, _)| (format!("cache {} {name}", cache_type.name()), Check::Cache(name, cache_type)))
        });
        let checks = models.chain(depths).chain(caches).chain(formats).chain([("sampler".into(), Check::Sampler)]);
        let checks: Vec<_> = checks.filter(|(name, _)| name.contains(self.filter.as_deref().unwrap_or(""))).collect();
        ensure!(!checks.is_empty(), "no check has such a name");

        if checks.iter().any(|(_, check)| matches!(check, Check::Model(_) | Check::Depth(_))) {
            tracing::info!("the model and depth checks take some minutes, as the CPU computes their exact reference");
        }

        let (next, passed) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || {
            while let Some((name, check)) = checks.get(next.fetch_add(1, Ordering::Relaxed)) {
                let outcome = check.run(self.portable);
                passed.fetch_add(outcome.is_ok().into(), Ordering::Relaxed);
                let verdict = outcome
                    .map_or_else(|error| format!("FAIL  {name}: {error:#}"), |note| format!("ok    {name}: {note}"));
                writeln!(io::stdout(), "{verdict}").ok();
            }
        };
        std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
        let failed = checks.len() - passed.into_inner();
        ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
        Ok(())
    }
}

fn synthesize(shape: &Shape) -> Result<Model> {
    let file = tempfile::NamedTempFile::new()?;
    shape.write(file.path(), Recipe { seed: 1, sensitive: true })?;
    Ok(Model::load(&Gguf::open_any_format(file.path())?)?)
}

fn prompts(lengths: &[usize]) -> Vec<Feed> {
    lengths.iter().map(|&tokens| Feed::prompt(tokens)).collect()
}

fn check_format(gpu: Gpu, format: AnyFormat) -> Result<String> {
    let mut shape = Shape::small_dense();
    shape.set_any_format(format);
    let steps = [&[1][..], &[37], &[1], &[11], &[130, 126]].map(prompts);
    trial::run(gpu, synthesize(&shape)?, &steps)
}

/// A published model's real widths and formats, with few layers and experts.
fn reduced(name: &str, experts: u32) -> Result<Model> {
    let mut shape = Shape::open(name)?;
    shape.keep_layers(LAYER_PERIOD)?;
    shape.set_experts(experts)?;
    shape.set_ngram_rows(50_000)?;
    shape.set_vocabulary(2000)?;
    shape.set_sparse_budget(128);
    synthesize(&shape)
}

/// One layer of each kind, in steps of every size.
fn check_model(gpu: Gpu, name: &str) -> Result<String> {
    let mut model = reduced(name, EXPERTS)?;
    let first_index = model.layers.iter().position(|layer| layer.ngram.is_some()).unwrap_or(0);
    let mut first = model.layers[first_index].clone();
    if let FeedForward::Experts(experts) = &first.feed {
        // With only as many experts as are used, its router has no choice to make.
        first.feed = reduced(name, experts.used as u32)?.layers[first_index].feed.clone();
    }
    model.layers.splice(..LAYER_PERIOD - 1, [first]);

    let mut steps = vec![prompts(&[150, 3, 70, 1, 200, 88]), prompts(&[5; 128])];
    steps.extend(SEQUENCE_COUNTS.map(|sequences| vec![Feed::DECODE; sequences]));
    steps.extend([prompts(&[9, 1, 30, 1]), prompts(&[2, 1]), prompts(&[100, 1]), prompts(&[1, 1, 1, 250])]);
    steps.extend(
        [(0, 1), (3, 0), (2, 5), (15, 0), (1, 14)].map(|(accepted, rejected)| vec![Feed::verify(accepted, rejected)]),
    );
    for sequences in [5, 12, 25] {
        steps.push((0..sequences).map(|slot| Feed::verify(slot % 4, slot % 3)).collect());
    }
    steps.push(vec![Feed::verify(2, 2), Feed::prompt(40), Feed::DECODE]);
    trial::run(gpu, model, &steps)
}

/// One attention layer over a long sequence, whose keys are split: for a token, for drafts, for a short turn, in steps
/// with both prompts and streams, and among short sequences.
fn check_depth(gpu: Gpu, name: &str) -> Result<String> {
    let mut model = reduced(name, EXPERTS)?;
    model.layers.drain(..LAYER_PERIOD - 1);
    let mut steps = vec![prompts(&[PREFILL_TOKENS]); DEPTH / PREFILL_TOKENS];
    let alone = [Feed::DECODE, Feed::verify(2, 1), Feed::verify(9, 6), Feed::prompt(16), Feed::prompt(200)];
    steps.extend(alone.map(|feed| vec![feed]));
    steps.push(vec![Feed::prompt(700), Feed::DECODE, Feed::DECODE]);
    steps.push(vec![Feed::DECODE, Feed::prompt(100)]);
    steps.extend([8, 32, 128].map(|sequences| vec![Feed::DECODE; sequences]));
    trial::run(gpu, model, &steps)
}

/// One attention layer with a quantised cache: prompts, decoding and drafts, past the budget of sparse attention.
fn check_cache(gpu: Gpu, name: &str, cache_type: CacheType) -> Result<String> {
    let mut model = reduced(name, EXPERTS)?;
    // Rounding moves the result too far for any margin in a router, so that is left no choice.
    if let FeedForward::Experts(experts) = &model.layers[0].feed {
        model = reduced(name, experts.used as u32)?;
    }
    model.layers.drain(..LAYER_PERIOD - 1);
    let mut steps = vec![prompts(&[170, 3, 70]), vec![Feed::DECODE; 3], vec![Feed::DECODE]];
    steps.extend([vec![Feed::verify(2, 1)], prompts(&[20, 1]), vec![Feed::DECODE; 3]]);
    trial::run_with_cache(gpu, model, &steps, CacheTypes::new(cache_type, cache_type))
}
