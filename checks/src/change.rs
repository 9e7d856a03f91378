//! What one scoring of a change observed: `records/<row>/scores/<utc>.json`. Its score is computed.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::frontier::{Frontier, Key};
use crate::pairs::{Arm, Leg, Outcome};
use crate::project::Project;
use crate::quiet::Signal;
use crate::ratio::Verdict;
use crate::record::{Engine, Host, Measured, Record, Weights, median_rate, ratios};
use crate::score::{Evidence, Score};
use crate::spec::{Cell, Device, Gate};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub schema: u32,
    pub device: Device,
    pub host: Host,
    pub blind: BTreeSet<Signal>,
    /// Of the first gate that was timed. It was named before the run.
    pub primary: Cell,
    /// The head against the oracle, on every row that was timed.
    pub accuracy: Vec<Record>,
    pub timed: Vec<Timed>,
    /// None if the run was interrupted, or never began because accuracy failed.
    pub outcome: Option<Outcome>,
}

/// One gate's cells. The head is the subject, and the base the reference.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timed {
    pub row: String,
    pub gate: Gate,
    pub weights: Weights,
    pub nonce: u64,
    pub head: Engine,
    pub base: Engine,
    pub legs: Vec<Leg<Measured>>,
}

/// What decides a machine's speed on a device.
fn kind_of_machine(host: &Host, device: Device) -> String {
    match (device, &host.gpu) {
        (Device::Cuda, Some(gpu)) => gpu.split(", driver").next().unwrap_or(gpu).into(),
        _ => host.processor(),
    }
}

impl Change {
    pub fn is_accurate(&self) -> bool {
        let passes = |record: &Record, cell| {
            record.result(&record.gate, cell).is_some_and(|result| result.verdict == Verdict::Pass)
        };
        !self.accuracy.is_empty()
            && self.accuracy.iter().all(|record| record.gate.cells().into_iter().all(|cell| passes(record, cell)))
    }

    pub fn first(&self) -> Result<&Timed> {
        self.timed.first().context("the record has no primary gate")
    }

    pub fn key(&self) -> Result<Key> {
        let Timed { gate, weights, .. } = self.first()?;
        Ok(Key {
            artifact: serde_json::to_string(&(&gate.artifact, weights))?,
            machine: kind_of_machine(&self.host, self.device),
            cell: format!("{} {}x{}", gate.id, self.primary.context, self.primary.concurrency),
        })
    }

    /// An arm's median in the primary cell.
    pub fn rate(&self, arm: Arm) -> Result<f64> {
        median_rate(&self.first()?.legs, arm, self.primary).context("the primary cell was not measured")
    }

    /// The oracle's newest rate in the same cell of the anchor row, on this kind of machine.
    fn anchor_rate(&self, project: &Project) -> Option<f64> {
        let Timed { row, gate, .. } = self.timed.first()?;
        let anchor = project.spec(project.spec(row)?.anchor.as_ref().unwrap_or(row))?;
        let alike = |other: &&Gate| other.axis == gate.axis && (anchor.row != *row || other.id == gate.id);
        let records = project.records.iter().rev().filter(|record| {
            record.outcome == Some(Outcome::Completed)
                && kind_of_machine(&record.host, record.device) == kind_of_machine(&self.host, self.device)
                && anchor.gates.iter().filter(alike).any(|other| project.counts_for(record, anchor, other))
        });
        records.filter_map(|record| median_rate(&record.legs, Arm::Reference, self.primary)).next()
    }

    pub fn score(&self, project: &Project, frontier: &Frontier) -> Result<Score> {
        if !self.is_accurate() {
            return Ok(Score::Reject("it fails accuracy".into()));
        }
        if self.outcome != Some(Outcome::Completed) {
            return Ok(Score::Inconclusive("the run was not completed".into()));
        }
        let cells = self.timed.iter().flat_map(|timed| timed.gate.cells().into_iter().map(move |cell| (timed, cell)));
        let guards = cells.map(|(timed, cell)| {
            let name = format!("{} {} {}x{}", timed.row, timed.gate.id, cell.context, cell.concurrency);
            ratios(&timed.legs, cell).with_context(|| format!("{name} was not measured")).map(|ratios| (name, ratios))
        });
        Ok(project.config.score.score(&Evidence {
            primary: ratios(&self.first()?.legs, self.primary).context("the primary cell was not measured")?,
            guards: guards.collect::<Result<_>>()?,
            base_rate: self.rate(Arm::Reference)?,
            anchor_rate: self.anchor_rate(project),
            frontier: frontier.rate(&self.key()?),
        }))
    }
}
