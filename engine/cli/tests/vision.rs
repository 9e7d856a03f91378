//! The vision encoder, and prompts with its images, against transformers. oracles/vision_fixtures.py makes the files.

mod common;

use std::sync::Arc;

use common::{CPU_TOLERANCE, Fixture, GPU_TOLERANCE, LIMITS, relative_error};
use pronghorn_cpu::{CpuBackend, CpuEncoder, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaEncoder, CudaOptions};
use pronghorn_gguf::{Gguf, Metadata, TensorEntry};
use pronghorn_model::{
    Backend, DraftBlock, Encoder, Image, Images, Input, Model, Output, Piece, Pixels, Proposal, Step, Vision,
};

const HYBRIDS: [&str; 2] = ["vision-qwen35moe", "vision-qwen4exp"];
const SIDE: usize = 32;
const MAX_TOKENS: usize = 270;

fn open(name: &str) -> Gguf {
    Gguf::open(common::path(name)).unwrap()
}

fn vision() -> Arc<Vision> {
    Vision::load(&open("vision.mmproj")).unwrap().into()
}

/// The pictures that a file of expectations lists.
fn pictures(expected: &Gguf) -> Vec<Pixels> {
    let [seeds, rows, columns] =
        ["seeds", "rows", "columns"].map(|key| expected.metadata().required::<Vec<usize>>(key).unwrap());
    let picture = |index: usize| {
        let (width, height) = (SIDE * columns[index], SIDE * rows[index]);
        let noise = |at: u32| (at.wrapping_mul(at).wrapping_mul(2_654_435_761) >> 24) as u8;
        Pixels::new(width, height, (seeds[index] as u32..).take(3 * width * height).map(noise).collect())
    };
    (0..seeds.len()).map(picture).collect()
}

/// The largest comes first, so that the others meet what it left in the buffers.
fn check_encoder(encoder: &mut dyn Encoder, tolerance: f32) {
    let expected = open("vision.mmproj.expected");
    for (index, pixels) in pictures(&expected).iter().enumerate().rev() {
        let tensor = expected.tensor(&format!("embeddings.{index}")).unwrap();
        let (got, wanted, width) = (encoder.encode(pixels).unwrap(), tensor.decode(), tensor.dims()[0]);
        assert_eq!(got.len(), wanted.len());
        let worst = got.chunks(width).zip(wanted.chunks(width)).map(|(a, b)| relative_error(a, b)).fold(0.0, f32::max);
        eprintln!("{} by {}: {worst:.5}", pixels.width, pixels.height);
        assert!(worst < tolerance);
    }
    let refusal = encoder.encode(&Pixels::new(SIDE, SIDE / 2, vec![0; 3 * SIDE * SIDE / 2])).unwrap_err();
    assert!(refusal.to_string().contains("32 by 16 pixels in squares of 32"));
}

/// If `transposed`, each image has its embeddings in the same order, but its axes swapped.
fn fixture(name: &str, encoder: &mut dyn Encoder, transposed: bool) -> Fixture {
    let (mut fixture, expected) = (Fixture::open(name), open(&format!("{name}.expected")));
    let starts: Vec<usize> = expected.metadata().required("starts").unwrap();
    for (start, pixels) in starts.into_iter().zip(pictures(&expected)) {
        let (rows, columns) = (pixels.height / SIDE, pixels.width / SIDE);
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        fixture.images.push(start, Image::new([0; 32], rows, columns, encoder.encode(&pixels).unwrap()).into());
    }
    fixture
}

fn check_prompts(encoder: &mut dyn Encoder, tolerance: f32, start: impl Fn(Arc<Model>) -> Box<dyn Backend>) {
    for name in HYBRIDS {
        let [upright, transposed] = [false, true].map(|transposed| fixture(name, encoder, transposed));
        vision().check_for(&open(name), &upright.model).unwrap();
        let backend = &mut *start(upright.model.clone().into());
        upright.check_feedings(name, backend, tolerance);
        let all = transposed.tokens.len();
        assert!(transposed.run(backend, 0, &[0, 1], 0..all, &[all]) > 5.0 * tolerance);
    }
}

fn cpu(model: Arc<Model>, block: Option<Arc<DraftBlock>>) -> Box<dyn Backend> {
    Box::new(CpuBackend::with_draft_block(model, block, LIMITS, CpuOptions::default()).unwrap())
}

fn gpu(portable: bool, model: Arc<Model>, block: Option<Arc<DraftBlock>>) -> Box<dyn Backend> {
    let mut options = CudaOptions::default();
    options.takes_images = true;
    options.draft_depth = 3;
    options.draft_block = block;
    let gpu = pronghorn_placement::open_gpu(portable).unwrap();
    Box::new(CudaBackend::with_options(gpu, model, LIMITS, options).unwrap())
}

#[test]
fn the_cpu_sees_images_as_transformers_does() {
    let encoder = &mut CpuEncoder::new(vision(), CpuOptions::default()).unwrap();
    check_encoder(encoder, CPU_TOLERANCE);
    check_prompts(encoder, CPU_TOLERANCE, |model| cpu(model, None));
}

fn check_gpu(portable: bool) {
    let card = pronghorn_placement::open_gpu(portable).unwrap().card().clone();
    let encoder = &mut CudaEncoder::new(&card, vision(), MAX_TOKENS).unwrap();
    check_encoder(encoder, GPU_TOLERANCE);
    let wide = Pixels::new(SIDE * (MAX_TOKENS + 1), SIDE, vec![0; 3 * SIDE * SIDE * (MAX_TOKENS + 1)]);
    assert!(encoder.encode(&wide).unwrap_err().to_string().contains("271 tokens, but there is room for 270"));
    check_prompts(encoder, GPU_TOLERANCE, |model| gpu(portable, model, None));
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_sees_images_as_transformers_does() {
    check_gpu(false);
}

#[test]
#[ignore = "needs a GPU"]
fn the_portable_kernels_see_images_as_transformers_does() {
    check_gpu(true);
}

/// The card works out the positions of a draft by itself, so the two backends check each other.
#[test]
#[ignore = "needs a GPU"]
fn both_backends_draft_alike_after_an_image() {
    let fixture = Fixture::open("qwen35");
    let block = Arc::new(DraftBlock::load(&open("mtp-qwen35"), &fixture.model).unwrap().unwrap());
    let embeddings = (0..20 * fixture.model.width).map(|index| (index * index % 61) as f32 / 150.0 - 0.2).collect();
    let mut images = Images::default();
    images.push(3, Image::new([0; 32], 4, 5, embeddings).into());
    let model = Arc::new(fixture.model);
    let [on_cpu, on_gpu] =
        [cpu(model.clone(), Some(block.clone())), gpu(true, model, Some(block))].map(|mut backend| {
            for positions in [0..26, 26..27] {
                let piece = Piece::new(Input::Tokens(&fixture.tokens[positions.clone()]), positions.start, 0, &[0]);
                let mut step = Step::new(vec![piece.with_images(&images)], vec![Output::greedy(0, 0)]);
                if positions.len() == 1 {
                    step.draft_depth = 2;
                    step.proposals.push(Proposal::new(0, vec![0; 2]));
                }
                let ticket = backend.submit(&step).unwrap();
                backend.collect(ticket).unwrap();
            }
            backend.draft_logits(0).unwrap()
        });
    assert!(relative_error(&on_gpu, &on_cpu) < GPU_TOLERANCE);
}

#[test]
fn an_encoder_of_another_kind_or_for_another_model_is_refused_by_name() {
    type Change = fn(&mut Metadata, &mut Vec<TensorEntry>);
    let changes: [(&str, Change); 6] = [
        ("the projector gemma3", |keys, _| drop(keys.insert("clip.projector_type", "gemma3"))),
        ("deepstack", |keys, _| drop(keys.insert("clip.vision.is_deepstack_layers", vec![false, true]))),
        ("spatial_merge_size = 3", |keys, _| drop(keys.insert("clip.vision.spatial_merge_size", 3u32))),
        ("image_std cannot be", |keys, _| drop(keys.insert("clip.vision.image_std", vec![1f32, 0.0, 1.0]))),
        ("tensor v.blk.1.", |keys, _| drop(keys.insert("clip.vision.block_count", 1u32))),
        ("tensor mm.2.bias is missing", |_, tensors| tensors.retain(|tensor| tensor.name != "mm.2.bias")),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for (cause, change) in changes {
        common::edit("vision.mmproj", file.path(), change);
        let error = Vision::load(&Gguf::open(file.path()).unwrap()).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(Vision::load(&open("qwen3")).err().unwrap().to_string().contains("a qwen3 model, not an mmproj"));

    let refusal = |file: &Gguf, model: &Model| vision().check_for(file, model).unwrap_err().to_string();
    assert!(refusal(&open("qwen3"), &Fixture::open("qwen3").model).ends_with("a qwen3 model takes no images"));
    let (mut file, model) = (open(HYBRIDS[0]), Fixture::open(HYBRIDS[0]).model);
    assert!(refusal(&file, &Model { width: 256, ..model.clone() }).ends_with("128 wide, and this model's are 256"));
    file.metadata_mut().insert("qwen35moe.rope.dimension_sections", vec![4u32, 2, 2, 0]);
    assert!(refusal(&file, &model).contains("dimension_sections [4, 2, 2, 0]"));
}
