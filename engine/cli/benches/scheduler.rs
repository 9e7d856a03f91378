//! What the host spends on a step of decoding, over a backend that computes nothing.

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use pronghorn_model::{Backend, BackendError, Batch, Draw, KernelTime, Limits, PAGE_TOKENS, Snapshot};
use pronghorn_runtime::{Request, Sampler, Scheduler, Settings};

const VOCABULARY: usize = 150_000;
const PROMPT: usize = 1024;
const STEPS: usize = 128;

struct Idle(Limits);

impl Backend for Idle {
    fn limits(&self) -> Limits {
        self.0
    }

    fn step(&mut self, batch: &Batch) -> Result<Vec<Draw>, BackendError> {
        batch.check(&self.0, VOCABULARY).map(|()| vec![Draw::default(); batch.outputs.len()])
    }

    fn logits(&mut self, _: usize) -> Result<Vec<f32>, BackendError> {
        Ok(Vec::new())
    }

    fn snapshot(&mut self, _: usize) -> Result<Snapshot, BackendError> {
        Ok(Snapshot::new(()))
    }

    fn restore(&mut self, _: usize, _: &Snapshot) -> Result<(), BackendError> {
        Ok(())
    }

    fn snapshot_bytes(&self) -> usize {
        0
    }

    fn copy_page(&mut self, _: u32, _: u32) -> Result<(), BackendError> {
        Ok(())
    }

    fn start_profile(&mut self) {}

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        Vec::new()
    }
}

fn steps(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("steps");
    for slots in [1, 32, 256] {
        let context = PROMPT + STEPS;
        let limits = Limits {
            slots,
            pages: slots * context / PAGE_TOKENS,
            batch_tokens: slots * PROMPT,
            batch_outputs: slots,
            context,
        };
        let request = |first: u32| Request::new((first..).take(PROMPT).collect(), STEPS, Sampler::default());
        let answer = |requests: Vec<Request>| {
            let mut backend = Idle(limits);
            let mut scheduler = Scheduler::new(&mut backend, Settings::new(VOCABULARY, false, 0));
            requests.into_iter().for_each(|request| _ = scheduler.submit(request).unwrap());
            while !scheduler.is_idle() {
                scheduler.step().unwrap();
            }
        };
        group.throughput(Throughput::Elements(STEPS as u64)).bench_function(slots.to_string(), |bencher| {
            bencher.iter_batched(|| (0..slots as u32).map(request).collect(), answer, BatchSize::LargeInput);
        });
    }
}

criterion_group!(benches, steps);
criterion_main!(benches);
