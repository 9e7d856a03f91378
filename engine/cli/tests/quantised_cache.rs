//! The tiny models with their keys and values in 8 and 4 bits.

mod common;

use std::ops::Range;

use common::{Fixture, LIMITS, relative_error};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaOptions};
use pronghorn_model::CacheType::{F16, Q4_0, Q8_0};
use pronghorn_model::{Backend, Batch, CacheType, CacheTypes, Output, PAGE_TOKENS, Sequence};

const TOKENS: usize = 100;
/// Each with the range of its relative error from transformers, at the median position.
const TYPES: [(CacheType, CacheType, Range<f32>); 4] =
    [(Q8_0, Q8_0, 0.001..0.02), (Q4_0, Q4_0, 0.02..0.25), (Q8_0, F16, 0.001..0.02), (F16, Q4_0, 0.02..0.2)];

fn cpu(fixture: &Fixture, types: CacheTypes) -> CpuBackend {
    let mut options = CpuOptions::default();
    options.cache_types = types;
    CpuBackend::new(fixture.model.clone().into(), LIMITS, options).unwrap()
}

/// The logits at each position. Inside the second page, the sequence moves to a copy of that page.
fn logits(backend: &mut dyn Backend, fixture: &Fixture, chunks: &[usize]) -> Vec<Vec<f32>> {
    let (mut rows, mut pages) = (Vec::new(), [3, 0]);
    for &chunk in chunks.iter().cycle() {
        let position = rows.len();
        let tokens = &fixture.tokens[position..TOKENS.min(position + chunk)];
        if tokens.is_empty() {
            break;
        }
        if position > PAGE_TOKENS && pages[1] == 0 {
            backend.copy_page(0, 5).unwrap();
            pages[1] = 5;
        }
        let sequences = vec![Sequence { tokens, position, slot: 0, pages: &pages }];
        let outputs = (0..tokens.len()).map(|offset| Output::greedy(0, offset)).collect();
        backend.step(&Batch { sequences, outputs }).unwrap();
        rows.extend((0..tokens.len()).map(|output| backend.logits(output).unwrap()));
    }
    rows
}

/// The median, since a quantised cache rightly tips a router or an indexer here and there.
fn typical(errors: impl Iterator<Item = f32>) -> f32 {
    let mut errors: Vec<f32> = errors.collect();
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}

fn typical_error(fixture: &Fixture, rows: &[Vec<f32>]) -> f32 {
    typical(rows.iter().enumerate().map(|(position, row)| fixture.error(position, row)))
}

#[test]
fn the_cpu_loses_what_each_type_should_and_gives_the_same_bits_however_it_is_fed() {
    for name in ["qwen3", "qwen35", "qwen4exp"] {
        let fixture = Fixture::open(name);
        for (keys, values, expected) in TYPES {
            let types = CacheTypes::new(keys, values);
            let whole = logits(&mut cpu(&fixture, types), &fixture, &[TOKENS]);
            let error = typical_error(&fixture, &whole);
            eprintln!("{name}, {types}: {error:.4}");
            assert!(expected.contains(&error), "{name}, {types}: {error}");
            assert!(logits(&mut cpu(&fixture, types), &fixture, &[1, 37, 2, 30]) == whole, "{name}, {types}");
        }
    }
}

#[test]
fn the_cpu_plans_a_quantised_cache_at_its_size() {
    let model = Fixture::open("qwen3").model;
    let bytes = |both| pronghorn_cpu::plan_with_draft_block(&model, None, &LIMITS, CacheTypes::new(both, both)).cache;
    assert_eq!([bytes(Q8_0), bytes(Q4_0)], [34, 18].map(|run_bytes| bytes(F16) / 64 * run_bytes));
}

#[test]
fn index_keys_have_eight_bits_whenever_keys_are_quantised() {
    let model = Fixture::open("qwen4exp").model;
    let bytes =
        |keys, values| pronghorn_cpu::plan_with_draft_block(&model, None, &LIMITS, CacheTypes::new(keys, values)).cache;
    assert_eq!(bytes(Q8_0, Q8_0), bytes(F16, F16) / 64 * 34);
    assert_eq!(bytes(Q4_0, Q8_0), bytes(Q8_0, Q4_0));
}

/// The backends round only a few values to different levels, so they differ by less than the cache loses.
#[test]
#[ignore = "needs a GPU"]
fn the_gpu_quantises_as_the_cpu_does() {
    const PROMPT: usize = 90;
    for name in ["qwen3", "qwen4exp"] {
        let fixture = Fixture::open(name);
        for (keys, values, _) in TYPES {
            let mut options = CudaOptions::default();
            let types = CacheTypes::new(keys, values);
            options.cache_types = types;
            let gpu = pronghorn_placement::open_gpu(false).unwrap();
            let backend = &mut CudaBackend::with_options(gpu, fixture.model.clone().into(), LIMITS, options).unwrap();
            assert!(backend.decisions().contains(&("cache-type", types.to_string())));
            let got = logits(backend, &fixture, &[&[PROMPT], &[1; TOKENS - PROMPT][..]].concat());
            let expected = logits(&mut cpu(&fixture, types), &fixture, &[TOKENS]);
            let lost = typical_error(&fixture, &expected);
            let errors: Vec<_> =
                got.iter().zip(&expected).map(|(got, expected)| relative_error(got, expected)).collect();
            for (part, errors) in [("the prompt", &errors[..PROMPT]), ("decoding", &errors[PROMPT..])] {
                let error = typical(errors.iter().copied());
                eprintln!("{name}, {types}, {part}: {error:.4} from the CPU, which loses {lost:.4}");
                assert!(error < common::GPU_TOLERANCE + lost / 2.0, "{name}, {types}, {part}: {error}");
            }
        }
    }
}
