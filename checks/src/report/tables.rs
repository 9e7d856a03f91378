//! The report's Markdown.

use std::collections::BTreeSet;

use super::{Rung, ladders, word};
use crate::pairs::Arm;
use crate::project::Project;
use crate::ratio::Verdict;
use crate::record::{Record, Weights, median, median_rate};
use crate::spec::{Axis, Cell, Device, Gate, Spec};

fn thousands(number: f64) -> String {
    match number.round() as u64 {
        ..100 => format!("{number:.1}"),
        whole @ ..1000 => whole.to_string(),
        whole => format!("{},{:03}", whole / 1000, whole % 1000),
    }
}

fn nats(kl: f64) -> String {
    if kl < 1e-4 { format!("{kl:.1e}") } else { format!("{kl:.5}") }
}

/// What a reader must know beside a record's figures.
fn caveats(project: &Project, record: &Record) -> impl Iterator<Item = &'static str> {
    let on_device = project.records.iter().filter(|other| other.device == record.device);
    let latest = on_device.max_by_key(|other| other.stem()).map(|other| &other.ours.engine_hash);
    let notes = [
        matches!(record.weights, Weights::Synthetic { .. }).then_some("synthetic weights"),
        (latest != Some(&record.ours.engine_hash)).then_some("an older engine"),
        (!record.blind.is_empty()).then_some("blind to a signal"),
        record.gate.decisions.values().any(|choice| choice == "host-quantized").then_some("n-gram table on the host"),
        record.gate.is_portable().then_some("portable kernels"),
    ];
    notes.into_iter().flatten()
}

fn machine(record: &Record) -> String {
    record.host.gpu.clone().filter(|_| record.device == Device::Cuda).unwrap_or_else(|| record.host.processor())
}

fn joined(words: impl IntoIterator<Item = impl Into<String>>) -> String {
    Vec::from_iter(words.into_iter().map(Into::into).collect::<BTreeSet<String>>()).join("; ")
}

/// Our figure, the oracle's, and the comparison.
fn figures(record: &Record, gate: &Gate, cell: Cell) -> Option<[String; 3]> {
    let result = record.result(gate, cell).filter(|result| result.verdict != Verdict::Inconclusive)?;
    if gate.axis == Axis::Accuracy {
        let same_top = 100.0 * record.mean(cell, false, |draw| draw.same_top)?;
        let high = if result.figure > record.accuracy.warning_kl { " (high)" } else { "" };
        let cut = record
            .mean(cell, true, |draw| draw.kl)
            .map(|kl| format!(", KL {} on the cut", nats(kl)))
            .unwrap_or_default();
        return Some([
            String::new(),
            String::new(),
            format!("KL {}{high}, same top {same_top:.0}%{cut}", nats(result.figure)),
        ]);
    }
    let own = |arm| {
        let cost = median(&record.legs, arm, cell, |sample| Some(sample.cost))?;
        Some(match gate.axis {
            Axis::DeviceMemory | Axis::HostMemory | Axis::Resident => format!("{:.2} GiB", cost / f64::from(1 << 30)),
            Axis::Ttft | Axis::Gap | Axis::Start | Axis::FirstStart => format!("{} ms", thousands(1000.0 * cost)),
            _ => thousands(median_rate(&record.legs, arm, cell)?),
        })
    };
    let bar = match gate.most_seconds {
        Some(seconds) => format!("; limit {seconds} s"),
        None => format!(" of {:.1}", gate.threshold?),
    };
    let ratio = format!("{:.2} ({:.2} to {:.2}){bar}", result.figure, result.range.0, result.range.1);
    Some([own(Arm::Subject)?, own(Arm::Reference)?, ratio])
}

/// A table's line for each cell that has been run.
pub fn gate_lines(project: &Project, spec: &Spec, gate: &Gate) -> String {
    let line = |cell: Cell| {
        let record = project.newest(spec, gate, cell)?;
        let figures = figures(record, gate, cell).unwrap_or(["", "", "owed"].map(Into::into)).join(" | ");
        let (verdict, notes) =
            (word(record.result(gate, cell).map(|result| result.verdict)), joined(caveats(project, record)));
        Some(format!("| {} | {} | {} | {figures} | {verdict} | {notes} |\n", gate.id, cell.context, cell.concurrency))
    };
    gate.cells().into_iter().filter_map(line).collect()
}

pub fn results(project: &Project) -> String {
    let mut summary = String::from("| Row | State | Gates | Pass | Fail | Undecided |\n|---|---|--:|--:|--:|--:|\n");
    let mut sections = String::new();
    for spec in &project.specs {
        let count = |verdict| spec.gates.iter().filter(|gate| project.verdict(spec, gate) == Some(verdict)).count();
        let (all, pass, fail) = (spec.gates.len(), count(Verdict::Pass), count(Verdict::Fail));
        let state = format!("{:?}", spec.state).to_lowercase();
        summary += &format!("| {} | {state} | {all} | {pass} | {fail} | {} |\n", spec.title(), all - pass - fail);

        let machines = joined(
            spec.cells().filter_map(|(gate, cell)| project.newest(spec, gate, cell)).map(|record| machine(record)),
        );
        if !machines.is_empty() {
            sections += &format!("\n## {}\n\n{machines}.\n\n", spec.title());
            sections += "| Gate | Context | Sequences | Pronghorn | Oracle | Result | Verdict | Notes |\n";
            sections += "|---|--:|--:|--:|--:|---|---|---|\n";
            sections.extend(spec.gates.iter().map(|gate| gate_lines(project, spec, gate)));
        }
    }
    summary + &sections
}

/// The decode ladders, a row to a line, and each row's worst agreement.
pub fn headline(project: &Project) -> String {
    let ladders = ladders(project);
    let rungs = || ladders.iter().flat_map(|(_, rungs)| rungs);
    let concurrencies: BTreeSet<_> = rungs().map(|rung| rung.concurrency).collect();
    if concurrencies.is_empty() {
        return "No decode ladder has been recorded.\n".into();
    }
    let heads: String = concurrencies.iter().map(|count| format!(" {count} |")).collect();
    let mut text = format!("| Sequences |{heads} KL |\n|---|{}\n", "--:|".repeat(concurrencies.len() + 1));
    for (spec, rungs) in &ladders {
        text += &format!("| {} |", spec.title());
        for &concurrency in &concurrencies {
            text += &match rungs.iter().find(|rung| rung.concurrency == concurrency) {
                Some(Rung { verdict: Verdict::Inconclusive, .. }) => " owed |".into(),
                Some(Rung { ours, ratio, .. }) => format!(" {} ({ratio:.1}×) |", thousands(*ours)),
                None => " |".into(),
            };
        }
        let accuracy = spec.cells().filter(|(gate, _)| gate.axis == Axis::Accuracy);
        let results = accuracy.filter_map(|(gate, cell)| project.result(spec, gate, cell));
        text += &results
            .map(|result| result.figure)
            .reduce(f64::max)
            .map_or(" |\n".into(), |kl| format!(" {} |\n", nats(kl)));
    }
    let caveats =
        joined(rungs().flat_map(|rung| caveats(project, rung.record)).filter(|note| !note.starts_with("n-gram")));
    let caveats = if caveats.is_empty() { caveats } else { format!(": **{caveats}**") };
    text + &format!("\n{}{caveats}.\n", joined(rungs().map(|rung| machine(rung.record))))
}
