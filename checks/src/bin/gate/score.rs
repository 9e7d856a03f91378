//! `gate score` and `gate frontier`

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pronghorn_checks::change::{Change, Timed};
use pronghorn_checks::document::Document;
use pronghorn_checks::frontier::Frontier;
use pronghorn_checks::legs::{self, Comparison};
use pronghorn_checks::pairs::Arm;
use pronghorn_checks::project::Project;
use pronghorn_checks::record::{Record, SCHEMA, ratios, watched};
use pronghorn_checks::score::Score as Verdict;
use pronghorn_checks::spec::{Axis, Cell, Gate, Spec};

use crate::measure::{self, Selection, find_spec, is_same_setup, prepare, read_project, save, timestamp};
use crate::setup::{Setup, host, identify, output};
use crate::{ERROR, FAIL, INCONCLUSIVE};

/// Where commits are checked out and built.
const BUILDS: &str = "target/score";

#[derive(Args)]
pub struct Score {
    /// The primary row. Its spec names the guard rows
    row: String,
    /// The cell that the change is meant to speed up
    #[arg(long, value_name = "GATE:CONTEXTxCONCURRENCY")]
    primary: String,
    /// The commit to build and score; its base's own harness, specs and thresholds judge it
    #[arg(long, value_name = "COMMIT", required_unless_present = "base_binary", conflicts_with_all = ["pronghorn", "rules"])]
    head: Option<String>,
    /// The commit that it is measured against
    #[arg(long, value_name = "COMMIT", default_value = "main")]
    base: String,
    /// Build nothing, and score --pronghorn against this
    #[arg(long, value_name = "FILE", conflicts_with_all = ["head", "base"])]
    base_binary: Option<PathBuf>,
    /// With --base-binary: the tree whose specs and thresholds apply
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    rules: PathBuf,
    #[command(flatten)]
    guarded: Selection,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Args)]
pub struct Enter {
    /// A record of `gate score`
    record: String,
    /// Set the frontier to the head's rate, even a lower one, for this reason
    #[arg(long, value_name = "WHY")]
    reset: Option<String>,
}

fn resolve_commit(name: &str) -> Result<String> {
    let mut git = Command::new("git");
    git.args(["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")]);
    let commit = output(&mut git).with_context(|| format!("{name} is not a commit"))?;
    Ok(commit.trim().to_owned())
}

/// Leaves the commit checked out, and its binaries in a folder of their own. None if it does not build.
fn build(tree: &Path, commit: &str, binaries: &[&str]) -> Result<Option<PathBuf>> {
    output(Command::new("git").args(["checkout", "--quiet", "--force", "--detach", commit]).current_dir(tree))?;
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--release", "--locked", "--workspace", "--target-dir", "target"]).current_dir(tree);
    cargo.args(binaries.iter().flat_map(|name| ["--bin", name]));
    if !cargo.status().context("cannot start cargo")?.success() {
        return Ok(None);
    }
    let folder = Path::new(BUILDS).join(commit);
    std::fs::create_dir_all(&folder)?;
    for name in binaries {
        std::fs::copy(tree.join("target/release").join(name), folder.join(name))?;
    }
    Ok(Some(folder))
}

impl Score {
    pub fn run(self) -> Result<u8> {
        match (&self.head, &self.base_binary) {
            (Some(head), _) => self.build_and_delegate(head),
            (_, base) => self.measure(base.as_ref().context("give --head or --base-binary")?),
        }
    }

    fn build_and_delegate(&self, head: &str) -> Result<u8> {
        let base = resolve_commit(&self.base)?;
        let head = resolve_commit(head)?;
        let tree = Path::new(BUILDS).join("tree");
        if !tree.join(".git").exists() {
            output(Command::new("git").args(["clone", "--quiet", "--shared", "--no-checkout", "."]).arg(&tree))?;
        }
        let Some(head) = build(&tree, &head, &["pronghorn"])? else {
            println!("REJECT: it does not build");
            return Ok(FAIL);
        };
        let base = build(&tree, &base, &["pronghorn", "gate"])?.context("the base does not build")?;
        let mut gate = Command::new(base.join("gate"));
        gate.args(["score", &self.row, "--primary", &self.primary]).args(self.guarded.flags()).args(self.setup.flags());
        gate.arg("--pronghorn").arg(head.join("pronghorn")).arg("--base-binary").arg(base.join("pronghorn"));
        Ok(gate.arg("--rules").arg(tree).status()?.code().map_or(ERROR, |code| code as u8))
    }

    fn primary(&self) -> Option<(&str, Cell)> {
        let (gate, cell) = self.primary.split_once(':')?;
        let (context, concurrency) = cell.split_once('x')?;
        Some((gate, Cell { context: context.parse().ok()?, concurrency: concurrency.parse().ok()? }))
    }

    /// The groups of gates to time, with the primary gate first.
    fn plan<'a>(&self, project: &'a Project, id: &str, cell: Cell) -> Result<Vec<(&'a Spec, Vec<Gate>)>> {
        let primary = find_spec(project, &self.row)?;
        let mut plan = Vec::new();
        for row in [&self.row].into_iter().chain(&primary.guards) {
            let spec = find_spec(project, row)?;
            ensure!(spec.device == primary.device, "{row} runs on another device than {}", self.row);
            let mut gates = self.guarded.gates(spec)?;
            // Any new kernel lengthens the first start, which only has a limit to keep.
            gates.retain(|gate| !matches!(gate.axis, Axis::Accuracy | Axis::FirstStart));
            // These have denominators or workloads of their own, which a change is not scored on.
            gates.retain(|gate| !gate.is_against_plain() && !gate.is_scenario());
            gates.sort_by_key(|gate| gate.id != id);
            plan.extend(legs::group(gates).into_iter().map(|gates| (spec, gates)));
        }
        let named = |(spec, gates): &(&Spec, Vec<Gate>)| {
            spec.row == self.row && gates[0].id == id && gates[0].cells().contains(&cell)
        };
        ensure!(
            plan.first().is_some_and(named),
            "{} is not among the cells of {} that are timed",
            self.primary,
            self.row
        );
        Ok(plan)
    }

    /// The accuracy gates that the plan comes after. A record of the same source on this machine is not made again.
    fn accuracy(&self, project: &Project, plan: &[(&Spec, Vec<Gate>)]) -> Result<Vec<Record>> {
        let mut records: Vec<Record> = Vec::new();
        for (spec, gates) in plan {
            let earlier = spec.before(&gates[0]).into_iter().filter_map(|id| spec.gate(id));
            for gate in earlier.filter(|gate| gate.axis == Axis::Accuracy).map(|gate| spec.resolve(gate)) {
                if records.iter().any(|record| record.row == spec.row && record.gate == gate) {
                    continue;
                }
                let (mut fresh, comparison) = prepare(&self.setup, project, spec, &[gate])?;
                let mut new = fresh.remove(0);
                let same = |old: &&Document<Record>| {
                    is_same_setup(old, &new)
                        && old.accuracy == new.accuracy
                        && old.ours.runs_same_source(&new.ours, Axis::Accuracy)
                };
                match project.records.iter().rfind(same) {
                    Some(old) => new = old.value.clone(),
                    None => measure::accuracy(&self.setup, &mut new, comparison)?,
                }
                records.push(new);
            }
        }
        Ok(records)
    }

    fn measure(&self, base: &Path) -> Result<u8> {
        let project = read_project(&self.rules)?;
        let (id, primary) = self.primary().context("--primary takes a cell such as decode:1024x32")?;
        let plan = self.plan(&project, id, primary)?;
        let _lock = measure::lock_machine(true)?;
        let mut timed = Vec::new();
        let mut comparisons = Vec::new();
        for (spec, gates) in &plan {
            let (records, comparison) = prepare(&self.setup, &project, spec, gates)?;
            let (reference, base) = identify(base, comparison.subject.command.clone())?;
            comparisons.push(Comparison { reference, ..comparison });
            timed.extend(records.into_iter().map(|Record { row, gate, weights, nonce, ours, legs, .. }| Timed {
                row,
                gate,
                weights,
                nonce,
                head: ours,
                base: base.clone(),
                legs,
            }));
        }
        let device = plan[0].0.device;
        let accuracy = self.accuracy(&project, &plan)?;
        let blind = self.setup.blind();
        let mut change =
            Change { schema: SCHEMA, device, host: host()?, blind, primary, accuracy, timed, outcome: None };
        let path = format!("records/{}/scores/{}.json", self.row, timestamp());
        eprintln!("writing {path}");
        if change.is_accurate() {
            let watched = watched(device, &change.blind);
            let legs = vec![Vec::new(); change.timed.len()];
            change.outcome =
                Some(measure::pairs(&project, comparisons, watched, project.config.pairs.score, legs, |legs| {
                    change.timed.iter_mut().zip(legs).for_each(|(timed, legs)| timed.legs = legs);
                    save(&path, &change)
                })?);
        }
        save(&path, &change)?;
        if let Some(code) = change.outcome.as_ref().and_then(|outcome| outcome.exit_code()) {
            println!("{}", serde_json::to_string(&change.outcome)?);
            return Ok(code);
        }
        announce(&project, &change)
    }
}

fn announce(project: &Project, change: &Change) -> Result<u8> {
    let verdict = change.score(project, &Frontier::open(&project.root, &change.first()?.row)?)?;
    if let Verdict::Inconclusive(why) = verdict {
        println!("inconclusive: {why}");
        return Ok(INCONCLUSIVE);
    }
    for Timed { row, gate, legs, .. } in &change.timed {
        for (cell, ratios) in gate.cells().into_iter().filter_map(|cell| Some((cell, ratios(legs, cell)?))) {
            let Cell { context, concurrency } = cell;
            let (low, high) = ratios.range();
            println!("{row} {}:{context}x{concurrency}  {:.3} ({low:.3} to {high:.3})", gate.id, ratios.median());
        }
    }
    Ok(match verdict {
        Verdict::Scored { label, gain } => {
            println!("{}, at {:+.1}%", label.as_deref().unwrap_or("none"), 100.0 * gain);
            0
        }
        Verdict::Reject(why) | Verdict::Inconclusive(why) => {
            println!("REJECT: {why}");
            FAIL
        }
    })
}

impl Enter {
    pub fn run(self) -> Result<()> {
        let project = read_project(".".as_ref())?;
        let change = Document::<Change>::json(&project.root, self.record.clone())
            .map_err(|finding| anyhow::anyhow!("{finding}"))?;
        let mut frontier = Frontier::open(&project.root, &change.first()?.row)?;
        let key = change.key()?;
        match (self.reset, change.score(&project, &frontier)?) {
            (Some(why), _) => frontier.reset(key.clone(), change.rate(Arm::Subject)?, why)?,
            (None, Verdict::Scored { label: Some(_), gain }) => {
                let name = change.stem().into();
                frontier.add_gain(key.clone(), name, 1.0 + gain, change.rate(Arm::Subject)?)?;
            }
            (None, _) => bail!("{} earned no label", self.record),
        }
        if let Some(rate) = frontier.rate(&key) {
            println!("{} on {}: {rate:.1}", key.cell, key.machine);
        }
        Ok(())
    }
}
