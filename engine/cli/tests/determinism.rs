//! A request's logits are the same bit for bit alone, in a crowd, from the cache, after a pause and with drafts.

mod common;

use std::collections::HashMap;
use std::sync::Arc;

use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaOptions};
use pronghorn_gguf::{Gguf, Random};
use pronghorn_model::{Backend, Batch, DraftBlock, Draw, Limits, MAX_TOP_LOGPROBS, Model, Output, Sequence};
use pronghorn_runtime::{Drafting, Event, Request, Sampler, Scheduler, Settings};

const LIMITS: Limits = Limits { slots: 5, pages: 9, batch_tokens: 80, batch_outputs: 20, context: 448 };
const SNAPSHOT_BYTES: usize = 1 << 30;
const DEPTH: usize = 2;

type Start = dyn Fn(Arc<Model>, Option<Arc<DraftBlock>>, Limits) -> Box<dyn Backend>;

/// A draw has the likeliest tokens' log-probabilities, which every logit bears on.
#[derive(Default)]
struct Run {
    answers: Vec<Vec<Draw>>,
    cached: usize,
    pauses: usize,
    drafted: usize,
}

/// The last request comes late and from another client, so that answers under way are paused for it.
fn run(scheduler: &mut Scheduler, requests: &[Request]) -> Run {
    let (late, early) = requests.split_last().unwrap();
    let mut ids: Vec<_> = early.iter().map(|request| scheduler.submit(request.clone()).unwrap()).collect();
    let (mut run, mut answers) = (Run::default(), HashMap::new());
    while !scheduler.is_idle() || ids.len() < requests.len() {
        let is_time = scheduler.is_idle() || answers.values().any(|answer: &Vec<Draw>| answer.len() > 2);
        if is_time && ids.len() < requests.len() {
            let mut late = late.clone();
            late.client = None;
            ids.push(scheduler.submit(late).unwrap());
        }
        let report = scheduler.step().unwrap();
        run.pauses += report.pauses;
        run.drafted += report.drafts.iter().map(|(_, counts)| counts.drafted).sum::<usize>();
        for (id, event) in report.events {
            match event {
                Event::Started { cached } => run.cached += cached,
                Event::Token(draw) => answers.entry(id).or_default().push(draw),
                _ => {}
            }
        }
    }
    run.answers = ids.iter().map(|id| answers.remove(id).unwrap()).collect();
    run
}

/// Prompts repeat a few tokens, so that lookups find guesses. The longest have keys enough to be split.
fn requests(count: usize, generate: usize) -> Vec<Request> {
    let mut random = Random::new(7);
    let common: Vec<u32> = (0..LIMITS.context).map(|_| random.below(6) as u32).collect();
    let request = |index: usize| {
        let length = [62, 127, 17, 60, 317, 190][index % 6] - if index < 6 { 0 } else { random.below(16) };
        let mut prompt = common[..length].to_vec();
        prompt[length - 1 - random.below(length.min(40))] = random.below(290) as u32;
        let mut sampler = Sampler::default();
        sampler.seed = index as u64;
        sampler.bias = (0..6).map(|token| (token, 20.0)).collect();
        let mut request = Request::new(prompt, generate + random.below(generate), sampler);
        request.client = Some(0);
        request.logprobs = Some(MAX_TOP_LOGPROBS);
        request.checkpoints = vec![length / 2, length - 1];
        request
    };
    (0..count).map(request).collect()
}

fn check(name: &str, requests: &[Request], start: &Start) {
    let model = Arc::new(common::Fixture::open(name).model);
    let block = Gguf::open(common::path(&format!("mtp-{name}"))).ok();
    let block = block.and_then(|file| DraftBlock::load(&file, &model).unwrap()).map(Arc::new);

    let alone = Limits { slots: 1, batch_tokens: 64, batch_outputs: 16, ..LIMITS };
    let mut backend = start(model.clone(), None, alone);
    let run_alone = |request: &Request| {
        let mut scheduler = Scheduler::new(&mut *backend, Settings::of(&model, 0));
        run(&mut scheduler, std::slice::from_ref(request)).answers.remove(0)
    };
    let expected: Vec<_> = requests.iter().map(run_alone).collect();
    let compare = |condition: &str, run: &Run| {
        let differing: Vec<_> = (0..requests.len()).filter(|&index| run.answers[index] != expected[index]).collect();
        assert!(differing.is_empty(), "{name}, {condition}: requests {differing:?} differ");
    };

    let mut backend = start(model.clone(), block, LIMITS);
    let crowd = run(&mut Scheduler::new(&mut *backend, Settings::of(&model, 0)), requests);
    compare("in a crowd, with no snapshots", &crowd);
    let mut settings = Settings::of(&model, SNAPSHOT_BYTES);
    let mut drafting = Drafting::new(DEPTH, DEPTH);
    drafting.adaptive = false;
    drafting.match_tokens = 2;
    settings.drafting = Some(drafting);
    let drafted = run(&mut Scheduler::new(&mut *backend, settings), requests);
    compare("with the cache and drafts", &drafted);
    let counts = [crowd.pauses, drafted.pauses, drafted.cached, drafted.drafted];
    assert!(!counts.contains(&0), "{name}: not every condition arose: {counts:?}");
}

fn on_gpu(portable: bool) -> Box<Start> {
    Box::new(move |model, block, limits| {
        let mut options = CudaOptions::default();
        options.deterministic = true;
        options.draft_tokens = if limits.slots > 1 { DEPTH } else { 0 };
        options.draft_depth = DEPTH;
        options.draft_block = block;
        let gpu = pronghorn_placement::open_gpu(portable).unwrap();
        Box::new(CudaBackend::with_options(gpu, model, limits, options).unwrap())
    })
}

const ARCHITECTURES: [&str; 3] = ["qwen3moe", "qwen35moe", "qwen4exp"];

#[test]
fn the_cpu_needs_no_option() {
    let start: &Start = &|model, block, limits| {
        Box::new(CpuBackend::with_draft_block(model, block, limits, CpuOptions::default()).unwrap())
    };
    ARCHITECTURES.iter().for_each(|name| check(name, &requests(11, 8), start));
}

#[test]
#[ignore = "needs a GPU"]
fn two_hundred_requests_on_the_gpu() {
    for portable in [false, true] {
        ARCHITECTURES.iter().for_each(|name| check(name, &requests(200, 40), &on_gpu(portable)));
    }
}

/// The fixtures' matrices are too narrow to be split among warps. At published widths they are split, and batches of
/// these sizes take different kernels.
#[test]
#[ignore = "needs a GPU"]
fn a_token_gets_the_same_bits_in_any_batch_at_published_widths() {
    const BATCHES: [usize; 3] = [1, 3, 12];
    const SLOTS: usize = 16;
    let limits = Limits { slots: SLOTS, pages: SLOTS, batch_tokens: 64, batch_outputs: SLOTS, context: 64 };
    let pages: Vec<u32> = (0..SLOTS as u32).collect();
    for name in ["qwen3-30b-a3b", "qwen3.6-35b-a3b", "qwen3.8-flash-next"] {
        let model = Arc::new(common::cut(name));
        for portable in [false, true] {
            let mut backend = on_gpu(portable)(model.clone(), None, limits);
            let mut first_slot = 0;
            let [alone, few, many] = BATCHES.map(|sequences| {
                let slots = first_slot..first_slot + sequences;
                first_slot += sequences;
                let tokens: Vec<u32> = (5..).take(sequences).collect();
                for position in 0..2 {
                    let mut batch = Batch::default();
                    for (index, slot) in slots.clone().enumerate() {
                        let (tokens, pages) = (&tokens[index..=index], &pages[slot..=slot]);
                        batch.sequences.push(Sequence { tokens, position, slot, pages });
                        batch.outputs.push(Output::greedy(index, 0));
                    }
                    backend.step(&batch).unwrap();
                }
                backend.logits(0).unwrap().into_iter().map(f32::to_bits).collect::<Vec<_>>()
            });
            assert!(alone == few && alone == many, "{name}, portable: {portable}");
        }
    }
}

/// Few enough for the emulator.
#[test]
#[ignore = "needs a GPU"]
fn a_few_requests_on_the_gpu() {
    check("qwen4exp", &requests(5, 5), &on_gpu(false));
    check("qwen3moe", &requests(5, 5), &on_gpu(true));
}
