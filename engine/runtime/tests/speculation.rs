//! Drafts, and steps that are submitted ahead, over the pretend model.

mod common;

use std::collections::BTreeSet;

use common::{Log, Pretend, VOCABULARY, answer, request, text};
use pronghorn_model::Mask;
use pronghorn_runtime::{Drafting, Event, Guidance, Scheduler, Settings, SyntheticRates};

#[test]
fn each_step_gives_the_right_guesses_and_one_token_more() {
    let mut backend = Pretend::new(1, 4, 64, true).with_abilities(5, false);
    let (mut scheduler, mut log) = (backend.drafting_scheduler(0, |_| Some(3)), Log::default());
    let id = scheduler.submit(request(text(60, 1), 12)).unwrap();
    log.drain(&mut scheduler);
    assert_eq!(log.requests[&id].tokens, answer(&text(60, 1), 12));
    assert_eq!(log.requests[&id].steps, [1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4]);
    // The last draft is cut to the tokens that are still wanted.
    assert_eq!((log.drafts.drafted, log.drafts.accepted), (5 + 5 + 2, 3 + 3 + 2));
}

#[test]
fn a_position_has_one_seed_whether_it_is_drafted_ahead_or_plain() {
    let seeds = [(0, false), (0, true), (5, false)].map(|(draft_tokens, overlap)| {
        let mut backend = Pretend::new(1, 4, 64, true).with_abilities(draft_tokens, overlap);
        let mut scheduler = backend.drafting_scheduler(0, |position| Some(position % 5));
        scheduler.submit(request(text(10, 1), 40)).unwrap();
        Log::default().drain(&mut scheduler);
        drop(scheduler);
        backend.seeds
    });
    assert!(seeds[0].len() == 40 && seeds[1] == seeds[0] && seeds[2] == seeds[0]);
}

#[test]
fn a_request_that_is_heard_during_a_step_starts_in_the_next() {
    for (is_heard, read_next) in [(true, 20), (false, 0)] {
        let mut backend = Pretend::new(2, 4, 64, true).with_abilities(0, true);
        let (mut scheduler, mut log) = (backend.scheduler(0), Log::default());
        let first = scheduler.submit(request(text(10, 1), 40)).unwrap();
        (0..5).for_each(|_| log.step(&mut scheduler));
        let during = scheduler.step_listening(|_| is_heard).unwrap();
        scheduler.submit(request(text(20, 2), 3)).unwrap();
        let next = scheduler.step().unwrap();
        assert_eq!((during.decoded_tokens, next.decoded_tokens, next.prompt_tokens), (1, 1, read_next));
        let tokens = during.events.iter().chain(&next.events).filter_map(|(id, event)| match event {
            Event::Token(draw) if *id == first => Some(draw.token),
            _ => None,
        });
        assert_eq!(tokens.collect::<Vec<_>>(), answer(&text(10, 1), 7)[5..]);
    }
}

#[test]
fn nothing_past_an_ending_is_sent_or_cached() {
    for (draft_tokens, overlap) in [(0, true), (9, false)] {
        let mut backend = Pretend::new(1, 4, 64, true).with_abilities(draft_tokens, overlap);
        let (mut scheduler, mut log) = (backend.drafting_scheduler(4, |_| Some(9)), Log::default());
        let expected = answer(&text(60, 1), 6);
        let mut first = request(text(60, 1), 100);
        first.endings = vec![expected[5]];
        let first = scheduler.submit(first).unwrap();
        log.drain(&mut scheduler);
        let next_turn = [&text(60, 1), &expected[..], &[7]].concat();
        let second = scheduler.submit(request(next_turn.clone(), 5)).unwrap();
        log.drain(&mut scheduler);
        assert_eq!(log.requests[&first].tokens, expected);
        assert_eq!((log.requests[&second].cached, &log.requests[&second].tokens), (65, &answer(&next_turn, 5)));
    }
}

#[test]
fn the_token_after_a_trigger_obeys_its_mask() {
    for (draft_tokens, overlap) in [(0, true), (9, false)] {
        let mut backend = Pretend::new(2, 4, 64, true).with_abilities(draft_tokens, overlap);
        let (mut scheduler, mut log) = (backend.drafting_scheduler(0, |_| Some(9)), Log::default());
        let mut expected = answer(&text(5, 1), 4);
        let mut watched = request(text(5, 1), 8);
        watched.triggers = vec![expected[3]];
        let ids = [watched, request(text(5, 2), 200)].map(|request| scheduler.submit(request).unwrap());
        (0..8).for_each(|_| log.step(&mut scheduler));
        assert_eq!(log.requests[&ids[0]].tokens, expected);

        scheduler.guide(ids[0], Guidance::Once(Mask::new(VOCABULARY, &[1])));
        (0..3).for_each(|_| log.step(&mut scheduler));
        scheduler.guide(ids[0], Guidance::Free);
        log.drain(&mut scheduler);
        expected.push(0);
        expected.extend(answer(&[text(5, 1), expected.clone()].concat(), 3));
        assert_eq!(log.requests[&ids[0]].tokens, expected);
        assert_eq!(log.requests[&ids[1]].tokens, answer(&text(5, 2), 200));
    }
}

#[test]
fn a_mask_given_while_a_step_runs_ahead_holds_for_the_very_next_token() {
    let mut backend = Pretend::new(1, 4, 64, true).with_abilities(0, true);
    let (mut scheduler, mut log) = (backend.scheduler(0), Log::default());
    let id = scheduler.submit(request(text(5, 1), 9)).unwrap();
    (0..3).for_each(|_| log.step(&mut scheduler));
    scheduler.guide(id, Guidance::Once(Mask::new(VOCABULARY, &[1])));
    log.step(&mut scheduler);
    assert_eq!(log.requests[&id].tokens, [answer(&text(5, 1), 3), vec![0]].concat());
}

#[test]
fn only_streams_whose_samples_need_no_history_run_ahead() {
    for (presence_penalty, pieces_ahead) in [(0.0, 18), (1.0, 0)] {
        let mut backend = Pretend::new(1, 4, 64, true).with_abilities(0, true);
        let mut scheduler = backend.scheduler(0);
        let mut stream = request(text(5, 1), 20);
        stream.sampler.presence_penalty = presence_penalty;
        scheduler.submit(stream).unwrap();
        Log::default().drain(&mut scheduler);
        drop(scheduler);
        assert_eq!(backend.pieces_ahead, pieces_ahead);
    }
}

#[test]
fn the_block_drafts_with_the_seeds_that_will_verify_its_guesses() {
    let mut backend = Pretend::new(2, 20, 64, true).with_abilities(3, true).with_draft_block(3);
    let (mut scheduler, mut log) = (backend.drafting_scheduler(0, |_| None), Log::default());
    let id = scheduler.submit(request(text(10, 1), 1000)).unwrap();
    log.drain(&mut scheduler);
    drop(scheduler);
    assert_eq!(log.requests[&id].tokens, answer(&text(10, 1), 1000));
    // None to three guesses are right, equally often.
    assert!((380..420).contains(&log.steps), "{}", log.steps);
    let positions: BTreeSet<_> = backend.seeds.iter().map(|&(position, _)| position).collect();
    assert_eq!(positions.len(), backend.seeds.len());
}

#[test]
fn guesses_are_submitted_unseen_unless_a_penalty_must_count_them() {
    for (overlap, presence_penalty, unseen) in [(true, 0.0, true), (true, 1.0, false), (false, 0.0, false)] {
        let mut backend = Pretend::new(3, 20, 64, true).with_abilities(4, overlap).with_draft_block(3);
        let (mut scheduler, mut log) = (backend.drafting_scheduler(0, |_| None), Log::default());
        let mut streams = [request(text(10, 1), 90), request(text(20, 2), 50)];
        streams[0].sampler.presence_penalty = presence_penalty;
        let ids = streams.map(|stream| scheduler.submit(stream).unwrap());
        log.drain(&mut scheduler);
        drop(scheduler);
        assert_eq!(log.requests[&ids[0]].tokens, answer(&text(10, 1), 90));
        assert_eq!(log.requests[&ids[1]].tokens, answer(&text(20, 2), 50));
        assert!(log.drafts.accepted > 50);
        assert_eq!(backend.unseen_guesses, if unseen { log.drafts.drafted } else { 0 });
    }
}

#[test]
fn behind_a_cache_of_experts_the_block_drafts_for_one_stream_only() {
    for (has_cache, streams, drafts) in [(false, 2, true), (true, 1, true), (true, 2, false)] {
        let mut backend = Pretend::new(3, 20, 64, true).with_abilities(3, true).with_draft_block(3);
        backend.expert_counts = has_cache.then(Default::default);
        let (mut scheduler, mut log) = (backend.drafting_scheduler(0, |_| None), Log::default());
        (0..streams).for_each(|seed| _ = scheduler.submit(request(text(10, seed), 50)).unwrap());
        log.drain(&mut scheduler);
        assert_eq!(log.drafts.drafted > 0, drafts, "{has_cache} {streams}");
    }
}

#[test]
fn synthetic_rates_decide_what_is_accepted() {
    for (rates, tokens_a_step) in [([0.84, 0.7, 0.58], 3.12), ([0.0; 3], 1.0), ([1.0; 3], 4.0)] {
        let mut backend = Pretend::new(2, 60, 64, true).with_abilities(3, true).with_draft_block(3);
        let mut drafting = Drafting::new(3, 0);
        drafting.adaptive = false;
        drafting.synthetic_rates = Some(SyntheticRates::new(&rates).unwrap());
        let mut settings = Settings::new(VOCABULARY, true, 0);
        settings.drafting = Some(drafting);
        let (mut scheduler, mut log) = (Scheduler::new(&mut backend, settings), Log::default());
        let id = scheduler.submit(request(text(10, 1), 3000)).unwrap();
        log.drain(&mut scheduler);
        assert_eq!(log.requests[&id].tokens.len(), 3000);
        assert!((3000.0 / log.steps as f32 - tokens_a_step).abs() < 0.1, "{}", log.steps);
    }
    for rates in [&[][..], &[0.5, 0.6], &[1.1], &[f32::NAN], &[0.5; 8]] {
        assert!(SyntheticRates::new(rates).is_err());
    }
}
