//! Whole models and image encoders in the formats that need `Gguf::open_any_format`, and with `.scale` tensors.

mod common;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use common::{CPU_TOLERANCE, Fixture, GPU_TOLERANCE, LIMITS, relative_error};
use pronghorn_cpu::{CpuBackend, CpuEncoder, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaEncoder, CudaOptions, ExpertCache};
use pronghorn_gguf::{AnyFormat, AnyTensorEntry, Format, Gguf, Metadata, Random, Tensor, TensorEntry};
use pronghorn_model::{Backend, Batch, Encoder, Limits, Model, Output, Pixels, Sequence, Vision};
use pronghorn_synth::{Recipe, Shape};
use tempfile::NamedTempFile;

/// What activations in 8 bits leave of relative error, with room to spare.
const ROUNDED_TOLERANCE: f32 = 0.04;

/// A name, dimensions and values.
type Floats = (String, Vec<usize>, Vec<f32>);

fn later_formats() -> impl Iterator<Item = AnyFormat> {
    AnyFormat::ALL.iter().copied().filter(|format| format.fixed().is_none())
}

fn decoded(file: &Gguf) -> Vec<Floats> {
    file.tensors().iter().map(|tensor| (tensor.name().into(), tensor.dims().into(), tensor.decode())).collect()
}

fn write_floats(metadata: &Metadata, tensors: &[Floats]) -> NamedTempFile {
    let entry = |(name, dims, _): &Floats| TensorEntry { name: name.clone(), dims: dims.clone(), format: Format::F32 };
    let fill = |index: usize, first_row: usize, bytes: &mut [u8]| {
        let (_, dims, values) = &tensors[index];
        bytes.copy_from_slice(&bytemuck::cast_slice(&values[first_row * dims[0]..])[..bytes.len()]);
    };
    let file = NamedTempFile::new().unwrap();
    pronghorn_gguf::write(file.path(), metadata, &tensors.iter().map(entry).collect::<Vec<_>>(), fill).unwrap();
    file
}

fn load(path: impl AsRef<Path>) -> Model {
    Model::load(&Gguf::open_any_format(path).unwrap()).unwrap()
}

fn last_logits(model: Model, exact: bool) -> Vec<f32> {
    let mut options = CpuOptions::default();
    options.exact = exact;
    let mut backend = CpuBackend::new(model.into(), LIMITS, options).unwrap();
    let sequences = vec![Sequence { tokens: &[7, 300, 41, 41, 180], position: 0, slot: 0, pages: &[0] }];
    backend.step(&Batch { sequences, outputs: vec![Output::greedy(0, 4)] }).unwrap();
    backend.logits(0).unwrap()
}

#[test]
fn a_model_gives_the_logits_of_its_weights_dequantised() {
    for format in later_formats() {
        let (mut shape, path) = (Shape::small_dense(), NamedTempFile::new().unwrap());
        shape.set_any_format(format);
        shape.write(path.path(), Recipe { seed: 1, sensitive: true }).unwrap();
        let file = Gguf::open_any_format(&path).unwrap();
        let expected = last_logits(load(write_floats(file.metadata(), &decoded(&file))), false);
        for (exact, tolerance) in [(true, CPU_TOLERANCE), (false, ROUNDED_TOLERANCE)] {
            let error = relative_error(&last_logits(load(&path), exact), &expected);
            eprintln!("{format}, exact {exact}: {error:.5}");
            assert!(error < tolerance, "{format}, exact {exact}: {error}");
        }
    }
}

/// A fixture's file in which each matrix and expert is stored too large, by a factor that its scale undoes.
fn write_scaled(name: &str) -> NamedTempFile {
    let (file, model) = (Gguf::open_any_format(common::path(name)).unwrap(), Fixture::open(name).model);
    let matrices = model.matrices().into_iter().chain(model.ngram().map(|ngram| &ngram.table));
    let names: Vec<_> = matrices.map(|matrix| matrix.name()).filter(|&name| name != model.embedding.name()).collect();
    let mut factors = [2.0, 4.0, 8.0, 16.0, 32.0].into_iter().cycle();
    let (mut tensors, mut added) = (decoded(&file), Vec::new());
    for (name, dims, values) in tensors.iter_mut().filter(|tensor| names.contains(&&*tensor.0)) {
        let mut scales = Vec::new();
        for (matrix, factor) in values.chunks_mut(dims.iter().take(2).product()).zip(&mut factors) {
            matrix.iter_mut().for_each(|value| *value *= factor);
            scales.push(1.0 / factor);
        }
        added.push((name.replace(".weight", ".input_scale"), vec![1], vec![3.0]));
        added.push((name.replace(".weight", ".scale"), vec![scales.len()], scales));
    }
    write_floats(file.metadata(), &[tensors, added].concat())
}

fn scaled(name: &str) -> Fixture {
    let mut fixture = Fixture::open(name);
    fixture.model = load(write_scaled(name));
    fixture
}

#[test]
fn the_cpu_obeys_the_scale_of_every_matrix_and_expert() {
    for name in ["qwen3next", "qwen4exp", "qwen4exp-joined"] {
        let fixture = scaled(name);
        let backend = &mut CpuBackend::new(fixture.model.clone().into(), LIMITS, CpuOptions::default()).unwrap();
        let error = fixture.run(backend, 0, &[0], 0..40, &[39, 1]);
        assert!(error < CPU_TOLERANCE, "{name}: {error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_obeys_the_scale_of_every_matrix_and_expert() {
    let fixture = scaled("qwen4exp");
    for expert_cache in [None, Some(ExpertCache::new(2))] {
        let mut options = CudaOptions::default();
        options.expert_cache = expert_cache;
        let limits = Limits { batch_tokens: 256, batch_outputs: 256, ..LIMITS };
        let gpu = pronghorn_placement::open_gpu(false).unwrap();
        let backend = &mut CudaBackend::with_options(gpu, fixture.model.clone().into(), limits, options).unwrap();
        // On Hopper, the step of 256 tokens has another kernel.
        let large = fixture.step(backend, &[(0, &[0, 1], 0..128), (1, &[2, 3], 0..128)]);
        let small = fixture.run(backend, 2, &[4], 0..24, &[20, 1]);
        assert!(large < GPU_TOLERANCE && small < GPU_TOLERANCE, "{large}, {small}");
    }
}

#[test]
fn a_scale_that_would_not_be_applied_is_refused() {
    // A program that calls `Gguf::open` may have a backend that knows nothing of scales.
    let error = Model::load(&Gguf::open(write_scaled("llama")).unwrap()).err().unwrap();
    assert!(error.to_string().contains(".scale in a llama model is not supported"), "{error}");

    let file = Gguf::open(common::path("llama")).unwrap();
    for name in ["token_embd.scale", "blk.0.stray.scale"] {
        let path = write_floats(file.metadata(), &[decoded(&file), vec![(name.into(), vec![1], vec![2.0])]].concat());
        let error = Model::load(&Gguf::open_any_format(path).unwrap()).err().unwrap();
        assert!(error.to_string().contains(name), "{error}");
    }
}

/// The fixture's encoder, widened so that its rows are whole blocks. Its matrices are random, and each has a scale.
fn write_encoder(format: AnyFormat) -> NamedTempFile {
    const WIDTH: usize = 256;
    const HIDDEN: usize = 512;
    const WIDENED: [(usize, usize); 4] = [(144, WIDTH), (3 * 144, 3 * WIDTH), (4 * 144, 4 * WIDTH), (176, HIDDEN)];
    /// The matrices are stored this much too large.
    const GAIN: f32 = 64.0;
    let fixture = Gguf::open(common::path("vision.mmproj")).unwrap();
    let mut metadata = fixture.metadata().clone();
    metadata.insert("clip.vision.embedding_length", WIDTH as u32);
    metadata.insert("clip.vision.feed_forward_length", HIDDEN as u32);
    let widen = |&size: &usize| WIDENED.iter().find(|(old, _)| *old == size).map_or(size, |&(_, new)| new);
    let entries = |tensor: &Tensor| {
        let name = tensor.name();
        let dims: Vec<_> = tensor.dims().iter().map(widen).collect();
        if dims.len() != 2 || name.contains("position") {
            return vec![AnyTensorEntry { name: name.into(), dims, format: AnyFormat::F32 }];
        }
        let scale = AnyTensorEntry { name: name.replace(".weight", ".scale"), dims: vec![1], format: AnyFormat::F32 };
        vec![AnyTensorEntry { name: name.into(), dims, format }, scale]
    };
    let entries: Vec<_> = fixture.tensors().iter().flat_map(entries).collect();
    let fill = |index: usize, first_row: usize, bytes: &mut [u8]| {
        let entry = &entries[index];
        let random = &mut Random::new((index + entries.len() * first_row) as u64);
        if entry.name.ends_with(".scale") {
            entry.format.fill_floats(bytes, || GAIN.recip());
        } else if entry.format == format {
            format.fill_random(bytes, GAIN / (entry.dims[0] as f32).sqrt(), random);
        } else {
            entry.format.fill_floats(bytes, || random.uniform(-1.0, 1.0));
        }
    };
    let file = NamedTempFile::new().unwrap();
    pronghorn_gguf::write_any_format(file.path(), &metadata, &entries, fill).unwrap();
    file
}

fn check_encoders(tolerance: f32, start: impl Fn(Arc<Vision>) -> Box<dyn Encoder>) {
    const SIDE: usize = 64;
    let pixels = Pixels::new(SIDE, SIDE, (0..3 * SIDE * SIDE).map(|index| (index * index % 251) as u8).collect());
    let vision = |path: &NamedTempFile| Arc::new(Vision::load(&Gguf::open_any_format(path).unwrap()).unwrap());
    for format in later_formats() {
        let path = write_encoder(format);
        let file = Gguf::open_any_format(&path).unwrap();
        let floats = vision(&write_floats(file.metadata(), &decoded(&file)));
        let expected = CpuEncoder::new(floats, CpuOptions::default()).unwrap().encode(&pixels).unwrap();
        let error = relative_error(&start(vision(&path)).encode(&pixels).unwrap(), &expected);
        eprintln!("{format}: {error:.5}");
        assert!(error < tolerance, "{format}: {error}");
    }
}

#[test]
fn an_encoder_gives_the_embeddings_of_its_weights_dequantised() {
    check_encoders(ROUNDED_TOLERANCE, |vision| Box::new(CpuEncoder::new(vision, CpuOptions::default()).unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_encodes_images_in_every_later_format() {
    const MAX_TOKENS: usize = 64;
    for portable in [false, true] {
        let card = pronghorn_placement::open_gpu(portable).unwrap().card().clone();
        check_encoders(GPU_TOLERANCE, |vision| Box::new(CudaEncoder::new(&card, vision, MAX_TOKENS).unwrap()));
    }
}

#[test]
fn the_binary_takes_an_mmproj_in_every_later_format() {
    for format in later_formats() {
        let mmproj = write_encoder(format);
        let mut inspect = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
        inspect.args(["inspect", &common::path("vision-qwen35moe"), "--card", "24G", "--host", "64G", "--mmproj"]);
        let output = inspect.arg(mmproj.path()).output().unwrap();
        assert!(output.status.success(), "{format}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
