//! `gate run` and `gate smoke`

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pronghorn_checks::legs::{self, Engines, Workload};
use pronghorn_checks::pairs::{Arm, Harness, Leg, Outcome, kept_pairs};
use pronghorn_checks::probe::{Machine, WallClock};
use pronghorn_checks::project::Project;
use pronghorn_checks::quiet::{Readings, Signal};
use pronghorn_checks::ratio::Verdict;
use pronghorn_checks::record::{Record, SCHEMA, SMOKE, Weights};
use pronghorn_checks::report;
use pronghorn_checks::spec::{Axis, Gate, Spec};

use crate::setup::{Setup, host};

const FAIL: u8 = 1;
const INCONCLUSIVE: u8 = 5;

#[derive(Args)]
pub struct Run {
    /// The name of a spec
    row: String,
    /// Only these gates [all]
    #[arg(long, value_delimiter = ',')]
    gate: Vec<String>,
    /// Only the cells with these contexts
    #[arg(long, value_delimiter = ',')]
    context: Vec<usize>,
    /// Only the cells with these concurrencies
    #[arg(long, value_delimiter = ',')]
    concurrency: Vec<usize>,
    /// Run without a signal that this machine lacks; the record says so
    #[arg(long, value_parser = ["cpu", "gpu"])]
    blind: Vec<String>,
    #[command(flatten)]
    setup: Setup,
}

pub fn read_project() -> Result<Project> {
    let project = Project::read(".".as_ref())?;
    project.unreadable.first().map_or(Ok(()), |finding| Err(anyhow::anyhow!("{finding}"))).map(|()| project)
}

fn save(path: &str, record: &Record) -> Result<()> {
    fs::create_dir_all(format!("records/{}", record.row))?;
    fs::write(format!("{path}.partial"), serde_json::to_string_pretty(record)? + "\n")?;
    Ok(fs::rename(format!("{path}.partial"), path)?)
}

fn new_path(record: &Record) -> String {
    format!("records/{}/{}-{}.json", record.row, chrono::Utc::now().format("%Y%m%dT%H%M%S%.3fZ"), record.gate.id)
}

impl Run {
    fn spec<'a>(&self, project: &'a Project) -> Result<&'a Spec> {
        Ok(project.spec(&self.row).with_context(|| format!("there is no spec {}", self.row))?)
    }

    fn chosen(&self, spec: &Spec) -> Result<Vec<Gate>> {
        if let Some(unknown) = self.gate.iter().find(|id| spec.gate(id).is_none()) {
            bail!("{} has no gate {unknown}", self.row);
        }
        let named = spec.gates.iter().filter(|gate| self.gate.is_empty() || self.gate.contains(&gate.id));
        let mut gates: Vec<_> = named.map(|gate| spec.resolve(gate)).collect();
        for gate in &mut gates {
            gate.context.retain(|size| self.context.is_empty() || self.context.contains(size));
            gate.concurrency.retain(|size| self.concurrency.is_empty() || self.concurrency.contains(size));
        }
        gates.retain(|gate| !gate.cells().is_empty());
        ensure!(!gates.is_empty(), "no gate has such a cell");
        Ok(gates)
    }

    fn prepare(
        &self,
        project: &Project,
        gate: &Gate,
        (weights, text): &(Weights, Arc<Vec<u32>>),
    ) -> Result<(Record, Engines)> {
        let spec = self.spec(project)?;
        let oracle =
            project.oracle(&gate.denominator).with_context(|| format!("there is no oracle {}", gate.denominator))?;
        ensure!(
            oracle.gateable || gate.id == SMOKE,
            "{} is not gateable: run `gate smoke`, and name that record as its evidence",
            oracle.path
        );
        let command = oracle
            .command(&spec.row, spec.device, gate.axis)
            .context("the oracle has no production command for this")?;
        let ((subject, ours), (reference, oracle)) =
            (self.setup.ours(legs::our_command(gate, spec.device))?, self.setup.oracle(&oracle.pin, command)?);
        let record = Record {
            schema: SCHEMA,
            row: spec.row.clone(),
            device: spec.device,
            gate: gate.clone(),
            accuracy: project.config.accuracy.clone(),
            weights: weights.clone(),
            nonce: RandomState::new().hash_one(0) >> 11,
            host: host(&Machine::open())?,
            blind: self.blind.iter().map(|name| if name == "cpu" { Signal::Cpu } else { Signal::Gpu }).collect(),
            ours,
            oracle,
            legs: Vec::new(),
            draws: Vec::new(),
            outcome: None,
        };
        let model = self.setup.model(gate.artifact.as_ref().unwrap_or(&spec.artifact), false)?;
        let workload = Workload {
            gate: gate.clone(),
            device: spec.device,
            model,
            threads: record.host.threads,
            nonce: record.nonce,
            text: text.clone(),
        };
        Ok((record, Engines { subject, reference, workload, running: None }))
    }

    fn inputs(&self) -> Result<(Weights, Arc<Vec<u32>>)> {
        self.setup.inputs().map(|(weights, text)| (weights, text.into()))
    }

    pub fn smoke(self) -> Result<u8> {
        let project = read_project()?;
        let first = self.chosen(self.spec(&project)?)?.remove(0);
        let gate = Gate {
            id: SMOKE.into(),
            axis: Axis::Decode,
            context: vec![16],
            concurrency: vec![1],
            generate: 8,
            ..first
        };
        let (mut record, engines) = self.prepare(&project, &gate, &self.inputs()?)?;
        let measured = engines.reference.measure(&engines.workload)?;
        record.legs.push(Leg { arm: Arm::Reference, readings: Readings::default(), measured, discarded: None });
        record.outcome = Some(Outcome::Completed);
        let path = new_path(&record);
        save(&path, &record)?;
        println!("{path}");
        Ok(0)
    }

    pub fn run(self) -> Result<u8> {
        let (gates, inputs) = (self.chosen(self.spec(&read_project()?)?)?, self.inputs()?);
        let lock = File::create(std::env::temp_dir().join("pronghorn-gate.lock"))?;
        if lock.try_lock().is_err() {
            eprintln!("waiting for another run on this machine");
            lock.lock()?;
        }
        let mut verdicts = Vec::new();
        for gate in gates {
            let project = read_project()?;
            if let Some(blocker) = project.blocker(self.spec(&project)?, &gate) {
                eprintln!("{} is not open until {blocker} is done or passed", gate.id);
                verdicts.push(None);
                continue;
            }
            let outcome = self.run_gate(&project, &gate, &inputs)?;
            if let Some(code) = outcome.exit_code() {
                println!("{}: {}; a re-run is owed", gate.id, serde_json::to_string(&outcome)?);
                return Ok(code);
            }
            let project = read_project()?;
            let spec = self.spec(&project)?;
            gate.cells()
                .into_iter()
                .filter_map(|cell| report::cell_line(&project, spec, &gate, cell))
                .for_each(|line| print!("{line}"));
            verdicts.push(project.verdict(spec, &gate));
        }
        let undecided = verdicts.iter().any(|verdict| *verdict != Some(Verdict::Pass));
        Ok(if verdicts.contains(&Some(Verdict::Fail)) { FAIL } else { INCONCLUSIVE * u8::from(undecided) })
    }

    fn run_gate(&self, project: &Project, gate: &Gate, inputs: &(Weights, Arc<Vec<u32>>)) -> Result<Outcome> {
        let (mut record, mut engines) = self.prepare(project, gate, inputs)?;
        ensure!(record.ours.clean, "the engine was built from uncommitted source, so its record would be refused");
        let path = new_path(&record);
        eprintln!("{}: writing {path}", gate.id);
        let outcome = if gate.axis == Axis::Accuracy {
            let Engines { subject, reference, workload, .. } = &mut engines;
            record.draws = legs::draws(subject, reference, workload, &record.accuracy, false)?;
            if let (Some(_), Some(artifact), Weights::Synthetic { .. }) =
                (gate.sensitive_kl, &gate.artifact, &record.weights)
            {
                workload.model = self.setup.model(artifact, true)?;
                record.draws.extend(legs::draws(subject, reference, workload, &record.accuracy, true)?);
            }
            Outcome::Completed
        } else {
            // The kept pairs of an interrupted run stand if nothing has changed, not even the boot.
            let same = |old: &Record| {
                (&old.gate, &old.weights, &old.host, &old.blind, &old.ours, &old.oracle)
                    == (gate, &record.weights, &record.host, &record.blind, &record.ours, &record.oracle)
            };
            if let Some(old) = project.records.iter().rfind(|old| same(old)).filter(|old| old.outcome.is_none()) {
                (record.legs, record.nonce, engines.workload.nonce) = (old.legs.clone(), old.nonce, old.nonce);
            }
            let pairs = project.config.pairs.on(record.device);
            let (rules, clock, mut legs) = (&project.config.quiet, &WallClock(Instant::now()), record.legs.clone());
            Harness { rules, watched: record.watched(), probe: &mut Machine::open(), clock }.run(
                &mut engines,
                pairs,
                &mut legs,
                |legs| {
                    let discarded = legs
                        .last()
                        .and_then(|leg| leg.discarded.as_ref())
                        .map(|why| format!("; discarded one, as {why}"));
                    eprintln!(
                        "{}: {} of {pairs} pairs{}",
                        gate.id,
                        kept_pairs(legs).len(),
                        discarded.unwrap_or_default()
                    );
                    record.legs = legs.to_vec();
                    save(&path, &record)
                },
            )?
        };
        record.outcome = Some(outcome.clone());
        save(&path, &record).map(|()| outcome)
    }
}
