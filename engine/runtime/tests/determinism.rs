//! On a backend that declares an alignment, a request's answer depends on nothing but the request.

mod common;

use common::{Log, Pretend, request, text};
use pronghorn_gguf::Random;
use pronghorn_runtime::Request;

const CHUNK: usize = 16;

fn alone(request: &Request) -> Vec<u32> {
    let mut backend = Pretend::new(1, 9, 576, false).with_alignment(CHUNK);
    let (mut scheduler, mut log) = (backend.scheduler(0), Log::default());
    let id = scheduler.submit(request.clone()).unwrap();
    log.drain(&mut scheduler);
    log.requests.remove(&id).unwrap().tokens
}

#[test]
fn answers_are_the_same_in_a_crowd_from_the_cache_after_a_pause_and_with_drafts() {
    for (seed, (recurrent, snapshots, depth)) in (1..).zip([(false, 0, 0), (true, 8, 0), (true, 0, 3), (true, 8, 3)]) {
        let mut random = Random::new(seed);
        let backend = Pretend::new(5, 7, 40, recurrent).with_abilities(5, true).with_draft_block(depth);
        let mut backend = backend.with_alignment(CHUNK);
        let mut scheduler = backend.drafting_scheduler(snapshots, |position| (position % 64 > 40).then_some(0));
        let (mut log, mut asked, mut history) = (Log::default(), Vec::new(), vec![text(100, 0)]);
        while asked.len() < 600 {
            if scheduler.load().waiting < 3 {
                // Prompts extend a recent conversation, repeat it or part from it.
                let earlier = &history[history.len() - 1 - random.below(history.len().min(4))];
                let kept = (random.below(3 * earlier.len()) + 1).min(earlier.len()) % 300 + 1;
                let added = text(random.below(2) * random.below(40), random.bits());
                let mut wish = request([&earlier[..kept.min(earlier.len())], &added].concat(), 1 + random.below(90));
                wish.checkpoints = vec![random.below(wish.prompt.len()), wish.prompt.len() - 1];
                wish.score_prompt = random.below(15) == 0;
                wish.fork_group = (random.below(8) == 0).then_some(asked.len() as u64);
                let expected = alone(&wish);
                history.push([&wish.prompt[..], &expected].concat());
                for _ in 0..if wish.fork_group.is_some() { 3 } else { 1 } {
                    asked.push((scheduler.submit(wish.clone()).unwrap(), expected.clone()));
                }
            }
            log.step(&mut scheduler);
        }
        log.drain(&mut scheduler);
        assert!(asked.iter().all(|(id, expected)| log.requests[id].tokens == *expected), "seed {seed}");
        let hits = log.requests.values().filter(|seen| seen.cached > 0).count();
        assert!(hits > 20 && log.pauses > 20 && log.drafts.drafted > 100, "{hits} hits, {} pauses", log.pauses);
    }
}

#[test]
fn a_long_prompt_takes_turns_with_a_stream() {
    let mut backend = Pretend::new(2, 20, 32, false).with_alignment(CHUNK);
    let (mut scheduler, mut log) = (backend.scheduler(0), Log::default());
    let stream = scheduler.submit(request(text(2, 1), 30)).unwrap();
    log.step(&mut scheduler);
    scheduler.submit(request(text(640, 2), 1)).unwrap();
    log.drain(&mut scheduler);
    let longest_gap = log.requests[&stream].steps.windows(2).map(|pair| pair[1] - pair[0]).max();
    assert_eq!((longest_gap, log.steps), (Some(2), 1 + 29 + 20));
}

#[test]
fn steps_that_cannot_hold_a_chunk_are_refused() {
    let mut backend = Pretend::new(1, 1, CHUNK - 1, false).with_alignment(CHUNK);
    assert!(backend.scheduler(0).submit(request(text(40, 1), 1)).unwrap_err().to_string().contains("too small"));
}
