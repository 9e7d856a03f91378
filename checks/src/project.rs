//! All the specs, oracles and records, and where each gate stands by them.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::change::Change;
use crate::config::Config;
use crate::document::{Document, Finding};
use crate::oracle::Oracle;
use crate::ratio::Verdict;
use crate::record::{CellResult, Record, Weights};
use crate::scenario::OF_THE_HARNESS;
use crate::spec::{Cell, Gate, Spec};

pub struct Project {
    pub root: PathBuf,
    pub config: Config,
    pub specs: Vec<Document<Spec>>,
    pub oracles: Vec<Document<Oracle>>,
    /// Each row's oldest first.
    pub records: Vec<Document<Record>>,
    pub unreadable: Vec<Finding>,
}

/// The paths from `root` of a folder's entries whose names have this ending, sorted. A missing folder has none.
fn list(root: &Path, folder: &str, ending: &str) -> Vec<String> {
    let Ok(entries) = root.join(folder).read_dir() else { return Vec::new() };
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut paths: Vec<_> =
        names.filter(|name| name.ends_with(ending)).map(|name| format!("{folder}/{name}")).collect();
    paths.sort();
    paths
}

/// Returns the documents that could be read, and adds the findings about the others to `unreadable`.
fn readable<T>(documents: impl Iterator<Item = Result<T, Finding>>, unreadable: &mut Vec<Finding>) -> Vec<T> {
    let mut read = Vec::new();
    for document in documents {
        match document {
            Ok(document) => read.push(document),
            Err(finding) => unreadable.push(finding),
        }
    }
    read
}

impl Project {
    pub fn read(root: &Path) -> Result<Self> {
        Self::read_under(root, root)
    }

    /// The records of `root`, under the thresholds, specs and oracles of another tree.
    pub fn read_under(rules: &Path, root: &Path) -> Result<Self> {
        let mut unreadable = Vec::new();
        let records = list(root, "records", "").into_iter().flat_map(|row| list(root, &row, ".json"));
        Ok(Self {
            root: root.into(),
            config: Config::read(rules)?,
            specs: readable(
                list(rules, ".agents/specs", ".md").into_iter().map(|path| Document::page(rules, path)),
                &mut unreadable,
            ),
            oracles: readable(
                list(rules, "oracles", ".md").into_iter().map(|path| Document::page(rules, path)),
                &mut unreadable,
            ),
            records: readable(records.map(|path| Document::json(root, path)), &mut unreadable),
            unreadable,
        })
    }

    pub fn spec(&self, row: &str) -> Option<&Document<Spec>> {
        self.specs.iter().find(|spec| spec.row == row)
    }

    pub fn oracle(&self, id: &str) -> Option<&Document<Oracle>> {
        self.oracles.iter().find(|oracle| oracle.stem() == id)
    }

    pub fn record(&self, path: &str) -> Option<&Document<Record>> {
        self.records.iter().find(|record| record.path == path)
    }

    /// What `gate score` has written, read when asked for.
    pub fn scores(&self) -> impl Iterator<Item = Result<Document<Change>, Finding>> {
        let folders = list(&self.root, "records", "").into_iter().map(|row| format!("{row}/scores"));
        folders.flat_map(|folder| list(&self.root, &folder, ".json")).map(|path| Document::json(&self.root, path))
    }

    /// A record is void once the pin, the artifact, the workload, the cache type or the kernels have changed.
    pub fn counts_for(&self, record: &Record, spec: &Spec, gate: &Gate) -> bool {
        let (then, now) = (&record.gate, spec.resolve(gate));
        let has_the_pin = || self.oracle(&now.denominator).is_some_and(|oracle| oracle.pin == record.oracle.commit);
        (&record.row, record.device, &then.id, then.axis) == (&spec.row, spec.device, &now.id, now.axis)
            && (then.generate, &then.artifact, &then.denominator) == (now.generate, &now.artifact, &now.denominator)
            && OF_THE_HARNESS.iter().all(|&id| then.decisions.get(id) == now.decisions.get(id))
            && (then.cache_flags(), then.is_portable()) == (now.cache_flags(), now.is_portable())
            && (now.is_against_plain() || now.is_against_base() || has_the_pin())
    }

    /// The runs of a cell that are not void, the newest first.
    fn runs(&self, spec: &Spec, gate: &Gate, cell: Cell) -> Vec<&Document<Record>> {
        let is_of_cell = |record: &Record| self.counts_for(record, spec, gate) && record.gate.cells().contains(&cell);
        self.records.iter().rev().filter(|record| is_of_cell(record)).collect()
    }

    /// The newest run of a cell, complete or not.
    pub fn newest(&self, spec: &Spec, gate: &Gate, cell: Cell) -> Option<&Document<Record>> {
        self.runs(spec, gate, cell).first().copied()
    }

    /// The newest complete run decides a cell. Only if there is none does one that was cut short stand for it.
    pub fn deciding(&self, spec: &Spec, gate: &Gate, cell: Cell) -> Option<&Document<Record>> {
        let runs = self.runs(spec, gate, cell);
        runs.iter().find(|record| record.is_complete()).or(runs.first()).copied()
    }

    /// The newest run of a cell, if it was cut short and an earlier one therefore decides.
    pub fn cut_short(&self, spec: &Spec, gate: &Gate, cell: Cell) -> Option<&Document<Record>> {
        let deciding = self.deciding(spec, gate, cell)?;
        self.newest(spec, gate, cell).filter(|newest| newest.path != deciding.path)
    }

    /// [`Self::cut_short`] over all of a row's cells, with each run once.
    pub fn runs_cut_short(&self, spec: &Spec) -> Vec<&Document<Record>> {
        let mut runs: Vec<_> = spec.cells().filter_map(|(gate, cell)| self.cut_short(spec, gate, cell)).collect();
        runs.sort_by_key(|record| &record.path);
        runs.dedup_by_key(|record| &record.path);
        runs
    }

    pub fn result(&self, spec: &Spec, gate: &Gate, cell: Cell) -> Option<CellResult> {
        self.deciding(spec, gate, cell)?.result(&spec.gate_at(gate, cell), cell)
    }

    /// A gate passes only if every cell does. None if a cell is unmeasured and none has failed.
    pub fn verdict(&self, spec: &Spec, gate: &Gate) -> Option<Verdict> {
        let verdicts: Vec<_> =
            gate.cells().into_iter().map(|cell| self.result(spec, gate, cell).map(|result| result.verdict)).collect();
        let worst_first = [Some(Verdict::Fail), None, Some(Verdict::Inconclusive), Some(Verdict::Pass)];
        worst_first.into_iter().find(|verdict| verdicts.contains(verdict))?
    }

    /// The gates with a cell that no run has measured.
    pub fn never_run<'a>(&self, spec: &'a Spec) -> Vec<&'a str> {
        let lacks_a_run = |gate: &&Gate| gate.cells().into_iter().any(|cell| self.newest(spec, gate, cell).is_none());
        spec.gates.iter().filter(lacks_a_run).map(|gate| &*gate.id).collect()
    }

    /// The gates that pass only on a synthetic twin, though there is a published file.
    pub fn passed_on_twins<'a>(&self, spec: &'a Spec) -> Vec<&'a str> {
        let on_twin = |gate: &Gate, cell| {
            self.deciding(spec, gate, cell).is_some_and(|record| matches!(record.weights, Weights::Synthetic { .. }))
        };
        let published =
            spec.gates.iter().filter(|gate| gate.artifact.as_ref().unwrap_or(&spec.artifact).repo.is_some());
        let passed = published.filter(|gate| self.verdict(spec, gate) == Some(Verdict::Pass));
        passed.filter(|gate| gate.cells().into_iter().any(|cell| on_twin(gate, cell))).map(|gate| &*gate.id).collect()
    }

    /// The first wave or gate that must be done or passed before this gate opens.
    pub fn blocker<'a>(&self, spec: &'a Spec, gate: &'a Gate) -> Option<&'a String> {
        let done = |id: &str| spec.waves.iter().any(|wave| wave.id == id && wave.done);
        let passed = |id: &str| spec.gate(id).is_some_and(|earlier| self.verdict(spec, earlier) == Some(Verdict::Pass));
        spec.before(gate).into_iter().find(|id| !done(id) && !passed(id))
    }
}
