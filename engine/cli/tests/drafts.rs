//! Lookup drafts on real weights, through `serve` and `run`.

mod common;

use std::process::Command;

use common::server::Server;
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
