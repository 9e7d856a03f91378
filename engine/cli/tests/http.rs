//! The server's routes, flags and defences.

mod common;

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use common::server::{Server, tokens, with};
use pronghorn_gguf::Random;
use serde_json::{Value, json};

#[test]
fn the_openai_package_drives_the_server() {
    let server =
        Server::start("-hf HuggingFaceTB/SmolLM2-135M-Instruct -a smol --api-key secret -t 2".split(' ')).unwrap();
    let mut client = Command::new("../../target/python/bin/python");
    let output = client
        .args(["tests/openai_client.py", &server.url("/v1"), "secret"])
        .output()
        .expect("preflight.sh installs openai");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!server.log.lock().unwrap().contains("France"));
}

#[test]
fn the_official_packages_complete_a_tool_call_on_every_chat_route() {
    let template = "../../target/oracles/llama.cpp/models/templates/Qwen3.5-4B.jinja";
    let flags = format!("-hf HuggingFaceTB/SmolLM2-135M-Instruct -t 2 -n 64 --chat-template-file {template}");
    let server = Server::start(flags.split(' ')).unwrap();
    let output = Command::new("../../target/python/bin/python")
        .args(["tests/tool_clients.py", &server.url("")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_llama_server_command_line_works_and_what_we_lack_is_refused_by_name() {
    let flags = "-ngl all -fa on -fit off -no-kvu -b 4096 -ub 512 -np 3 -c 1000 -bs -cram 0 -ctxcp 0 --jinja --no_mmap -ctk q8_0 -ctv q5_1 \
        -a tiny --top_k 7 -n 3 -lzm off -ot per_layer_token_embd=CPU --kv-unified-per-slot 512 --reasoning off";
    let server = Server::fixture("qwen4exp", flags);
    let props: Value = serde_json::from_str(&server.get("/props?x=1").1).unwrap();
    let defaults = &props["default_generation_settings"];
    assert!(props["total_slots"] == 3 && defaults["n_ctx"] == 512 && defaults["params"]["top_k"] == 7, "{props}");
    let models: Value = serde_json::from_str(&server.get("/models").1).unwrap();
    assert!(models["data"][0]["id"] == "tiny" && models["data"][0]["meta"]["n_ctx_train"] == 8192);
    let reply =
        server.post("/completion", &json!({"prompt": "a", "ignore_eos": true, "n_probs": 2, "return_tokens": true}));
    assert!(reply["tokens_predicted"] == 3 && reply["stop_type"] == "limit" && reply["timings"]["prompt_n"] == 1);
    assert_eq!(reply["completion_probabilities"][2]["id"], reply["tokens"][2]);
    assert_eq!(server.post("/detokenize", &json!({"tokens": reply["tokens"]}))["content"], reply["content"]);
    let log = server.log.lock().unwrap().clone();
    assert!(log.contains("ignored: --jinja, --flash-attn") && log.contains("not q5_1"), "{log}");
    assert!(log.contains("keys as q8_0 and values as f16, which is lossy"), "{log}");

    for (flag, named) in [("-hfd a/b", "--spec-draft-hf"), ("-nkvo", "--no-kv-offload"), ("-ot exps=CUDA1", "exps")] {
        let log = Server::start(format!("-m {} {flag}", common::path("qwen3")).split(' ')).err().unwrap();
        assert!(log.contains(named) && log.contains("not supported"), "{log}");
    }
}

#[test]
fn keys_guard_all_but_health_and_preflight() {
    let server = Server::fixture("llama", "--api-key one,two --cors-origins localhost");
    let status = |header: &str, value: &str| {
        server.agent.get(server.url("/v1/models")).header(header, value).call().unwrap().status()
    };
    assert!(status("authorization", "Bearer two") == 200 && status("x-api-key", "one") == 200);
    assert!(status("authorization", "Bearer tw") == 401 && status("x-api-key", "") == 401);
    assert!(server.get("/metrics").0 == 401 && server.get("/v1/health").0 == 200);
    for (origin, allowed) in [("http://localhost:3000", true), ("http://localhost.example", false)] {
        let response = server.agent.options(server.url("/completion")).header("origin", origin).call().unwrap();
        assert!(response.status() == 204 && response.headers().contains_key("access-control-allow-origin") == allowed);
    }
}

#[test]
fn a_mistake_is_a_4xx_that_names_its_cause() {
    let server = Server::fixture("qwen3", "-c 256");
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "prompt": "a"});
    for (more, cause) in [
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"top_p": 2}), "top_p"),
        (json!({"max_tokens": 1.5}), "max_tokens"),
        (json!({"n": 0}), "n times"),
        (json!({"stop": [1]}), "stop"),
        (json!({"logit_bias": {"999": 1}}), "token 999"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"mirostat": 2}), "mirostat"),
        (json!({"tools": [{"type": "function"}]}), "tools"),
        (json!({"messages": [{"role": "wizard"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user", "content": [{"type": "text"}]}]}), "messages[0].content"),
        (json!({"messages": [{"role": "user", "content": "1".repeat(300)}]}), "exceeds the available context size"),
    ] {
        let (status, text) = server.send("/chat/completions", with(&chat, more).to_string().as_bytes());
        assert!(status == 400 && text.contains(cause), "{cause}: {text}");
    }
    let overlong = server.send("/completion", json!({"prompt": tokens(256, 0)}).to_string().as_bytes()).1;
    assert!(overlong.contains(r#""type":"exceed_context_size_error","n_prompt_tokens":256,"n_ctx":256"#), "{overlong}");
    let nested = format!(r#"{{"a":{}"#, "[".repeat(100_000));
    for (body, status, cause) in [
        (&b"\xff{"[..], 400, "JSON"),
        (nested.as_bytes(), 400, "recursion"),
        (&vec![b' '; (16 << 20) + 1], 413, "16 MiB"),
    ] {
        let reply = server.send("/completion", body);
        assert!(reply.0 == status && reply.1.contains(cause), "{reply:?}");
    }
    assert!(server.get("/nowhere").0 == 404 && server.get("/completion").0 == 405);
}

#[test]
fn odd_requests_neither_fail_the_server_nor_change_another_stream() {
    let server = Server::fixture("qwen4exp", "-c 4096 -np 8 --kv-unified-per-slot 1024 -n 3");
    let steady = json!({"prompt": "a", "max_tokens": 1000, "seed": 1, "ignore_eos": true, "cache_prompt": false});
    let text = || {
        server
            .stream("/v1/completions", &steady)
            .iter()
            .map(|event| event["choices"][0]["text"].clone())
            .collect::<Vec<_>>()
    };
    let expected = text();
    let names = "prompt messages content tokens temperature top_k top_p min_p seed stop logit_bias logprobs top_logprobs n_probs echo \
        stream stream_options repeat_penalty repeat_last_n presence_penalty frequency_penalty ignore_eos chat_template_kwargs reasoning_effort best_of \
        tools tool_choice response_format json_schema thinking thinking_budget_tokens system input text reasoning";
    let names: Vec<_> = names.split(' ').collect();
    let ban_all: Value = (0..300).map(|id| json!([id, false])).collect();
    let values = json!([null, true, 0, 1, -1, 20, 1e-40, 1e5, 1e300, u64::MAX, i64::MIN, "", "\u{0}\u{fdd0}", [], {}, [[]], [""], [299, 300],
        [[1], "a"], {"5": -1e30}, {"messages": 1}, [{"role": "assistant"}], [{"role": "tool", "content": []}], ban_all]);
    let values = values.as_array().unwrap();
    let routes = [
        "/v1/chat/completions",
        "/v1/completions",
        "/completion",
        "/tokenize",
        "/detokenize",
        "/apply-template",
        "/v1/messages",
        "/v1/responses",
    ];
    std::thread::scope(|scope| {
        let bystander = scope.spawn(text);
        let mut random = Random::new(1);
        for _ in 0..1500 {
            let mut body = json!({"prompt": "ab", "input": "a", "messages": [{"role": "user", "content": "a"}]});
            (0..=random.below(2))
                .for_each(|_| body[names[random.below(names.len())]] = values[random.below(values.len())].clone());
            let (status, reply) = server.send(routes[random.below(routes.len())], body.to_string().as_bytes());
            assert!(
                status == 200 && !reply.contains("\"error\"") || status == 400 && reply.contains("\"message\""),
                "{body}: {reply}"
            );
        }
        assert!(bystander.join().unwrap() == expected);
    });
    assert!(!server.log.lock().unwrap().contains("panicked"));
}

#[test]
fn a_client_that_stops_sending_or_reading_is_dropped_but_one_that_waits_for_the_engine_is_not() {
    let server = Server::fixture("qwen35moe", "--timeout 1 -np 1 -ub 1");
    let connect = |text: &str| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        connection.write_all(text.as_bytes()).unwrap();
        connection
    };
    let last_words = |mut connection: TcpStream| {
        connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut words = String::new();
        connection.read_to_string(&mut words).expect("the server hangs up");
        words
    };
    let ahead = server
        .open("/v1/completions", &json!({"prompt": tokens(8000, 0), "max_tokens": 1, "n": 8, "cache_prompt": false}));
    server.wait_for("vllm:num_requests_running", |running| running == 1.0);
    let waiting = server.open("/completion", &json!({"prompt": "a", "n_predict": 1}));

    let head = "POST /completion HTTP/1.1\r\nHost: x\r\n";
    assert_eq!(last_words(connect(head)), "");
    assert!(last_words(connect(&format!("{head}Content-Length: 9\r\n\r\n{{"))).starts_with("HTTP/1.1 408"));
    drop(ahead);
    assert!(last_words(waiting).starts_with("HTTP/1.1 200"));

    // Requests whose replies are never read, until both directions have backed up.
    let mut deaf = connect("");
    deaf.set_write_timeout(Some(Duration::from_secs(60))).unwrap();
    let requests = "GET /props HTTP/1.1\r\nHost: x\r\n\r\n".repeat(1000);
    let error = std::iter::repeat_with(|| deaf.write_all(requests.as_bytes())).find_map(Result::err).unwrap();
    assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
}

#[test]
fn a_full_queue_answers_429_and_sigterm_ends_what_waits() {
    let mut server = Server::fixture("qwen35moe", "-np 1 --max-queue 1 -ub 1 --sse-ping-interval 1");
    let long = json!({"prompt": tokens(8000, 0), "stream": true, "cache_prompt": false});
    let [_running, mut waiting] = [1.0, 2.0].map(|admitted| {
        let connection = server.open("/v1/completions", &long);
        server.wait_for("vllm:num_requests_running", |running| running == 1.0);
        server.wait_for("vllm:num_requests_waiting", |waiting| waiting == admitted - 1.0);
        connection
    });
    assert_eq!(server.send("/completion", br#"{"prompt": "a"}"#).0, 429);

    let mut read_until = |wanted: &str| {
        let (mut seen, mut byte) = (String::new(), [0]);
        while !seen.ends_with(wanted) {
            waiting.read_exact(&mut byte).unwrap();
            seen.push(byte[0].into());
        }
    };
    read_until("\n:\n\n");
    assert!(Command::new("sh").args(["-c", &format!("kill {}", server.process.id())]).status().unwrap().success());
    read_until("shutting down");
    assert!(server.process.wait().unwrap().success());
}
