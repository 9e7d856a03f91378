//! What one run of one gate observed: `records/<row>/<utc>-<gate>.json`. It has no summary; verdicts are computed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::config::Accuracy;
use crate::pairs::{Leg, Outcome, kept_pairs};
use crate::quiet::Signal;
use crate::ratio::{Ratios, Verdict};
use crate::spec::{Axis, Cell, Device, Gate};

pub const SCHEMA: u32 = 1;
/// The gate of a record that only shows an oracle loading a model and generating.
pub const SMOKE: &str = "smoke";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub schema: u32,
    pub row: String,
    pub device: Device,
    /// As it stood, and cut to the cells that were run.
    pub gate: Gate,
    pub accuracy: Accuracy,
    pub weights: Weights,
    /// Drew the prompts.
    pub nonce: u64,
    pub host: Host,
    pub blind: BTreeSet<Signal>,
    pub ours: Engine,
    pub oracle: Engine,
    pub legs: Vec<Leg<Measured>>,
    pub draws: Vec<Draw>,
    /// None if the run was interrupted, or an engine failed.
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Weights {
    Published { sha256: Vec<String> },
    Synthetic { seed: u64 },
}

/// No names, addresses or paths.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub cpu: String,
    pub threads: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    pub boot_id: String,
    pub gpu: Option<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Engine {
    /// For an oracle, its pin.
    pub commit: String,
    pub engine_hash: Option<String>,
    pub clean: bool,
    pub binary_sha256: String,
    /// The words in braces follow from the rest of the record.
    pub command: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measured {
    /// As the engine reported them.
    pub decisions: BTreeMap<String, String>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sample {
    pub cell: Cell,
    pub tokens: usize,
    /// Seconds or bytes: less is better on every axis.
    pub cost: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Draw {
    pub cell: Cell,
    pub sensitive: bool,
    pub length: usize,
    pub same_top: f64,
    pub kl: f64,
    pub decisions: BTreeMap<String, String>,
}

pub struct CellResult {
    pub verdict: Verdict,
    /// The median ratio, or for accuracy the mean KL.
    pub figure: f64,
    pub range: (f64, f64),
}

impl Record {
    pub fn watched(&self) -> BTreeSet<Signal> {
        let signals = [Signal::Cpu].into_iter().chain((self.device == Device::Cuda).then_some(Signal::Gpu));
        signals.filter(|signal| !self.blind.contains(signal)).collect()
    }

    /// Against the gate as it now stands. None unless the run was completed and has the cell.
    pub fn result(&self, gate: &Gate, cell: Cell) -> Option<CellResult> {
        if self.outcome != Some(Outcome::Completed) {
            return None;
        }
        if gate.axis == Axis::Accuracy {
            return self.agreement(gate, cell);
        }
        let cost = |leg: &Measured| leg.samples.iter().find(|sample| sample.cell == cell).map(|sample| sample.cost);
        let ratios = kept_pairs(&self.legs).into_iter().map(|(ours, oracle)| Some(cost(oracle)? / cost(ours)?));
        let ratios = Ratios::new(ratios.collect::<Option<_>>()?)?;
        Some(CellResult { verdict: ratios.against(gate.threshold?), figure: ratios.median(), range: ratios.range() })
    }

    fn agreement(&self, gate: &Gate, cell: Cell) -> Option<CellResult> {
        let draws = |sensitive| self.draws.iter().filter(move |draw| draw.cell == cell && draw.sensitive == sensitive);
        let mean = |sensitive, field: fn(&Draw) -> f64| {
            (draws(sensitive).count() >= self.accuracy.draws)
                .then(|| draws(sensitive).map(field).sum::<f64>() / draws(sensitive).count() as f64)
        };
        let kl = mean(false, |draw| draw.kl)?;
        let mut passes = kl <= self.accuracy.kl && mean(false, |draw| draw.same_top)? >= self.accuracy.same_top;
        if let (Some(limit), Weights::Synthetic { .. }) = (gate.sensitive_kl, &self.weights) {
            passes &= mean(true, |draw| draw.kl)? <= limit;
        }
        let range = draws(false).fold((f64::MAX, 0f64), |(low, high), draw| (low.min(draw.kl), high.max(draw.kl)));
        Some(CellResult { verdict: if passes { Verdict::Pass } else { Verdict::Fail }, figure: kl, range })
    }
}
