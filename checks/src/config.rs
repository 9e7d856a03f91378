//! `.agents/gates.yaml`. It has no defaults in code and no overrides, and an unknown key is an error.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{copycat, quiet, score};

pub const PATH: &str = ".agents/gates.yaml";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    pub quiet: quiet::Rules,
    pub score: score::Rules,
    pub copycat: copycat::Rules,
}

impl Config {
    pub fn read(root: &Path) -> Result<Self> {
        std::fs::read_to_string(root.join(PATH)).map_err(Into::into).and_then(|text| Self::parse(&text)).context(PATH)
    }

    pub fn parse(text: &str) -> Result<Self> {
        Ok(serde_yaml::from_str(text.trim_start_matches('\u{feff}'))?)
    }
}
