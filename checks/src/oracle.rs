//! A pinned program that we are measured against: the block in `oracles/<id>.md`.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::spec::{Axis, Device};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oracle {
    pub upstream: String,
    pub pin: String,
    /// What carries the source, if it is not fetched from upstream.
    pub package: Option<String>,
    #[serde(default)]
    pub sha256: String,
    pub build: String,
    pub scope: Scope,
    #[serde(default)]
    pub production: BTreeMap<Device, BTreeMap<Tool, String>>,
    /// Added to a row's bench and server commands.
    #[serde(default)]
    pub row_flags: BTreeMap<String, String>,
    pub gateable: bool,
    pub evidence: Option<String>,
    pub why: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    pub architectures: Vec<String>,
    pub axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tool {
    Bench,
    Server,
    Logits,
}

impl Tool {
    /// The command of `pronghorn` that does this tool's job.
    pub fn command(self) -> &'static str {
        match self {
            Self::Bench => "bench",
            Self::Server => "serve",
            Self::Logits => "logits",
        }
    }

    pub fn of(axis: Axis) -> Self {
        match axis {
            Axis::Accuracy => Self::Logits,
            Axis::Prefill | Axis::Decode | Axis::Resident => Self::Bench,
            _ => Self::Server,
        }
    }
}

impl Oracle {
    /// With its words in braces still to be filled.
    pub fn command(&self, row: &str, device: Device, axis: Axis) -> Option<String> {
        let command = self.production.get(&device)?.get(&Tool::of(axis))?;
        let flags = self.row_flags.get(row).filter(|_| axis != Axis::Accuracy);
        Some(flags.map_or_else(|| command.clone(), |flags| format!("{command} {flags}")))
    }
}
