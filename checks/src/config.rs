//! `.agents/gates.yaml`. It has no defaults in code and no overrides, and an unknown key is an error.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::spec::Device;
use crate::{copycat, quiet, score};

pub const PATH: &str = ".agents/gates.yaml";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    pub pairs: Pairs,
    pub accuracy: Accuracy,
    pub quiet: quiet::Rules,
    pub score: score::Rules,
    pub copycat: copycat::Rules,
}

/// How many pairs of legs make a run.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pairs {
    pub cuda: usize,
    pub cpu: usize,
    /// For scoring a change, on either device.
    pub score: usize,
}

impl Pairs {
    pub fn on(&self, device: Device) -> usize {
        if device == Device::Cuda { self.cuda } else { self.cpu }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Accuracy {
    pub same_top: f64,
    pub kl: f64,
    pub warning_kl: f64,
    pub draws: usize,
    pub positions: usize,
    pub top_tokens: usize,
}

impl Config {
    pub fn read(root: &Path) -> Result<Self> {
        std::fs::read_to_string(root.join(PATH)).map_err(Into::into).and_then(|text| Self::parse(&text)).context(PATH)
    }

    pub fn parse(text: &str) -> Result<Self> {
        Ok(serde_yaml::from_str(text.trim_start_matches('\u{feff}'))?)
    }
}
