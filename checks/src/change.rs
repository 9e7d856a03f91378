//! What one scoring of a change observed: `records/<row>/scores/<utc>.json`. Its score is computed, in `scoring`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::frontier::Key;
use crate::pairs::{Arm, Leg, Outcome};
use crate::quiet::Signal;
use crate::ratio::Verdict;
use crate::record::{Engine, Host, Measured, Record, Weights, median_rate};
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
pub(crate) fn kind_of_machine(host: &Host, device: Device) -> String {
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
}
