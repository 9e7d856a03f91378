//! The label that a change earns against its base.

use serde::Deserialize;

use crate::ratio::Ratios;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    degraded_below: f64,
    guard: f64,
    least_gain: f64,
    difficulty_slope: f64,
    most_difficulty: f64,
    most_inflation: f64,
    /// The largest first, each with the least effect that earns it.
    labels: Vec<(String, f64)>,
}

pub struct Evidence {
    /// Head over base in the cell that the change named beforehand.
    pub primary: Ratios,
    /// The cells of the primary and guard rows, by name.
    pub guards: Vec<(String, Ratios)>,
    /// The base's median rate in the primary cell.
    pub base_rate: f64,
    /// The oracle's rate in that cell, on the anchor row.
    pub anchor_rate: Option<f64>,
    pub frontier: Option<f64>,
}

#[derive(Debug, PartialEq)]
pub enum Score {
    Reject(String),
    Inconclusive(String),
    /// No label, if the gain is too small or not seen in every pair.
    Scored {
        label: Option<String>,
        gain: f64,
    },
}

impl Rules {
    pub fn score(&self, evidence: &Evidence) -> Score {
        if evidence.frontier.is_some_and(|frontier| evidence.base_rate < self.degraded_below * frontier) {
            return Score::Inconclusive(
                "the base runs well below its frontier, so the machine is cold or degraded".into(),
            );
        }
        let cells = evidence.guards.iter().map(|(name, ratios)| (name.as_str(), ratios));
        let slower =
            cells.chain([("the primary cell", &evidence.primary)]).filter(|(_, ratios)| ratios.median() < self.guard);
        if let Some((name, ratios)) = slower.min_by(|a, b| a.1.range().1.total_cmp(&b.1.range().1)) {
            let finding = format!("{name} runs at {:.3} of the base", ratios.median());
            return if ratios.range().1 < 1.0 { Score::Reject(finding) } else { Score::Inconclusive(finding) };
        }
        let gain = evidence.primary.median() - 1.0;
        if gain <= self.least_gain || evidence.primary.range().0 <= 1.0 {
            return Score::Scored { label: None, gain };
        }
        let Some(anchor_rate) = evidence.anchor_rate else {
            return Score::Inconclusive("the oracle has no rate for this cell on the anchor row".into());
        };
        // A gain is sized against the oracle, and counts for more once past it, where gains come harder.
        let standing = evidence.base_rate / anchor_rate;
        let difficulty = (1.0 + self.difficulty_slope * (standing - 1.0).max(0.0)).min(self.most_difficulty);
        let effect = gain * (difficulty * standing).min(self.most_inflation);
        Score::Scored {
            label: self.labels.iter().find(|(_, least)| effect >= *least).map(|(name, _)| name.clone()),
            gain,
        }
    }
}
