//! Serving, latency, memory and start-up. One client drives either server in a closed loop: all clients start together
//! and each sends two requests in turn, greedy, with distinct prompts and the end of text ignored.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::{Observed, Program, Workload, decisions};
use crate::probe::Machine;
use crate::record::Sample;
use crate::spec::{Axis, Cell, Device};

const PATIENCE: Duration = Duration::from_secs(600);
/// Each client's requests, by number.
const WARM_UP_REQUESTS: Range<u64> = 0..1;
const TIMED_REQUESTS: Range<u64> = 1..3;
const WARM_UP_TOKENS: usize = 4;
/// Enough for several rounds, so that drafting and verifying are both warm.
const DRAFTING_WARM_UP_TOKENS: usize = 32;

pub struct Served {
    pub observed: Observed,
    /// Over each cell's timed answers.
    pub drafts: Vec<(Cell, Drafts)>,
}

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

struct Client {
    agent: ureq::Agent,
    url: String,
}

/// The seconds to an answer's first token and then between its tokens, and how many it had.
struct Answer {
    waits: Vec<f64>,
    tokens: usize,
    drafts: Drafts,
}

impl Client {
    fn ask(&self, prompt: Vec<u32>, tokens: usize) -> Result<Answer> {
        let body = json!({
            "prompt": prompt,
            "n_predict": tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "cache_prompt": false,
        });
        let mut last = Instant::now();
        let mut waits = Vec::new();
        let response = self
            .agent
            .post(format!("{}/completion", self.url))
            .content_type("application/json")
            .send(body.to_string())?;
        for line in BufReader::new(response.into_body().into_reader()).lines() {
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
        }
        Err(anyhow!("an answer broke off"))
    }

    /// Starts the cell's clients together, and each sends its `requests` one after another.
    fn closed_loop(
        &self,
        workload: &Workload,
        round: u64,
        cell: Cell,
        requests: Range<u64>,
        tokens: usize,
    ) -> Result<Vec<Answer>> {
        let one_client = |client: u64| -> Result<Vec<Answer>> {
            // No two requests of a leg share a prompt.
            let prompt = |request: u64| workload.prompt(round << 32 | request << 16 | client, cell.context);
            requests.clone().map(|request| self.ask(prompt(request), tokens)).collect()
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..cell.concurrency as u64).map(|client| scope.spawn(move || one_client(client))).collect();
            let mut answers = Vec::new();
            for thread in threads {
                answers.extend(thread.join().map_err(|_| anyhow!("a client panicked"))??);
            }
            Ok(answers)
        })
    }
}

fn percentile(values: impl Iterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied()
}

pub fn leg(program: &Program, workload: &Workload) -> Result<Served> {
    // A start is timed with its kernels cached, so one that had to compile them is made again.
    let timed = workload.gates.iter().any(|gate| gate.axis == Axis::Start);
    if let Some(served) = attempt(program, workload, timed)? {
        return Ok(served);
    }
    attempt(program, workload, timed)?.context("the engine cannot keep its compiled kernels")
}

/// None if the kernels had to be cached, and were not.
fn attempt(program: &Program, workload: &Workload, must_be_cached: bool) -> Result<Option<Served>> {
    let gate = &workload.gates[0];
    let machine = Machine::open();
    let [slots, longest] = [&gate.concurrency, &gate.context].map(|sizes| sizes.iter().copied().max().unwrap_or(1));
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let values = [("slots", slots), ("pool", workload.pool(slots, longest)), ("port", port.into())];
    let agent = ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE)).build().new_agent();
    let client = &Client { agent, url: format!("http://127.0.0.1:{port}") };

    let started = Instant::now();
    let mut server = program.spawn(workload, &values.map(|(name, value)| (name, value.to_string())))?;
    while client.agent.get(format!("{}/health", client.url)).call().is_err() {
        ensure!(server.child.try_wait()?.is_none() && started.elapsed() < PATIENCE, server.failure());
        std::thread::sleep(Duration::from_millis(10));
    }
    client.ask(workload.prompt(0, longest), 1).with_context(|| server.failure())?;
    let start_seconds = started.elapsed().as_secs_f64();
    let output = server.output()?;
    let compiled = output.contains("compiling kernels");
    let decisions = decisions(&output);
    if must_be_cached && compiled {
        return Ok(None);
    }
    // Only Pronghorn reports decisions.
    let must_compile = workload.is_first_start() && workload.device == Device::Cuda && !decisions.is_empty();
    ensure!(compiled || !must_compile, "the engine compiled no kernels, so this was not a first start");

    let mut samples = vec![Vec::new(); workload.gates.len()];
    let mut drafts = Vec::new();
    let warm_up_tokens = if workload.is_drafting() { DRAFTING_WARM_UP_TOKENS } else { WARM_UP_TOKENS };
    for (round, cell) in (1u64..).zip(gate.cells()) {
        let closed_loop = |requests, tokens| {
            client.closed_loop(workload, round, cell, requests, tokens).with_context(|| server.failure())
        };
        closed_loop(WARM_UP_REQUESTS, warm_up_tokens)?;
        let begun = Instant::now();
        let answers = closed_loop(TIMED_REQUESTS, gate.generate)?;
        let seconds = begun.elapsed().as_secs_f64();
        let drafted = answers.iter().map(|answer| answer.drafts.drafted).sum();
        let accepted = answers.iter().map(|answer| answer.drafts.accepted).sum();
        drafts.push((cell, Drafts { drafted, accepted }));
        let table_bytes = decisions.get("table-bytes").and_then(|bytes| bytes.parse().ok()).unwrap_or(0.0);
        for (gate, samples) in workload.gates.iter().zip(&mut samples) {
            let cost = match gate.axis {
                Axis::Ttft => percentile(answers.iter().map(|answer| answer.waits[0]), 0.5),
                Axis::Gap => percentile(answers.iter().flat_map(|answer| answer.waits[1..].iter().copied()), 0.99),
                Axis::Start | Axis::FirstStart => Some(start_seconds),
                // Neither engine gives memory back while it runs, so what it holds after its load is its peak.
                Axis::DeviceMemory => machine.card_bytes_used().map(|bytes| bytes as f64 - table_bytes),
                Axis::HostMemory => server.peak_resident_bytes(),
                _ => Some(seconds),
            };
            let cost = cost.with_context(|| format!("{:?} cannot be measured here", gate.axis))?;
            samples.push(Sample {
                cell,
                tokens: answers.iter().map(|answer| answer.tokens).sum(),
                cost,
                least_cost: None,
            });
        }
    }
    Ok(Some(Served { observed: (decisions, samples), drafts }))
}
