//! `gate stale`

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pronghorn_checks::spec::Gate;

use crate::measure::read_project;
use crate::setup::identify;

#[derive(Args)]
pub struct Stale {
    /// The binary to compare the records with
    #[arg(long, value_name = "FILE", default_value = "target/release/pronghorn")]
    pronghorn: PathBuf,
}

impl Stale {
    /// Prints a line for each row that has such gates, as `gate run` takes them.
    pub fn run(self) -> Result<()> {
        let project = read_project(".".as_ref())?;
        let (_, engine) = identify(&self.pronghorn, String::new())?;
        for spec in &project.specs {
            let is_current = |gate: &Gate, cell| {
                let record = project.deciding(spec, gate, cell);
                record.is_some_and(|record| record.is_complete() && record.ours.runs_same_source(&engine, gate.axis))
            };
            let stale = spec.gates.iter().filter(|gate| !gate.cells().into_iter().all(|cell| is_current(gate, cell)));
            let ids: Vec<_> = stale.map(|gate| gate.id.as_str()).collect();
            if !ids.is_empty() {
                writeln!(io::stdout(), "{} --gate {}", spec.row, ids.join(","))?;
            }
        }
        Ok(())
    }
}
