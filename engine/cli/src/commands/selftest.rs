//! `selftest`: the GPU's kernels against the CPU's exact arithmetic, on small synthetic models.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use clap::Args;
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, TablePlace};
use pronghorn_gguf::{Format, Gguf, Random};
use pronghorn_model::{
    Backend, Batch, Choice, Limits, LogitEdit, Mask, Model, Output, PAGE_TOKENS, Sampling, Sequence, draw,
};
use pronghorn_synth::{BUILT_IN, Recipe, Shape};

use crate::device::open_gpu;

/// What f16 operands leave of relative error in the logits, with room to spare.
const TOLERANCE: f32 = 0.01;
/// Rounding can tip a router or an indexer at a near tie, which moves that position, and slightly those after it.
const TOLERANCE_WITH_CHOICES: f32 = 0.04;
const WORST_WITH_CHOICES: f32 = 0.4;
/// Each check leaves most cores idle between its compilations.
const AT_ONCE: usize = 4;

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
    Format(Format),
    Sampler,
}

impl Selftest {
    pub fn run(self) -> Result<()> {
        tracing::info!("testing {}", open_gpu(self.portable)?.card().name);
        let models = BUILT_IN.iter().rev().map(|&(name, _)| (format!("model {name}"), Check::Model(name)));
        let formats = Format::ALL.iter().map(|&format| (format!("format {format}"), Check::Format(format)));
        let checks = models.chain(formats).chain([("sampler".into(), Check::Sampler)]);
        let checks: Vec<_> = checks.filter(|(name, _)| name.contains(self.filter.as_deref().unwrap_or(""))).collect();
        ensure!(!checks.is_empty(), "no check has such a name");

        let (next, passed) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || {
            while let Some((name, check)) = checks.get(next.fetch_add(1, Ordering::Relaxed)) {
                let outcome = match *check {
                    Check::Model(name) => self.model(name),
                    Check::Format(format) => self.format(format),
                    Check::Sampler => self.sampler(),
                };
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

    fn start(&self, shape: &Shape, limits: Limits) -> Result<(Arc<Model>, CudaBackend)> {
        let file = tempfile::NamedTempFile::new()?;
        shape.write(file.path(), Recipe { seed: 1, sensitive: true })?;
        let model = Arc::new(Model::load(&Gguf::open(file.path())?)?);
        Ok((model.clone(), CudaBackend::new(open_gpu(self.portable)?, model, limits, TablePlace::Device)?))
    }

    /// Each step gives the new tokens of each slot. Returns the sorted errors of the logits after each piece.
    fn errors(&self, shape: &Shape, steps: &[Vec<usize>]) -> Result<Vec<f32>> {
        let slots = steps.iter().map(Vec::len).max().unwrap_or(1);
        let batch_tokens = steps.iter().map(|step| step.iter().sum()).max().unwrap_or(1);
        let limits = Limits { slots, pages: 4 * slots, batch_tokens, batch_outputs: slots, context: 4 * PAGE_TOKENS };
        let (model, mut gpu) = self.start(shape, limits)?;
        let mut options = CpuOptions::default();
        options.exact = true;
        let mut cpu = CpuBackend::new(model.clone(), limits, options)?;

        let pages: Vec<_> = (0..slots).map(|slot| [3, 0, 2, 1].map(|round| (round * slots + slot) as u32)).collect();
        let (mut random, mut positions, mut errors) = (Random::new(2), vec![0; slots], Vec::new());
        for step in steps {
            let mut piece = |&count: &usize| (0..count).map(|_| random.below(model.vocabulary) as u32).collect();
            let (pieces, mut batch): (Vec<Vec<u32>>, _) = (step.iter().map(&mut piece).collect(), Batch::default());
            for (slot, tokens) in pieces.iter().enumerate() {
                batch.sequences.push(Sequence { tokens, position: positions[slot], slot, pages: &pages[slot] });
                batch.outputs.push(Output::greedy(slot, tokens.len() - 1));
                positions[slot] += tokens.len();
            }
            gpu.step(&batch)?;
            cpu.step(&batch)?;
            for output in 0..pieces.len() {
                let pairs = gpu.logits(output)?.into_iter().zip(cpu.logits(output)?);
                let (off, size) = pairs
                    .fold((0.0, 0.0), |(off, size), (got, exact)| (off + (got - exact).powi(2), size + exact * exact));
                errors.push((off / size).sqrt().abs());
            }
        }
        errors.sort_by(f32::total_cmp);
        Ok(errors)
    }

    fn format(&self, format: Format) -> Result<String> {
        let mut shape = Shape::small_dense();
        shape.set_format(format);
        let worst =
            self.errors(&shape, &[vec![1], vec![37], vec![1], vec![11], vec![130, 126]])?.pop().unwrap_or(f32::NAN);
        ensure!(worst < TOLERANCE, "the logits are off by {worst:.4}");
        Ok(format!("off by at most {worst:.4}"))
    }

    /// A published model's real widths and formats, with few layers and experts.
    fn model(&self, name: &str) -> Result<String> {
        let mut shape = Shape::open(name)?;
        shape.keep_layers(4)?;
        shape.set_experts(40)?;
        shape.set_ngram_rows(50_000)?;
        shape.set_vocabulary(2000)?;
        shape.set_sparse_budget(128);
        let steps = [
            vec![150, 3, 70, 1, 200, 88],
            vec![1],
            vec![1, 1],
            vec![1; 4],
            vec![1; 7],
            vec![1; 13],
            vec![1; 19],
            vec![9, 1, 30, 1],
            vec![2, 1],
        ];
        let errors = self.errors(&shape, &steps)?;
        let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
        let note = format!("off by {median:.4} at the median and {worst:.4} at most");
        ensure!(median < TOLERANCE_WITH_CHOICES && worst < WORST_WITH_CHOICES, note);
        Ok(note)
    }

    fn sampler(&self) -> Result<String> {
        const OUTPUTS: usize = 64;
        let mut shape = Shape::small_dense();
        shape.set_vocabulary(20_011)?;
        let limits = Limits { slots: 1, pages: 1, batch_tokens: 2, batch_outputs: OUTPUTS, context: PAGE_TOKENS };
        let (model, mut gpu) = self.start(&shape, limits)?;
        let mut random = Random::new(3);
        let mut output = |index: usize| {
            let mut pick = |choices: &[f32]| choices[random.below(choices.len())];
            let sampling = Sampling {
                temperature: pick(&[0.0, 0.3, 1.0, 5.0, 5.0]),
                top_k: pick(&[0.0, 0.0, 1.0, 40.0, 40.0, 3000.0]) as usize,
                top_p: pick(&[1.0, 0.95, 0.5, 0.0]),
                min_p: pick(&[0.0, 0.0, 0.05]),
            };
            let edit =
                |token| LogitEdit { token, bias: pick(&[0.0, 3.0, f32::NEG_INFINITY]), repeat: 1.3, penalty: 0.5 };
            let edits = (0..model.vocabulary as u32).step_by(3).take(index % 3 * 4000).map(edit).collect();
            let choice = if index % 16 == 5 {
                Choice::Forced(77)
            } else {
                let words: Vec<_> =
                    (0..model.vocabulary / 32).map(|_| (random.bits() & random.bits()) as u32).collect();
                let allowed =
                    (index % 5 < 2).then(|| Mask::new(model.vocabulary, &words[..words.len() >> (index % 5 * 6)]));
                Choice::Sample { sampling, seed: random.bits(), edits, allowed }
            };
            Output {
                sequence: 0,
                offset: index % 2,
                choice,
                logprobs: [None, Some(0), Some(3), Some(20)][random.below(4)],
            }
        };
        let sequence = Sequence { tokens: &[5, 300], position: 0, slot: 0, pages: &[0] };
        let batch = Batch { sequences: vec![sequence], outputs: (0..OUTPUTS).map(&mut output).collect() };
        for (index, got) in gpu.step(&batch)?.into_iter().enumerate() {
            let expected = draw(&gpu.logits(index)?, &batch.outputs[index]);
            let [a, b] = [&got, &expected].map(|draw| [vec![(draw.token, draw.logprob)], draw.top.clone()].concat());
            let same = a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-3);
            ensure!(same, "draw {index} is {got:?}, but the host's is {expected:?}");
        }
        Ok(format!("{OUTPUTS} draws equal the host's"))
    }
}
