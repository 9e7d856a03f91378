//! Records against themselves, their specs and their history. These catch inconsistency, not forgery: trust comes from
//! being able to run a record's commands again.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::legs::legs;
use super::{AGAIN, Auditor};
use crate::change::Change;
use crate::document::Finding;
use crate::drafting::best_depth;
use crate::legs::{base_command, our_command, plain_command};
use crate::pairs::{Arm, Leg, Outcome};
use crate::profile;
use crate::project::Project;
use crate::ratio::Verdict;
use crate::record::{Measured, Record, SCHEMA, SMOKE, watched};
use crate::scenario::{Note, OF_THE_HARNESS, best_setup};
use crate::spec::{Axis, Gate, Spec};

pub fn records(project: &Project) -> Vec<Finding> {
    let mut findings = Vec::new();
    for record in project.records.iter().filter(|record| record.gate.id != SMOKE) {
        let audit = &mut Auditor { document: record, findings: &mut findings };
        schema(audit, record.schema);
        audit.require(
            record.ours.clean,
            "\"clean\": false",
            "the engine's source was uncommitted",
            "commit, build and run again",
        );
        let timed = record.is_complete() && record.gate.axis != Axis::Accuracy;
        let wanted = if timed { project.config.pairs.on(record.device) } else { 0 };
        legs(audit, project, &record.legs, &watched(record.device, &record.blind), wanted);
        // A record that something newer has replaced need no longer fit the spec.
        let Some((spec, gate)) = project.spec(&record.row).and_then(|spec| Some((spec, spec.gate(&record.gate.id)?)))
        else {
            continue;
        };
        let decides = |cell| project.deciding(spec, gate, cell).is_some_and(|deciding| deciding.path == record.path);
        if gate.cells().into_iter().any(decides) {
            against_spec(audit, project, spec, gate, record);
        }
    }
    for spec in &project.specs {
        debts(&mut Auditor { document: spec, findings: &mut findings }, project, spec);
    }
    for change in project.scores() {
        match change {
            Ok(change) => score(&mut Auditor { document: &change, findings: &mut findings }, project, &change),
            Err(unreadable) => findings.push(unreadable),
        }
    }
    findings
}

fn schema<T>(audit: &mut Auditor<T>, schema: u32) {
    audit.require(schema == SCHEMA, "\"schema\"", "its schema is unknown", "use newer checks");
}

fn score(audit: &mut Auditor<Change>, project: &Project, change: &Change) {
    schema(audit, change.schema);
    let wanted = if change.outcome == Some(Outcome::Completed) { project.config.pairs.score } else { 0 };
    for timed in &change.timed {
        legs(audit, project, &timed.legs, &watched(change.device, &change.blind), wanted);
    }
}

fn against_oracle(audit: &mut Auditor<Record>, project: &Project, spec: &Spec, gate: &Gate, record: &Record) {
    let Some(oracle) = project.oracle(&gate.denominator) else { return };
    audit.require(
        oracle.gateable,
        "\"denominator\"",
        "its oracle is not gateable",
        "run `gate smoke` and name that record as evidence",
    );
    let production = oracle.command_for(&spec.row, spec.device, &spec.resolve(gate));
    audit.require(
        production.as_ref() == Some(&record.oracle.command),
        "\"command\"",
        "the oracle's command is not its production one",
        AGAIN,
    );
    if gate.is_against_best_depth() && record.is_complete() {
        let is_best = record.gate.cells().into_iter().all(|cell| best_depth(&record.legs, cell).is_some());
        audit.require(is_best, "\"legs\"", "the oracle was not run at the best of all its depths", AGAIN);
    }
    if !gate.oracle_setups().is_empty() && record.is_complete() {
        let is_best = record.gate.cells().into_iter().all(|cell| best_setup(&record.legs, gate, cell).is_some());
        audit.require(is_best, "\"legs\"", "the oracle was not run at the best of all its setups", AGAIN);
    }
}

/// `command` is the one that the denominator must have had, and `how` describes it.
fn against_itself(audit: &mut Auditor<Record>, record: &Record, command: &str, how: &str) {
    let is_same = record.oracle.binary_sha256 == record.ours.binary_sha256 && record.oracle.command == command;
    audit.require(is_same, "\"command\"", format!("its denominator is not the same binary {how}"), AGAIN);
}

fn has_expert_counts(audit: &mut Auditor<Record>, gate: &Gate, record: &Record) {
    let has_counts = |leg: &Leg<Measured>, cell| {
        [Note::Hits, Note::FetchedBytes].into_iter().all(|note| leg.measured.note(note, gate, cell).is_some())
    };
    let mut ours = record.legs.iter().filter(|leg| leg.arm == Arm::Subject);
    let all_have = ours.all(|leg| record.gate.cells().into_iter().all(|cell| has_counts(leg, cell)));
    audit.require(gate.card_gib().is_none() || all_have, "\"legs\"", "a leg lacks the expert cache's counts", AGAIN);
}

/// Pronghorn must have kept within the memory that the gate allows.
fn within_memory(audit: &mut Auditor<Record>, gate: &Gate, record: &Record) {
    for (note, gib, place) in
        [(Note::CardBytes, gate.card_gib(), "card"), (Note::ResidentBytes, gate.host_gib(), "host")]
    {
        let Some(gib) = gib else { continue };
        let mut ours = record.legs.iter().filter(|leg| leg.arm == Arm::Subject);
        let fits = |bytes: f64| bytes <= (gib << 30) as f64;
        let kept = ours.all(|leg| {
            record.gate.cells().into_iter().all(|cell| leg.measured.note(note, gate, cell).is_some_and(fits))
        });
        audit.require(
            kept,
            "\"legs\"",
            format!("Pronghorn was not seen to keep within {gib} GiB of the {place}"),
            AGAIN,
        );
    }
}

fn against_spec(audit: &mut Auditor<Record>, project: &Project, spec: &Spec, gate: &Gate, record: &Record) {
    if gate.is_against_plain() {
        against_itself(audit, record, &plain_command(&record.gate, record.device), "with drafting off");
    } else if gate.is_against_base() {
        against_itself(audit, record, &base_command(&record.gate, record.device), "without the gate's options");
    } else {
        against_oracle(audit, project, spec, gate, record);
    }
    let timed_command = profile::without_flags(&record.ours.command);
    if gate.is_drafting() {
        let is_default = timed_command == our_command(&record.gate, record.device);
        audit.require(is_default, "\"ours\"", "Pronghorn did not draft by default at the gate's rates", AGAIN);
    }
    if gate.is_scenario() {
        let is_the_gates = timed_command == our_command(&record.gate, record.device);
        audit.require(is_the_gates, "\"ours\"", "Pronghorn's command is not the one that the gate gives", AGAIN);
        within_memory(audit, gate, record);
        has_expert_counts(audit, gate, record);
    }
    let same_limits = gate.axis != Axis::Accuracy || record.accuracy == project.config.accuracy;
    audit.require(same_limits, "\"same_top\"", "it was judged by other accuracy limits", AGAIN);
    let ours = record.legs.iter().filter(|leg| leg.arm == Arm::Subject).map(|leg| &leg.measured.decisions);
    let reported: Vec<_> = ours.chain(record.draws.iter().map(|draw| &draw.decisions)).collect();
    for (id, choice) in
        spec.resolve(gate).decisions.into_iter().filter(|(id, _)| !OF_THE_HARNESS.contains(&id.as_str()))
    {
        let agrees = reported.iter().all(|decisions| decisions.get(&id) == Some(&choice));
        audit.require(agrees, &format!("\"{id}\""), format!("decision {id} was not the spec's {choice}"), AGAIN);
    }
}

fn debts(audit: &mut Auditor<Spec>, project: &Project, spec: &Spec) {
    let mut undecided = Vec::new();
    for (gate, cell) in spec.cells() {
        let Some(record) = project.deciding(spec, gate, cell) else { continue };
        if project.result(spec, gate, cell).is_none_or(|result| result.verdict == Verdict::Inconclusive) {
            undecided.push((&gate.id, &record.path));
        }
    }
    undecided.dedup();
    let owed: Vec<_> = spec.owed.iter().map(|owed| (&owed.gate, &owed.record)).collect();
    for (gate, path) in undecided.iter().filter(|debt| !owed.contains(debt)) {
        audit.require(
            false,
            &format!("id: {gate}"),
            format!("{path} is undecided and not owed"),
            "add it to `owed`, or run the gate again",
        );
    }
    // A run cut short after a complete one may be owed, but need not be.
    let cut_short = project.runs_cut_short(spec);
    for (_, path) in owed.iter().filter(|debt| !undecided.contains(debt)) {
        let is_cut_short = cut_short.iter().any(|record| record.path == **path);
        audit.require(is_cut_short, path, format!("{path} is owed, but is settled"), "take it out of `owed`");
    }
}

/// Records are never edited or removed, and logs only grow.
pub fn history(project: &Project) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for command in [["log", "--format="], ["diff", "HEAD"]] {
        let options = ["--numstat", "--no-renames", "--diff-filter=MD", "--", "records"];
        let output = Command::new("git")
            .args(command)
            .args(options)
            .current_dir(&project.root)
            .output()
            .context("cannot run git")?;
        ensure!(output.status.success(), "git: {}", String::from_utf8_lossy(&output.stderr).trim());
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            if let [_, removed, file] = line.splitn(3, '\t').collect::<Vec<_>>()[..]
                && !(removed == "0" && file.ends_with(".jsonl"))
            {
                let problem = "it was changed after it was committed".into();
                findings.push(Finding {
                    file: file.into(),
                    line: 1,
                    problem,
                    fix: "restore it, and add a new record instead",
                });
            }
        }
    }
    Ok(findings)
}
