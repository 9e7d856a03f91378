//! What a request may cost. Every server here has at most 2 GiB, so one that took more would end.

mod common;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use common::server::{Server, tokens, with};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const QWEN_TEMPLATE: &str = "--chat-template-file ../../target/oracles/llama.cpp/models/templates/Qwen3.5-4B.jinja";
const MIB: usize = 1 << 20;

fn capped(more_limits: &str, flags: &str) -> Server {
    let flags = format!("-m {} -np 4 {flags}", common::path("qwen35"));
    Server::after(&format!("ulimit -d {} {more_limits}", 2 << 20), flags.split_whitespace()).unwrap()
}

fn small() -> Value {
    json!({"prompt": "a", "input": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2})
}

fn object(count: usize, property: Value) -> Value {
    let properties: Value = (0..count).map(|index| (format!("p{index}"), property.clone())).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn status_line(connection: &mut TcpStream) -> String {
    let mut line = [0; 12];
    connection.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line).into()
}

#[test]
fn input_just_past_each_limit_gets_a_4xx_that_names_it() {
    let server = capped("", "--chat-template {{messages[0].content}}<tool_call><function=");
    let schema = |schema: Value| json!({"json_schema": schema});
    let tool = |name: &str, schema: Value| json!({"tools": [{"function": {"name": name, "parameters": schema}}], "tool_choice": "required"});
    let names: Value = (0..40_000).map(|index| format!("p{index}")).collect();
    let choices = json!({"enum": names.as_array().unwrap()[..20_000]});
    let counted = with(&object(600, json!({"type": "integer"})), json!({"minProperties": 1}));
    let pair = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    for (route, more, limit) in [
        (CHAT, json!({"user": "a".repeat(16 * MIB)}), "over 16 MiB"),
        (CHAT, json!({"user": vec![0; 1_500_000]}), "over 1500000 values"),
        (CHAT, json!({"user": vec![[0]; 400_000]}), "over 400000 keys and lists"),
        (CHAT, json!({"user": (0..128).fold(json!(0), |inner, _| json!([inner]))}), "recursion limit"),
        (CHAT, json!({"logprobs": true, "top_logprobs": 21}), "0 to 20"),
        (CHAT, json!({"dry_multiplier": 1, "dry_sequence_breakers": vec!["a"; 65]}), "at most 64"),
        (CHAT, json!({"dry_multiplier": 1, "dry_sequence_breakers": ["a".repeat(1025)]}), "of 1024 bytes"),
        (CHAT, json!({"logit_bias": (0..4097).map(|id| json!([id % 300, 1])).collect::<Value>()}), "at most 4096"),
        ("/completion", json!({"response_fields": vec!["a"; 65]}), "at most 64"),
        (CHAT, schema(json!({"pattern": "a".repeat(4097)})), "4096 bytes"),
        (CHAT, schema(json!({"const": "a".repeat(16_385)})), "16384 bytes"),
        (CHAT, schema(json!({"description": "a".repeat(8 * MIB)})), "8 MiB"),
        (CHAT, json!({"grammar": format!("root ::= {}", "(".repeat(33))}), "32 levels"),
        (CHAT, json!({"n": 1025}), "from 1 to 1024"),
        (CHAT, json!({"stop": vec!["a"; 65]}), "at most 64 strings"),
        (CHAT, json!({"stop": "a".repeat(1025)}), "of 1024 bytes"),
        (CHAT, tool(&"a".repeat(257), json!({})), "over 256 bytes"),
        (CHAT, tool("f", object(1001, json!(true))), "over 1000 parameters"),
        (CHAT, schema(json!({"required": names})), "over 1000 properties"),
        (CHAT, schema(counted), "at most 64 properties"),
        (CHAT, schema(json!({"allOf": vec![pair; 30]})), "nodes"),
        (CHAT, with(&schema(choices), json!({"n": 1024})), "so many answers"),
        (CHAT, json!({"grammar": "a".repeat(256 * 1024 + 1)}), "over 256 KiB"),
        (
            COMPLETIONS,
            json!({"prompt": tokens(8000, 0), "n": 8, "echo": true, "logprobs": 4, "max_tokens": 0}),
            "at most 262144",
        ),
        ("/detokenize", json!({"tokens": vec![297; 1_400_000]}), "over 16 MiB of text"),
    ] {
        let (status, text) = server.send(route, with(&small(), more).to_string().as_bytes());
        assert!((400..500).contains(&status) && text.contains(limit), "{limit}: {status} {text:.300}");
    }
    let mut connection = TcpStream::connect(&server.address).unwrap();
    write!(connection, "GET /health HTTP/1.1\r\nX: {}", "a".repeat(64 << 10)).unwrap();
    assert_eq!(status_line(&mut connection), "HTTP/1.1 431");
    server.wait_for("pronghorn:request_memory_bytes", |bytes| bytes == 0.0);
    assert!(server.peak_bytes() < 1024 * MIB);
    assert_eq!(server.metric("llamacpp:n_decode_total"), 0.0, "a refusal came only after work");
}

#[test]
fn prompts_times_answers_are_limited_before_they_are_copied() {
    let file = tempfile::NamedTempFile::new().unwrap();
    common::edit("llama", file.path(), |metadata, _| drop(metadata.insert("llama.context_length", 32_768u32)));
    let server = Server::start(["-m", file.path().to_str().unwrap()]).unwrap();
    let (status, text) =
        server.send(COMPLETIONS, json!({"prompt": tokens(16_385, 0), "n": 1024}).to_string().as_bytes());
    assert!(status == 400 && text.contains("at most 16777216"), "{text}");
}

#[test]
fn tokenizing_takes_less_memory_than_its_reply() {
    let server = capped("", "");
    let before = server.peak_bytes();
    let (status, text) =
        server.send("/tokenize", json!({"content": "~".repeat(8 * MIB), "with_pieces": true}).to_string().as_bytes());
    assert!(status == 200 && text.ends_with(r#""piece":"~"}]}"#) && text.matches('~').count() == 8 * MIB);
    assert!(server.peak_bytes() - before < text.len(), "{} for {}", server.peak_bytes() - before, text.len());
}

#[test]
fn ten_times_the_conversation_takes_about_ten_times_the_memory_at_most() {
    let growth = |scale: usize| {
        let server = capped("", QWEN_TEMPLATE);
        server.post(CHAT, &small());
        let before = server.peak_bytes();
        let tool = |index| json!({"function": {"name": format!("f{index}"), "parameters": object(20, json!({"description": "a b ".repeat(25)}))}});
        let turn = |index: usize| json!({"role": if index.is_multiple_of(2) { "user" } else { "assistant" }, "content": "a b ".repeat(100)});
        let body = json!({"tools": (0..20 * scale).map(tool).collect::<Value>(), "messages": (0..=1000 * scale).map(turn).collect::<Value>()});
        assert!(
            server.post("/chat/completions/input_tokens", &body)["input_tokens"].as_u64().unwrap()
                > 100_000 * scale as u64
        );
        server.peak_bytes() - before
    };
    let (usual, large) = (growth(1), growth(10));
    assert!(large < 13 * usual && large < 256 * MIB, "{usual} grew to {large}");
}

#[test]
fn stalled_uploads_and_large_schemas_leave_room_for_a_small_request() {
    let server = capped("", "");
    let upload = |_| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        write!(connection, "POST /completion HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", 16 * MIB).unwrap();
        connection.write_all(&vec![b' '; 15 * MIB]).ok();
        connection
    };
    let mut stalled: Vec<_> = (0..160).map(upload).collect();
    assert_eq!(status_line(&mut stalled[159]), "HTTP/1.1 429");
    server.post(CHAT, &small());
    assert!(server.peak_bytes() < 1024 * MIB);
    drop(stalled);
    server.wait_for("pronghorn:request_memory_bytes", |bytes| bytes == 0.0);

    let wide = with(&small(), json!({"json_schema": object(9000, json!(true))}));
    let mut hostile: Vec<_> = (0..8).map(|_| server.open(CHAT, &wide)).collect();
    server.post(CHAT, &small());
    assert!(hostile.iter_mut().all(|connection| status_line(connection) == "HTTP/1.1 400"));
}

#[test]
fn idle_connections_make_way_and_busy_ones_mean_a_503() {
    let server = capped("&& ulimit -n 64", "");
    let connect = |start: &str| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        connection.write_all(start.as_bytes()).unwrap();
        connection
    };
    let idle: Vec<_> = (0..100).map(|_| connect("")).collect();
    assert_eq!(status_line(&mut server.open(CHAT, &small())), "HTTP/1.1 200");
    drop(idle);
    let _busy: Vec<_> = (0..100).map(|_| connect("POST /completion HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")).collect();
    assert_eq!(status_line(&mut server.open(CHAT, &small())), "HTTP/1.1 503");
}

#[test]
fn another_client_is_served_among_a_thousand_answers() {
    let server = capped("", "");
    let _many = server.open(COMPLETIONS, &json!({"prompt": "a", "n": 1024, "max_tokens": 200, "ignore_eos": true}));
    server.wait_for("vllm:num_requests_waiting", |waiting| waiting > 1000.0);
    server.post(COMPLETIONS, &small());
    assert!(server.metric("vllm:num_requests_waiting") > 900.0);
}

#[test]
fn the_answers_to_one_prompt_compute_it_once() {
    let server = capped("", "");
    let body = json!({"prompt": [tokens(1000, 0), tokens(1000, 1)], "n": 4, "max_tokens": 8, "seed": 1});
    let forked = server.post(COMPLETIONS, &body);
    assert!(server.metric("llamacpp:prompt_tokens_total") < 2100.0);
    let alone = server.post(COMPLETIONS, &with(&body, json!({"n": 1, "seed": 4, "cache_prompt": false})));
    assert_eq!(forked["choices"][7]["text"], alone["choices"][1]["text"]);
}

#[test]
fn sigterm_in_a_long_step_answers_503_without_waiting_for_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    common::edit("llama", file.path(), |metadata, _| drop(metadata.insert("llama.context_length", 65_536u32)));
    let mut server = Server::start(["-m", file.path().to_str().unwrap(), "-ub", "32768", "-c", "65536"]).unwrap();
    let mut computing = server.open(COMPLETIONS, &json!({"prompt": tokens(60_000, 0)}));
    let mut uploading = TcpStream::connect(&server.address).unwrap();
    write!(uploading, "POST /completion HTTP/1.1\r\nContent-Length: 9\r\n\r\n{{").unwrap();
    server.wait_for("vllm:num_requests_waiting", |admitted| admitted == 1.0);
    assert_eq!(server.metric("llamacpp:n_decode_total"), 0.0);
    assert!(Command::new("sh").args(["-c", &format!("kill {}", server.process.id())]).status().unwrap().success());
    assert_eq!([status_line(&mut computing), status_line(&mut uploading)], ["HTTP/1.1 503"; 2]);
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_short_soak_changes_no_answer() {
    let mut soak = Command::new("python3");
    // glibc's arenas for each thread keep growing for longer than this run lasts, which would look like a leak.
    soak.env("MALLOC_ARENA_MAX", "1");
    let output =
        soak.args(["../../scripts/soak.py", env!("CARGO_BIN_EXE_pronghorn"), "--seconds", "12"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}
