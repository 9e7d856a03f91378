//! The tiny models against the logits of transformers, fed in every way that the runtime feeds a backend.

mod common;

use std::sync::Arc;

use common::{Fixture, GPU_TOLERANCE, LIMITS, NAMES};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, Gpu, TablePlace};
use pronghorn_model::{Backend, Entry, Model, PAGE_TOKENS};

fn check_all_feedings(tolerance: f32, start: impl Fn(Arc<Model>) -> Box<dyn Backend>) {
    for name in NAMES {
        let fixture = Fixture::open(name);
        let backend = &mut *start(fixture.model.clone().into());
        let check = |feeding: &str, error: f32| {
            eprintln!("{name}, {feeding}: {error:.5}");
            assert!(error < tolerance, "{name}, {feeding}: the worst position is off by {error}");
        };
        let (all, pages) = (fixture.tokens.len(), [5, 0, 7]);
        check("whole", fixture.run(backend, 0, &pages, 0..all, &[all]));
        check("token by token in the same slot", fixture.run(backend, 0, &pages, 0..all, &[1]));
        check("in odd chunks", fixture.run(backend, 1, &[1, 2, 3], 0..all, &[1, 2, 3, 9, 1, 5, 37, 70]));
        check("in ragged batches", fixture.run_ragged(backend));

        // Cut inside a page and inside an index block, and resumed elsewhere once the first run has moved on.
        let cut = PAGE_TOKENS + 14;
        fixture.run(backend, 0, &pages, 0..cut, &[cut]);
        let snapshot = backend.snapshot(0).unwrap();
        fixture.run(backend, 0, &pages, cut..cut + 21, &[21]);
        backend.restore(2, &snapshot).unwrap();
        backend.copy_page(pages[1], 8).unwrap();
        check("after a restore", fixture.run(backend, 2, &[pages[0], 8, 4], cut..all, &[1, 1, 30]));
    }
}

#[test]
fn the_cpu_matches_transformers() {
    check_all_feedings(common::CPU_TOLERANCE, |model| {
        Box::new(CpuBackend::new(model, LIMITS, CpuOptions::default()).unwrap())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_matches_transformers() {
    check_all_feedings(GPU_TOLERANCE, |model| {
        Box::new(CudaBackend::new(Gpu::open().unwrap(), model, LIMITS, TablePlace::Device).unwrap())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_portable_kernels_match_transformers_with_the_table_on_the_host() {
    check_all_feedings(GPU_TOLERANCE, |model| {
        Box::new(CudaBackend::new(portable_gpu(), model, LIMITS, TablePlace::Host).unwrap())
    });
}

fn portable_gpu() -> Gpu {
    pronghorn_placement::open_gpu(true).unwrap()
}

fn check_saturations(start: impl Fn(Arc<Model>) -> Box<dyn Backend>) {
    for (gain, is_clipped) in [(1.0, false), (1e6, true)] {
        let mut fixture = Fixture::open("qwen3");
        let Entry::Norm(weights) = &mut fixture.model.layers[0].mixer_entry else { panic!() };
        weights.iter_mut().for_each(|weight| *weight *= gain);
        let backend = &mut *start(fixture.model.clone().into());
        fixture.run(backend, 0, &[0], 0..10, &[9, 1]);
        assert_eq!(backend.saturations() > 0, is_clipped);
    }
}

#[test]
fn the_cpu_counts_values_that_f16_cannot_hold() {
    check_saturations(|model| Box::new(CpuBackend::new(model, LIMITS, CpuOptions::default()).unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn the_portable_kernels_count_values_that_f16_cannot_hold() {
    check_saturations(|model| Box::new(CudaBackend::new(portable_gpu(), model, LIMITS, TablePlace::Device).unwrap()));
}
