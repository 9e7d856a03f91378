//! Drafts through `serve` and `run`: lookups on real weights, and the flags that find and set the draft block.

mod common;

use std::process::Command;

use common::server::{Server, with};
use serde_json::{Value, json};

const MODEL: &str = "-hf HuggingFaceTB/SmolLM2-135M-Instruct -t 2";
const EDIT: &str = "Repeat this code exactly, but rename total to amount:\n\ndef add_up(items):\n    total = 0\n    \
                    for item in items:\n        total += item.price * item.count\n    return total\n";

#[test]
fn served_texts_are_the_same_with_drafts_which_are_counted() {
    let plain = Server::start(MODEL.split(' ')).unwrap();
    let drafting = Server::start(format!("{MODEL} --spec-type none,ngram-map-k4v").split(' ')).unwrap();
    let (mut drafted, mut accepted) = (0.0, 0.0);
    for (prompt, temperature) in [(EDIT, 0.0), (EDIT, 0.7), ("Tell a story.", 1.0)] {
        let messages = json!([{"role": "user", "content": prompt}]);
        let body = json!({"messages": messages, "max_tokens": 48, "temperature": temperature, "seed": 1});
        let [before, after]: [Value; 2] = [&plain, &drafting].map(|server| server.post("/v1/chat/completions", &body));
        assert_eq!(before["choices"], after["choices"]);
        assert_eq!(before["timings"].get("draft_n"), None);
        drafted += after["timings"]["draft_n"].as_f64().unwrap_or(0.0);
        accepted += after["timings"]["draft_n_accepted"].as_f64().unwrap_or(0.0);
    }
    // A size that has not been timed is always tried, so some drafts are made however slow they are.
    assert!(0.0 < accepted && accepted <= drafted, "{accepted} of {drafted}");
    assert_eq!(drafting.metric("llamacpp:spec_decode_num_draft_tokens_total"), drafted);
    assert_eq!(drafting.metric("llamacpp:spec_decode_num_accepted_tokens_total"), accepted);
}

#[test]
fn run_drafts_under_the_default_flag_and_obeys_the_length_of_a_match() {
    let run = |flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
        command.args(format!("run {MODEL} --device cpu --temp 0 -n 40 {flags}").split_whitespace()).args(["-p", EDIT]);
        let output = command.output().unwrap();
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap().contains(" drafted"))
    };
    let (text, drafted) = run("");
    assert!(text.contains("add_up") && !drafted, "{text}");
    assert_eq!(run("--spec-default"), (text.clone(), true));
    assert_eq!(run("--spec-type ngram-simple --spec-ngram-simple-size-n 100"), (text, false));
}

fn complete(server: &Server, more: Value) -> Value {
    let body = json!({"prompt": "pub fn open(", "max_tokens": 60, "seed": 3, "temperature": 1, "ignore_eos": true});
    server.post("/v1/completions", &with(&body, more))
}

#[test]
fn a_block_drafts_by_default_and_changes_no_answer() {
    let plain = Server::fixture("trained-qwen4exp", "--spec-type none");
    let drafting = Server::fixture("trained-qwen4exp", "");
    let schema = json!({"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]});
    // Drafts are always tried at first. After that a CPU may find that they do not pay.
    let settings = [
        json!({"temperature": 0}),
        json!({}),
        json!({"logprobs": 3, "repeat_penalty": 1.3}),
        json!({"stop": ["e", ";"], "max_tokens": 200}),
        json!({"json_schema": schema, "ignore_eos": false}),
    ];
    for more in settings {
        let [before, after] = [&plain, &drafting].map(|server| complete(server, more.clone()));
        assert_eq!(before["choices"], after["choices"], "{more}");
        assert_eq!(before["timings"].get("draft_n"), None);
    }
    assert!(drafting.metric("llamacpp:spec_decode_num_accepted_tokens_total") > 0.0);
}

#[test]
fn synthetic_rates_decide_what_is_accepted_and_are_warned_of() {
    for (rates, share) in [("1,1", 1.0), ("0,0", 0.0)] {
        let flags = format!("-md {} --spec-draft-n-max 2 --spec-synth-rates {rates}", common::path("mtp-qwen35moe"));
        let server = Server::fixture("qwen35moe", &flags);
        assert!(server.log_line("synthetic acceptance").contains("the text is meaningless"));
        let timings = &complete(&server, json!({}))["timings"];
        assert_eq!(timings["draft_n_accepted"].as_f64().unwrap() / timings["draft_n"].as_f64().unwrap(), share);
    }
}

#[test]
fn drafting_that_cannot_be_done_stops_the_start_and_is_named() {
    let cases = [
        ("qwen35moe", "--spec-type draft-mtp".into(), "has no draft block for draft-mtp"),
        ("qwen35moe", format!("-md {}", common::path("mtp-qwen4exp")), r#"is "qwen4exp", not "qwen35moe""#),
        ("qwen35moe", format!("-md {}", common::path("qwen35moe")), "has no draft (MTP) block"),
        ("qwen35moe", "-md absent.gguf".into(), "absent.gguf"),
        ("qwen35moe", "--spec-synth-rates 0.5,0.4,0.3".into(), "needs a draft block"),
        ("trained-qwen35moe", "--spec-synth-rates 0.5".into(), "is 3, but there are 1 synthetic rates"),
        ("trained-qwen35moe", "--spec-synth-rates 0.5,0.6,0.1".into(), "--spec-synth-rates"),
    ];
    for (name, flags, cause) in cases {
        let log = Server::start(format!("-m {} {flags}", common::path(name)).split(' ')).err().unwrap();
        assert!(log.contains(cause), "{flags}: {log}");
    }
}
