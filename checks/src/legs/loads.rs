//! What the clients of a served gate send. They start together, and each sends its requests one after another.

use std::ops::Range;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::client::{Answer, Client};
use super::{Workload, mix};
use crate::scenario::Load;
use crate::spec::{Cell, Gate};

/// Each client's requests, by number. The timed ones follow.
const WARM_UP_REQUESTS: Range<u64> = 0..1;
const TIMED_REQUESTS: u64 = 2;
/// In all, against Pronghorn with drafting off. Those thresholds are close, and over two answers the coin of synthetic
/// acceptance would move a rate by 3%.
const LEAST_REQUESTS_AGAINST_PLAIN: u64 = 8;
const WARM_UP_TOKENS: usize = 4;
/// Enough for several rounds, so that drafting and verifying are both warm.
const DRAFTING_WARM_UP_TOKENS: usize = 32;

/// A topic is this many neighbouring ids, as `synth --topics` has it. These topics are ordinary tokens in every shape.
const TOPIC_TOKENS: u32 = 1024;
const TOPICS: Range<u64> = 1..140;
const TOPIC_BIAS: u32 = 100;

/// The agents share a cell's context. Each has 1 to 8 quarters of that more of its own, and each turn adds 700 tokens
/// for every 8,192.
const AGENT_SIZES: u64 = 8;
const AGENT_TURNS: u64 = 8;
const TURN_SHARE: (usize, usize) = (700, 8192);
/// So this many times the context holds any of them.
pub const AGENT_CONTEXTS: usize = 4;

/// An image is as many pixels wide as its cell's context, with sides of 16 to 9.
const ASPECT: (usize, usize) = (16, 9);
const TOKEN_PIXELS: usize = 32;
/// It is made of flat squares, so that its file is about the size of a screenshot's.
const SQUARE_PIXELS: usize = 12;

/// One cell under one load. No two requests of a leg share a prompt, but for the agents of one round.
#[derive(Clone, Copy, PartialEq)]
pub struct Round {
    pub load: Load,
    pub cell: Cell,
    pub generate: usize,
}

/// Requests that are ready to be sent, so that making them is not timed.
pub struct Requests(Vec<Vec<Request>>);

enum Request {
    Completion { prompt: Vec<u32>, tokens: usize, fields: Value },
    Image { data_url: String, least_tokens: u64 },
}

impl Round {
    /// None if the gate names a workload that there is not.
    pub fn of(gate: &Gate, cell: Cell) -> Option<Self> {
        Some(Self { load: gate.load()?, cell, generate: gate.generate })
    }

    pub fn warm_up(self, workload: &Workload) -> Result<Requests> {
        let generate = if workload.is_drafting() { DRAFTING_WARM_UP_TOKENS } else { WARM_UP_TOKENS };
        let load = if self.load == Load::Agents { Load::Plain } else { self.load };
        Self { load, generate, ..self }.requests(workload, WARM_UP_REQUESTS)
    }

    pub fn timed(self, workload: &Workload) -> Result<Requests> {
        let each = if self.load == Load::Agents {
            AGENT_TURNS
        } else if workload.gates[0].is_against_plain() {
            TIMED_REQUESTS.max(LEAST_REQUESTS_AGAINST_PLAIN / self.cell.concurrency as u64)
        } else {
            TIMED_REQUESTS
        };
        self.requests(workload, WARM_UP_REQUESTS.end..WARM_UP_REQUESTS.end + each)
    }

    fn requests(self, workload: &Workload, numbers: Range<u64>) -> Result<Requests> {
        let of_client = |client| numbers.clone().map(|number| self.request(workload, client, number)).collect();
        (0..self.cell.concurrency as u64).map(of_client).collect::<Result<_>>().map(Requests)
    }

    fn request(self, workload: &Workload, client: u64, number: u64) -> Result<Request> {
        let Cell { context, concurrency } = self.cell;
        let round = mix(context as u64) ^ mix(!(concurrency as u64)) ^ self.load as u64;
        let seed = |client: u64, number: u64| mix(round) ^ number << 16 ^ client;
        let mut fields = json!({"cache_prompt": workload.gates[0].caches_prompts()});
        let mut prompt = workload.prompt(seed(client, number), context);
        match self.load {
            Load::Plain => {}
            Load::Topics => {
                let choice = mix(workload.nonce ^ seed(client, number)) % (TOPICS.end - TOPICS.start);
                let first = (TOPICS.start + choice) as u32 * TOPIC_TOKENS;
                prompt.iter_mut().for_each(|token| *token = first + *token % TOPIC_TOKENS);
                let bias: Vec<_> = (first..first + TOPIC_TOKENS).map(|token| [token, TOPIC_BIAS]).collect();
                fields =
                    json!({"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "seed": first, "logit_bias": bias});
            }
            // An answer is not sent back as it was generated, since templates drop its thinking.
            Load::Agents => {
                let own = context / 4 * (1 + client % AGENT_SIZES) as usize;
                let added = number as usize * (context * TURN_SHARE.0).div_ceil(TURN_SHARE.1);
                prompt = workload.prompt(seed(0, 0), context);
                prompt.extend(workload.prompt(seed(client, 1), own + added));
            }
            Load::Images => {
                let (width, height) = (context, context * ASPECT.1 / ASPECT.0);
                let png = picture(width, height, workload.nonce ^ seed(client, number))?;
                let data_url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png));
                let least_tokens = (width / TOKEN_PIXELS * (height / TOKEN_PIXELS)) as u64;
                return Ok(Request::Image { data_url, least_tokens });
            }
        }
        Ok(Request::Completion { prompt, tokens: self.generate, fields })
    }
}

fn picture(width: usize, height: usize, seed: u64) -> Result<Vec<u8>> {
    let colour = |pixel: usize| {
        let square = pixel / width / SQUARE_PIXELS * width + pixel % width / SQUARE_PIXELS;
        mix(mix(seed) ^ square as u64).to_le_bytes().into_iter().take(3)
    };
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width.try_into()?, height.try_into()?);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&(0..width * height).flat_map(colour).collect::<Vec<_>>())?;
    writer.finish()?;
    Ok(file)
}

impl Requests {
    pub fn send(&self, client: &Client) -> Result<Vec<Answer>> {
        let send = |request: &Request| match request {
            Request::Completion { prompt, tokens, fields } => client.complete(prompt, *tokens, fields),
            Request::Image { data_url, least_tokens } => client.look_at(data_url, *least_tokens),
        };
        std::thread::scope(|scope| {
            let in_turn = |requests: &[Request]| requests.iter().map(send).collect::<Result<Vec<_>>>();
            let threads: Vec<_> = self.0.iter().map(|requests| scope.spawn(move || in_turn(requests))).collect();
            let mut answers = Vec::new();
            for thread in threads {
                answers.extend(thread.join().map_err(|_| anyhow!("a client panicked"))??);
            }
            Ok(answers)
        })
    }
}
