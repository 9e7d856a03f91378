//! Admission, sharing and pausing, over the pretend model.

mod common;

use common::{Log, Pretend, VOCABULARY, answer, answer_with_images, request, text};
use pronghorn_gguf::Random;
use pronghorn_model::{Image, Mask, PAGE_TOKENS};
use pronghorn_runtime::{Event, Guidance, Request, RequestId, Scheduler, Settings};

#[test]
fn thousands_of_requests_on_a_tiny_pool_all_end_with_the_right_answer() {
    let plain = [(false, 0), (true, 6), (true, 0), (true, 1000)].map(|cache| (cache, 0, false, 0));
    let able = [((true, 6), 0, true, 0), ((true, 6), 5, true, 0), ((false, 0), 7, false, 0), ((true, 6), 5, false, 3)];
    for (seed, ((recurrent, snapshots), draft_tokens, overlap, depth)) in (1..).zip(plain.into_iter().chain(able)) {
        let mut random = Random::new(seed);
        let mut backend =
            Pretend::new(5, 9, 48, recurrent).with_abilities(draft_tokens, overlap).with_draft_block(depth);
        let context = backend.limits.context;
        let mut scheduler =
            backend.drafting_scheduler(snapshots, |position| (position % 64 > 40).then_some(position % 7));
        let (mut log, mut asked, mut history) = (Log::default(), Vec::new(), vec![text(context, 0)]);
        while asked.len() < 2000 {
            if random.below(4) == 0 && scheduler.load().waiting < 8 {
                // Most prompts extend or part from a recent conversation.
                let earlier = &history[history.len() - 1 - random.below(history.len().min(4))];
                let kept = if random.below(2) == 0 && earlier.len() < 300 {
                    earlier.len()
                } else {
                    random.below(earlier.len())
                };
                let longest = if random.below(20) == 0 { context } else { 60 };
                let added = text(1 + random.below(longest), random.bits());
                let mut wish = request([&earlier[..kept], &added].concat(), random.below(120));
                wish.prompt.truncate(context - 1);
                wish.checkpoints = vec![random.below(wish.prompt.len()), wish.prompt.len() - 1];
                (wish.score_prompt, wish.reuse) = (random.below(15) == 0, random.below(10) > 0);
                let mut expected = answer(&wish.prompt, wish.max_tokens.min(context - wish.prompt.len()));
                wish.endings = (0..5).map(|_| random.below(VOCABULARY) as u32).collect();
                let ending = expected.iter().position(|token| wish.endings.contains(token));
                expected.truncate(ending.map_or(usize::MAX, |index| index + 1));
                history.push([&wish.prompt[..], &expected].concat());
                let answers = if random.below(8) == 0 { 2 + random.below(4) } else { 1 };
                wish.client = (random.below(2) == 0).then(|| random.below(3) as u64);
                wish.fork_group = (answers > 1).then_some(asked.len() as u64);
                for _ in 0..answers {
                    let id = scheduler.submit(wish.clone()).unwrap();
                    asked.push((id, wish.clone(), expected.clone(), log.steps, false));
                }
            }
            if random.below(150) == 0 && !asked.is_empty() {
                let victim = asked.len() - 1 - random.below(asked.len().min(12));
                scheduler.cancel(asked[victim].0).unwrap();
                asked[victim].4 = true;
            }
            log.step(&mut scheduler);
        }
        log.drain(&mut scheduler);

        for (id, wish, expected, arrived, cancelled) in &asked {
            let seen = log.requests.entry(*id).or_default();
            assert!(if *cancelled {
                expected.starts_with(&seen.tokens)
            } else {
                seen.finished && seen.tokens == *expected
            });
            assert!(*cancelled || seen.scored == wish.prompt[1..if wish.score_prompt { wish.prompt.len() } else { 1 }]);
            // It waits for a few turns of the other clients, each of a few hundred steps.
            assert!(seen.steps.last().is_none_or(|last| last - arrived < 5000), "a request starved");
        }
        let reused = log.requests.values().filter(|seen| seen.cached > 0).count();
        assert!(log.pauses > 20 && (reused > 500) == (!recurrent || snapshots > 0), "{} {reused}", log.pauses);

        // Nothing leaked: every slot can be used at once, and then the whole pool.
        assert_eq!(scheduler.load().pages, 0);
        (0..5).for_each(|seed| drop(scheduler.submit(request(text(3, seed), 2))));
        assert_eq!(scheduler.step().unwrap().sequences, 5);
        let whole = scheduler.submit(request(text(context - 1, 99), 1)).unwrap();
        log.drain(&mut scheduler);
        assert!(log.requests[&whole].finished);
        drop(scheduler);
        assert_eq!((log.drafts.accepted > 1000, backend.pieces_ahead > 1000), (draft_tokens > 0, overlap));
    }
}

#[test]
fn requests_that_overfill_the_pool_wait_and_none_fails() {
    let mut backend = Pretend::new(4, 64, 512, true);
    let (mut scheduler, mut log) = (backend.scheduler(8), Log::default());
    let ids: Vec<_> = (0..4).map(|seed| scheduler.submit(request(text(3000, seed), 50)).unwrap()).collect();
    log.drain(&mut scheduler);
    (0..).zip(ids).for_each(|(seed, id)| assert_eq!(log.requests[&id].tokens, answer(&text(3000, seed), 50)));
}

#[test]
fn a_long_prompt_stalls_neither_streams_nor_later_short_prompts() {
    let mut backend = Pretend::new(34, 1100, 2048, true);
    let (mut scheduler, mut log) = (backend.scheduler(0), Log::default());
    let mut stream = request(text(5, 0), 60);
    stream.sampler.presence_penalty = 1.0;
    let streams: Vec<_> = (0..32).map(|_| scheduler.submit(stream.clone()).unwrap()).collect();
    log.step(&mut scheduler);
    let long = scheduler.submit(request(text(60_000, 1), 1)).unwrap();
    log.step(&mut scheduler);
    let short = scheduler.submit(request(text(100, 2), 1)).unwrap();
    log.drain(&mut scheduler);
    streams.iter().for_each(|id| assert_eq!(log.requests[id].steps, (1..=60).collect::<Vec<_>>()));
    assert_eq!((log.requests[&short].steps[0], log.requests[&long].steps[0]), (3, 31));
}

#[test]
fn steps_are_larger_than_usual_only_while_every_request_has_much_to_read() {
    let mut backend = Pretend::new(2, 100, 400, false);
    let mut settings = Settings::new(VOCABULARY, false, 0);
    settings.usual_batch_tokens = 100;
    let mut scheduler = Scheduler::new(&mut backend, settings);
    let step_tokens = |scheduler: &mut Scheduler| {
        let report = scheduler.step().unwrap();
        report.prompt_tokens + report.decoded_tokens
    };
    scheduler.submit(request(text(1300, 0), 1)).unwrap();
    assert_eq!(step_tokens(&mut scheduler), 400);
    // It takes a step to read, and then one more to end its answer.
    scheduler.submit(request(text(20, 1), 2)).unwrap();
    assert_eq!([(); 4].map(|()| step_tokens(&mut scheduler)), [100, 100, 400, 321]);
    // Each of these is shorter than a usual step.
    scheduler.submit(request(text(80, 2), 1)).unwrap();
    scheduler.submit(request(text(90, 3), 1)).unwrap();
    assert_eq!(step_tokens(&mut scheduler), 160);
}

#[test]
fn a_cancelled_prompt_stays_cached_for_the_retry() {
    for recurrent in [false, true] {
        let mut backend = Pretend::new(2, 64, 500, recurrent);
        let (mut scheduler, mut log) = (backend.scheduler(4), Log::default());
        let first = scheduler.submit(request(text(3000, 0), 5)).unwrap();
        (0..3).for_each(|_| log.step(&mut scheduler));
        scheduler.cancel(first).unwrap();
        assert!(scheduler.is_idle());
        let retry = scheduler.submit(request(text(3000, 0), 5)).unwrap();
        log.drain(&mut scheduler);
        assert_eq!((log.requests[&retry].cached, &log.requests[&retry].tokens), (1500, &answer(&text(3000, 0), 5)));
    }
}

#[test]
fn a_request_that_awaits_guidance_sits_out_while_the_others_go_on() {
    let mut backend = Pretend::new(2, 4, 64, true);
    let mut scheduler = backend.scheduler(0);
    let mut guided = request(text(5, 1), 9);
    guided.guidance = Guidance::Once(Mask::new(VOCABULARY, &[u32::MAX]));
    let ids = [guided, request(text(5, 2), 20)].map(|request| scheduler.submit(request).unwrap());
    let drawn_in_three_steps = |scheduler: &mut Scheduler| {
        let events: Vec<_> = (0..3).flat_map(|_| scheduler.step().unwrap().events).collect();
        ids.map(|id| events.iter().filter(|event| event.0 == id && matches!(event.1, Event::Token(_))).count())
    };
    assert_eq!(drawn_in_three_steps(&mut scheduler), [1, 3]);
    scheduler.guide(ids[0], Guidance::Once(Mask::new(VOCABULARY, &[1])));
    assert_eq!(drawn_in_three_steps(&mut scheduler), [1, 3]);
    scheduler.guide(ids[0], Guidance::Free);
    assert_eq!(drawn_in_three_steps(&mut scheduler), [3, 3]);
}

/// Submits `count` answers to one prompt, as one client's.
fn submit_answers(scheduler: &mut Scheduler, pattern: &Request, count: usize) -> Vec<RequestId> {
    let mut request = pattern.clone();
    (request.client, request.fork_group) = (Some(1), Some(1));
    (0..count).map(|_| scheduler.submit(request.clone()).unwrap()).collect()
}

#[test]
fn answers_to_one_prompt_compute_it_once() {
    for (recurrent, snapshots, reuse) in [(false, 0, true), (false, 0, false), (true, 8, true), (true, 0, false)] {
        for count in [4, 50] {
            let mut backend = Pretend::new(4, 64, 256, recurrent);
            let (mut scheduler, mut log) = (backend.scheduler(snapshots), Log::default());
            let mut pattern = request(text(1000, 0), 5);
            pattern.reuse = reuse;
            let ids = submit_answers(&mut scheduler, &pattern, count);
            log.drain(&mut scheduler);
            assert_eq!(log.prompt_tokens, 999 + count);
            assert!(ids.iter().all(|id| log.requests[id].tokens == answer(&pattern.prompt, 5)));
            assert_eq!(log.requests[&ids[0]].steps, log.requests[&ids[3]].steps);
        }
    }
}

#[test]
fn the_next_answer_takes_over_the_prompt_of_one_that_is_cancelled() {
    let mut backend = Pretend::new(4, 64, 256, true);
    let (mut scheduler, mut log) = (backend.scheduler(8), Log::default());
    let ids = submit_answers(&mut scheduler, &request(text(1000, 0), 5), 4);
    log.step(&mut scheduler);
    scheduler.cancel(ids[0]).unwrap();
    log.drain(&mut scheduler);
    assert_eq!(log.prompt_tokens, 999 + 3);
    assert!(ids[1..].iter().all(|id| log.requests[id].tokens == answer(&text(1000, 0), 5)));
}

/// It has `shared` tokens in common with the others, and then its own.
fn agent(shared: usize, own: usize, seed: u64) -> Request {
    let mut prompt = text(shared, 0);
    prompt.push(seed as u32);
    prompt.extend(text(own - 1, seed));
    request(prompt, 3)
}

#[test]
fn requests_that_begin_alike_and_arrive_together_compute_that_part_once() {
    // The leader may have passed the point when the others come, which only recurrent state cannot make good.
    let cases = [(false, 0, 0, 1), (true, 8, 0, 1), (false, 0, 4, 1), (true, 8, 4, 2), (true, 0, 0, 4)];
    for (recurrent, snapshots, head_start, times_computed) in cases {
        let mut backend = Pretend::new(4, 200, 256, recurrent);
        let (mut scheduler, mut log) = (backend.scheduler(snapshots), Log::default());
        let requests = [1, 2, 3, 4].map(|seed| agent(1000, 700, seed));
        let mut ids = vec![scheduler.submit(requests[0].clone()).unwrap()];
        (0..head_start).for_each(|_| log.step(&mut scheduler));
        ids.extend(requests[1..].iter().map(|request| scheduler.submit(request.clone()).unwrap()));
        log.drain(&mut scheduler);
        assert_eq!(log.prompt_tokens, times_computed * 1000 + 4 * 700, "{recurrent} {snapshots} {head_start}");
        ids.iter().zip(&requests).for_each(|(id, wish)| assert_eq!(log.requests[id].tokens, answer(&wish.prompt, 3)));
    }
}

#[test]
fn a_follower_waits_neither_for_the_leaders_turn_nor_for_a_leader_that_has_gone() {
    for is_cancelled in [false, true] {
        let mut backend = Pretend::new(4, 1000, 256, true);
        let (mut scheduler, mut log) = (backend.scheduler(8), Log::default());
        scheduler.submit(request(text(10_000, 9), 1)).unwrap();
        let leader = scheduler.submit(agent(512, 20_000, 1)).unwrap();
        let follower = scheduler.submit(agent(512, 10, 2)).unwrap();
        log.step(&mut scheduler);
        if is_cancelled {
            scheduler.cancel(leader).unwrap();
        }
        log.drain(&mut scheduler);
        assert_eq!(log.requests[&follower].steps[0], 5);
        assert_eq!(log.requests[&follower].cached, if is_cancelled { 128 } else { 512 });
    }
}

#[test]
fn a_client_with_many_answers_gives_way_to_another() {
    // With one slot the newcomer waits for the answer under way and one more. With several it takes one at once.
    for (slots, first_step) in [(1, 202), (4, 11)] {
        let mut backend = Pretend::new(slots, 64, 256, true);
        let (mut scheduler, mut log) = (backend.scheduler(8), Log::default());
        let many = submit_answers(&mut scheduler, &request(text(10, 0), 100), 1024);
        (0..10).for_each(|_| log.step(&mut scheduler));
        let newcomer = scheduler.submit(request(text(10, 1), 5)).unwrap();
        (0..400).for_each(|_| log.step(&mut scheduler));
        assert_eq!(log.requests[&newcomer].steps[0], first_step);
        assert!(many[..slots].iter().all(|id| log.requests[id].tokens == answer(&text(10, 0), 100)));
    }
}

#[test]
fn a_request_that_waits_for_pages_is_looked_up_once_however_much_is_cached() {
    for recurrent in [false, true] {
        let mut backend = Pretend::new(3, 800, 4096, recurrent);
        let (mut scheduler, mut log) = (backend.scheduler(1000), Log::default());
        let after_shared = |length, seed| [text(4096, 0), text(length, seed)].concat();
        for seed in 1..=500 {
            let mut cached = request(after_shared(8, seed), 1);
            cached.checkpoints = vec![4096];
            scheduler.submit(cached).unwrap();
            log.drain(&mut scheduler);
        }
        let stream = scheduler.submit(request(text(6400, 501), 50)).unwrap();
        (0..2).for_each(|_| log.step(&mut scheduler));
        let large = scheduler.submit(request(after_shared(700 * PAGE_TOKENS, 502), 1)).unwrap();
        log.lookup_tokens = 0;
        (0..40).for_each(|_| log.step(&mut scheduler));
        assert_eq!((scheduler.load().waiting, log.requests[&stream].tokens.len()), (1, 41));
        // The shared tokens are hashed and then verified, and each entry is compared for a token or two.
        assert!((2 * 4096..2 * 4096 + 1000).contains(&log.lookup_tokens), "{}", log.lookup_tokens);
        log.drain(&mut scheduler);
        assert_eq!(log.requests[&large].cached, 4096);
    }
}

#[test]
fn a_free_request_awaits_guidance_after_a_trigger() {
    let mut backend = Pretend::new(1, 4, 64, false);
    let mut scheduler = backend.scheduler(0);
    let mut watched = request(text(5, 1), 9);
    watched.triggers = vec![answer(&watched.prompt, 3)[2]];
    let id = scheduler.submit(watched).unwrap();
    let busy_steps = |scheduler: &mut Scheduler| (0..20).filter(|_| scheduler.step().unwrap().sequences > 0).count();
    assert_eq!(busy_steps(&mut scheduler), 3);
    scheduler.guide(id, Guidance::Free);
    assert_eq!(busy_steps(&mut scheduler), 6);
}

#[test]
fn a_short_turn_takes_one_step_and_the_next_resumes_at_its_end() {
    let mut backend = Pretend::new(2, 100, 1024, true);
    let (mut scheduler, mut log) = (backend.scheduler(1000), Log::default());
    let mut ask = |length: usize| {
        let mut turn = request(text(2000, 0)[..length].to_vec(), 2);
        turn.checkpoints = vec![length - 1];
        let (id, before) = (scheduler.submit(turn).unwrap(), log.steps);
        log.drain(&mut scheduler);
        (log.requests[&id].cached, log.steps - before)
    };
    // The steps are those of the prompt, and one for the second token.
    assert_eq!(ask(300), (0, 3));
    assert_eq!(ask(316), (299, 2));
    assert_eq!(ask(332), (316, 2));
    assert_eq!(ask(332), (316, 2));
    assert_eq!(ask(700), (332, 2));
    assert_eq!(ask(1800), (700, 4));
    assert_eq!(ask(1800), (1799, 2));
}

/// Its placeholders are whatever the text has there. The id has its rows and one more byte, which every embedding shows.
fn with_image(
    mut request: Request,
    start: usize,
    (rows, columns): (usize, usize),
    (byte, value): (usize, u8),
) -> Request {
    let mut id = [0; 32];
    id[byte] = value;
    id[4] = rows as u8;
    let embeddings = (0..rows * columns).map(|token| (1000 * token + 256 * byte + usize::from(value)) as f32).collect();
    request.images.push(start, Image::new(id, rows, columns, embeddings).into());
    request
}

#[test]
fn the_cache_holds_across_an_image_and_never_across_another_of_its_size() {
    let prompt = text(200, 1);
    // The last two ids differ from the first only in bits that the image's tokens do not show.
    for (grid, other) in [((9, 8), (0, 2)), ((1, 2), (31, 1)), ((9, 8), (3, 128))] {
        let mut backend = Pretend::new(2, 20, 48, false).with_abilities(0, true).with_images();
        let (mut scheduler, mut log) = (backend.scheduler(0), Log::default());
        let cached = [(0, 0), (0, 0), other].map(|id| {
            let request = with_image(request(prompt.clone(), 5), 70, grid, id);
            let expected = answer_with_images(&prompt, &request.images, 5);
            let id = scheduler.submit(request).unwrap();
            log.drain(&mut scheduler);
            assert_eq!(log.requests[&id].tokens, expected);
            log.requests[&id].cached
        });
        assert!(cached[..2] == [0, 199] && cached[2] <= 70, "{cached:?}");
    }
}

#[test]
fn requests_with_images_get_their_own_answers_through_pauses_and_shared_prefixes() {
    for (seed, recurrent) in [(1, false), (2, true)] {
        let mut random = Random::new(seed);
        let mut backend = Pretend::new(4, 8, 40, recurrent).with_abilities(0, true).with_images();
        let (mut scheduler, mut log) = (backend.scheduler(8), Log::default());
        let mut expected = Vec::new();
        for _ in 0..400 {
            let mut request = request(text(120 + random.below(30), 1), 1 + random.below(90));
            request.checkpoints = vec![50, 118];
            for start in [20, 90] {
                request = with_image(request, start, (3 + random.below(2), 5), (random.below(2), 1));
            }
            let answer = answer_with_images(&request.prompt, &request.images, request.max_tokens);
            expected.push((scheduler.submit(request).unwrap(), answer));
        }
        log.drain(&mut scheduler);
        assert!(expected.iter().all(|(id, answer)| log.requests[id].tokens == *answer));
        assert!(log.pauses > 0 && log.requests.values().any(|seen| seen.cached > 90));
    }
}

#[test]
fn an_image_is_refused_if_the_backend_takes_none_or_it_lies_outside_the_prompt() {
    let refusal = |mut backend: Pretend, start| {
        let request = with_image(request(text(10, 1), 1), start, (2, 2), (0, 0));
        backend.scheduler(0).submit(request).unwrap_err().to_string()
    };
    assert_eq!(refusal(Pretend::new(1, 1, 8, false), 0), "this backend takes no images");
    assert!(refusal(Pretend::new(1, 1, 8, false).with_images(), 7).contains("outside its sequence"));
}
