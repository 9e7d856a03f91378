//! A server with Qwen's vocabulary and templates, whose pretend model says what the prompt tells it to.

#![allow(dead_code)] // Each test program uses a part.

pub mod dialects;
#[path = "../../../chat/tests/common/mod.rs"]
mod qwen;

use pronghorn_chat::Tokenizer;
use pronghorn_model::{Backend, BackendError, Batch, Draw, KernelTime, Limits, PAGE_TOKENS, Snapshot, draw};
use pronghorn_runtime::{Sampler, Settings};
use pronghorn_server::{HttpSettings, Offer, Server};
use serde_json::Value;

const LIMITS: Limits = Limits { slots: 4, pages: 1024, batch_tokens: 1 << 16, batch_outputs: 4, context: 1 << 16 };
/// What the model writes once a guide has pushed it off its script: the first that is allowed.
const FALLBACKS: [&str; 8] = ["<|im_end|>", "</tool_call>", "}", "\"", "</", "parameter", ">", "7"];

/// A message that makes the model write `text`, from the start of its turn.
pub fn script(text: &str) -> String {
    format!("say:{};", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

struct Actor {
    tokenizer: Tokenizer,
    limits: Limits,
    cells: Vec<u32>,
}

impl Actor {
    fn scores(&self, tokens: impl Iterator<Item = u32>) -> Vec<f32> {
        let bytes: Vec<u8> = tokens.flat_map(|token| self.tokenizer.spelling(token)).copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        let digits = text.rsplit_once("say:").map_or("", |split| split.1.split(';').next().unwrap());
        let script = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
        let script = String::from_utf8(script.collect()).unwrap() + "<|im_end|>";
        let written = text.rsplit("<|im_start|>assistant\n").next().unwrap();
        let tag = "\n</parameter>\n";
        let rest_of_tag = (0..tag.len()).rev().find(|&at| written.ends_with(&tag[..at])).map(|at| &tag[at..at + 1]);
        let wishes = script.strip_prefix(written).into_iter().chain([FALLBACKS[0]]).chain(rest_of_tag).chain(FALLBACKS);
        let mut logits = vec![0.0f32; self.tokenizer.vocabulary()];
        for (rank, wish) in wishes.enumerate() {
            let logit = &mut logits[self.tokenizer.encode(wish, true)[0] as usize];
            *logit = logit.max(1000.0 - 50.0 * rank as f32);
        }
        logits
    }
}

impl Backend for Actor {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<Vec<Draw>, BackendError> {
        batch.check(&self.limits, self.tokenizer.vocabulary())?;
        let cell = |pages: &[u32], at: usize| pages[at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
        for sequence in &batch.sequences {
            (sequence.position..)
                .zip(sequence.tokens)
                .for_each(|(at, &token)| self.cells[cell(sequence.pages, at)] = token);
        }
        let draws = batch.outputs.iter().map(|output| {
            let sequence = &batch.sequences[output.sequence];
            draw(
                &self.scores((0..=sequence.position + output.offset).map(|at| self.cells[cell(sequence.pages, at)])),
                output,
            )
        });
        Ok(draws.collect())
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), BackendError> {
        self.cells
            .copy_within(from as usize * PAGE_TOKENS..(from as usize + 1) * PAGE_TOKENS, to as usize * PAGE_TOKENS);
        Ok(())
    }

    fn logits(&mut self, _: usize) -> Result<Vec<f32>, BackendError> {
        unreachable!("the server reads no logits")
    }

    fn snapshot(&mut self, _: usize) -> Result<Snapshot, BackendError> {
        unreachable!("the model is not recurrent")
    }

    fn restore(&mut self, _: usize, _: &Snapshot) -> Result<(), BackendError> {
        unreachable!("the model is not recurrent")
    }

    fn snapshot_bytes(&self) -> usize {
        0
    }

    fn start_profile(&mut self) {}

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        Vec::new()
    }
}

pub struct Client {
    url: String,
    agent: ureq::Agent,
}

impl Client {
    /// `template` is one of llama.cpp's by name, or Jinja. The server lasts as long as the process.
    pub fn of_server(template: &str) -> Self {
        Self::with_context(template, LIMITS.context)
    }

    pub fn with_context(template: &str, context: usize) -> Self {
        let limits = Limits { context, pages: context / PAGE_TOKENS, ..LIMITS };
        let mut http = HttpSettings::default();
        (http.port, http.metrics) = (0, true);
        let server = Server::bind(http).unwrap();
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let client = Self { url: format!("http://{}", server.address()), agent };
        let mut offer = Offer::new("actor".into(), context, qwen::qwen(), Sampler::default());
        offer.chat = Some(if template.contains('{') {
            pronghorn_chat::Chat::new(template).unwrap()
        } else {
            qwen::template(template)
        });
        offer.sampler.sampling.temperature = 0.0;
        let mut actor = Actor { tokenizer: qwen::qwen(), limits, cells: vec![0; context] };
        let settings = Settings::new(actor.tokenizer.vocabulary(), false, 0);
        std::thread::spawn(move || server.serve(offer, &mut actor, settings));
        while !client.get("/health").contains("ok") {
            std::thread::yield_now();
        }
        client
    }

    pub fn get(&self, path: &str) -> String {
        self.agent.get(format!("{}{path}", self.url)).call().unwrap().body_mut().read_to_string().unwrap()
    }

    pub fn send(&self, path: &str, body: &Value) -> (u16, String) {
        self.send_text(path, body.to_string())
    }

    pub fn send_text(&self, path: &str, body: String) -> (u16, String) {
        let mut response = self.agent.post(format!("{}{path}", self.url)).send(body).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.send(path, body);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.send(path, &with(body, serde_json::json!({"stream": true})));
        assert_eq!(status, 200, "{text}");
        text.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }
}

pub fn with(body: &Value, more: Value) -> Value {
    Value::Object([body, &more].into_iter().flat_map(|object| object.as_object().unwrap().clone()).collect())
}
