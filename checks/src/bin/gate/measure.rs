//! The steps that `gate run` and `gate score` share.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pronghorn_checks::audit;
use pronghorn_checks::legs::{self, Comparison, Engines, Program, Workload};
use pronghorn_checks::pairs::{Harness, Leg, Outcome, kept_pairs};
use pronghorn_checks::probe::{Machine, WallClock};
use pronghorn_checks::project::Project;
use pronghorn_checks::quiet::Signal;
use pronghorn_checks::record::{Engine, Measured, Record, SCHEMA, SMOKE, Weights};
use pronghorn_checks::scenario::Load;
use pronghorn_checks::spec::{Gate, Spec};
use serde::Serialize;

use crate::setup::{Setup, Twin, host, identify};

#[derive(Args)]
pub struct Selection {
    /// Only these gates [all]
    #[arg(long, value_delimiter = ',')]
    gate: Vec<String>,
    /// Only the cells with these contexts
    #[arg(long, value_delimiter = ',')]
    context: Vec<usize>,
    /// Only the cells with these concurrencies
    #[arg(long, value_delimiter = ',')]
    concurrency: Vec<usize>,
}

impl Selection {
    /// Resolved, and cut to the chosen cells.
    pub fn gates(&self, spec: &Spec) -> Result<Vec<Gate>> {
        if let Some(unknown) = self.gate.iter().find(|id| spec.gate(id).is_none()) {
            bail!("{} has no gate {unknown}", spec.row);
        }
        let named = spec.gates.iter().filter(|gate| self.gate.is_empty() || self.gate.contains(&gate.id));
        let mut gates: Vec<_> = named.map(|gate| spec.resolve(gate)).collect();
        for gate in &mut gates {
            gate.context.retain(|size| self.context.is_empty() || self.context.contains(size));
            gate.concurrency.retain(|size| self.concurrency.is_empty() || self.concurrency.contains(size));
        }
        gates.retain(|gate| !gate.cells().is_empty());
        ensure!(!gates.is_empty(), "no gate of {} has such a cell", spec.row);
        Ok(gates)
    }

    pub fn flags(&self) -> Vec<String> {
        let gates = self.gate.iter().map(|id| format!("--gate={id}"));
        let contexts = self.context.iter().map(|size| format!("--context={size}"));
        gates.chain(contexts).chain(self.concurrency.iter().map(|size| format!("--concurrency={size}"))).collect()
    }
}

/// The records here, under the specs and thresholds of `rules`.
pub fn read_project(rules: &Path) -> Result<Project> {
    let project = Project::read_under(rules, ".".as_ref())?;
    if let Some(finding) = project.unreadable.iter().chain(&audit::thresholds(&project)).next() {
        bail!("{finding}");
    }
    Ok(project)
}

/// Whether two runs had the same gate, weights, machine and oracle.
pub fn is_same_setup(old: &Record, new: &Record) -> bool {
    old.row == new.row
        && old.gate == new.gate
        && old.weights == new.weights
        && old.host == new.host
        && old.oracle == new.oracle
}

pub fn find_spec<'a>(project: &'a Project, row: &str) -> Result<&'a Spec> {
    Ok(project.spec(row).with_context(|| format!("there is no spec {row}"))?)
}

pub fn timestamp() -> String {
    chrono::Utc::now().format("%Y%m%dT%H%M%S%.3fZ").to_string()
}

pub fn save(path: &str, record: &impl Serialize) -> Result<()> {
    Path::new(path).parent().map(fs::create_dir_all).transpose()?;
    fs::write(format!("{path}.partial"), serde_json::to_string_pretty(record)? + "\n")?;
    Ok(fs::rename(format!("{path}.partial"), path)?)
}

/// Keeps other runs off this machine until it is dropped.
pub fn lock_machine(timed: bool) -> Result<File> {
    // Not under TMPDIR, and opened only to read if it exists, so that every user's runs meet here.
    const PATH: &str = "/tmp/pronghorn-gate.lock";
    let lock = File::open(PATH).or_else(|_| File::create(PATH)).context(PATH)?;
    // Runs that time nothing cannot disturb each other.
    let at_once = if timed { lock.try_lock() } else { lock.try_lock_shared() };
    if at_once.is_err() {
        eprintln!("waiting for another run on this machine");
        if timed { lock.lock() } else { lock.lock_shared() }?;
    }
    Ok(lock)
}

fn denominator(setup: &Setup, project: &Project, spec: &Spec, gate: &Gate) -> Result<(Program, Engine)> {
    if gate.is_against_plain() {
        return identify(&setup.pronghorn, legs::plain_command(gate, spec.device));
    }
    if gate.is_against_base() {
        return identify(&setup.pronghorn, legs::base_command(gate, spec.device));
    }
    let oracle =
        project.oracle(&gate.denominator).with_context(|| format!("there is no oracle {}", gate.denominator))?;
    ensure!(
        oracle.gateable || gate.id == SMOKE,
        "{} is not gateable: run `gate smoke`, and name that record as its evidence",
        oracle.path
    );
    let command = oracle.command_for(&spec.row, spec.device, gate);
    setup.oracle(&oracle.pin, command.context("the oracle has no production command for this")?)
}

/// An empty record for each gate of a group, and our engine against their denominator.
pub fn prepare(setup: &Setup, project: &Project, spec: &Spec, gates: &[Gate]) -> Result<(Vec<Record>, Comparison)> {
    let first = &gates[0];
    let (reference, oracle) = denominator(setup, project, spec, first)?;
    let (subject, ours) = identify(&setup.pronghorn, legs::our_command(first, spec.device))?;
    let artifact = first.artifact.as_ref().unwrap_or(&spec.artifact);
    let material = setup.material(artifact)?;
    let host = host()?;
    // Short enough for any reader of JSON to hold exactly.
    let nonce = RandomState::new().hash_one(0) >> (u64::BITS - f64::MANTISSA_DIGITS);
    let record = |gate: &Gate| Record {
        schema: SCHEMA,
        row: spec.row.clone(),
        device: spec.device,
        gate: gate.clone(),
        accuracy: project.config.accuracy.clone(),
        weights: material.weights.clone(),
        nonce,
        host: host.clone(),
        blind: setup.blind(),
        ours: ours.clone(),
        oracle: oracle.clone(),
        legs: Vec::new(),
        draws: Vec::new(),
        outcome: None,
    };
    let records = gates.iter().map(record).collect();
    let twin = match first.topics() {
        Some(topics) => Twin::WithTopics(topics),
        None if first.is_drafting() => Twin::WithDraftBlock,
        None => Twin::Usual,
    };
    let model = setup.model(artifact, twin)?;
    if first.load() == Some(Load::Images) {
        setup.make_mmproj(artifact, &model)?;
    }
    let workload =
        Workload { gates: gates.into(), device: spec.device, model, threads: host.threads, nonce, text: material.text };
    Ok((records, Comparison { subject, reference, workload }))
}

pub fn accuracy(setup: &Setup, record: &mut Record, mut comparison: Comparison) -> Result<()> {
    record.draws = legs::draws(&comparison, &record.accuracy, false)?;
    if let (Some(_), Some(artifact), Weights::Synthetic { .. }) =
        (record.gate.sensitive_kl, &record.gate.artifact, &record.weights)
    {
        comparison.workload.model = setup.model(artifact, Twin::SensitiveCut)?;
        record.draws.extend(legs::draws(&comparison, &record.accuracy, true)?);
    }
    record.outcome = Some(Outcome::Completed);
    Ok(())
}

/// For each gate of the comparisons, its legs.
pub type Legs = Vec<Vec<Leg<Measured>>>;

/// Adds to `legs` until `wanted` pairs are kept, and calls `save` after each pair.
pub fn pairs(
    project: &Project,
    comparisons: Vec<Comparison>,
    watched: BTreeSet<Signal>,
    wanted: usize,
    legs: Legs,
    mut save: impl FnMut(Legs) -> Result<()>,
) -> Result<Outcome> {
    let gates = comparisons.iter().flat_map(|comparison| &comparison.workload.gates);
    let names = gates.map(|gate| &*gate.id).collect::<Vec<_>>().join(", ");
    // The harness sees each leg as one start that measures all the gates, while each record keeps its own gate's part.
    let across_gates = |index: usize| legs.iter().map(|legs| legs[index].measured.clone()).collect();
    let mut shared: Vec<_> = legs[0].iter().enumerate().map(|(index, leg)| leg.with(across_gates(index))).collect();
    let clock = &WallClock(Instant::now());
    let mut harness = Harness { rules: &project.config.quiet, watched, probe: &mut Machine::open(), clock };
    harness.run(&mut Engines::new(comparisons), wanted, &mut shared, |shared| {
        let discarded = shared.last().and_then(|leg| leg.discarded.as_ref());
        let discarded = discarded.map(|why| format!("; discarded one, as {why}")).unwrap_or_default();
        eprintln!("{names}: {} of {wanted} pairs{discarded}", kept_pairs(shared).len());
        let of_gate = |gate: usize| shared.iter().map(|leg| leg.with(leg.measured[gate].clone())).collect();
        save((0..legs.len()).map(of_gate).collect())
    })
}
