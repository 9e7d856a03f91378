//! The CPU's kernels, timed by the backend's own profile on synthetic weights. Elements are multiplications.

use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_gguf::{AnyFormat, Gguf};
use pronghorn_model::{Backend, Batch, Limits, Model, Output, PAGE_TOKENS, Sequence};
use pronghorn_synth::{Recipe, Shape};

const TOKENS: usize = PAGE_TOKENS;

fn start(shape: &Shape) -> (Arc<Model>, CpuBackend) {
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write(file.path(), Recipe::default()).unwrap();
    let model = Arc::new(Model::load(&Gguf::open_any_format(file.path()).unwrap()).unwrap());
    let limits = Limits { slots: 1, pages: 1, batch_tokens: TOKENS, batch_outputs: TOKENS, context: TOKENS };
    (model.clone(), CpuBackend::new(model, limits, CpuOptions::default()).unwrap())
}

/// What one kind of block takes in `steps` steps of `count` tokens.
fn time(backend: &mut CpuBackend, block: &str, count: usize, steps: u64) -> Duration {
    let tokens: Vec<u32> = (300..).take(count).collect();
    let sequences = vec![Sequence { tokens: &tokens, position: 0, slot: 0, pages: &[0] }];
    let batch = Batch { sequences, outputs: (0..count).map(|offset| Output::greedy(0, offset)).collect() };
    backend.start_profile();
    (0..steps).for_each(|_| drop(backend.step(&batch).unwrap()));
    Duration::from_secs_f64(backend.finish_profile().iter().find(|time| time.name == block).unwrap().seconds)
}

fn products(criterion: &mut Criterion) {
    for &format in AnyFormat::ALL {
        let mut shape = Shape::small_dense();
        shape.set_any_format(format);
        shape.set_vocabulary(100_000).unwrap();
        let ((model, mut backend), mut group) = (start(&shape), criterion.benchmark_group(format.name()));
        let multiplications = TOKENS * model.vocabulary * model.width;
        let sizes = [
            (1, Throughput::Bytes(model.output.total_bytes() as u64)),
            (TOKENS, Throughput::Elements(multiplications as u64)),
        ];
        for (count, throughput) in sizes {
            group.throughput(throughput).bench_function(count.to_string(), |bencher| {
                bencher.iter_custom(|steps| time(&mut backend, "head", count, steps));
            });
        }
    }
}

fn blocks(criterion: &mut Criterion) {
    let mut shape = Shape::open("qwen3.6-35b-a3b").unwrap();
    shape.keep_layers(4).and_then(|()| shape.set_experts(16)).and_then(|()| shape.set_vocabulary(2000)).unwrap();
    let mut backend = start(&shape).1;
    for (block, count) in
        ["attention", "delta net", "experts"].into_iter().flat_map(|block| [(block, 1), (block, TOKENS)])
    {
        criterion.bench_function(&format!("{block}/{count}"), |bencher| {
            bencher.iter_custom(|steps| time(&mut backend, block, count, steps));
        });
    }
}

criterion_group! { name = benches; config = Criterion::default().sample_size(10); targets = products, blocks }
criterion_main!(benches);
