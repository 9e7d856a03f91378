//! The best rate reached so far in each cell: `records/<row>/frontier.jsonl`.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::journal::Journal;

/// Keeps one model's or one machine's gain out of another's frontier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    pub artifact: String,
    pub machine: String,
    pub cell: String,
}

/// Only what was measured is stored. The frontier is computed from it.
#[derive(Serialize, Deserialize)]
#[serde(tag = "entry", rename_all = "lowercase", deny_unknown_fields)]
enum Entry {
    Gain { key: Key, record: String, ratio: f64, rate: f64 },
    Reset { key: Key, rate: f64, why: String },
}

pub struct Frontier(Journal<Entry>);

impl Frontier {
    pub fn open(root: &Path, row: &str) -> Result<Self> {
        Journal::open(&root.join("records").join(row).join("frontier.jsonl")).map(Self)
    }

    /// It rises by each change's ratio, but never past the rate that was measured with it.
    pub fn rate(&self, wanted: &Key) -> Option<f64> {
        self.0.entries.iter().fold(None, |frontier, entry| match entry {
            Entry::Gain { key, ratio, rate, .. } if key == wanted => {
                Some(frontier.map_or(*rate, |old: f64| old.max(rate.min(old * ratio))))
            }
            Entry::Reset { key, rate, .. } if key == wanted => Some(*rate),
            _ => frontier,
        })
    }

    /// For a merged change that earned a label. `rate` is its median.
    pub fn add_gain(&mut self, key: Key, record: String, ratio: f64, rate: f64) -> Result<()> {
        ensure!(
            [ratio, rate].iter().all(|number| number.is_finite() && *number > 0.0),
            "a gain needs a measured ratio and rate"
        );
        let counted = |entry: &Entry| matches!(entry, Entry::Gain { key: old, record: same, .. } if *old == key && *same == record);
        ensure!(!self.0.entries.iter().any(counted), "{record} is in the frontier already");
        self.0.append(Entry::Gain { key, record, ratio, rate })
    }

    /// The only way down.
    pub fn reset(&mut self, key: Key, rate: f64, why: String) -> Result<()> {
        ensure!(rate.is_finite() && rate > 0.0 && !why.trim().is_empty(), "a reset needs a rate and a reason");
        self.0.append(Entry::Reset { key, rate, why })
    }
}
