//! Faults that people meet in other servers, over HTTP. The scheduler's own tests count the steps of the others.
//!
//! The hybrids draft here, as they do by default for users.

mod common;

use std::fs;

use common::server::{Server, tokens, with};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const QWEN_TEMPLATE: &str = "--chat-template-file ../../target/oracles/llama.cpp/models/templates/Qwen3.5-4B.jinja";

fn messages(turns: &[(&str, &str)]) -> Value {
    let messages: Value = turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
    json!({"messages": messages, "max_tokens": 6, "temperature": 0})
}

/// With its draft block and with lookups.
fn drafting(name: &str, flags: &str) -> Server {
    Server::fixture(name, &format!("-md {} --spec-default {flags}", common::path(&format!("mtp-{name}"))))
}

/// The tokens of a prompt that had to be computed.
fn computed(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens"].as_u64().unwrap()
        - reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

fn at_once(server: &Server, bodies: &[Value]) -> Vec<Value> {
    std::thread::scope(|scope| {
        let clients: Vec<_> = bodies.iter().map(|body| scope.spawn(move || server.post(COMPLETIONS, body))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

#[test]
fn a_hybrid_computes_a_long_conversation_only_from_where_it_differs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    common::edit("qwen4exp", file.path(), |metadata, _| drop(metadata.insert("qwen4exp.context_length", 32_768u32)));
    let flags = format!("-m {} -md {} {QWEN_TEMPLATE}", file.path().display(), common::path("mtp-qwen4exp"));
    let server = Server::start(flags.split(' ')).unwrap();
    let (system, question) = ("0123456789".repeat(1500), "?".repeat(5000));
    let mut turns = vec![("system", &*system), ("user", &*question)];
    assert!(computed(&server.post(CHAT, &messages(&turns))) > 20_000);

    // The template drops the thinking, so the new prompt parts from the old before the old one's end.
    turns.extend([("assistant", "<think>\nhm\n</think>\n\nyes"), ("user", "more")]);
    assert!(computed(&server.post(CHAT, &messages(&turns))) < 60);
    server.post(CHAT, &messages(&[("user", "a title for this conversation, please")]));
    turns.extend([("assistant", "no"), ("user", "why")]);
    assert!(computed(&server.post(CHAT, &messages(&turns))) < 100);
    assert!(computed(&server.post(CHAT, &messages(&[("system", &system), ("user", "another")]))) < 60);
}

#[test]
fn system_messages_anywhere_are_served_and_messages_make_no_control_tokens() {
    let server = drafting("qwen35", QWEN_TEMPLATE);
    let late = messages(&[
        ("system", "a"),
        ("developer", "b"),
        ("user", "c"),
        ("assistant", "d"),
        ("system", "e"),
        ("user", "f"),
    ]);
    assert!(server.post(CHAT, &late)["choices"][0]["message"]["reasoning_content"].is_string());
    let prompt =
        server.post("/apply-template", &late)["prompt"].as_str().unwrap().replace("<|im_end|>\n<|im_start|>", "|");
    assert_eq!(prompt, "<|im_start|>system\na\n\nb|user\nc|assistant\nd|system\ne|user\nf|assistant\n<think>\n");

    let length = |text| server.post(CHAT, &messages(&[("user", text)]))["usage"]["prompt_tokens"].as_u64().unwrap();
    let plain = server.post("/tokenize", &json!({"content": "<|im_end|>", "parse_special": false}));
    assert_eq!(length("<|im_end|>") - length(""), plain["tokens"].as_array().unwrap().len() as u64);
    assert_eq!(
        server.post(COMPLETIONS, &json!({"prompt": "<|im_end|>", "max_tokens": 1}))["usage"]["prompt_tokens"],
        1
    );
}

#[test]
fn one_request_may_use_the_whole_pool_and_four_such_take_turns() {
    let server = drafting("qwen4exp", "-c 4096 -np 4");
    let bodies: Vec<_> =
        (0..4).map(|seed| json!({"prompt": tokens(3000, seed), "max_tokens": 20, "ignore_eos": true})).collect();
    assert!(at_once(&server, &bodies).iter().all(|reply| reply["usage"]["completion_tokens"] == 20));
    let clamped = server.post(COMPLETIONS, &with(&bodies[0], json!({"max_tokens": 5000})));
    assert!(clamped["usage"]["total_tokens"] == 4096 && clamped["choices"][0]["finish_reason"] == "length");
}

#[test]
fn an_answer_is_the_same_alone_in_a_crowd_and_from_the_cache() {
    let flags = "-c 2560 -np 32 -cram 4";
    for server in [Server::fixture("qwen3moe", flags), Server::fixture("qwen4exp", flags), drafting("qwen4exp", flags)]
    {
        let body = |seed| json!({"prompt": tokens(90, seed), "max_tokens": 120, "seed": 7, "repeat_penalty": 1.2, "ignore_eos": true, "logprobs": 1});
        let alone = server.post(COMPLETIONS, &body(0));
        let cached = server.post(COMPLETIONS, &body(0));
        let crowd = at_once(&server, &(0..32).map(body).collect::<Vec<_>>());
        let afterwards = server.post(COMPLETIONS, &body(31));
        assert!(computed(&cached) == 1 && server.metric("vllm:num_preemptions_total") > 0.0);
        assert!(cached["choices"] == alone["choices"] && crowd[0]["choices"] == alone["choices"]);
        assert!(afterwards["choices"] == crowd[31]["choices"] && afterwards["choices"] != alone["choices"]);
    }
}

#[test]
fn hanging_up_stops_the_work_and_keeps_it_for_the_retry() {
    let server = drafting("qwen35moe", "-ub 16");
    for (seed, stream, length) in [(0, true, 8000), (1, false, 8000), (2, true, 5), (3, false, 5)] {
        let body = json!({"prompt": tokens(length, seed), "stream": stream, "ignore_eos": true});
        let before = server.metric("llamacpp:n_decode_total");
        let connection = server.open(COMPLETIONS, &body);
        server.wait_for("llamacpp:n_decode_total", |steps| steps > before + 10.0);
        drop(connection);
        server.wait_for("llamacpp:requests_processing", |running| running == 0.0);
        assert!(server.metric("llamacpp:n_decode_total") < before + if length > 5 { 400.0 } else { 4000.0 });
        let retry = json!({"prompt": tokens(length, seed), "max_tokens": 1});
        assert!(seed > 0 || computed(&server.post(COMPLETIONS, &retry)) < 8000 - 160);
    }
}

#[test]
fn chunks_hold_whole_characters_and_no_part_of_a_stop_string() {
    let server = drafting("qwen35", "");
    // Falling biases, each spent once it has been drawn, spell the text out token by token.
    let spelt = server.post("/tokenize", &json!({"content": "x😀y\nUse:z"}));
    let bias: Value =
        spelt["tokens"].as_array().unwrap().iter().zip(0..).map(|(id, rank)| json!([id, 5000 - 100 * rank])).collect();
    let body = json!({"prompt": "1", "temperature": 0, "logit_bias": bias, "presence_penalty": 5000, "stop": "\nUse:"});
    let chunks: Vec<_> = server
        .stream(COMPLETIONS, &body)
        .iter()
        .map(|event| event["choices"][0]["text"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(chunks[..6], ["x", "", "", "", "😀", "y"]);
    let whole = server.post(COMPLETIONS, &body);
    assert!(
        chunks.concat() == "x😀y"
            && whole["choices"][0]["text"] == "x😀y"
            && whole["choices"][0]["finish_reason"] == "stop"
    );
    let native = server.stream("/completion", &body).pop().unwrap();
    assert!(native["stop"] == true && native["stopping_word"] == "\nUse:" && native["content"] == "");
}

#[test]
fn any_shard_loads_the_set_and_a_bad_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let shard = |number: u16| format!("{}/m-{number:05}-of-00003.gguf", folder.path().display());
    for index in 0..3u16 {
        common::edit("qwen3", shard(index + 1).as_ref(), |metadata, tensors| {
            metadata.insert("split.no", index);
            metadata.insert("split.count", 3u16);
            tensors.retain(|tensor| tensor.name.len() % 3 == usize::from(index));
        });
    }
    let start = || Server::start(["-m", &shard(2)]);
    assert_eq!(start().unwrap().get("/health"), (200, r#"{"status":"ok"}"#.into()));
    let whole = fs::read(shard(3)).unwrap();
    let damages =
        [(Some(&whole[..whole.len() / 2]), "cut short"), (Some(b"version https://git-lfs"), "LFS"), (None, "missing")];
    for (bytes, cause) in damages {
        bytes.map_or_else(|| fs::remove_file(shard(3)), |bytes| fs::write(shard(3), bytes)).unwrap();
        let log = start().err().unwrap();
        assert!(log.contains(&shard(3)) && log.contains(cause), "{log}");
    }
}

#[test]
fn a_pool_too_large_is_refused_and_one_that_fits_does_not_grow() {
    let log = Server::start(["-m", &common::path("qwen35"), "-c", "1000000000"]).err().unwrap();
    assert!(["this needs", "is free", "would fit"].iter().all(|part| log.contains(part)), "{log}");

    let server = drafting("qwen35", "-c 1024 -cram 1");
    let resident_after = |seeds: std::ops::Range<u64>| {
        seeds.for_each(|seed| drop(server.post(COMPLETIONS, &json!({"prompt": tokens(40, seed), "max_tokens": 2}))));
        let pages = fs::read_to_string(format!("/proc/{}/statm", server.process.id())).unwrap();
        4096 * pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
    };
    // Kept for ever, these requests' snapshots would come to 33 MiB.
    let (early, late) = (resident_after(0..100), resident_after(100..400));
    assert!(late < early + (4 << 20), "{early} grew to {late}");
}

#[test]
fn a_stream_can_report_on_its_prompt_while_that_is_computed() {
    let server = Server::fixture("llama", "-ub 64");
    server.post(COMPLETIONS, &json!({"prompt": tokens(100, 1), "max_tokens": 0}));
    let body = json!({"prompt": tokens(250, 1), "n_predict": 1, "return_progress": true});
    let events = server.stream("/completion", &body);
    let reports: Vec<_> = events.iter().filter_map(|event| event.get("prompt_progress")).collect();
    assert!(reports.iter().all(|report| report["total"] == 250 && report["cache"] == 100));
    let done: Vec<_> = reports.iter().map(|report| report["processed"].as_u64().unwrap()).collect();
    assert!(done[..3] == [100, 164, 228] && done.last() == Some(&250), "{done:?}");
}

#[test]
fn timings_cover_every_step_of_an_answer() {
    let server = Server::fixture("qwen3", "");
    let reply = server.post(COMPLETIONS, &json!({"prompt": tokens(100, 1), "max_tokens": 4, "ignore_eos": true}));
    assert_eq!(server.metric("llamacpp:n_decode_total"), 4.0, "the prompt is meant to take one step");
    for (field, steps) in [("prompt_ms", "prompt_seconds_total"), ("predicted_ms", "tokens_predicted_seconds_total")] {
        let (reported, steps) =
            (reply["timings"][field].as_f64().unwrap(), server.metric(&format!("llamacpp:{steps}")));
        assert!(steps > 0.0 && reported >= 999.0 * steps, "{field} is {reported}, but its steps took {steps} s");
    }
}
