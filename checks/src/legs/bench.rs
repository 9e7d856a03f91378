//! Prefill and decode, by each engine's batched benchmark.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Program, Workload, decisions};
use crate::record::{Measured, Sample};
use crate::spec::{Axis, Cell, Device};

/// On a GPU llama.cpp is cold until a pass of this many tokens has run.
const WARM_TOKENS: usize = 4096;

#[derive(Deserialize)]
struct Row {
    pp: usize,
    tg: usize,
    pl: usize,
    t_pp: f64,
    t_tg: f64,
}

pub fn leg(program: &Program, workload: &Workload) -> Result<Measured> {
    let gate = &workload.gate;
    // The first row is a warm-up. It is added to whichever list multiplies the work least.
    let (mut contexts, mut concurrencies) = (gate.context.clone(), gate.concurrency.clone());
    let warm = if workload.device == Device::Cuda { WARM_TOKENS } else { contexts[0] };
    if concurrencies == [1] {
        contexts.insert(0, warm)
    } else {
        concurrencies.insert(0, warm.div_ceil(contexts[0]))
    }
    let list = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let most = |sizes: &[usize]| sizes.iter().copied().max().unwrap_or(1);
    let values = [
        ("contexts", list(&contexts)),
        ("concurrencies", list(&concurrencies)),
        ("generate", gate.generate.to_string()),
        ("pool", workload.pool(most(&concurrencies), most(&contexts)).to_string()),
    ];
    let output = program.spawn(workload, &values)?.finish()?;

    let rows: Vec<Row> =
        output.lines().filter_map(|line| serde_json::from_str(&line[line.find('{')?..]).ok()).collect();
    let sample = |cell: Cell| {
        let row = rows.iter().rfind(|row| (row.pp, row.pl) == (cell.context, cell.concurrency));
        let row = row.with_context(|| format!("{} gave no row for {cell:?}", program.binary.display()))?;
        let (tokens, cost) = if gate.axis == Axis::Prefill { (row.pp, row.t_pp) } else { (row.tg, row.t_tg) };
        Ok(Sample { cell, tokens: row.pl * tokens, cost })
    };
    Ok(Measured {
        samples: gate.cells().into_iter().map(sample).collect::<Result<_>>()?,
        decisions: decisions(&output),
    })
}
