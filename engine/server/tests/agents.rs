//! What coding agents lean on, and the faults that they meet in other servers.

mod common;

use std::sync::LazyLock;

use common::{Client, script, with};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

/// Its prompts end in `<think>`.
static XML: LazyLock<Client> = LazyLock::new(|| Client::of_server("Qwen3.5-4B"));
/// Its model opens the thinking itself.
static JSON: LazyLock<Client> = LazyLock::new(|| Client::of_server("Qwen-Qwen3-0.6B"));

const XML_CALL: &str = "<tool_call>\n<function=book>\n<parameter=seats>\n30\n</parameter>\n</function>\n</tool_call>";
const JSON_CALL: &str = "<tool_call>\n{\"name\": \"book\", \"arguments\": {\"seats\": 30}}\n</tool_call>";

fn schema() -> Value {
    let text = json!({"type": "string"});
    let properties =
        json!({"seats": {"type": "integer", "maximum": 99}, "code": text, "window": {"type": "boolean"}, "note": text});
    json!({"type": "object", "properties": properties, "required": ["seats"]})
}

fn function(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn saying(text: &str) -> Value {
    let tools = [function("abort", json!({"properties": {}})), function("book", schema())];
    json!({"messages": [{"role": "user", "content": script(text)}], "tools": tools, "max_tokens": 200})
}

/// The reasoning, the content, each call's name and arguments, and the reason. A stream must join to the same.
fn chat(client: &Client, body: &Value) -> Value {
    let join = |choices: Vec<Value>, key: &str| {
        let text = |name: &str| choices.iter().filter_map(|choice| choice[key][name].as_str()).collect::<String>();
        let mut calls: Vec<[String; 2]> = Vec::new();
        for call in choices.iter().filter_map(|choice| choice[key]["tool_calls"].as_array()).flatten() {
            calls.extend(
                call["id"].as_str().map(|_| [call["function"]["name"].as_str().unwrap().into(), String::new()]),
            );
            calls[call["index"].as_u64().unwrap() as usize][1] += call["function"]["arguments"].as_str().unwrap();
        }
        let calls =
            calls.into_iter().map(|[name, text]| json!([name, serde_json::from_str(&text).unwrap_or(json!(text))]));
        json!([
            text("reasoning_content"),
            text("content"),
            calls.collect::<Value>(),
            choices.last().unwrap()["finish_reason"]
        ])
    };
    let whole = join(vec![client.post(CHAT, body)["choices"][0].take()], "message");
    assert_eq!(
        join(client.stream(CHAT, body).into_iter().map(|mut event| event["choices"][0].take()).collect(), "delta"),
        whole
    );
    whole
}

#[test]
fn a_billing_line_does_not_reach_the_prompt_or_spoil_the_cache() {
    let ask = |value: &str| {
        let texts = [format!("x-anthropic-billing-header: cc_version=2; cch={value};"), "Be very brief. ".repeat(9)];
        let system = texts.map(|text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}));
        json!({"system": system, "messages": [{"role": "user", "content": "hello"}], "metadata": {"user_id": "u"}})
    };
    let count = |body| XML.post("/v1/messages/count_tokens", &body)["input_tokens"].as_u64().unwrap();
    assert_eq!(count(ask("1")), count(with(&ask(""), json!({"system": "Be very brief. ".repeat(9)}))));
    XML.post(MESSAGES, &ask("1"));
    let usage = &XML.post(MESSAGES, &ask("22222"))["usage"];
    assert!(usage["input_tokens"] == 1 && usage["cache_read_input_tokens"] == count(ask("1")) - 1, "{usage}");
}

#[test]
fn system_items_merge_at_the_start_and_stay_in_place_later() {
    let item = |role: &str, text: &str| json!({"role": role, "content": [{"type": "input_text", "text": text}]});
    let input = [
        item("developer", "two"),
        item("developer", "three"),
        item("user", "four"),
        item("assistant", "five"),
        item("system", "six"),
        item("user", "seven"),
    ];
    let first = json!({"instructions": "one", "input": input});
    let tokens = XML.post(RESPONSES, &first)["usage"]["input_tokens"].as_u64().unwrap();
    let turns = ["system\none\n\ntwo\n\nthree", "user\nfour", "assistant\nfive", "system\nsix", "user\nseven"];
    let prompt =
        turns.map(|turn| format!("<|im_start|>{turn}<|im_end|>\n")).concat() + "<|im_start|>assistant\n<think>\n";
    assert_eq!(XML.post("/completion", &json!({"prompt": prompt}))["tokens_cached"], tokens - 1);
}

#[test]
fn effort_maps_to_the_nearest_level_and_other_exceptions_are_a_400() {
    let client = Client::of_server(
        "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no such level') }}{% endif %}\
        {% if messages | length > 1 %}{{ raise_exception('one at a time') }}{% endif %}{{ reasoning_effort }}",
    );
    let user = json!({"role": "user", "content": "a"});
    for (asked, used) in [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low")] {
        let efforts =
            json!({"reasoning_effort": asked, "reasoning": {"effort": asked}, "output_config": {"effort": asked}});
        let body = with(&json!({"messages": [user], "input": "a"}), efforts);
        assert_eq!(client.post("/apply-template", &body)["prompt"], used);
        for route in [CHAT, MESSAGES, RESPONSES] {
            assert_eq!(client.send(route, &body).0, 200);
            let (status, text) =
                client.send(route, &with(&body, json!({"messages": [user, user], "input": [user, user]})));
            assert!(status == 400 && text.contains("one at a time"), "{text}");
        }
    }
}

#[test]
fn a_call_is_returned_though_the_thinking_was_never_closed() {
    for (client, call) in [(&XML, XML_CALL), (&JSON, JSON_CALL)] {
        let answer = chat(client, &saying(&format!("<think>\nSo:\n{call}")));
        assert_eq!(answer, json!(["So:", "", [["book", {"seats": 30}]], "tool_calls"]));
    }
}

#[test]
fn xml_parameters_are_typed_by_their_schema_and_strings_are_exact() {
    let values = [("note", "  two spaces\n"), ("window", "True"), ("code", "00742"), ("seats", "30")];
    let parameters = values.map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n")).concat();
    let first = format!("<tool_call>\n<function=book>\n{parameters}</function>\n</tool_call>");
    let body = saying(&format!("<think>\nhm\n</think>\n\nBooking.\n\n{first}\n{XML_CALL}"));
    let typed = json!(["book", {"note": "  two spaces\n", "window": true, "code": "00742", "seats": 30}]);
    assert_eq!(chat(&XML, &body), json!(["hm", "Booking.", [typed, ["book", {"seats": 30}]], "tool_calls"]));
    assert_eq!(
        chat(&XML, &with(&body, json!({"parallel_tool_calls": false}))),
        json!(["hm", "Booking.", [typed], "tool_calls"])
    );
    assert_eq!(chat(&XML, &with(&body, json!({"tool_choice": "none"})))[2], json!([]));
}

#[test]
fn a_call_cut_short_can_be_sent_back() {
    let words = "word ".repeat(50);
    let xml = format!("<tool_call>\n<function=book>\n<parameter=note>\n{words}");
    let json = format!("<tool_call>\n{{\"name\": \"book\", \"arguments\": {{\"note\": \"{words}");
    for (client, call) in [(&XML, xml), (&JSON, json)] {
        let mut body = with(&saying(&format!("<think>\nhm\n</think>\n\n{call}")), json!({"max_tokens": 30}));
        let answer = chat(client, &body);
        assert!(
            answer[3] == "length" && answer[2][0][1].as_str().unwrap().starts_with(r#"{"note": "word word"#),
            "{answer}"
        );
        let cut = client.post(CHAT, &body)["choices"][0]["message"].take();
        let error = json!({"role": "tool", "content": script("<think>\nhm\n</think>\n\nAgain.")});
        body["messages"].as_array_mut().unwrap().extend([cut, error]);
        assert_eq!(chat(client, &body), json!(["hm", "Again.", [], "stop"]));
        assert!(client.post("/apply-template", &body)["prompt"].as_str().unwrap().contains("word word"));
    }
}

#[test]
fn sixty_large_functions_are_offered_and_enforced() {
    let field =
        |at: usize| (format!("field_{at}"), json!({"type": "string", "description": "what it is for ".repeat(10)}));
    let large = json!({"type": "object", "properties": (0..9).map(field).collect::<Value>()});
    let mut tools: Vec<_> = (0..57).map(|at| function(&format!("tool_{at}"), large.clone())).collect();
    let long = json!({"properties": {"text": {"type": "string", "maxLength": 65536, "format": "prose"}}, "required": ["text"]});
    tools.extend([
        function("write", long),
        function("idle", json!({"type": "object", "properties": {}})),
        function("book", schema()),
    ]);
    assert!(json!(tools).to_string().len() > 100_000);
    let xml = "<tool_call>\n<function=write>\n<parameter=text>\na\nb\n</parameter>\n</function>\n</tool_call>";
    let json = "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"text\": \"a\\nb\"}}\n</tool_call>";
    for (client, call, choice) in [(&XML, xml, "auto"), (&XML, xml, "required"), (&JSON, json, "required")] {
        let body =
            with(&saying(&format!("<think>\nhm\n</think>\n\n{call}")), json!({"tools": tools, "tool_choice": choice}));
        assert_eq!(chat(client, &body), json!(["hm", "", [["write", {"text": "a\nb"}]], "tool_calls"]));
    }
}

#[test]
fn a_required_call_comes_after_any_thinking_and_never_as_prose() {
    let named = json!({"type": "function", "function": {"name": "book"}});
    for client in [&XML, &JSON] {
        for (text, effort, thought) in [("<think>\nhm\n</think>\n\nHello!", "low", "hm"), ("Hello!", "none", "")] {
            let ask = |choice: &Value| {
                chat(client, &with(&saying(text), json!({"tool_choice": choice, "reasoning_effort": effort})))
            };
            assert_eq!(ask(&json!("required")), json!([thought, "", [["abort", {}]], "tool_calls"]));
            assert_eq!(ask(&named), json!([thought, "", [["book", {"seats": 7}]], "tool_calls"]));
        }
    }
}

#[test]
fn thinking_is_closed_at_its_budget_and_content_keeps_to_its_schema() {
    let body = with(&saying("<think>\none two three four five\n</think>\n\nHello!"), json!({"tools": null}));
    assert_eq!(
        chat(&XML, &with(&body, json!({"thinking_budget_tokens": 3}))),
        json!(["one two three", "", [], "stop"])
    );
    assert_eq!(chat(&JSON, &with(&body, json!({"thinking_budget_tokens": 9})))[1], "Hello!");
    let schema = json!({"type": "object", "properties": {"a": {"const": 5}}, "required": ["a"]});
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "n": 2});
    for choice in XML.post(CHAT, &with(&body, format))["choices"].as_array().unwrap() {
        let content: Value = serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        assert!(content == json!({"a": 5}) && choice["message"]["reasoning_content"] == "one two three four five");
    }
    let raw = XML.post("/completion", &json!({"prompt": "a", "json_schema": {"enum": ["yes"]}}));
    assert_eq!(raw["content"].as_str().unwrap().trim(), "\"yes\"");
    let (status, text) = XML.send("/completion", &json!({"prompt": "a", "json_schema": {"uniqueItems": true}}));
    assert!(status == 400 && text.contains("uniqueItems"), "{text}");
    assert!(XML.get("/metrics").contains("vllm:inter_token_latency_seconds_bucket{le=\"+Inf\"}"));
}

#[test]
fn a_long_chain_of_references_is_followed_and_a_vast_schema_is_refused() {
    let chain = |links: usize| {
        let link = |at: usize| {
            (
                format!("d{at}"),
                if at == links { json!({"const": 1}) } else { json!({"$ref": format!("#/$defs/d{}", at + 1)}) },
            )
        };
        json!({"$ref": "#/$defs/d0", "$defs": (0..=links).map(link).collect::<Value>()})
    };
    let reply = XML.post("/completion", &json!({"prompt": "a", "json_schema": chain(5000)}));
    assert_eq!(reply["content"].as_str().unwrap().trim(), "1");
    let (status, text) = XML.send("/completion", &json!({"prompt": "a", "json_schema": chain(50_000)}));
    assert!(status == 400 && text.contains("too large"), "{text}");
}

#[test]
fn messages_and_responses_announce_each_block_before_its_deltas() {
    let input = script(&format!("<think>\nhm\n</think>\n\nYes\n\n{XML_CALL}"));
    let kinds = |events: &[Value]| {
        let mut kinds: Vec<_> =
            events.iter().map(|event| event["type"].as_str().unwrap().replace("response.", "")).collect();
        kinds.dedup();
        kinds.join(" ")
    };
    let tools = json!([{"type": "web_search"}, {"name": "book", "input_schema": schema(), "parameters": schema()}]);
    let body = json!({"messages": [{"role": "user", "content": input}], "input": input, "tools": tools});
    let block = "content_block_start content_block_delta content_block_stop ".repeat(3);
    assert_eq!(kinds(&XML.stream(MESSAGES, &body)), format!("message_start {block}message_delta message_stop"));
    let message = XML.post(MESSAGES, &body);
    assert!(
        message["stop_reason"] == "tool_use" && message["content"][2]["input"] == json!({"seats": 30}),
        "{message}"
    );

    let events = XML.stream(RESPONSES, &body);
    let text = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(
        kinds(&events),
        format!("created in_progress {} {} {call} completed", text("reasoning_text"), text("output_text"))
    );
    let output = &events.last().unwrap()["response"]["output"];
    for (number, event) in events.iter().enumerate() {
        let item = event["output_index"].as_u64().map(|index| &output[index as usize]["id"]);
        assert!(event["sequence_number"] == number && item.is_none_or(|id| event["item_id"] == *id), "{event}");
    }
    assert!(output[1]["content"][0]["text"] == "Yes" && output[2]["arguments"] == r#"{"seats": 30}"#, "{output}");
}

#[test]
fn each_dialect_words_its_errors_as_its_agents_expect() {
    let long = "1".repeat(70_000);
    let body = json!({"messages": [{"role": "user", "content": long}], "input": long});
    for (route, body, words) in [
        (MESSAGES, &body, r#"{"type":"error","error":{"type":"invalid_request_error","message":"prompt is too long"#),
        (RESPONSES, &body, r#""code":"context_length_exceeded""#),
        (RESPONSES, &json!({"input": "a", "previous_response_id": "resp_1"}), "previous_response_id"),
        (
            MESSAGES,
            &json!({"messages": [{"role": "user", "content": "a"}], "thread": {"previous_message_id": "msg_1"}}),
            r#""details":{"error_code":"thread_unsupported_request"}"#,
        ),
        (CHAT, &with(&saying(""), json!({"tool_choice": {"function": {"name": "fly"}}})), "not among the tools"),
    ] {
        let (status, text) = XML.send(route, body);
        assert!(status == 400 && text.contains(words), "{text}");
    }
}
