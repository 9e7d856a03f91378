//! `gate run` and `gate smoke`

use std::process::Command;

use anyhow::{Result, ensure};
use clap::Args;
use pronghorn_checks::legs::{self, Comparison};
use pronghorn_checks::pairs::{Arm, Leg, Outcome};
use pronghorn_checks::project::Project;
use pronghorn_checks::quiet::Readings;
use pronghorn_checks::ratio::Verdict;
use pronghorn_checks::record::{Record, SMOKE, watched};
use pronghorn_checks::spec::{Axis, Gate};
use pronghorn_checks::{profile, report};

use crate::measure::{self, Selection, find_spec, is_same_setup, prepare, save, timestamp};
use crate::setup::{Setup, output};
use crate::{FAIL, INCONCLUSIVE};

#[derive(Args)]
pub struct Run {
    /// The name of a spec
    row: String,
    /// Measure the chosen speed and memory gates in the same legs, which waits for fewer quiet windows
    #[arg(long)]
    together: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    setup: Setup,
}

fn read_project() -> Result<Project> {
    measure::read_project(".".as_ref())
}

fn new_path(record: &Record) -> String {
    format!("records/{}/{}-{}.json", record.row, timestamp(), record.gate.id)
}

/// The kept pairs of an interrupted run stand if nothing has changed, not even the boot.
fn resume(project: &Project, records: &mut [Record], comparisons: &mut [Comparison]) {
    let interrupted = |new: &Record| {
        let same = |old: &Record| is_same_setup(old, new) && old.blind == new.blind && old.ours == new.ours;
        project.records.iter().rfind(|old| same(old)).filter(|old| old.outcome.is_none())
    };
    let Some(olds) = records.iter().map(interrupted).collect::<Option<Vec<_>>>() else { return };
    let are_of_one_run = olds.iter().all(|old| old.nonce == olds[0].nonce && old.legs.len() == olds[0].legs.len());
    if !are_of_one_run {
        return;
    }
    for (record, old) in records.iter_mut().zip(olds) {
        record.legs = old.legs.clone();
        record.nonce = old.nonce;
    }
    comparisons.iter_mut().for_each(|comparison| comparison.workload.nonce = records[0].nonce);
}

/// Only where there is decoding on a GPU to profile, and the binary is new enough to do so.
fn ask_for_profile(records: &mut [Record], comparison: &mut Comparison) -> Result<()> {
    let Comparison { subject, workload, .. } = comparison;
    let Some(flags) = profile::flags(&workload.gates, workload.device) else { return Ok(()) };
    if output(Command::new(&subject.binary).args(["bench", "--help"]))?.contains(profile::FLAG) {
        subject.command += &flags;
        records.iter_mut().for_each(|record| record.ours.command += &flags);
    }
    Ok(())
}

impl Run {
    pub fn smoke(self) -> Result<u8> {
        let project = read_project()?;
        let spec = find_spec(&project, &self.row)?;
        let first = self.selection.gates(spec)?.remove(0);
        let gate = Gate {
            id: SMOKE.into(),
            axis: Axis::Decode,
            context: vec![16],
            concurrency: vec![1],
            generate: 8,
            ..first
        };
        let (mut records, Comparison { reference, workload, .. }) = prepare(&self.setup, &project, spec, &[gate])?;
        let mut record = records.remove(0);
        let measured = reference.measure(&workload)?.remove(0);
        record.legs.push(Leg { arm: Arm::Reference, readings: Readings::default(), measured, discarded: None });
        record.outcome = Some(Outcome::Completed);
        let path = new_path(&record);
        save(&path, &record)?;
        println!("{path}");
        Ok(0)
    }

    pub fn run(self) -> Result<u8> {
        let groups = legs::group(self.selection.gates(find_spec(&read_project()?, &self.row)?)?);
        let is_timed = |gates: &Vec<Gate>| gates[0].axis != Axis::Accuracy;
        let _lock = measure::lock_machine(groups.iter().any(is_timed))?;
        let mut verdicts = Vec::new();
        let share_legs =
            |a: &Vec<Gate>, b: &Vec<Gate>| self.together && is_timed(a) && is_timed(b) && a[0].after == b[0].after;
        for groups in groups.chunk_by(share_legs) {
            let gates = groups.concat();
            let project = read_project()?;
            if let Some(blocker) = project.blocker(find_spec(&project, &self.row)?, &gates[0]) {
                gates.iter().for_each(|gate| eprintln!("{} is not open until {blocker} is done or passed", gate.id));
                verdicts.push(None);
                continue;
            }
            let outcome = self.run_groups(&project, groups)?;
            if let Some(code) = outcome.exit_code() {
                println!("{}: {}; the run was cut short", gates[0].id, serde_json::to_string(&outcome)?);
                return Ok(code);
            }
            let project = read_project()?;
            let spec = find_spec(&project, &self.row)?;
            for gate in &gates {
                print!("{}", report::gate_lines(&project, spec, gate));
                verdicts.push(project.verdict(spec, gate));
            }
        }
        if verdicts.contains(&Some(Verdict::Fail)) {
            return Ok(FAIL);
        }
        let all_pass = verdicts.iter().all(|verdict| *verdict == Some(Verdict::Pass));
        Ok(if all_pass { 0 } else { INCONCLUSIVE })
    }

    /// Each group has its own start of an engine in every leg.
    fn run_groups(&self, project: &Project, groups: &[Vec<Gate>]) -> Result<Outcome> {
        let spec = find_spec(project, &self.row)?;
        let mut records = Vec::new();
        let mut comparisons = Vec::new();
        for gates in groups {
            let (mut more, mut comparison) = prepare(&self.setup, project, spec, gates)?;
            ask_for_profile(&mut more, &mut comparison)?;
            records.extend(more);
            comparisons.push(comparison);
        }
        // The nonce shows that records are of one run.
        let nonce = records[0].nonce;
        records.iter_mut().for_each(|record| record.nonce = nonce);
        comparisons.iter_mut().for_each(|comparison| comparison.workload.nonce = nonce);
        ensure!(records[0].ours.clean, "the engine was built from uncommitted source, so its record would be refused");
        let paths: Vec<_> = records.iter().map(new_path).collect();
        for path in &paths {
            eprintln!("writing {path}");
        }
        let save_all = |records: &[Record]| paths.iter().zip(records).try_for_each(|(path, record)| save(path, record));
        let outcome = if records[0].gate.axis == Axis::Accuracy {
            measure::accuracy(&self.setup, &mut records[0], comparisons.remove(0))?;
            Outcome::Completed
        } else {
            resume(project, &mut records, &mut comparisons);
            let watched = watched(spec.device, &self.setup.blind());
            let wanted = project.config.pairs.on(spec.device);
            let legs = records.iter().map(|record| record.legs.clone()).collect();
            measure::pairs(project, comparisons, watched, wanted, legs, |legs| {
                records.iter_mut().zip(legs).for_each(|(record, legs)| record.legs = legs);
                save_all(&records)
            })?
        };
        records.iter_mut().for_each(|record| record.outcome = Some(outcome.clone()));
        save_all(&records)?;
        Ok(outcome)
    }
}
