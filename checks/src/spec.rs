//! What must be true of a model: the block in `.agents/specs/<row>.md`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub row: String,
    /// What tables call it, if not its row.
    title: Option<String>,
    pub state: State,
    pub why: Option<String>,
    pub architecture: String,
    pub device: Device,
    pub artifact: Artifact,
    /// Rows that a change to this one must not slow.
    #[serde(default)]
    pub guards: Vec<String>,
    /// The row whose oracle rate sizes a gain, if not this one.
    pub anchor: Option<String>,
    pub waves: Vec<Wave>,
    pub gates: Vec<Gate>,
    #[serde(default)]
    pub(crate) stricter: Vec<Stricter>,
    #[serde(default)]
    pub levers: Vec<Lever>,
    #[serde(default)]
    pub decisions: Vec<Decision>,
    #[serde(default)]
    pub owed: Vec<Owed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Planned,
    Active,
    Blocked,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
}

/// A published file, and the arguments of `synth` that make its twin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Artifact {
    pub repo: Option<String>,
    pub quant: Option<String>,
    pub shape: Option<String>,
    pub layers: Option<usize>,
    pub ngram_rows: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wave {
    pub id: String,
    pub what: String,
    pub done: bool,
    pub test: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Axis {
    Accuracy,
    Prefill,
    Decode,
    Serving,
    Ttft,
    Gap,
    /// From the process's start to its first token, with its kernels cached.
    Start,
    /// The same with none cached. The oracle has none to compile, so this is held to a time and not a ratio.
    FirstStart,
    DeviceMemory,
    /// The peak resident memory of a server.
    HostMemory,
    /// The same of a benchmark.
    Resident,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub id: String,
    pub axis: Axis,
    pub denominator: String,
    pub after: Vec<String>,
    pub threshold: Option<f64>,
    /// For a first start, in place of a threshold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub most_seconds: Option<f64>,
    pub context: Vec<usize>,
    pub concurrency: Vec<usize>,
    #[serde(default = "usual_generate")]
    pub generate: usize,
    /// The most KL on a `--sensitive` cut, which is then run too.
    pub sensitive_kl: Option<f64>,
    /// In place of the row's.
    pub artifact: Option<Artifact>,
    #[serde(default)]
    pub decisions: BTreeMap<String, String>,
    /// The lever to try if it fails.
    pub next: Option<String>,
}

fn usual_generate() -> usize {
    64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cell {
    pub context: usize,
    pub concurrency: usize,
}

/// Cells that must meet a higher threshold than the rest of their gate. An empty list stands for all of the gate's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Stricter {
    pub gate: String,
    #[serde(default)]
    pub context: Vec<usize>,
    #[serde(default)]
    pub concurrency: Vec<usize>,
    pub threshold: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lever {
    pub id: String,
    pub wave: String,
    #[serde(default)]
    pub basis: Basis,
}

/// A reading has no field for a gain: only a record supplies one.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Basis {
    pub reading: Option<Reading>,
    pub measured: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    pub oracle: String,
    pub path: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decision {
    pub id: String,
    pub choice: String,
    pub test: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Owed {
    pub gate: String,
    pub record: String,
    pub why: String,
}

impl Gate {
    /// Whether it forces the kernels that cards other than Hopper run.
    pub fn is_portable(&self) -> bool {
        self.decisions.get("kernels").is_some_and(|choice| choice == "portable")
    }

    pub fn cells(&self) -> Vec<Cell> {
        self.context
            .iter()
            .flat_map(|&context| self.concurrency.iter().map(move |&concurrency| Cell { context, concurrency }))
            .collect()
    }
}

impl Stricter {
    fn covers(&self, gate: &Gate, cell: Cell) -> bool {
        let allows = |sizes: &[usize], size| sizes.is_empty() || sizes.contains(&size);
        self.gate == gate.id && allows(&self.context, cell.context) && allows(&self.concurrency, cell.concurrency)
    }
}

impl Spec {
    pub fn title(&self) -> &str {
        self.title.as_ref().unwrap_or(&self.row)
    }

    pub fn gate(&self, id: &str) -> Option<&Gate> {
        self.gates.iter().find(|gate| gate.id == id)
    }

    /// Every cell of every gate.
    pub fn cells(&self) -> impl Iterator<Item = (&Gate, Cell)> {
        self.gates.iter().flat_map(|gate| gate.cells().into_iter().map(move |cell| (gate, cell)))
    }

    /// The gate with the threshold that this cell must meet, which is the highest that applies to it.
    pub fn gate_at(&self, gate: &Gate, cell: Cell) -> Gate {
        let stricter = self.stricter.iter().filter(|stricter| stricter.covers(gate, cell));
        let thresholds = stricter.map(|stricter| stricter.threshold);
        let threshold = gate.threshold.map(|usual| thresholds.fold(usual, f64::max));
        Gate { threshold, ..gate.clone() }
    }

    /// The gate with the row's artifact and decisions filled in, as a record holds it.
    pub fn resolve(&self, gate: &Gate) -> Gate {
        let decisions = self.decisions.iter().map(|decision| (decision.id.clone(), decision.choice.clone()));
        let artifact = gate.artifact.clone().or_else(|| Some(self.artifact.clone()));
        Gate { artifact, decisions: decisions.chain(gate.decisions.clone()).collect(), ..gate.clone() }
    }

    /// Every wave and gate that `gate` comes after, directly or not. It includes the gate itself if there is a cycle.
    pub fn before<'a>(&'a self, gate: &'a Gate) -> Vec<&'a String> {
        let mut found: Vec<_> = gate.after.iter().collect();
        let mut next = 0;
        while let Some(id) = found.get(next) {
            for earlier in self.gate(id).into_iter().flat_map(|gate| &gate.after) {
                if !found.contains(&earlier) {
                    found.push(earlier);
                }
            }
            next += 1;
        }
        found
    }
}
