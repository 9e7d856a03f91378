//! Weights that are kept off the card must give the very logits that they give on it.

mod common;

use std::sync::Arc;

use common::{Fixture, LIMITS, cut};
use pronghorn_cuda::{CudaBackend, CudaOptions, ExpertCache, TablePlace};
use pronghorn_gguf::{AnyFormat, Random};
use pronghorn_model::{Backend, Batch, FeedForward, Limits, Model, Output, Sequence};
use pronghorn_synth::Shape;

/// The tokens that a step adds to all sequences together. These reach each way of fetching, and each after the others.
const SMALL_STEPS: [usize; 16] = [70, 1, 1, 1, 8, 1, 1, 20, 1, 1, 1, 70, 1, 9, 1, 1];
const LARGE_STEPS: [usize; 20] = [1500, 1, 1, 1, 1, 200, 1, 1, 16, 1, 1, 50, 1, 700, 1, 1, 1, 400, 1, 1];
const LARGE_LIMITS: Limits = Limits { slots: 8, pages: 8 * 48, batch_tokens: 2048, batch_outputs: 8, context: 3072 };

fn start(model: &Model, limits: Limits, portable: bool, change: impl FnOnce(&mut CudaOptions)) -> CudaBackend {
    let mut options = CudaOptions::default();
    change(&mut options);
    let gpu = pronghorn_placement::open_gpu(portable).unwrap();
    CudaBackend::with_options(gpu, Arc::new(model.clone()), limits, options).unwrap()
}

/// The bits of the logits after each step's piece of each sequence.
fn logits(backend: &mut CudaBackend, sequences: usize, steps: &[usize]) -> Vec<Vec<u32>> {
    let each = (backend.limits().pages / backend.limits().slots) as u32;
    let pages: Vec<Vec<u32>> = (0..sequences as u32).map(|slot| (slot * each..(slot + 1) * each).collect()).collect();
    let (mut random, mut position, mut rows) = (Random::new(19), 0, Vec::new());
    for count in steps.iter().map(|tokens| tokens.div_ceil(sequences)) {
        let tokens: Vec<u32> = (0..sequences * count).map(|_| (random.bits() % 290) as u32).collect();
        let mut batch = Batch::default();
        for (slot, tokens) in tokens.chunks(count).enumerate() {
            batch.sequences.push(Sequence { tokens, position, slot, pages: &pages[slot] });
            batch.outputs.push(Output::greedy(slot, count - 1));
        }
        backend.step(&batch).unwrap();
        for output in 0..sequences {
            let row = backend.logits(output).unwrap();
            assert!(row.iter().all(|logit| logit.is_finite()));
            rows.push(row.into_iter().map(f32::to_bits).collect());
        }
        position += count;
    }
    rows
}

fn cache(slots: usize, fixed: usize, streaming: bool) -> Option<ExpertCache> {
    let mut cache = ExpertCache::new(slots);
    cache.fixed = fixed;
    cache.streaming = streaming;
    Some(cache)
}

fn experts(model: &Model) -> usize {
    let FeedForward::Experts(experts) = &model.layers[0].feed else { panic!("a dense model") };
    experts.router.rows()
}

type Change = fn(&mut CudaOptions, usize);

/// Each is given the number of experts.
const PLACEMENTS: [(&str, Change); 9] = [
    ("the smallest cache", |options, _| options.expert_cache = cache(0, 0, false)),
    ("half a cache", |options, experts| options.expert_cache = cache(experts / 2, 0, true)),
    ("slots in the scratch memory", |options, experts| options.expert_cache = cache(experts * 7 / 8, 0, true)),
    ("fixed experts and the table on disk", |options, experts| {
        options.expert_cache = cache(experts / 2, experts / 4, true);
        options.table_on_disk = true;
    }),
    ("layers on the host", |options, _| {
        options.host_layers = 2;
        options.host_embedding = true;
    }),
    ("nothing pinned", |options, experts| {
        options.expert_cache = cache(experts / 4, 1, true);
        options.table_place = TablePlace::Host;
        options.max_pinned_bytes = 0;
    }),
    ("a full cache and the table on the host", |options, experts| {
        options.expert_cache = cache(experts, 0, true);
        options.table_place = TablePlace::Host;
    }),
    ("only borrowed slots", |options, _| options.expert_cache = cache(0, 0, true)),
    ("one slot short", |options, experts| options.expert_cache = cache(experts - 1, 0, true)),
];

fn check(model: &Model, limits: Limits, steps: &[usize], portable: bool, placements: &[(&str, Change)]) {
    let run = |backend: &mut CudaBackend| [1, limits.slots].map(|sequences| logits(backend, sequences, steps));
    let expected = run(&mut start(model, limits, portable, |_| {}));
    for (name, change) in placements {
        let mut backend = start(model, limits, portable, |options| change(options, experts(model)));
        assert!(run(&mut backend) == expected, "{} with {name}", model.architecture);
        if let Some(counts) = backend.expert_counts() {
            assert!(counts.hits > 0, "{name}");
            assert_eq!(counts.misses == 0, name.starts_with("a full cache"), "{name}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn flash_next_gives_the_same_bits_wherever_its_weights_are() {
    check(&cut("qwen3.8-flash-next"), LARGE_LIMITS, &LARGE_STEPS, false, &PLACEMENTS);
}

#[test]
#[ignore = "needs a GPU"]
fn qwen36_gives_the_same_bits_on_the_kernels_of_most_cards() {
    check(&cut("qwen3.6-35b-a3b"), LARGE_LIMITS, &LARGE_STEPS, true, &PLACEMENTS[..7]);
}

/// On Hopper, the matmul of one token stores a missed expert from its registers, and later steps read what it stored.
#[test]
#[ignore = "needs a GPU"]
fn experts_of_every_format_are_cached_whole() {
    const FEW_TOKENS: Limits = Limits { slots: 1, pages: 1, batch_tokens: 1, batch_outputs: 1, context: 64 };
    for &format in AnyFormat::ALL {
        let mut shape = Shape::open("qwen3-30b-a3b").unwrap();
        shape.keep_layers(1).unwrap();
        shape.set_experts(10).unwrap();
        shape.set_vocabulary(512).unwrap();
        shape.set_any_format(format);
        let model = common::synthesize(&shape);
        let expected = logits(&mut start(&model, FEW_TOKENS, false, |_| {}), 1, &[1; 4]);
        let mut backend = start(&model, FEW_TOKENS, false, |options| options.expert_cache = cache(0, 0, true));
        assert!(logits(&mut backend, 1, &[1; 4]) == expected, "{format}");
        let counts = backend.expert_counts().unwrap();
        assert!(counts.hits > 0 && counts.misses > 0, "{format}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn portable_kernels_give_the_same_bits_wherever_the_weights_are() {
    check(&Fixture::open("qwen4exp").model, LIMITS, &SMALL_STEPS, true, &PLACEMENTS[..6]);
}

/// On Hopper these steps take kernels/grouped_matmul.cu, which fills the cache itself.
fn check_few_sequences(name: &str, first_layer: usize) {
    const FEW_TOKENS: Limits = Limits { slots: 4, pages: 4, batch_tokens: 4, batch_outputs: 4, context: 64 };
    let mut shape = Shape::open(name).unwrap();
    shape.keep_layers(4).unwrap();
    shape.set_experts(24).unwrap();
    shape.set_vocabulary(512).unwrap();
    shape.set_ngram_rows(10_000).unwrap();
    let mut model = common::synthesize(&shape);
    model.layers.drain(..first_layer);
    check(&model, FEW_TOKENS, &[1, 4, 1], false, &PLACEMENTS[..2]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_few_sequences_get_the_same_bits_from_cached_k_quant_experts() {
    check_few_sequences("qwen3.6-35b-a3b", 3);
}

/// These layers have IQ2_XXS and IQ1_S.
#[test]
#[ignore = "needs a GPU"]
fn a_few_sequences_get_the_same_bits_from_cached_codebook_experts() {
    check_few_sequences("qwen3.8-flash-next", 2);
}

/// With nothing pinned these tokens go through kernels/route.cu, and otherwise the experts' matmul routes them.
#[test]
#[ignore = "needs a GPU"]
fn a_short_prompt_gets_the_same_bits_whichever_kernel_routes_it() {
    const SHORT: Limits = Limits { slots: 2, pages: 2, batch_tokens: 16, batch_outputs: 2, context: 64 };
    let mut model = cut("qwen3.8-flash-next");
    model.layers.drain(..3);
    check(&model, SHORT, &[16], false, &PLACEMENTS[5..6]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_portable_cache_comes_to_hold_the_experts_that_are_used() {
    let model = Fixture::open("qwen4exp").model;
    let mut backend = start(&model, LIMITS, true, |options| options.expert_cache = cache(experts(&model) / 2, 0, true));
    let mut misses_for = |token: u32| {
        let before = backend.expert_counts().unwrap();
        let sequence = Sequence { tokens: &[token], position: 0, slot: 0, pages: &[0] };
        backend.step(&Batch { sequences: vec![sequence], outputs: vec![Output::greedy(0, 0)] }).unwrap();
        let after = backend.expert_counts().unwrap();
        assert_eq!(after.fetched_bytes > before.fetched_bytes, after.misses > before.misses);
        after.misses - before.misses
    };
    let mut first_misses = 0;
    for (token, repeats) in [(3, 2), (50, 5), (120, 12), (200, 28)] {
        first_misses += misses_for(token);
        // Each token is used more often than all the earlier ones together.
        (0..repeats).for_each(|_| _ = misses_for(token));
        assert_eq!(misses_for(token), 0, "token {token}");
    }
    assert!(first_misses > 0);
}
