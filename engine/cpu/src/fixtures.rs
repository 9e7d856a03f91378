//! The tiny model of each architecture. These tests are in this crate so that they run on other processors too.

use std::sync::Arc;

use pronghorn_gguf::Gguf;
use pronghorn_model::{Backend, Batch, Limits, Model, Output, Sequence};

use crate::math::dot;
use crate::{CpuBackend, CpuOptions, InstructionSet};

const NAMES: [&str; 7] = ["llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "qwen4exp"];
/// Past a page, and past the sparse budget of the model that has one.
const TOKENS: usize = 70;
/// The error that keys and values in f16 leave, with room to spare.
const TOLERANCE: f32 = 0.004;

/// Of every position, fed in pieces of these lengths.
fn logits(backend: &mut CpuBackend, tokens: &[u32], lengths: &[usize]) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    for &length in lengths {
        let sequence =
            Sequence { tokens: &tokens[rows.len()..][..length], position: rows.len(), slot: 0, pages: &[1, 0] };
        let outputs = (0..length).map(|offset| Output::greedy(0, offset)).collect();
        backend.step(&Batch { sequences: vec![sequence], outputs }).unwrap();
        rows.extend((0..length).map(|output| backend.logits(output).unwrap()));
    }
    rows
}

#[test]
fn every_instruction_set_matches_transformers_with_the_same_bits_however_tokens_are_cut() {
    for name in NAMES {
        let open = |suffix| Gguf::open(format!("../cli/tests/fixtures/{name}{suffix}.gguf")).unwrap();
        let (model, expected) = (Arc::new(Model::load(&open("")).unwrap()), open(".expected"));
        let tokens: Vec<u32> = expected.metadata().required("tokens").unwrap();
        let expected = expected.tensor("logits").unwrap().decode();
        // Emulation is slow, so the lesser sets get only the model that has every kind of mixer.
        for set in InstructionSet::available().filter(|&set| set == InstructionSet::best() || name == "qwen4exp") {
            let limits = Limits { slots: 1, pages: 2, batch_tokens: TOKENS, batch_outputs: TOKENS, context: TOKENS };
            let options = CpuOptions { instruction_set: Some(set), threads: 1, ..CpuOptions::default() };
            let mut backend = CpuBackend::new(model.clone(), limits, options).unwrap();
            let whole = logits(&mut backend, &tokens, &[TOKENS]);
            for (position, (got, expected)) in whole.iter().zip(expected.chunks(model.vocabulary)).enumerate() {
                let off: Vec<f32> = got.iter().zip(expected).map(|(a, b)| a - b).collect();
                let error = (dot(&off, &off) / dot(expected, expected)).sqrt();
                assert!(error < TOLERANCE, "{name} on {set}: position {position} is off by {error}");
            }
            let in_pieces = logits(&mut backend, &tokens, &[1, 2, 3]);
            assert!(in_pieces == whole[..in_pieces.len()], "{name} on {set}");
        }
    }
}
