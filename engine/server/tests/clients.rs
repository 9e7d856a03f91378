//! What agents and SDKs send besides text and plain functions.

mod common;

use std::sync::LazyLock;

use common::dialects::{CHAT, MESSAGES, RESPONSES, request};
use common::{Client, script, with};
use serde_json::{Value, json};

static JSON: LazyLock<Client> = LazyLock::new(|| Client::of_server("Qwen-Qwen3-0.6B"));

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// Asserts that a request's prompt is that of these chat messages, by finding all of it in the cache afterwards.
fn assert_prompt(route: &str, body: &Value, messages: Value) {
    let tokens = JSON.post(route, body)["usage"].take();
    let tokens = tokens["input_tokens"].as_u64().unwrap() + tokens["cache_read_input_tokens"].as_u64().unwrap_or(0);
    let usage = JSON.post(CHAT, &json!({"messages": messages}))["usage"].take();
    assert!(
        usage["prompt_tokens"] == tokens && usage["prompt_tokens_details"]["cached_tokens"] == tokens - 1,
        "{usage}"
    );
}

#[test]
fn a_block_that_cannot_be_shown_gives_its_text_or_a_note() {
    let result = |text: &str| json!([{"role": "user", "content": "look"}, {"role": "tool", "content": text}]);
    let blocks = json!([
        {"type": "text", "text": "one"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBOR"}},
        {"type": "document", "source": {"type": "text", "data": "two"}},
        {"type": "search_result", "source": "s", "title": "three", "content": [{"type": "text", "text": "four"}]},
    ]);
    let messages = json!([{"role": "user", "content": "look"}, {"role": "user", "content": [{"type": "tool_result", "content": blocks}]}]);
    assert_prompt(
        MESSAGES,
        &json!({"messages": messages}),
        result("one\n[image omitted: it cannot be shown here]\ntwo\nthree\nfour"),
    );

    let output = json!({"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": "data:"}]});
    let input = json!([{"role": "user", "content": "look"}, output]);
    assert_prompt(RESPONSES, &json!({"input": input}), result("[input_image omitted: it cannot be shown here]"));
    let note = json!([{"role": "user", "content": "[mcp_list_tools omitted: it cannot be shown here]"}]);
    assert_prompt(RESPONSES, &json!({"input": [{"type": "mcp_list_tools"}]}), note);
}

#[test]
fn namespaced_and_custom_tools_are_offered_and_called() {
    let spawn = json!({"type": "function", "name": "spawn", "parameters": {"properties": {"n": {"type": "integer"}}}});
    let namespace = json!({"type": "namespace", "name": "agents", "description": "Helpers", "tools": [spawn]});
    let custom = json!({"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}});
    let count = |tools: Value| {
        JSON.post("/v1/responses/input_tokens", &json!({"input": "a", "tools": tools}))["input_tokens"].as_u64()
    };
    assert!(count(json!([namespace])) > count(json!([])) && count(json!([custom])) > count(json!([])));

    let calls = [call("agents.spawn", r#"{"n": 1}"#), call("patch", r#"{"input": "a\n\"b\""}"#)].join("\n");
    let body = json!({"input": script(&calls), "tools": [namespace, custom]});
    let events = JSON.stream(RESPONSES, &body);
    for output in [&JSON.post(RESPONSES, &body)["output"], &events.last().unwrap()["response"]["output"]] {
        let fields = |item: &Value, names: [&str; 4]| json!(names.map(|name| &item[name]));
        assert_eq!(
            fields(&output[0], ["type", "namespace", "name", "arguments"]),
            json!(["function_call", "agents", "spawn", r#"{"n": 1}"#])
        );
        assert_eq!(
            fields(&output[1], ["type", "namespace", "name", "input"]),
            json!(["custom_tool_call", null, "patch", "a\n\"b\""])
        );
    }
    let deltas = events.iter().filter(|event| event["type"] == "response.custom_tool_call_input.delta");
    assert_eq!(deltas.map(|event| event["delta"].as_str().unwrap()).collect::<String>(), "a\n\"b\"");
}

#[test]
fn custom_and_namespaced_calls_in_the_history_are_calls_and_results() {
    let input = json!([
        {"role": "user", "content": "mend it"},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+x"},
        {"type": "function_call", "call_id": "b", "namespace": "agents", "name": "spawn", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "done"},
    ]);
    let calls = [("patch", json!({"input": "+x"})), ("agents.spawn", json!({}))];
    let calls = calls.map(|(name, arguments)| json!({"function": {"name": name, "arguments": arguments}}));
    let messages = json!([input[0], {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "done"}]);
    assert_prompt(RESPONSES, &json!({"input": input}), messages);
}

#[test]
fn only_allowed_tools_can_be_called() {
    let tools = ["abort", "book"].map(|name| (name, json!({"properties": {}})));
    for (mode, text, expected) in [
        ("auto", "Hello".into(), json!(["", "Hello", []])),
        ("auto", call("abort", "{}"), json!(["", "", [["book", {}]]])),
        ("required", "Hello".into(), json!(["", "", [["book", {}]]])),
    ] {
        let nested = json!({"mode": mode, "tools": [{"type": "function", "function": {"name": "book"}}]});
        let flat = json!({"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "book"}]});
        for (route, choice) in [(CHAT, json!({"type": "allowed_tools", "allowed_tools": nested})), (RESPONSES, flat)] {
            let body = with(&request(&script(&text), &tools), json!({"tool_choice": choice}));
            assert_eq!(JSON.said(route, &body), expected);
        }
    }
}

#[test]
fn a_stored_response_is_continued_by_its_id_or_by_its_items() {
    let user = |text: &str| json!({"role": "user", "content": text});
    let question = user(&script("Paris"));
    let first = JSON.post(RESPONSES, &json!({"instructions": "Not kept.", "input": [question]}));
    assert_eq!(first["usage"]["input_tokens_details"]["cache_write_tokens"], 0);
    let answer = json!({"role": "assistant", "content": "Paris"});

    let second = json!({"previous_response_id": first["id"], "input": "why"});
    assert_prompt(RESPONSES, &second, json!([question, answer, user("why")]));
    let id = JSON.stream(RESPONSES, &second).last().unwrap()["response"]["id"].clone();
    let third = json!({"previous_response_id": id, "input": "sure?"});
    assert_prompt(RESPONSES, &third, json!([question, answer, user("why"), answer, user("sure?")]));

    let referring = |id: &Value| json!({"input": [question, {"type": "item_reference", "id": id}, user("how")]});
    assert_prompt(RESPONSES, &referring(&first["output"][0]["id"]), json!([question, answer, user("how")]));
    let note = user("[item_reference omitted: it cannot be shown here]");
    assert_prompt(RESPONSES, &referring(&json!("msg_gone")), json!([question, note, user("how")]));

    let (status, text) = JSON.send(RESPONSES, &with(&third, json!({"input": [user("a"), {"role": "judge"}]})));
    assert!(status == 400 && text.contains("input[1].role"), "{text}");

    let unstored = JSON.post(RESPONSES, &json!({"input": "a", "store": false}));
    let (status, text) = JSON.send(RESPONSES, &json!({"previous_response_id": unstored["id"], "input": "b"}));
    assert!(status == 400 && text.contains("not stored"), "{text}");
}

#[test]
fn a_template_with_no_tools_is_given_them() {
    let client = Client::of_server(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n",
    );
    let tools = [("book", json!({"properties": {"seats": {"type": "integer"}}}))];
    let mut body = request(&script(&call("book", r#"{"seats": 2}"#)), &tools);
    assert_eq!(client.said_by_all(&body), json!(["", "", [["book", {"seats": 2}]]]));

    let made = client.post(CHAT, &body)["choices"][0]["message"].take();
    body["messages"].as_array_mut().unwrap().extend([made, json!({"role": "tool", "content": "ok"})]);
    let prompt = client.post("/apply-template", &body)["prompt"].as_str().unwrap().to_owned();
    let turns = format!(
        "assistant\n{}<|im_end|>\n<|im_start|>user\n<tool_response>\nok\n</tool_response>",
        call("book", r#"{"seats": 2}"#)
    );
    assert!(
        prompt.contains(r#"{"name": "book", "parameters": {"properties": {"seats""#) && prompt.contains(&turns),
        "{prompt}"
    );
}

#[test]
fn one_model_can_be_retrieved_and_the_properties_are_complete() {
    let get = |path: &str| serde_json::from_str::<Value>(&JSON.get(path)).unwrap();
    assert_eq!(get("/v1/models/actor"), get("/v1/models")["data"][0]);
    assert_eq!(get("/v1/models/other/model")["error"]["code"], 404);
    let props = get("/props");
    assert!(props["eos_token"] == "<|endoftext|>" && props["bos_token"] == "<|endoftext|>", "{props}");
    assert!(props["chat_template_caps"]["supports_tools"] == true && props["is_sleeping"] == false);
    assert!(get("/lora-adapters")["error"]["message"].as_str().unwrap().contains("LoRA"));
}

#[test]
fn llama_servers_own_fields_are_honoured() {
    let body = request(&script("Yes\n"), &[]);
    let prompt = JSON.post("/apply-template", &with(&body, json!({"add_generation_prompt": false})))["prompt"].take();
    assert!(prompt.as_str().unwrap().ends_with(";<|im_end|>\n"), "{prompt}");
    let events = JSON.stream(CHAT, &with(&body, json!({"timings_per_token": true})));
    let counts: Vec<_> = events.iter().map(|event| event["timings"]["predicted_n"].as_u64().unwrap()).collect();
    assert!(counts == [1, 2, 3] && events.iter().all(|event| event["choices"][0]["delta"]["content"] != ""));
    assert_eq!(JSON.said(CHAT, &with(&body, json!({"grammar": "root ::= \"N\" [o]{2}"})))[1], "Noo");

    let wanted = ["content", "generation_settings/n_predict", "prompt"];
    let reply = JSON.post("/completion", &json!({"prompt": "a", "n_predict": 9, "response_fields": wanted}));
    assert_eq!(reply, json!({"content": "", "generation_settings/n_predict": 9, "prompt": "a"}));
}

#[test]
fn a_request_may_leave_the_thinking_in_the_content() {
    let text = "<think>\nhm\n</think>\n\nYes";
    let body = |format: &str| with(&request(&script(text), &[]), json!({"reasoning_format": format}));
    assert_eq!(JSON.said(CHAT, &body("none")), json!(["", text, []]));
    assert_eq!(JSON.said(CHAT, &body("deepseek")), json!(["hm", "Yes", []]));
    let (status, text) = JSON.send(CHAT, &body("bad"));
    assert!(status == 400 && text.contains("reasoning_format: expected"), "{text}");
}

#[test]
fn fields_that_cannot_be_honoured_are_refused_by_their_cause() {
    let body = request(&script("Yes"), &[]);
    assert_eq!(JSON.said(CHAT, &with(&body, json!({"adaptive_target": -0.01})))[1], "Yes");
    for (more, cause) in
        [(json!({"adaptive_target": 0.5}), "adaptive_target"), (json!({"grammar": "root ::= root"}), "no next token")]
    {
        let (status, text) = JSON.send(CHAT, &with(&body, more));
        assert!(status == 400 && text.contains(cause), "{text}");
    }
}

#[test]
fn a_response_repeats_the_format_that_it_was_asked_for() {
    let text = json!({"format": {"type": "json_schema", "name": "a", "schema": {"const": 7}}});
    let events = JSON.stream(RESPONSES, &json!({"input": script("7"), "text": text}));
    assert_eq!(events[0]["response"]["text"], text);
}

#[test]
fn large_seeds_stay_apart() {
    let body = json!({"prompt": "a", "n_predict": 4, "temperature": 1e6, "top_k": 0, "top_p": 1, "min_p": 0});
    let text = |seed: u64| JSON.post("/completion", &with(&body, json!({"seed": seed})))["content"].take();
    assert_eq!(text(1 << 63), text(1 << 63));
    assert_ne!(text(1 << 63), text(u64::MAX - 1));
}

#[test]
fn a_streamed_response_reports_its_progress_and_timings() {
    let body = json!({"input": "a", "max_output_tokens": 3, "return_progress": true, "timings_per_token": true});
    let events = JSON.stream(RESPONSES, &body);
    let last = events.last().unwrap();
    let progress = events.iter().rfind(|event| event["type"] == "response.in_progress").unwrap();
    assert_eq!(progress["prompt_progress"]["processed"], last["response"]["usage"]["input_tokens"]);
    assert_eq!(last["timings"]["predicted_n"], last["response"]["usage"]["output_tokens"]);
}

#[test]
fn a_template_is_told_the_date() {
    let client = Client::of_server(
        "{{ date_string == strftime_now('%d %b %Y') and datetime == strftime_now('%b %d %Y') and 'today' }}",
    );
    let body = json!({"messages": [{"role": "user", "content": "a"}]});
    // Asked twice, in case midnight falls within one.
    assert!((0..2).any(|_| client.post("/apply-template", &body)["prompt"] == "today"));
}

#[test]
fn health_is_a_503_until_the_model_has_loaded() {
    let mut http = pronghorn_server::HttpSettings::default();
    http.port = 0;
    let server = pronghorn_server::Server::bind(http).unwrap();
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let outcome = agent.get(format!("http://{}/health", server.address())).call();
    assert!(matches!(outcome, Err(ureq::Error::StatusCode(503))));
}
