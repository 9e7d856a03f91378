//! Prefill, decode and resident memory, by each engine's batched benchmark.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Program, Workload, decisions, list};
use crate::profile::Stage;
use crate::record::{Inputs, Measured, Sample};
use crate::spec::{Axis, Cell, Device, Gate};

/// On a GPU llama.cpp is cold until a pass of this many tokens has run.
const WARM_TOKENS: usize = 4096;

/// In llama-batched-bench's names: `pp` prompt tokens and `tg` generated ones for each of `pl` sequences, and seconds.
#[derive(Deserialize)]
struct Row {
    pp: usize,
    tg: usize,
    pl: usize,
    t_pp: f64,
    t_tg: f64,
    least_t_tg: Option<f64>,
    #[serde(default)]
    profile: Vec<Stage>,
}

/// One result for each of the workload's gates.
pub fn leg(program: &Program, workload: &Workload, inputs: &Inputs) -> Result<Vec<Measured>> {
    // The first row is a warm-up. It is added to whichever list multiplies the work least.
    let mut contexts = workload.sizes(|gate| &gate.context);
    let mut concurrencies = workload.sizes(|gate| &gate.concurrency);
    let warm = if workload.device == Device::Cuda { WARM_TOKENS } else { contexts[0] };
    if concurrencies == [1] {
        contexts.insert(0, warm)
    } else {
        concurrencies.insert(0, warm.div_ceil(contexts[0]))
    }
    let most = |sizes: &[usize]| sizes.iter().copied().max().unwrap_or(1);
    let values = [
        ("contexts", list(&contexts)),
        ("concurrencies", list(&concurrencies)),
        ("generate", workload.generate().to_string()),
        ("pool", workload.pool(most(&concurrencies), most(&contexts)).to_string()),
    ];
    let mut process = program.spawn(workload, &values)?;
    let mut resident = None;
    // The peak cannot be read once the process has ended, but it does not fall while memory is given back.
    while process.child.try_wait()?.is_none() {
        resident = process.peak_resident_bytes().or(resident);
        std::thread::sleep(Duration::from_millis(20));
    }
    let output = process.finish()?;

    let rows: Vec<Row> =
        output.lines().filter_map(|line| serde_json::from_str(&line[line.find('{')?..]).ok()).collect();
    let measure = |gate: &Gate| {
        let mut measured = Measured { inputs: inputs.clone(), decisions: decisions(&output), samples: Vec::new() };
        for cell in gate.cells() {
            let row = rows.iter().rfind(|row| (row.pp, row.pl) == (cell.context, cell.concurrency));
            let row = row.with_context(|| format!("{} gave no row for {cell:?}", program.binary.display()))?;
            measured.samples.push(row.sample(gate.axis, cell, resident)?);
            if gate.axis == Axis::Decode {
                measured.decisions.extend(row.profile.iter().filter_map(|stage| stage.note(gate, cell)));
            }
        }
        Ok(measured)
    };
    workload.gates.iter().map(measure).collect()
}

impl Row {
    /// `resident` is the peak of the process that printed it.
    fn sample(&self, axis: Axis, cell: Cell, resident: Option<f64>) -> Result<Sample> {
        Ok(match axis {
            Axis::Prefill => Sample { cell, tokens: self.pl * self.pp, cost: self.t_pp, least_cost: None },
            Axis::Resident => {
                let cost = resident.context("the engine's resident memory could not be read")?;
                Sample { cell, tokens: self.pl * self.tg, cost, least_cost: None }
            }
            _ => Sample { cell, tokens: self.pl * self.tg, cost: self.t_tg, least_cost: self.least_t_tg },
        })
    }
}
