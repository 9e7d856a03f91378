//! The tiny models that oracles/fixtures.py makes, and ways to feed them. Paths are relative to this crate.

#![allow(dead_code)] // Each test program uses a part.

pub mod server;

use std::ops::Range;
use std::path::Path;

use pronghorn_gguf::{Gguf, Metadata, TensorEntry};
use pronghorn_model::{Backend, Images, Input, Limits, Model, Output, PAGE_TOKENS, Piece, Step};
use pronghorn_synth::{Recipe, Shape};

pub const LIMITS: Limits = Limits { slots: 3, pages: 9, batch_tokens: 192, batch_outputs: 192, context: 192 };
/// The error that keys and values in f16 leave, with room to spare.
pub const CPU_TOLERANCE: f32 = 0.004;

pub const NAMES: [&str; 8] =
    ["llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "qwen4exp", "qwen4exp-joined"];
/// Activations are rounded to f16 on their way into every matmul.
pub const GPU_TOLERANCE: f32 = 0.01;

pub fn path(name: &str) -> String {
    format!("tests/fixtures/{name}.gguf")
}

pub fn synthesize(shape: &Shape) -> Model {
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write(file.path(), Recipe { seed: 1, sensitive: true }).unwrap();
    Model::load(&Gguf::open_any_format(file.path()).unwrap()).unwrap()
}

/// Four layers of a published shape, whose kernels are those of the full-size file.
pub fn cut(name: &str) -> Model {
    let mut shape = Shape::open(name).unwrap();
    shape.keep_layers(4).unwrap();
    shape.set_vocabulary(2048).unwrap();
    shape.set_ngram_rows(10_000).unwrap();
    synthesize(&shape)
}

pub fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    let off: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    if off.is_nan() { f32::INFINITY } else { (off / expected.iter().map(|b| b * b).sum::<f32>()).sqrt() }
}

pub struct Fixture {
    pub model: Model,
    pub tokens: Vec<u32>,
    pub images: Images,
    logits: Vec<f32>,
}

impl Fixture {
    pub fn open(name: &str) -> Self {
        Self::of(&Gguf::open(path(name)).unwrap(), name.trim_end_matches("-joined"))
    }

    pub fn of(file: &Gguf, expected: &str) -> Self {
        let expected = Gguf::open(path(&format!("{expected}.expected"))).unwrap();
        Self {
            model: Model::load(file).unwrap(),
            images: Images::default(),
            tokens: expected.metadata().required("tokens").unwrap(),
            logits: expected.tensor("logits").unwrap().decode(),
        }
    }

    /// How far the logits after a position are from those of transformers, relative to their size.
    pub fn error(&self, position: usize, got: &[f32]) -> f32 {
        relative_error(got, &self.logits[position * got.len()..][..got.len()])
    }

    /// Runs one batch of (slot, pages, positions), and returns the worst position's relative error.
    pub fn step(&self, backend: &mut dyn Backend, pieces: &[(usize, &[u32], Range<usize>)]) -> f32 {
        let mut step = Step::default();
        for (slot, pages, positions) in pieces.iter().cloned() {
            step.outputs.extend((0..positions.len()).map(|offset| Output::greedy(step.pieces.len(), offset)));
            let piece = Piece::new(Input::Tokens(&self.tokens[positions.clone()]), positions.start, slot, pages);
            step.pieces.push(piece.with_images(&self.images));
        }
        let ticket = backend.submit(&step).unwrap();
        let draws = backend.collect(ticket).unwrap();
        let errors = pieces.iter().flat_map(|piece| piece.2.clone()).enumerate().map(|(output, position)| {
            let got = backend.logits(output).unwrap();
            assert!(
                !got.iter().any(|&logit| logit > got[draws[output].token as usize]),
                "the draw is not the likeliest"
            );
            self.error(position, &got)
        });
        errors.fold(0.0, f32::max)
    }

    /// Feeds `positions` in pieces whose sizes go round `chunks`.
    pub fn run(
        &self,
        backend: &mut dyn Backend,
        slot: usize,
        pages: &[u32],
        positions: Range<usize>,
        chunks: &[usize],
    ) -> f32 {
        let (mut next, mut worst) = (positions.start, 0f32);
        for chunk in chunks.iter().cycle() {
            let end = positions.end.min(next + chunk);
            if next == end {
                break;
            }
            worst = worst.max(self.step(backend, &[(slot, pages, next..end)]));
            next = end;
        }
        worst
    }

    /// Feeds the tokens in every way that the runtime feeds a backend.
    pub fn check_feedings(&self, name: &str, backend: &mut dyn Backend, tolerance: f32) {
        let check = |feeding: &str, error: f32| {
            eprintln!("{name}, {feeding}: {error:.5}");
            assert!(error < tolerance, "{name}, {feeding}: the worst position is off by {error}");
        };
        let (all, pages) = (self.tokens.len(), [5, 0, 7]);
        check("whole", self.run(backend, 0, &pages, 0..all, &[all]));
        check("token by token in the same slot", self.run(backend, 0, &pages, 0..all, &[1]));
        check("in odd chunks", self.run(backend, 1, &[1, 2, 3], 0..all, &[1, 2, 3, 9, 1, 5, 37, 70]));
        check("in ragged batches", self.run_ragged(backend));

        // Cut inside a page and inside an index block, and resumed elsewhere once the first run has moved on.
        let cut = PAGE_TOKENS + 14;
        self.run(backend, 0, &pages, 0..cut, &[cut]);
        let snapshot = backend.snapshot(0).unwrap();
        self.run(backend, 0, &pages, cut..cut + 21, &[21]);
        backend.restore(2, &snapshot).unwrap();
        backend.copy_page(pages[1], 8).unwrap();
        check("after a restore", self.run(backend, 2, &[pages[0], 8, 4], cut..all, &[1, 1, 30]));
    }

    /// Three sequences at different paces, so that prompts and single tokens share steps, in changing order.
    pub fn run_ragged(&self, backend: &mut dyn Backend) -> f32 {
        let pages = [[0, 3, 6], [7, 4, 1], [2, 8, 5]];
        let paces = [[50, 1, 1, 1], [1, 1, 23, 1], [7, 1, 2, 19]];
        let (mut next, mut worst) = ([0; 3], 0f32);
        for round in 0.. {
            let mut pieces = Vec::new();
            for slot in (0..3).map(|turn| (turn + round) % 3) {
                let end = self.tokens.len().min(next[slot] + paces[slot][round % 4]);
                let positions = std::mem::replace(&mut next[slot], end)..end;
                pieces.extend((!positions.is_empty()).then_some((slot, &pages[slot][..], positions)));
            }
            if pieces.is_empty() {
                break;
            }
            worst = worst.max(self.step(backend, &pieces));
        }
        worst
    }
}

/// Writes a changed copy of a fixture. Tensors that it did not have are zero.
pub fn edit(name: &str, out: &Path, change: impl FnOnce(&mut Metadata, &mut Vec<TensorEntry>)) {
    let file = Gguf::open(path(name)).unwrap();
    let mut metadata = file.metadata().clone();
    let entry = |tensor: &pronghorn_gguf::Tensor| TensorEntry {
        name: tensor.name().into(),
        dims: tensor.dims().into(),
        format: tensor.format(),
    };
    let mut tensors = file.tensors().iter().map(entry).collect();
    change(&mut metadata, &mut tensors);
    let fill = |index: usize, _, bytes: &mut [u8]| match file.tensor(&tensors[index].name) {
        Some(tensor) => bytes.copy_from_slice(&tensor.bytes()[..bytes.len()]),
        None => bytes.fill(0),
    };
    pronghorn_gguf::write(out, &metadata, &tensors, fill).unwrap();
}
