//! Drafts that fail at every depth, at every alignment to pages, index blocks and DeltaNet's log, on the tiny models.

mod common;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use common::{Fixture, GPU_TOLERANCE, LIMITS, NAMES};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaOptions, Gpu};
use pronghorn_gguf::Random;
use pronghorn_model::{Backend, Draw, Input, Limits, MAX_TOP_LOGPROBS, Model, Output, Piece, Step};
use pronghorn_runtime::{Drafter, Drafting, Event, Guess, Request, Sampler, Scheduler, Settings};

const DRAFT_TOKENS: usize = 6;
const PAGES: [[u32; 3]; 3] = [[0, 3, 6], [7, 4, 1], [2, 8, 5]];

fn cpu(model: &Model, limits: Limits) -> CpuBackend {
    let mut options = CpuOptions::default();
    options.threads = 1;
    CpuBackend::new(Arc::new(model.clone()), limits, options).unwrap()
}

fn gpu(model: &Model, portable: bool) -> CudaBackend {
    let mut gpu = Gpu::open().unwrap();
    if portable {
        gpu.make_portable();
    }
    let mut options = CudaOptions::default();
    options.draft_tokens = DRAFT_TOKENS;
    CudaBackend::with_options(gpu, Arc::new(model.clone()), LIMITS, options).unwrap()
}

/// Feeds the fixture's tokens to the first slots, from their `positions` to `end`. In each round a slot's piece is a
/// token and drafts, of which `right(slot, round)` are right. Calls `check` with every right token's logits.
fn feed_drafts(
    fixture: &Fixture,
    backend: &mut dyn Backend,
    positions: &mut [usize],
    end: usize,
    right: impl Fn(usize, usize) -> usize,
    check: &mut impl FnMut(usize, Vec<f32>),
) {
    for round in 0.. {
        let mut feeds = Vec::new();
        for (slot, &position) in positions.iter().enumerate().filter(|&(_, &position)| position < end) {
            let kept = (1 + right(slot, round)).min(end - position);
            let length = (kept + round % 3).max(2 + round % DRAFT_TOKENS).min(1 + DRAFT_TOKENS);
            let mut tokens = fixture.tokens[position..][..kept].to_vec();
            tokens.extend((kept..length).map(|offset| (7 * position + 31 * offset) as u32 % 250));
            feeds.push((slot, kept, tokens));
        }
        if feeds.is_empty() {
            return;
        }
        let mut step = Step::default();
        for (slot, kept, tokens) in &feeds {
            step.outputs.extend((0..*kept).map(|offset| Output::greedy(step.pieces.len(), offset)));
            let piece = Piece::new(Input::Tokens(tokens), positions[*slot], *slot, &PAGES[*slot]);
            step.pieces.push(piece.with_provisional(tokens.len() - 1));
        }
        let ticket = backend.submit(&step).unwrap();
        backend.collect(ticket).unwrap();
        let mut outputs = 0..;
        for (slot, kept, tokens) in feeds {
            for (position, output) in (positions[slot]..positions[slot] + kept).zip(&mut outputs) {
                check(position, backend.logits(output).unwrap());
            }
            backend.take_back(slot, tokens.len() - kept).unwrap();
            positions[slot] += kept;
        }
    }
}

/// Drafts alone, in company, after a restore and before a prompt.
fn feed_in_every_way(fixture: &Fixture, backend: &mut dyn Backend, mut check: impl FnMut(usize, Vec<f32>)) {
    let all = fixture.tokens.len();
    feed_drafts(fixture, backend, &mut [0], all, |_, round| round % (DRAFT_TOKENS + 1), &mut check);
    let varied = |slot: usize, round: usize| (round * (slot + 2) + round / 5) % (DRAFT_TOKENS + 1);
    let cut = 78;
    feed_drafts(fixture, backend, &mut [0; 3], cut, varied, &mut check);

    // Slot 1 takes over slot 0's state just after a take-back, and its own pages hold the same tokens.
    let snapshot = backend.snapshot(0).unwrap();
    feed_drafts(fixture, backend, &mut [all, cut], cut + 9, varied, &mut check);
    backend.restore(1, &snapshot).unwrap();
    backend.copy_page(PAGES[0][1], PAGES[1][1]).unwrap();
    feed_drafts(fixture, backend, &mut [cut, cut], all, varied, &mut check);

    let rest = Piece::new(Input::Tokens(&fixture.tokens[cut..]), cut, 2, &PAGES[2]);
    let outputs = (0..all - cut).map(|offset| Output::greedy(0, offset)).collect();
    let ticket = backend.submit(&Step::new(vec![rest], outputs)).unwrap();
    backend.collect(ticket).unwrap();
    (cut..all).for_each(|position| check(position, backend.logits(position - cut).unwrap()));
}

#[test]
fn failed_drafts_leave_the_cpu_with_exactly_the_logits_of_plain_decoding() {
    for name in NAMES {
        let fixture = Fixture::open(name);
        let backend = &mut cpu(&fixture.model, LIMITS);
        let decode = |position: usize| {
            fixture.run(backend, 0, &PAGES[0], position..position + 1, &[1]);
            backend.logits(0).unwrap()
        };
        let plain: Vec<_> = (0..fixture.tokens.len()).map(decode).collect();
        let mut check = |position: usize, logits: Vec<f32>| assert!(logits == plain[position], "{name} at {position}");
        feed_in_every_way(&fixture, backend, &mut check);
        // Each depth of failure meets each boundary, as the three slots start a token apart.
        for right in 0..=DRAFT_TOKENS {
            let mut positions = [57, 58, 59];
            for (slot, &start) in positions.iter().enumerate() {
                fixture.run(backend, slot, &PAGES[slot], 0..start, &[start]);
            }
            feed_drafts(&fixture, backend, &mut positions, 80, |_, _| right, &mut check);
        }
    }
}

fn check_gpu(names: &[&str], portable: bool) {
    for name in names {
        let fixture = Fixture::open(name);
        feed_in_every_way(&fixture, &mut gpu(&fixture.model, portable), |position, logits| {
            let error = fixture.error(position, &logits);
            assert!(error < GPU_TOLERANCE, "{name} is off by {error} at {position}");
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn failed_drafts_leave_the_gpu_within_its_tolerance() {
    check_gpu(&NAMES, false);
}

/// These two have every kind of block between them.
#[test]
#[ignore = "needs a GPU"]
fn failed_drafts_leave_the_portable_kernels_within_their_tolerance() {
    check_gpu(&["qwen3", "qwen4exp"], true);
}

#[test]
#[ignore = "needs a GPU"]
fn a_token_sampled_on_the_gpu_feeds_the_step_ahead_and_can_be_taken_back() {
    for name in ["qwen3moe", "qwen4exp"] {
        let fixture = Fixture::open(name);
        let backend = &mut gpu(&fixture.model, false);
        let forcing = |token| vec![Output { choice: pronghorn_model::Choice::Forced(token), ..Output::greedy(0, 0) }];
        let first = Piece::new(Input::Tokens(&fixture.tokens[..1]), 0, 0, &PAGES[0]);
        let mut ticket = backend.submit(&Step::new(vec![first], forcing(fixture.tokens[1]))).unwrap();
        for position in 1..70 {
            let piece = Piece::new(Input::Sampled(0), position, 0, &PAGES[0]).with_provisional(1);
            // The last token is a wrong one.
            let next = fixture.tokens[position + 1] ^ u32::from(position == 68);
            let ahead = backend.submit(&Step::new(vec![piece], forcing(next))).unwrap();
            let sampled = backend.collect(std::mem::replace(&mut ticket, ahead)).unwrap()[0].token;
            assert_eq!(sampled == fixture.tokens[position], position < 69);
            assert_eq!(fixture.error(position, &backend.logits(0).unwrap()) < GPU_TOLERANCE, position < 69);
        }
        backend.take_back(0, 1).unwrap();
        assert!(fixture.run(backend, 0, &PAGES[0], 69..100, &[1, 1, 9]) < GPU_TOLERANCE);
    }
}

/// Knows the texts that plain decoding gave, and errs at a depth that changes with the position.
struct Seer(Arc<Vec<Vec<u32>>>);

impl Drafter for Seer {
    fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<Guess> {
        let text = self.0.iter().find(|text| text.len() > tokens.len() && text.starts_with(tokens)).unwrap();
        let wrong = Random::new(tokens.len() as u64).below(DRAFT_TOKENS + 1);
        let guess = |(depth, &token): (usize, &u32)| Guess { token: token ^ u32::from(depth == wrong), chance: 1.0 };
        text[tokens.len()..].iter().take(most).enumerate().map(guess).collect()
    }
}

#[derive(Default)]
struct Served {
    /// Each request's prompt and answer.
    texts: Vec<Vec<u32>>,
    samples: Vec<Vec<Draw>>,
    cached: usize,
    pauses: usize,
    /// How often each number of drafts was accepted.
    accepted: BTreeMap<usize, usize>,
}

/// Three conversations of two turns, with penalties and seeds.
fn serve(fixture: &Fixture, pages: usize, known: Option<&Served>) -> Served {
    let backend = &mut cpu(&fixture.model, Limits { pages, ..LIMITS });
    let mut settings = Settings::of(&fixture.model, usize::MAX);
    let mut drafting = Drafting::new(0, DRAFT_TOKENS);
    drafting.adaptive = false;
    settings.drafting = known.map(|_| drafting);
    let mut scheduler = Scheduler::new(backend, settings);
    let texts = Arc::new(known.map(|known| known.texts.clone()).unwrap_or_default());
    scheduler.set_drafter(move || Box::new(Seer(texts.clone())));

    let mut served = Served::default();
    for turn in 0..2 {
        let mut indices = HashMap::new();
        // The conversation that ended last goes first, so that its prefix is still cached.
        for conversation in if turn == 0 { [0, 1, 2] } else { [2, 1, 0] } {
            let earlier = if turn == 0 { &[][..] } else { &served.texts[conversation] };
            let prompt = [earlier, &fixture.tokens[20 * conversation..][..20 + conversation]].concat();
            let mut sampler = Sampler::default();
            sampler.seed = conversation as u64;
            sampler.frequency_penalty = 0.3;
            let mut request = Request::new(prompt.clone(), 60, sampler);
            request.logprobs = Some(MAX_TOP_LOGPROBS);
            indices.insert(scheduler.submit(request).unwrap(), served.texts.len());
            served.texts.push(prompt);
            served.samples.push(Vec::new());
        }
        while !scheduler.is_idle() {
            let report = scheduler.step().unwrap();
            served.pauses += report.pauses;
            report.drafts.iter().for_each(|(_, counts)| *served.accepted.entry(counts.accepted).or_default() += 1);
            for (id, event) in report.events {
                match event {
                    Event::Started { cached } => served.cached += cached,
                    Event::Token(sample) => {
                        served.texts[indices[&id]].push(sample.token);
                        served.samples[indices[&id]].push(sample);
                    }
                    _ => {}
                }
            }
        }
    }
    served
}

#[test]
fn drafts_change_no_sample_of_the_cpu_through_prefix_reuse_and_preemption() {
    for name in NAMES {
        let fixture = Fixture::open(name);
        let plain = serve(&fixture, 20, None);
        let drafted = serve(&fixture, 5, Some(&plain));
        assert!(drafted.samples == plain.samples, "{name}");
        assert!(plain.pauses == 0 && drafted.pauses > 0 && drafted.cached > 0, "{name}");
        assert_eq!(drafted.accepted.len(), DRAFT_TOKENS + 1, "{name}: {:?}", drafted.accepted);
    }
}
