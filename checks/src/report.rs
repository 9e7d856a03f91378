//! Tables made from the specs and the records. A page has them between two markers, and they are never typed.

use serde_json::{Value, json};

use crate::document::{Finding, read_text};
use crate::project::Project;
use crate::ratio::Verdict;
use crate::record::Weights;
use crate::spec::{Axis, Cell, Gate, Spec};

pub const PAGE: &str = "docs/gates.md";
const START: &str = "<!-- Made by `gate report`. -->\n";
const END: &str = "<!-- End of the report. -->";

fn word(verdict: Option<Verdict>) -> String {
    verdict.map_or("not measured".into(), |verdict| format!("{verdict:?}").to_lowercase())
}

pub fn json(project: &Project) -> Value {
    let gates = project.specs.iter().flat_map(|spec| spec.gates.iter().map(move |gate| (spec, gate)));
    let entries = gates.map(|(spec, gate)| {
        let cell = |cell: Cell| {
            let result = project.result(spec, gate, cell);
            let mut entry = json!(cell);
            entry["record"] = project.newest(spec, gate, cell).map(|record| record.path.as_str()).into();
            entry["verdict"] = word(result.as_ref().map(|result| result.verdict)).into();
            entry[if gate.axis == Axis::Accuracy { "kl" } else { "ratio" }] = result.as_ref().map(|result| result.figure).into();
            entry["range"] = json!(result.map(|result| result.range));
            entry
        };
        let cells: Value = gate.cells().into_iter().map(cell).collect();
        json!({"row": spec.row, "gate": gate.id, "threshold": gate.threshold, "verdict": word(project.verdict(spec, gate)), "cells": cells})
    });
    entries.collect()
}

/// None for a cell that has never been run.
pub fn cell_line(project: &Project, spec: &Spec, gate: &Gate, cell: Cell) -> Option<String> {
    let record = project.newest(spec, gate, cell)?;
    let result = record.result(gate, cell);
    let figure = match &result {
        Some(result) if gate.axis == Axis::Accuracy => {
            format!(
                "KL {:.5}{}",
                result.figure,
                if result.figure > record.accuracy.warning_kl { " (high)" } else { "" }
            )
        }
        Some(result) if result.verdict != Verdict::Inconclusive => {
            format!("{:.2} ({:.2} to {:.2}) of {:.1}", result.figure, result.range.0, result.range.1, gate.threshold?)
        }
        _ => "owed".into(),
    };
    let latest = project.records.iter().max_by_key(|record| record.stem())?;
    let notes = [
        matches!(record.weights, Weights::Synthetic { .. }).then_some("synthetic weights"),
        (record.ours.engine_hash != latest.ours.engine_hash).then_some("an older engine"),
        (!record.blind.is_empty()).then_some("blind to a signal"),
    ];
    let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let (Cell { context, concurrency }, verdict) = (cell, word(result.map(|result| result.verdict)));
    Some(format!("| {} | {} | {context} | {concurrency} | {figure} | {verdict} | {notes} |\n", spec.row, gate.id))
}

pub fn tables(project: &Project) -> String {
    let mut text = String::from("| Row | State | Gates | Pass | Fail | Undecided |\n|---|---|--:|--:|--:|--:|\n");
    let mut cells = String::new();
    for spec in &project.specs {
        let count = |verdict| spec.gates.iter().filter(|gate| project.verdict(spec, gate) == Some(verdict)).count();
        let (all, pass, fail, state) =
            (spec.gates.len(), count(Verdict::Pass), count(Verdict::Fail), format!("{:?}", spec.state));
        text +=
            &format!("| {} | {} | {all} | {pass} | {fail} | {} |\n", spec.row, state.to_lowercase(), all - pass - fail);
        cells.extend(
            spec.gates
                .iter()
                .flat_map(|gate| gate.cells().into_iter().filter_map(move |cell| cell_line(project, spec, gate, cell))),
        );
    }
    let heading = "\n| Row | Gate | Context | Sequences | Result | Verdict | Notes |\n|---|---|--:|--:|---|---|---|\n";
    text + if cells.is_empty() { "" } else { heading } + &cells
}

/// The page as it is, and as it should be.
pub fn page(project: &Project) -> Result<(String, String), Finding> {
    let text = read_text(&project.root, PAGE)?;
    let parts = text.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    let unmarked = || Finding {
        file: PAGE.into(),
        line: 1,
        problem: "the report's markers are missing".into(),
        fix: "restore them",
    };
    let fresh =
        parts.map(|(before, after)| format!("{before}{START}{}{END}{after}", tables(project))).ok_or_else(unmarked)?;
    Ok((text, fresh))
}

pub fn checklist(project: &Project) -> Vec<Finding> {
    let stale = |(old, new): (String, String)| {
        let line = old.lines().zip(new.lines()).position(|(old, new)| old != new)? + 1;
        Some(Finding {
            file: PAGE.into(),
            line,
            problem: "the table is not what the records give".into(),
            fix: "run `gate report`",
        })
    };
    page(project).map_or_else(Some, stale).into_iter().collect()
}
