//! What one run of one gate observed: `records/<row>/<utc>-<gate>.json`. It has no summary; verdicts are computed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::config::Accuracy;
use crate::oracle::Tool;
use crate::pairs::{Arm, Leg, Outcome, kept_pairs};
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
    /// `bench=HASH logits=HASH serve=HASH`, or one hash that stands for them all. See [`Engine::hash`].
    pub engine_hash: Option<String>,
    pub clean: bool,
    pub binary_sha256: String,
    /// The words in braces follow from the rest of the record.
    pub command: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measured {
    pub inputs: Inputs,
    /// As the engine reported them.
    pub decisions: BTreeMap<String, String>,
    pub samples: Vec<Sample>,
}

/// Short digests of what a leg was given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Inputs {
    pub artifact: String,
    pub prompts: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sample {
    pub cell: Cell,
    pub tokens: usize,
    /// Seconds or bytes: less is better on every axis.
    pub cost: f64,
    /// The seconds that the memory's bandwidth alone would take, if the engine says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_cost: Option<f64>,
}

/// How the two engines agreed on one prompt, drawn at random.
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

impl Host {
    pub fn processor(&self) -> String {
        format!("{}, {} threads", self.cpu, self.threads)
    }
}

impl Engine {
    /// Of the source that this tool runs. None for an oracle.
    pub fn hash(&self, tool: Tool) -> Option<&str> {
        let hashes = self.engine_hash.as_deref()?;
        let own = hashes.split(' ').find_map(|word| word.strip_prefix(tool.command())?.strip_prefix('='));
        Some(own.unwrap_or(hashes))
    }

    /// Whether the two builds run the same source for a gate on this axis.
    pub fn runs_same_source(&self, other: &Self, axis: Axis) -> bool {
        self.hash(Tool::of(axis)) == other.hash(Tool::of(axis))
    }
}

impl Measured {
    pub fn sample(&self, cell: Cell) -> Option<&Sample> {
        self.samples.iter().find(|sample| sample.cell == cell)
    }
}

impl Sample {
    /// Tokens a second on the axes that have them. On every axis, more is better.
    pub fn rate(&self) -> f64 {
        self.tokens as f64 / self.cost
    }

    /// Of the memory's bandwidth, if the engine says.
    pub fn bandwidth_share(&self) -> Option<f64> {
        Some(self.least_cost? / self.cost)
    }
}

/// Of the subject over the reference, for each pair that counts.
pub fn ratios(legs: &[Leg<Measured>], cell: Cell) -> Option<Ratios> {
    let ratios = kept_pairs(legs)
        .into_iter()
        .map(|(subject, reference)| Some(reference.sample(cell)?.cost / subject.sample(cell)?.cost));
    Ratios::new(ratios.collect::<Option<_>>()?)
}

/// A pair's result over what the gate asks of it.
fn headroom(gate: &Gate, ours: &Sample, reference: &Sample) -> Option<f64> {
    if let Some(limit) = gate.most_seconds {
        return Some(limit / ours.cost);
    }
    let by_ratio = reference.cost / ours.cost / gate.threshold?;
    let by_bandwidth = gate.bandwidth_share().zip(ours.bandwidth_share()).map(|(wanted, reached)| reached / wanted);
    Some(by_ratio.max(by_bandwidth.unwrap_or(0.0)))
}

/// Of one arm's figures, over the pairs that count.
pub fn median(legs: &[Leg<Measured>], arm: Arm, cell: Cell, figure: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
    let kept = legs.iter().filter(|leg| leg.arm == arm && leg.discarded.is_none());
    let figures = kept.map(|leg| figure(leg.measured.sample(cell)?)).collect::<Option<_>>()?;
    Some(Ratios::new(figures)?.median())
}

pub fn median_rate(legs: &[Leg<Measured>], arm: Arm, cell: Cell) -> Option<f64> {
    median(legs, arm, cell, |sample| Some(sample.rate()))
}

/// The signals that must be quiet.
pub fn watched(device: Device, blind: &BTreeSet<Signal>) -> BTreeSet<Signal> {
    let signals = [Signal::Cpu].into_iter().chain((device == Device::Cuda).then_some(Signal::Gpu));
    signals.filter(|signal| !blind.contains(signal)).collect()
}

impl Record {
    /// False if the run was cut short: stopped, crashed, or given up for want of a quiet machine.
    pub fn is_complete(&self) -> bool {
        self.outcome == Some(Outcome::Completed)
    }

    /// Against the gate as it now stands. None unless the run was completed and has the cell.
    pub fn result(&self, gate: &Gate, cell: Cell) -> Option<CellResult> {
        if !self.is_complete() {
            return None;
        }
        if gate.axis == Axis::Accuracy {
            return self.agreement(gate, cell);
        }
        let ratios = ratios(&self.legs, cell)?;
        let headroom =
            |(ours, reference): (&Measured, &Measured)| headroom(gate, ours.sample(cell)?, reference.sample(cell)?);
        let headrooms = kept_pairs(&self.legs).into_iter().map(headroom).collect::<Option<_>>()?;
        let verdict = Ratios::new(headrooms)?.against(1.0);
        Some(CellResult { verdict, figure: ratios.median(), range: ratios.range() })
    }

    /// Of an accuracy gate's draws, if there are enough.
    pub fn mean(&self, cell: Cell, sensitive: bool, field: fn(&Draw) -> f64) -> Option<f64> {
        let draws = self.draws.iter().filter(|draw| draw.cell == cell && draw.sensitive == sensitive);
        let values: Vec<_> = draws.map(field).collect();
        (values.len() >= self.accuracy.draws).then(|| values.iter().sum::<f64>() / values.len() as f64)
    }

    fn agreement(&self, gate: &Gate, cell: Cell) -> Option<CellResult> {
        let mean = |sensitive, field| self.mean(cell, sensitive, field);
        let kl = mean(false, |draw| draw.kl)?;
        let mut passes = kl <= self.accuracy.kl && mean(false, |draw| draw.same_top)? >= self.accuracy.same_top;
        if let (Some(limit), Weights::Synthetic { .. }) = (gate.sensitive_kl, &self.weights) {
            passes &= mean(true, |draw| draw.kl)? <= limit;
        }
        let draws = self.draws.iter().filter(|draw| draw.cell == cell && !draw.sensitive);
        let range = draws.fold((f64::MAX, 0f64), |(low, high), draw| (low.min(draw.kl), high.max(draw.kl)));
        let verdict = if passes { Verdict::Pass } else { Verdict::Fail };
        Some(CellResult { verdict, figure: kl, range })
    }
}
