//! The report's Markdown.

use std::collections::BTreeSet;

use super::{Point, ladders, profile, word};
use crate::drafting::best_depth;
use crate::pairs::Arm;
use crate::project::Project;
use crate::ratio::Verdict;
use crate::record::{Record, Sample, Weights, median, median_rate};
use crate::scenario::{Note, best_setup, failed_setups};
use crate::spec::{Axis, Cell, Device, Gate, Spec};

const OLDER_ENGINE: &str = "an older engine";

pub(super) fn thousands(number: f64) -> String {
    match number.round() as u64 {
        ..100 => format!("{number:.1}"),
        whole @ ..1000 => whole.to_string(),
        whole => format!("{},{:03}", whole / 1000, whole % 1000),
    }
}

fn nats(kl: f64) -> String {
    if kl < 1e-4 { format!("{kl:.1e}") } else { format!("{kl:.5}") }
}

/// Whether the source that a record's gate runs had changed by the newest record on its device.
fn is_older(project: &Project, record: &Record) -> bool {
    let on_device = project.records.iter().filter(|other| other.device == record.device);
    let latest = on_device.max_by_key(|other| other.stem());
    latest.is_some_and(|latest| !latest.ours.runs_same_source(&record.ours, record.gate.axis))
}

/// What a reader must know beside a record's figures.
fn caveats(project: &Project, record: &Record) -> impl Iterator<Item = &'static str> {
    let notes = [
        matches!(record.weights, Weights::Synthetic { .. }).then_some("synthetic weights"),
        is_older(project, record).then_some(OLDER_ENGINE),
        (!record.blind.is_empty()).then_some("blind to a signal"),
        record.gate.decisions.values().any(|choice| choice == "host-quantized").then_some("n-gram table on the host"),
        record.gate.is_portable().then_some("portable kernels"),
    ];
    notes.into_iter().flatten()
}

/// Names the model, if it is cut down from the published one.
fn cut_note(record: &Record) -> Option<String> {
    let artifact = record.gate.artifact.as_ref()?;
    let model = artifact.shape.as_ref().or(artifact.repo.as_ref())?;
    let table = artifact.ngram_rows.map(|rows| format!(" and {} million n-gram rows", rows as f64 / 1e6));
    Some(format!("{model} cut to {} layers{}", artifact.layers?, table.unwrap_or_default()))
}

/// What the figures of a drafting gate's cell are of.
fn drafting_notes(record: &Record, cell: Cell) -> impl Iterator<Item = String> {
    let notes = [
        acceptance(record).map(|rates| format!("synthetic acceptance {rates}")),
        best_depth(&record.legs, cell).map(|depth| format!("the oracle at depth {depth}")),
        record.gate.is_against_plain().then(|| "against Pronghorn with drafting off".into()),
    ];
    notes.into_iter().flatten()
}

/// What the figures of a scenario's cell are of.
fn scenario_notes(record: &Record, cell: Cell) -> impl Iterator<Item = String> {
    let gate = &record.gate;
    let ours = record.legs.iter().rfind(|leg| leg.arm == Arm::Subject && leg.discarded.is_none());
    let note = |note| ours?.measured.note(note, gate, cell);
    let experts = note(Note::Hits).zip(note(Note::FetchedBytes));
    let notes = [
        gate.card_gib().map(|gib| format!("in {gib} GiB of the card")),
        gate.host_gib()
            .and(note(Note::ResidentBytes))
            .map(|bytes| format!("{:.1} GiB resident", bytes / f64::from(1 << 30))),
        experts.map(|(hits, bytes)| format!("{:.0}% hits and {}", 100.0 * hits, fetched(gate, bytes))),
        best_setup(&record.legs, gate, cell).map(|flags| format!("the oracle with `{flags}`")),
        Some(failed_setups(&record.legs, gate, cell))
            .filter(|&count| count > 0)
            .map(|count| format!("{count} of the oracle's setups failed")),
        gate.is_against_base()
            .then(|| format!("against Pronghorn without its `{}` option", gate.options().join("` and `"))),
    ];
    notes.into_iter().flatten()
}

/// A record has the bytes for each generated token, but nearly all of a first token's are its prompt's.
fn fetched(gate: &Gate, bytes_a_token: f64) -> String {
    match gate.axis {
        Axis::Ttft => format!("{:.0} MB fetched a request", bytes_a_token * gate.generate as f64 / 1e6),
        _ => format!("{:.0} MB fetched a token", bytes_a_token / 1e6),
    }
}

fn acceptance(record: &Record) -> Option<String> {
    Some(record.gate.acceptance()?.replace(',', ", "))
}

fn machine(record: &Record) -> String {
    record.host.gpu.clone().filter(|_| record.device == Device::Cuda).unwrap_or_else(|| record.host.processor())
}

fn joined(words: impl IntoIterator<Item = impl Into<String>>) -> String {
    let sorted: BTreeSet<String> = words.into_iter().map(Into::into).collect();
    Vec::from_iter(sorted).join("; ")
}

/// Says which builds the figures are of, as the source may have moved on since.
fn commits<'a>(records: impl Iterator<Item = &'a Record>) -> String {
    let commits: BTreeSet<_> = records.map(|record| format!("`{:.7}`", record.ours.commit)).collect();
    let noun = if commits.len() == 1 { "commit" } else { "commits" };
    format!("Measured at {noun} {}.", Vec::from_iter(commits).join(", "))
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
        None => format!(" of {:?}", gate.threshold?),
    };
    let shares = gate.bandwidth_share().zip(median(&record.legs, Arm::Subject, cell, Sample::bandwidth_share));
    let or_bandwidth = shares.map_or(String::new(), |(wanted, reached)| {
        format!(", or {:.0}% of the bandwidth where {:.0}% is asked", 100.0 * reached, 100.0 * wanted)
    });
    let ratio = format!("{:.2} ({:.2} to {:.2}){bar}{or_bandwidth}", result.figure, result.range.0, result.range.1);
    Some([own(Arm::Subject)?, own(Arm::Reference)?, ratio])
}

/// A table's line for each cell that has been run.
pub fn gate_lines(project: &Project, spec: &Spec, gate: &Gate) -> String {
    let line = |cell: Cell| {
        let record = project.deciding(spec, gate, cell)?;
        let gate = &spec.gate_at(gate, cell);
        let figures = figures(record, gate, cell).unwrap_or(["", "", "owed"].map(Into::into)).join(" | ");
        let verdict = word(record.result(gate, cell).map(|result| result.verdict));
        let cut_short = project.cut_short(spec, gate, cell).map(|_| "a later run was cut short");
        let caveats = caveats(project, record).chain(cut_short).map(String::from);
        let notes = joined(
            caveats.chain(cut_note(record)).chain(drafting_notes(record, cell)).chain(scenario_notes(record, cell)),
        );
        Some(format!("| {} | {} | {} | {figures} | {verdict} | {notes} |\n", gate.id, cell.context, cell.concurrency))
    };
    gate.cells().into_iter().filter_map(line).collect()
}

pub fn results(project: &Project) -> String {
    let mut summary = String::from("| Row | State | Gates | Pass | Fail | Undecided |\n|---|---|--:|--:|--:|--:|\n");
    let mut sections = String::new();
    for spec in &project.specs {
        let count = |verdict| spec.gates.iter().filter(|gate| project.verdict(spec, gate) == Some(verdict)).count();
        let all = spec.gates.len();
        let pass = count(Verdict::Pass);
        let fail = count(Verdict::Fail);
        let state = format!("{:?}", spec.state).to_lowercase();
        summary += &format!("| {} | {state} | {all} | {pass} | {fail} | {} |\n", spec.title(), all - pass - fail);

        let records = || spec.cells().filter_map(|(gate, cell)| Some(&project.deciding(spec, gate, cell)?.value));
        if records().next().is_some() {
            let machines = joined(records().map(machine));
            sections += &format!("\n## {}\n\n{machines}. {}\n\n", spec.title(), commits(records()));
            sections += "| Gate | Context | Sequences | Pronghorn | Oracle | Result | Verdict | Notes |\n";
            sections += "|---|--:|--:|--:|--:|---|---|---|\n";
            sections.extend(spec.gates.iter().map(|gate| gate_lines(project, spec, gate)));
            let unmeasured = spec.gates.iter().filter(|gate| project.verdict(spec, gate).is_none());
            let unmeasured: Vec<_> = unmeasured.map(|gate| gate.id.as_str()).collect();
            if !unmeasured.is_empty() {
                sections += &format!("\nNot yet measured in every cell: {}.\n", unmeasured.join(", "));
            }
            sections += &profile::table(project, spec);
        }
    }
    summary + &sections
}

/// The highest mean KL of a row's accuracy cells. Synthetic weights hide faults, so there the sensitive cut's is taken.
/// The table's footnote speaks only of the speeds, so this says itself if an older engine gave it.
fn worst_kl(project: &Project, spec: &Spec) -> Option<String> {
    let cells = spec.cells().filter(|(gate, _)| gate.axis == Axis::Accuracy);
    let readings = cells.filter_map(|(gate, cell)| {
        let record = project.deciding(spec, gate, cell)?;
        let kl = record.mean(cell, true, |draw| draw.kl).or_else(|| record.mean(cell, false, |draw| draw.kl))?;
        Some((kl, record))
    });
    let (kl, record) = readings.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let caveat = if is_older(project, record) { format!(" ({OLDER_ENGINE})") } else { String::new() };
    Some(nats(kl) + &caveat)
}

/// The decode ladders, a row to a line, and each row's worst agreement.
pub fn headline(project: &Project) -> String {
    let ladders = ladders(project);
    let points = || ladders.iter().flat_map(|(_, points)| points);
    let concurrencies: BTreeSet<_> = points().map(|point| point.concurrency).collect();
    if concurrencies.is_empty() {
        return "No decode ladder has been recorded.\n".into();
    }
    let heads: String = concurrencies.iter().map(|count| format!(" {count} |")).collect();
    let mut text = format!("| Sequences |{heads} KL |\n|---|{}\n", "--:|".repeat(concurrencies.len() + 1));
    for (spec, points) in &ladders {
        text += &format!("| {} |", spec.title());
        for &concurrency in &concurrencies {
            text += &match points.iter().find(|point| point.concurrency == concurrency) {
                Some(Point { verdict: Verdict::Inconclusive, .. }) => " owed |".into(),
                Some(Point { ours, ratio, .. }) => format!(" {} ({ratio:.1}×) |", thousands(*ours)),
                None => " |".into(),
            };
        }
        text += &worst_kl(project, spec).map_or(" |\n".into(), |kl| format!(" {kl} |\n"));
    }
    text + &footnote(project, &points().map(|point| point.record).collect::<Vec<_>>())
}

/// Where and on what the figures of a README's table were measured.
fn footnote(project: &Project, records: &[&Record]) -> String {
    let caveats = records.iter().flat_map(|record| caveats(project, record));
    let caveats = joined(caveats.filter(|note| !note.starts_with("n-gram")));
    let caveats = if caveats.is_empty() { caveats } else { format!(": **{caveats}**") };
    let machines = joined(records.iter().map(|record| machine(record)));
    format!("\n{machines}{caveats}. {}\n", commits(records.iter().copied()))
}

/// A line of [`one_stream_drafting`], and its record.
fn one_stream_line<'a>(project: &'a Project, spec: &Spec) -> Option<(String, &'a Record)> {
    let (gate, cell) = spec.cells().find(|(gate, cell)| gate.is_against_best_depth() && cell.concurrency == 1)?;
    let Point { ours, oracle, ratio, verdict, record, .. } = Point::of(project, spec, gate, cell)?;
    let figures = match verdict {
        Verdict::Inconclusive => "owed | owed".into(),
        _ => format!("{} ({ratio:.1}×) | {}", thousands(ours), thousands(oracle)),
    };
    let depth = best_depth(&record.legs, cell)?;
    Some((format!("| {} | {figures} | {depth} | {} |\n", spec.title(), acceptance(record)?), record))
}

/// The served rate of one stream with both engines drafting. Empty until a row has been measured.
pub fn one_stream_drafting(project: &Project) -> String {
    let specs = project.specs.iter().filter(|spec| spec.device == Device::Cuda);
    let (lines, records): (String, Vec<_>) = specs.filter_map(|spec| one_stream_line(project, spec)).unzip();
    if records.is_empty() {
        return String::new();
    }
    let lead = "The next table gives the tokens per second that one stream gets with speculative decoding. Both engines accept\n\
        draft tokens at the same **synthetic acceptance** rates.";
    let heads = "| Model | Pronghorn | llama.cpp | llama.cpp's best draft depth | Acceptance at depths 1 to 3 |\n|---|--:|--:|--:|---|";
    format!("\n{lead}\n\n{heads}\n{lines}{}", footnote(project, &records))
}
