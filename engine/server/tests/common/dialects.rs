//! One question put in all three dialects, streamed and not.

use serde_json::{Value, json};

use super::{Client, with};

pub const CHAT: &str = "/v1/chat/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";

/// A request that every dialect reads alike. `tools` are pairs of a name and a schema.
pub fn request(text: &str, tools: &[(&str, Value)]) -> Value {
    let tool = |(name, schema): &(&str, Value)| json!({"name": name, "parameters": schema, "input_schema": schema, "function": {"name": name, "parameters": schema}});
    let tools: Value = tools.iter().map(tool).collect();
    json!({"messages": [{"role": "user", "content": text}], "input": text, "tools": tools, "max_tokens": 200})
}

#[derive(Default)]
struct Said {
    thinking: String,
    content: String,
    calls: Vec<(Value, String)>,
}

impl Said {
    fn add(&mut self, thinking: &Value, content: &Value) {
        self.thinking += thinking.as_str().unwrap_or_default();
        self.content += content.as_str().unwrap_or_default();
    }

    /// A name starts a call.
    fn add_call(&mut self, name: &Value, arguments: &Value) {
        self.calls.extend(name.is_string().then(|| (name.clone(), String::new())));
        if let Some(text) = arguments.as_str() {
            self.calls.last_mut().unwrap().1 += text;
        }
    }

    fn read(&mut self, route: &str, reply: &Value) {
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let (choice, delta, none) = (&reply["choices"][0], &reply["delta"], &Value::Null);
        match (route, reply["type"].as_str().unwrap_or_default()) {
            (CHAT, _) => {
                let message = choice.get("message").unwrap_or(&choice["delta"]);
                self.add(&message["reasoning_content"], &message["content"]);
                for call in items(&message["tool_calls"]) {
                    self.add_call(&call["function"]["name"], &call["function"]["arguments"]);
                }
            }
            (MESSAGES, "message") => items(&reply["content"]).iter().for_each(|block| {
                self.add(&block["thinking"], &block["text"]);
                self.add_call(&block["name"], &block.get("input").map(Value::to_string).into());
            }),
            (MESSAGES, _) => {
                self.add(&delta["thinking"], &delta["text"]);
                self.add_call(&reply["content_block"]["name"], &delta["partial_json"]);
            }
            (_, "response.reasoning_text.delta") => self.add(delta, none),
            (_, "response.output_text.delta") => self.add(none, delta),
            (_, "response.output_item.added" | "response.function_call_arguments.delta") => {
                self.add_call(&reply["item"]["name"], delta)
            }
            _ => items(&reply["output"]).iter().for_each(|item| {
                let text = &item["content"][0]["text"];
                if item["type"] == "reasoning" {
                    self.add(text, none)
                } else {
                    self.add(none, text)
                }
                self.add_call(&item["name"], &item["arguments"]);
            }),
        }
    }
}

impl Client {
    /// The thinking, the content, and each call's name and arguments. The stream must join to the same.
    pub fn said(&self, route: &str, body: &Value) -> Value {
        let join = |replies: Vec<Value>| {
            let mut said = Said::default();
            replies.iter().for_each(|reply| said.read(route, reply));
            let call = |(name, text): &(Value, String)| json!([name, serde_json::from_str::<Value>(text).unwrap()]);
            json!([said.thinking, said.content, said.calls.iter().map(call).collect::<Value>()])
        };
        let whole = join(vec![self.post(route, body)]);
        assert_eq!(join(self.stream(route, body)), whole, "{route}");
        whole
    }

    /// `input` is the same history as Responses' items, and `blocks` as Anthropic's messages.
    pub fn said_to_history(&self, body: &Value, [messages, blocks, input]: [Value; 3]) -> Value {
        let chat = self.said(CHAT, &with(body, json!({"messages": messages})));
        assert_eq!(self.said(MESSAGES, &with(body, json!({"messages": blocks}))), chat);
        assert_eq!(self.said(RESPONSES, &with(body, json!({"input": input}))), chat);
        chat
    }

    /// What all three dialects say.
    pub fn said_by_all(&self, body: &Value) -> Value {
        self.said_to_history(body, ["messages", "messages", "input"].map(|field| body[field].clone()))
    }
}
