//! What is published from the specs and the records. A page has its tables between two markers, and they are never typed.

mod chart;
mod profile;
mod tables;

use serde_json::{Value, json};

pub use tables::gate_lines;

use crate::document::{Finding, read_text};
use crate::pairs::Arm;
use crate::project::Project;
use crate::ratio::Verdict;
use crate::record::{Record, Sample, median, median_rate};
use crate::spec::{Axis, Cell, Device, Gate, Spec};

pub const README: &str = "README.md";
pub const RESULTS: &str = "docs/results.md";
pub const CHART: &str = "docs/ladders.svg";
const START: &str = "<!-- Made by `gate report`. -->\n";
const END: &str = "<!-- End of the report. -->";

fn word(verdict: Option<Verdict>) -> String {
    verdict.map_or("not measured".into(), |verdict| format!("{verdict:?}").to_lowercase())
}

/// One concurrency of a row's decode ladder, in tokens a second.
struct Point<'a> {
    context: usize,
    concurrency: usize,
    ours: f64,
    oracle: f64,
    limit: Option<f64>,
    ratio: f64,
    verdict: Verdict,
    record: &'a Record,
}

impl<'a> Point<'a> {
    fn of(project: &'a Project, spec: &Spec, gate: &Gate, cell: Cell) -> Option<Self> {
        let record = project.deciding(spec, gate, cell)?;
        let result = project.result(spec, gate, cell)?;
        let limit = |sample: &Sample| Some(sample.tokens as f64 / sample.least_cost?);
        Some(Self {
            context: cell.context,
            concurrency: cell.concurrency,
            ours: median_rate(&record.legs, Arm::Subject, cell)?,
            oracle: median_rate(&record.legs, Arm::Reference, cell)?,
            limit: median(&record.legs, Arm::Subject, cell, limit),
            ratio: result.figure,
            verdict: result.verdict,
            record,
        })
    }
}

/// The measured decode cells at a row's shortest context, by concurrency.
fn ladder<'a>(project: &'a Project, spec: &Spec) -> Vec<Point<'a>> {
    let cells =
        || spec.cells().filter(|(gate, _)| gate.axis == Axis::Decode && !gate.is_portable() && !gate.is_scenario());
    let shortest = cells().map(|(_, cell)| cell.context).min();
    let mut points: Vec<_> = cells()
        .filter(|(_, cell)| Some(cell.context) == shortest)
        .filter_map(|(gate, cell)| Point::of(project, spec, gate, cell))
        .collect();
    points.sort_by_key(|point| point.concurrency);
    points
}

/// For each row on a GPU that has one.
fn ladders(project: &Project) -> Vec<(&Spec, Vec<Point<'_>>)> {
    let specs = project.specs.iter().filter(|spec| spec.device == Device::Cuda);
    specs.map(|spec| (&spec.value, ladder(project, spec))).filter(|(_, points)| !points.is_empty()).collect()
}

fn cell_json(project: &Project, spec: &Spec, gate: &Gate, cell: Cell) -> Value {
    let result = project.result(spec, gate, cell);
    let figure_name = if gate.axis == Axis::Accuracy { "kl" } else { "ratio" };
    let mut entry = json!(cell);
    entry["record"] = project.deciding(spec, gate, cell).map(|record| record.path.as_str()).into();
    entry["threshold"] = spec.gate_at(gate, cell).threshold.into();
    entry["verdict"] = word(result.as_ref().map(|result| result.verdict)).into();
    entry[figure_name] = result.as_ref().map(|result| result.figure).into();
    entry["range"] = json!(result.map(|result| result.range));
    entry["cut_short"] = project.cut_short(spec, gate, cell).map(|record| record.path.as_str()).into();
    entry
}

pub fn json(project: &Project) -> Value {
    let gates = project.specs.iter().flat_map(|spec| spec.gates.iter().map(move |gate| (spec, gate)));
    let entries = gates.map(|(spec, gate)| {
        let cells: Value = gate.cells().into_iter().map(|cell| cell_json(project, spec, gate, cell)).collect();
        json!({
            "row": spec.row,
            "gate": gate.id,
            "threshold": gate.threshold,
            "most_seconds": gate.most_seconds,
            "synthetic_acceptance": gate.acceptance_rates(),
            "verdict": word(project.verdict(spec, gate)),
            "cells": cells,
        })
    });
    entries.collect()
}

/// A published file as it is, and as it should be.
pub struct Published {
    pub path: &'static str,
    pub now: String,
    pub fresh: String,
}

pub fn files(project: &Project) -> Result<Vec<Published>, Finding> {
    let fault = |file: &str, problem: String, fix| Finding { file: file.into(), line: 1, problem, fix };
    let page = |path, tables: String| {
        let now = read_text(&project.root, path)?;
        let parts = now.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        let (before, after) =
            parts.ok_or_else(|| fault(path, "the report's markers are missing".into(), "restore them"))?;
        Ok(Published { path, fresh: format!("{before}{START}{tables}{END}{after}"), now })
    };
    let fresh = chart::svg(&ladders(project)).map_err(|error| fault(CHART, error.to_string(), "mend the records"))?;
    let chart = Published { path: CHART, now: read_text(&project.root, CHART).unwrap_or_default(), fresh };
    let headline = tables::headline(project) + &tables::one_stream_drafting(project);
    Ok(vec![page(README, headline)?, page(RESULTS, tables::results(project))?, chart])
}

pub fn checklist(project: &Project) -> Vec<Finding> {
    let stale = |Published { path, now, fresh }| {
        let line = now.lines().zip(fresh.lines()).take_while(|(now, fresh)| now == fresh).count() + 1;
        let problem = "this is not what the records give".into();
        (now != fresh).then(|| Finding { file: path.into(), line, problem, fix: "run `gate report`" })
    };
    files(project).map_or_else(|finding| vec![finding], |files| files.into_iter().filter_map(stale).collect())
}
