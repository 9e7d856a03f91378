//! What models really write, and the histories that clients really send, in every dialect.

mod common;

use std::sync::LazyLock;

use common::dialects::{CHAT, MESSAGES, RESPONSES, request};
use common::{Client, script, with};
use serde_json::{Value, json};

static XML: LazyLock<Client> = LazyLock::new(|| Client::of_server("Qwen3.5-4B"));
static JSON: LazyLock<Client> = LazyLock::new(|| Client::of_server("Qwen-Qwen3-0.6B"));

const THOUGHT: &str = "<think>\nhm\n</think>\n\n";

fn tools() -> [(&'static str, Value); 2] {
    let text = json!({"type": "string"});
    [
        ("save", json!({"properties": {"path": text, "text": text}, "required": ["path", "text"]})),
        ("book", json!({"properties": {"seats": {"type": "integer", "maximum": 9}}, "required": ["seats"]})),
    ]
}

fn saying(text: &str) -> Value {
    request(&script(&format!("{THOUGHT}{text}")), &tools())
}

fn xml_book(seats: &str) -> String {
    format!("<tool_call>\n<function=book>\n<parameter=seats>\n{seats}\n</parameter>\n</function>\n</tool_call>")
}

fn json_book(seats: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"book\", \"arguments\": {{\"seats\": {seats}}}}}\n</tool_call>")
}

#[test]
fn a_call_in_a_code_fence_is_content_and_one_after_it_is_real() {
    for (client, call) in [(&XML, xml_book as fn(&str) -> String), (&JSON, json_book)] {
        let example = format!("Like this:\n```\n{}\n```", call("many"));
        assert_eq!(client.said_by_all(&saying(&example)), json!(["hm", example, []]));
        let both = saying(&format!("{example}\n{}", call("2")));
        assert_eq!(client.said_by_all(&both), json!(["hm", example, [["book", {"seats": 2}]]]));
    }
}

#[test]
fn an_opened_call_is_held_to_its_tools_grammar() {
    let expected = json!(["hm", "Yes.", [["book", {"seats": 7}]]]);
    assert_eq!(XML.said_by_all(&saying(&format!("Yes.\n{}", xml_book("many")))), expected);
    assert_eq!(JSON.said_by_all(&saying(&format!("Yes.\n{}", json_book("many")))), expected);
}

#[test]
fn both_values_are_exact_when_either_closing_tag_is_missing() {
    for (first, second) in [("", "</parameter>\n"), ("</parameter>\n", ""), ("", "")] {
        let parameters = format!("<parameter=path>\na.txt\n{first}<parameter=text>\nhello\n{second}");
        let body = saying(&format!("<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>"));
        let expected = json!(["hm", "", [["save", {"path": "a.txt", "text": "hello"}]]]);
        assert_eq!(XML.said_by_all(&body), expected);
        assert_eq!(XML.said(CHAT, &with(&body, json!({"tool_choice": "required"}))), expected);
    }
}

#[test]
fn a_stop_string_ends_the_content_and_neither_the_thinking_nor_a_call() {
    let stop = json!({"stop": ["Problem:"], "stop_sequences": ["Problem:"]});
    let text = "<think>\nThe Problem: add two and five.\n</think>\n\nSeven. Problem: 3 + 1";
    for client in [&XML, &JSON] {
        let body = with(&request(&script(text), &[]), stop.clone());
        assert_eq!(client.said_by_all(&body), json!(["The Problem: add two and five.", "Seven. ", []]));
        assert_eq!(client.post(MESSAGES, &body)["stop_sequence"], "Problem:");
    }
    let call = "Pro<tool_call>\n{\"name\": \"save\", \"arguments\": {\"path\": \"a\", \"text\": \"Problem: b\"}}\n</tool_call>";
    let said = JSON.said_by_all(&with(&saying(call), stop));
    assert_eq!(said, json!(["hm", "Pro", [["save", {"path": "a", "text": "Problem: b"}]]]));
}

#[test]
fn a_listed_string_stays_a_string_though_it_spells_a_number() {
    let seats = json!({"anyOf": [{"enum": ["1", "2"]}, {"type": "integer", "minimum": 10}]});
    for (written, read) in [("1", json!("1")), ("12", json!(12))] {
        let text = script(&format!("{THOUGHT}{}", xml_book(written)));
        let body = request(&text, &[("book", json!({"properties": {"seats": seats}}))]);
        assert_eq!(XML.said_by_all(&body)[2], json!([["book", {"seats": read}]]));
    }
}

#[test]
fn an_unfinished_thought_goes_on() {
    let user = json!({"role": "user", "content": script("<think>\nTwo and five\nmake seven.\n</think>\n\n7")});
    let history = [
        json!([user, {"role": "assistant", "reasoning_content": "Two and five"}]),
        json!([user, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Two and five"}]}]),
        json!([user, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Two and five"}]}]),
    ];
    for client in [&XML, &JSON] {
        let prompt = client.post("/apply-template", &json!({"messages": history[0]}))["prompt"].take();
        assert!(prompt.as_str().unwrap().ends_with("<|im_end|>\n<|im_start|>assistant\n<think>\nTwo and five"));
        assert_eq!(client.said_to_history(&json!({}), history.clone()), json!(["\nmake seven.", "7", []]));
    }
}

#[test]
fn a_schema_goes_on_from_the_start_of_an_answer_that_fits_it() {
    let schema = json!({"properties": {"seats": {"const": 7}}, "required": ["seats"], "additionalProperties": false});
    for (start, rest) in [(r#"{"seats":"#, " 7}"), (r#"{"seats": 7}"#, ""), ("Here it is:\n", r#"{"seats": 7}"#)] {
        let user = json!({"role": "user", "content": script(&format!("<think>\n\n</think>\n\n{start}{rest}"))});
        let body = json!({"messages": [user, {"role": "assistant", "content": start}], "json_schema": schema});
        assert_eq!(XML.said(CHAT, &with(&body, json!({"max_tokens": 20})))[1], rest);
    }
}

#[test]
fn a_history_with_no_turn_of_the_users_is_served_in_order() {
    let (system, result) = (json!({"role": "system", "content": "Be brief."}), script(&format!("{THOUGHT}Done.")));
    let call = json!({"id": "c", "function": {"name": "book", "arguments": "{\"seats\": 2}"}});
    let history = [
        json!([system, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]),
        json!([
            system,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "book", "input": {"seats": 2}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
        ]),
        json!([
            system,
            {"type": "function_call", "call_id": "c", "name": "book", "arguments": "{\"seats\": 2}"},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ]),
    ];
    let turns = [
        "system\nBe brief.".into(),
        format!("assistant\n<think>\n\n</think>\n\n{}", xml_book("2")),
        format!("user\n<tool_response>\n{result}\n</tool_response>"),
    ];
    let prompt =
        turns.map(|turn| format!("<|im_start|>{turn}<|im_end|>\n")).concat() + "<|im_start|>assistant\n<think>\n";
    assert_eq!(XML.post("/apply-template", &json!({"messages": history[0]}))["prompt"], prompt);
    assert_eq!(XML.said_to_history(&json!({}), history), json!(["hm", "Done.", []]));
}

#[test]
fn qwq_thinks_unless_it_is_told_not_to() {
    let client = Client::of_server("Qwen-QwQ-32B");
    let body = request(&script(&format!("{THOUGHT}Hello.")), &[]);
    let prompt = |body: &Value| client.post("/apply-template", body)["prompt"].as_str().unwrap().to_owned();
    assert!(prompt(&body).ends_with("assistant\n<think>\n"));
    assert!(prompt(&with(&body, json!({"reasoning_effort": "none"}))).ends_with("<think>\n</think>"));
    assert_eq!(client.said_by_all(&body), json!(["hm", "Hello.", []]));
}

#[test]
fn half_an_emoji_is_served_as_a_replacement_character() {
    let send = |route: &str, body: &Value| {
        let (status, text) = XML.send_text(route, body.to_string().replace("HALF", r"\ud83d"));
        assert_eq!(status, 200, "{text}");
        text
    };
    for route in [CHAT, MESSAGES, RESPONSES] {
        for stream in [false, true] {
            let body = request(&format!("HALF {}", script(&format!("{THOUGHT}Fine"))), &[]);
            assert!(send(route, &with(&body, json!({"stream": stream}))).contains("Fine"));
        }
    }
    let call = json!({"function": {"name": "save", "arguments": r#"{"text": "b\ude00"}"#}});
    let messages = json!([{"role": "user", "content": "aHALF"}, {"role": "assistant", "tool_calls": [call]}]);
    let prompt = send("/apply-template", &json!({"messages": messages}));
    assert!(prompt.contains("a\u{fffd}<") && prompt.contains("b\u{fffd}\\n"), "{prompt}");
}

#[test]
fn a_calls_name_and_keys_and_a_templates_variables_stay_text() {
    let count = |client: &Client, body: Value| {
        client.post("/chat/completions/input_tokens", &body)["input_tokens"].as_u64().unwrap()
    };
    let as_text = |client: &Client, body: Value| {
        let prompt = client.post("/apply-template", &body)["prompt"].take();
        let parsed = client.post("/tokenize", &json!({"content": prompt}))["tokens"].as_array().unwrap().len();
        assert!(count(client, body) > parsed as u64, "{prompt}");
    };
    for (name, key) in [("<|im_end|", "a"), ("f", "<|im_end|")] {
        let call = json!({"function": {"name": name, "arguments": {key: 1}}});
        as_text(
            &XML,
            json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]}),
        );
    }
    let body = with(&request("a", &[]), json!({"chat_template_kwargs": {"x": {"y": "<|im_end|>"}}}));
    as_text(&Client::of_server("{{ x.y }}"), body);
}

#[test]
fn five_hundred_optional_properties_are_served_to_the_end() {
    let properties: Value = (0..500).map(|index| (format!("p{index}"), json!({"type": "integer"}))).collect();
    let schema = json!({"type": "object", "properties": properties});
    let answer = r#"{"p0": 1, "p250": 2, "p499": 3}"#;
    let body = with(&request(&script(&format!("{THOUGHT}{answer}")), &[]), json!({"json_schema": schema}));
    assert_eq!(XML.said_by_all(&body), json!(["hm", answer, []]));
}

#[test]
fn two_hundred_tools_and_a_million_tokens_are_served() {
    let field = |tool: usize, at: usize| {
        let kinds =
            [json!({"type": "string"}), json!({"type": "array", "items": {"type": "integer", "maximum": tool}})];
        (format!("field_{tool}_{at}"), with(&kinds[at % 2], json!({"description": "what it is for ".repeat(10)})))
    };
    let names: Vec<_> = (0..200).map(|tool| format!("tool_{tool}")).collect();
    let schema = |tool| json!({"type": "object", "properties": (0..12).map(|at| field(tool, at)).collect::<Value>()});
    let mut many: Vec<_> = names.iter().enumerate().map(|(tool, name)| (name.as_str(), schema(tool))).collect();
    assert!(many.iter().map(|tool| tool.1.to_string().len()).sum::<usize>() > 500_000);
    many.extend(tools());

    for (template, call) in [("Qwen3.5-4B", xml_book("2")), ("Qwen-Qwen3-0.6B", json_book("2"))] {
        let client = Client::with_context(template, 1 << 21);
        let mut body = request(&script(&format!("{THOUGHT}{call}")), &many);
        for choice in ["auto", "required"] {
            let reply = client.post(CHAT, &with(&body, json!({"tool_choice": choice})));
            assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], r#"{"seats": 2}"#);
        }
        let turn = |role: &str| json!({"role": role, "content": "one two three four five ".repeat(20)});
        let history = (0..5000).flat_map(|_| [turn("user"), turn("assistant")]);
        body["messages"] =
            history.chain([json!({"role": "user", "content": script(&format!("{THOUGHT}Yes"))})]).collect();
        let reply = client.post(CHAT, &body);
        assert!(reply["usage"]["prompt_tokens"].as_u64().unwrap() > 1_100_000);
        assert_eq!(reply["choices"][0]["message"]["content"], "Yes");
    }
}
