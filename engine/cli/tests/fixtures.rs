//! The tiny models against the logits of transformers, fed in every way that the runtime feeds a backend.

mod common;

use std::sync::Arc;

use common::{Fixture, GPU_TOLERANCE, LIMITS, NAMES};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, Gpu, TablePlace};
use pronghorn_gguf::{Gguf, Value};
use pronghorn_model::{Backend, Entry, Model};

fn check_all_feedings(tolerance: f32, start: impl Fn(Arc<Model>) -> Box<dyn Backend>) {
    for name in NAMES {
        let fixture = Fixture::open(name);
        fixture.check_feedings(name, &mut *start(fixture.model.clone().into()), tolerance);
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

fn check_yarn(tolerance: f32, start: impl Fn(Arc<Model>) -> Box<dyn Backend>) {
    let betas = [("yarn_beta_fast", 8.0), ("yarn_beta_slow", 2.0)];
    let cases = [("llama", 2.0, 100u32, &[][..]), ("qwen3moe", 4.0, 128, &betas), ("qwen4exp", 3.0, 64, &[])];
    for (name, factor, original, betas) in cases {
        let mut file = Gguf::open(common::path(name)).unwrap();
        let mut set = |key: &str, value: Value| file.metadata_mut().insert(format!("{name}.rope.scaling.{key}"), value);
        set("type", "yarn".into());
        set("factor", Value::F32(factor));
        set("original_context_length", original.into());
        betas.iter().for_each(|&(key, beta)| drop(set(key, Value::F32(beta))));
        let fixture = Fixture::of(&file, &format!("yarn-{name}"));
        assert!(fixture.tokens.len() > original as usize);
        fixture.check_feedings(name, &mut *start(fixture.model.clone().into()), tolerance);
    }
}

#[test]
fn the_cpu_matches_transformers_under_yarn() {
    check_yarn(common::CPU_TOLERANCE, |model| Box::new(CpuBackend::new(model, LIMITS, CpuOptions::default()).unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_matches_transformers_under_yarn() {
    check_yarn(GPU_TOLERANCE, |model| {
        Box::new(CudaBackend::new(Gpu::open().unwrap(), model, LIMITS, TablePlace::Device).unwrap())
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
