//! The one HTTP client that drives either server.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

pub const PATIENCE: Duration = Duration::from_secs(600);

/// Tokens, by the server's `timings`.
#[derive(Clone, Copy, Default)]
pub struct Drafts {
    pub drafted: u64,
    pub accepted: u64,
}

impl fmt::Display for Drafts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.accepted, self.drafted)
    }
}

/// The seconds to an answer's first token and then between its tokens, and how many it had.
pub struct Answer {
    pub waits: Vec<f64>,
    pub tokens: usize,
    pub drafts: Drafts,
}

pub struct Client {
    agent: ureq::Agent,
    url: String,
    deadline: Option<Instant>,
}

impl Client {
    pub fn new(port: u16) -> Self {
        let agent = ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE)).build().new_agent();
        Self { agent, url: format!("http://127.0.0.1:{port}"), deadline: None }
    }

    /// A client that leaves its answers unfinished once the `deadline` has passed.
    pub fn until(&self, deadline: Option<Instant>) -> Self {
        Self { agent: self.agent.clone(), url: self.url.clone(), deadline }
    }

    pub fn get(&self, route: &str) -> Result<String> {
        Ok(self.agent.get(format!("{}{route}", self.url)).call()?.body_mut().read_to_string()?)
    }

    fn post(&self, route: &str, body: &str) -> Result<impl BufRead + use<>> {
        let response = self.agent.post(format!("{}{route}", self.url)).content_type("application/json").send(body)?;
        Ok(BufReader::new(response.into_body().into_reader()))
    }

    /// Greedy and with no prompt cached, unless `fields` say otherwise. The end of text is ignored.
    pub fn complete(&self, prompt: &[u32], tokens: usize, fields: &Value) -> Result<Answer> {
        let mut body = json!({
            "prompt": prompt,
            "n_predict": tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "cache_prompt": false,
        });
        for (name, value) in fields.as_object().into_iter().flatten() {
            body[name] = value.clone();
        }
        let body = body.to_string();
        let mut last = Instant::now();
        let mut waits = Vec::new();
        for line in self.post("/completion", &body)?.lines() {
            let Some(event) = line?.strip_prefix("data: ").map(serde_json::from_str::<Value>).transpose()? else {
                continue;
            };
            if event["stop"] == true {
                ensure!(!waits.is_empty(), "an answer had no tokens");
                // A server leaves these out if it drafted nothing.
                let count = |name: &str| event["timings"][name].as_u64().unwrap_or(0);
                return Ok(Answer {
                    drafts: Drafts { drafted: count("draft_n"), accepted: count("draft_n_accepted") },
                    waits,
                    tokens: event["tokens_predicted"].as_u64().context("an answer has no count")? as usize,
                });
            }
            let now = Instant::now();
            waits.push((now - last).as_secs_f64());
            last = now;
            if self.deadline.is_some_and(|deadline| now > deadline) {
                return Ok(Answer { tokens: waits.len(), waits, drafts: Drafts::default() });
            }
        }
        Err(anyhow!("an answer broke off"))
    }

    /// Asks for one token about an image, which must take at least `least_tokens` of the prompt.
    pub fn look_at(&self, data_url: &str, least_tokens: u64) -> Result<Answer> {
        let content =
            json!([{"type": "image_url", "image_url": {"url": data_url}}, {"type": "text", "text": "What is this?"}]);
        let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0});
        let body = body.to_string();
        let started = Instant::now();
        let reply: Value = serde_json::from_reader(self.post("/v1/chat/completions", &body)?)?;
        let waits = vec![started.elapsed().as_secs_f64()];
        let read = reply["usage"]["prompt_tokens"].as_u64().unwrap_or(0);
        ensure!(read >= least_tokens, "a prompt had {read} tokens, but its image alone should have {least_tokens}");
        Ok(Answer { waits, tokens: 1, drafts: Drafts::default() })
    }
}
