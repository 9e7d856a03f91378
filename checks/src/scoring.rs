//! Scores a change: gathers the evidence from its record and the project's, and applies the rules of `score`.

use anyhow::{Context, Result};

use crate::change::{Change, Timed, kind_of_machine};
use crate::frontier::Frontier;
use crate::pairs::{Arm, Outcome};
use crate::project::Project;
use crate::record::{median_rate, ratios};
use crate::score::{Evidence, Score};
use crate::spec::Gate;

impl Change {
    /// The oracle's newest rate in the same cell of the anchor row, on this kind of machine.
    fn anchor_rate(&self, project: &Project) -> Option<f64> {
        let Timed { row, gate, .. } = self.timed.first()?;
        let anchor_row = project.spec(row)?.anchor.as_ref().unwrap_or(row);
        let anchor = project.spec(anchor_row)?;
        let alike = |other: &&Gate| other.axis == gate.axis && (anchor.row != *row || other.id == gate.id);
        let records = project.records.iter().rev().filter(|record| {
            record.is_complete()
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
        let mut guards = Vec::new();
        for timed in &self.timed {
            for cell in timed.gate.cells() {
                let name = format!("{} {} {}x{}", timed.row, timed.gate.id, cell.context, cell.concurrency);
                let ratios = ratios(&timed.legs, cell).with_context(|| format!("{name} was not measured"))?;
                guards.push((name, ratios));
            }
        }
        Ok(project.config.score.score(&Evidence {
            primary: ratios(&self.first()?.legs, self.primary).context("the primary cell was not measured")?,
            guards,
            base_rate: self.rate(Arm::Reference)?,
            anchor_rate: self.anchor_rate(project),
            frontier: frontier.rate(&self.key()?),
        }))
    }
}
