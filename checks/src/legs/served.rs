//! Serving, latency, memory and start-up: one start of a server, and the rounds of all its gates.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::client::{Answer, Client, Drafts, PATIENCE};
use super::loads::{AGENT_CONTEXTS, Round};
use super::{Observed, Process, Program, Workload, decisions};
use crate::probe::Machine;
use crate::record::Sample;
use crate::scenario::{Load, Note};
use crate::spec::{Axis, Cell, Device, Gate};

/// In `/metrics`.
const EXPERT_COUNTERS: [&str; 3] = [
    "pronghorn:expert_cache_hits_total",
    "pronghorn:expert_cache_misses_total",
    "pronghorn:expert_fetched_bytes_total",
];
/// The most that either engine gives one image by default.
const IMAGE_TOKENS: usize = 4096;

/// The slots and the context of each. On a small card less room would leave more to the experts, so it must not depend on
/// which gates are run together.
const SMALL_CARD_ROOM: (usize, usize) = (4, 8192);

pub struct Served {
    pub observed: Observed,
    /// Over each cell's timed answers.
    pub drafts: Vec<(Cell, Drafts)>,
    /// The time of each round that is judged by its time alone.
    pub times: Vec<(Round, Duration)>,
}

/// One that has given its first token.
pub struct Server {
    process: Process,
    client: Client,
    start_seconds: f64,
}

impl Server {
    pub fn start(program: &Program, workload: &Workload) -> Result<Self> {
        let (least_slots, least_context) =
            if workload.gates[0].card_gib().is_some() { SMALL_CARD_ROOM } else { (1, 1) };
        let slots = workload.sizes(|gate| &gate.concurrency).into_iter().fold(least_slots, usize::max);
        let longest = workload.sizes(|gate| &gate.context).into_iter().fold(least_context, usize::max);
        let pool = match workload.gates[0].load() {
            Some(Load::Agents) => slots * AGENT_CONTEXTS * longest,
            Some(Load::Images) => workload.pool(slots, IMAGE_TOKENS),
            _ => workload.pool(slots, longest),
        };
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let values = [("slots", slots), ("pool", pool), ("port", port.into())];
        let client = Client::new(port);

        let started = Instant::now();
        let mut process = program.spawn(workload, &values.map(|(name, value)| (name, value.to_string())))?;
        while client.get("/health").is_err() {
            ensure!(process.child.try_wait()?.is_none() && started.elapsed() < PATIENCE, process.failure());
            std::thread::sleep(Duration::from_millis(10));
        }
        client.complete(&workload.prompt(0, longest), 1, &Value::Null).with_context(|| process.failure())?;
        Ok(Self { process, client, start_seconds: started.elapsed().as_secs_f64() })
    }

    /// The hits, the misses and the bytes fetched. None unless the server has our cache of experts.
    fn expert_counts(&self) -> Option<[f64; 3]> {
        let metrics = self.client.get("/metrics").ok()?;
        let value = |name: &str| metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        let [hits, misses, bytes] = EXPERT_COUNTERS.map(value);
        Some([hits?, misses?, bytes?])
    }

    fn run(&self, round: Round, workload: &Workload, time_limit: Option<Duration>) -> Result<Outcome> {
        let failure = || self.process.failure();
        round.warm_up(workload)?.send(&self.client).with_context(failure)?;
        let requests = round.timed(workload)?;
        let before = self.expert_counts();
        let begun = Instant::now();
        let client = self.client.until(time_limit.map(|limit| begun + limit));
        let answers = requests.send(&client).with_context(failure)?;
        Ok(Outcome {
            seconds: begun.elapsed().as_secs_f64(),
            answers,
            experts: before.zip(self.expert_counts()).map(|(then, now)| std::array::from_fn(|at| now[at] - then[at])),
            // Neither engine gives memory back while it runs, so what it holds after its load is its peak.
            card_bytes: Machine::open().card_bytes_used().map(|bytes| bytes as f64),
            resident_bytes: self.process.peak_resident_bytes(),
        })
    }
}

/// Of a round.
struct Outcome {
    seconds: f64,
    answers: Vec<Answer>,
    experts: Option<[f64; 3]>,
    card_bytes: Option<f64>,
    resident_bytes: Option<f64>,
}

impl Outcome {
    fn tokens(&self) -> usize {
        self.answers.iter().map(|answer| answer.tokens).sum()
    }

    fn drafts(&self) -> Drafts {
        let sum = |count: fn(&Drafts) -> u64| self.answers.iter().map(|answer| count(&answer.drafts)).sum();
        Drafts { drafted: sum(|drafts| drafts.drafted), accepted: sum(|drafts| drafts.accepted) }
    }

    /// For a gate on a small card.
    fn notes(&self, gate: &Gate, cell: Cell) -> impl Iterator<Item = (String, String)> {
        let notes = [
            (Note::Hits, self.experts.map(|[hits, misses, _]| hits / (hits + misses).max(1.0))),
            (Note::FetchedBytes, self.experts.map(|[.., bytes]| (bytes / self.tokens() as f64).round())),
            (Note::CardBytes, self.card_bytes),
            (Note::ResidentBytes, self.resident_bytes),
        ];
        notes.into_iter().filter_map(move |(note, value)| Some((note.key(gate, cell), value?.to_string())))
    }
}

fn percentile(values: impl Iterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied()
}

/// Whether every gate that shares the round measures throughput, so that nothing but its whole time matters.
fn is_judged_by_time(round: Round, workload: &Workload) -> bool {
    let shares = |gate: &&Gate| gate.cells().into_iter().any(|cell| Round::of(gate, cell) == Some(round));
    workload.gates.iter().filter(shares).all(|gate| gate.axis == Axis::Serving)
}

pub fn leg(program: &Program, workload: &Workload) -> Result<Served> {
    leg_against(program, workload, &[])
}

/// A round is stopped once it has taken longer than one of its `rivals`, which are the `times` of other legs.
pub fn leg_against(program: &Program, workload: &Workload, rivals: &[(Round, Duration)]) -> Result<Served> {
    // A start is timed with its kernels cached, so one that had to compile them is made again.
    let timed = workload.gates.iter().any(|gate| gate.axis == Axis::Start);
    if let Some(served) = attempt(program, workload, rivals, timed)? {
        return Ok(served);
    }
    attempt(program, workload, rivals, timed)?.context("the engine cannot keep its compiled kernels")
}

/// None if the kernels had to be cached, and were not.
fn attempt(
    program: &Program,
    workload: &Workload,
    rivals: &[(Round, Duration)],
    must_be_cached: bool,
) -> Result<Option<Served>> {
    let server = Server::start(program, workload)?;
    let output = server.process.output()?;
    let compiled = output.contains("compiling kernels");
    let mut decisions = decisions(&output);
    if must_be_cached && compiled {
        return Ok(None);
    }
    // Only Pronghorn reports decisions.
    let must_compile = workload.is_first_start() && workload.device == Device::Cuda && !decisions.is_empty();
    ensure!(compiled || !must_compile, "the engine compiled no kernels, so this was not a first start");
    let table_bytes = decisions.get("table-bytes").and_then(|bytes| bytes.parse().ok()).unwrap_or(0.0);

    // Gates that have a round in common share its outcome.
    let mut outcomes: Vec<(Round, Outcome)> = Vec::new();
    let mut samples = Vec::new();
    for gate in &workload.gates {
        let mut of_gate = Vec::new();
        for cell in gate.cells() {
            let round = Round::of(gate, cell).with_context(|| format!("{} has an unknown workload", gate.id))?;
            let known = outcomes.iter().position(|(earlier, _)| *earlier == round);
            if known.is_none() {
                let time_limit = rivals.iter().filter(|(other, _)| *other == round).map(|&(_, time)| time).min();
                outcomes.push((round, server.run(round, workload, time_limit)?));
            }
            let (_, outcome) = &outcomes[known.unwrap_or(outcomes.len() - 1)];
            let waits = || outcome.answers.iter().map(|answer| &answer.waits);
            let cost = match gate.axis {
                Axis::Ttft => percentile(waits().map(|waits| waits[0]), 0.5),
                Axis::Gap => percentile(waits().flat_map(|waits| waits[1..].iter().copied()), 0.99),
                Axis::Start | Axis::FirstStart => Some(server.start_seconds),
                Axis::DeviceMemory => outcome.card_bytes.map(|bytes| bytes - table_bytes),
                Axis::HostMemory => outcome.resident_bytes,
                _ => Some(outcome.seconds),
            };
            let cost = cost.with_context(|| format!("{:?} cannot be measured here", gate.axis))?;
            of_gate.push(Sample { cell, tokens: outcome.tokens(), cost, least_cost: None });
            if gate.card_gib().is_some() {
                decisions.extend(outcome.notes(gate, cell));
            }
        }
        samples.push(of_gate);
    }
    let drafts = outcomes.iter().map(|(round, outcome)| (round.cell, outcome.drafts())).collect();
    let by_time = outcomes.iter().filter(|(round, _)| is_judged_by_time(*round, workload));
    let times = by_time.map(|(round, outcome)| (*round, Duration::from_secs_f64(outcome.seconds))).collect();
    Ok(Some(Served { observed: (decisions, samples), drafts, times }))
}
