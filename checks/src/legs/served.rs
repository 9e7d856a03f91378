//! Serving, latency, memory and start-up. One client drives either server in a closed loop: all clients start together
//! and each sends two requests in turn, greedy, with distinct prompts and the end of text ignored.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::{Observed, Program, Workload, decisions};
use crate::probe::Machine;
use crate::record::Sample;
use crate::spec::{Axis, Device};

const PATIENCE: Duration = Duration::from_secs(600);

struct Client {
    agent: ureq::Agent,
    url: String,
}

/// The seconds to an answer's first token and then between its tokens, and how many it had.
struct Answer {
    waits: Vec<f64>,
    tokens: usize,
}

impl Client {
    fn ask(&self, prompt: Vec<u32>, tokens: usize) -> Result<Answer> {
        let body = json!({"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": true, "stream": true, "cache_prompt": false});
        let (mut last, mut waits) = (Instant::now(), Vec::new());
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
                return Ok(Answer {
                    waits,
                    tokens: event["tokens_predicted"].as_u64().context("an answer has no count")? as usize,
                });
            }
            waits.push(std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64());
        }
        Err(anyhow!("an answer broke off"))
    }
}

fn percentile(values: impl Iterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied()
}

pub fn leg(program: &Program, workload: &Workload) -> Result<Observed> {
    // A start is timed with its kernels cached, so one that had to compile them is made again.
    let timed = workload.gates.iter().any(|gate| gate.axis == Axis::Start);
    let compiled = || anyhow!("the engine cannot keep its compiled kernels");
    attempt(program, workload, timed)?.map_or_else(|| attempt(program, workload, timed)?.ok_or_else(compiled), Ok)
}

fn attempt(program: &Program, workload: &Workload, must_be_cached: bool) -> Result<Option<Observed>> {
    let (gate, machine) = (&workload.gates[0], Machine::open());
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
    let (compiled, decisions) = (output.contains("compiling kernels"), decisions(&output));
    if must_be_cached && compiled {
        return Ok(None);
    }
    // Only Pronghorn reports decisions.
    let must_compile = workload.is_first_start() && workload.device == Device::Cuda && !decisions.is_empty();
    ensure!(compiled || !must_compile, "the engine compiled no kernels, so this was not a first start");

    let mut samples = vec![Vec::new(); workload.gates.len()];
    for (round, cell) in (1u64..).zip(gate.cells()) {
        let crowd = |turns: std::ops::Range<u64>, tokens| -> Result<Vec<Answer>> {
            let talk = |who: u64| {
                turns
                    .clone()
                    .map(|turn| client.ask(workload.prompt(round << 32 | turn << 16 | who, cell.context), tokens))
                    .collect::<Vec<_>>()
            };
            std::thread::scope(|scope| {
                let clients: Vec<_> = (0..cell.concurrency as u64).map(|who| scope.spawn(move || talk(who))).collect();
                clients
                    .into_iter()
                    .flat_map(|client| client.join().unwrap_or_else(|_| vec![Err(anyhow!("a client panicked"))]))
                    .collect()
            })
        };
        crowd(0..1, 4).with_context(|| server.failure())?;
        let begun = Instant::now();
        let answers = crowd(1..3, gate.generate).with_context(|| server.failure())?;
        let seconds = begun.elapsed().as_secs_f64();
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
    Ok(Some((decisions, samples)))
}
