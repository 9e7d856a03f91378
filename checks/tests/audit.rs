//! A good project, broken in one way at a time.

use std::fs;
use std::process::Command;

use pronghorn_checks::project::Project;
use pronghorn_checks::{audit, report};
use serde_json::{Value, json};

const SPEC: &str = ".agents/specs/row.md";
const ORACLE: &str = "oracles/other.md";
const SMOKE: &str = "records/row/1-smoke.json";
const ACCURACY: &str = "records/row/2-right.json";
const SPEED: &str = "records/row/3-fast.json";
const SCORE: &str = "records/row/scores/4.json";
const LOG: &str = "records/row/frontier.jsonl";

const SPEC_TEXT: &str = "# A row
```yaml
row: row
state: done
architecture: llama
device: cuda
artifact: {repo: some/where, shape: small}
waves:
  - {id: loads, what: it loads, done: true, test: it_loads}
gates:
  - {id: right, axis: accuracy, denominator: other, after: [loads], context: [8], concurrency: [1]}
  - {id: fast, axis: decode, denominator: other, after: [right], threshold: 2, context: [8], concurrency: [1]}
levers:
  - {id: idea, wave: loads, basis: {measured: records/row/3-fast.json}}
decisions:
  - {id: cache-type, choice: f16, test: it_decides}
owed: []
```
";
const ORACLE_TEXT: &str = "```yaml
upstream: somewhere
pin: abc1234
sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
build: make
scope: {architectures: [llama], axes: [accuracy, decode]}
production: {cuda: {bench: tool, logits: tool}}
gateable: true
evidence: records/row/1-smoke.json
```
";

fn record(gate: &str, axis: &str) -> Value {
    let (cell, decisions) = (json!({"context": 8, "concurrency": 1}), json!({"cache-type": "f16"}));
    let gpu = json!({"contexts": 1, "utilisation": 1, "slowed": false, "power_capped": false, "clock_mhz": 1000});
    let leg = |(arm, cost)| {
        let measured = json!({"inputs": {"artifact": "a", "prompts": "p"}, "decisions": decisions, "samples": [{"cell": cell, "tokens": 64, "cost": cost, "least_cost": 0.5}]});
        json!({"arm": arm, "readings": {"foreign_cpu": 0.01, "gpu": gpu}, "measured": measured})
    };
    let legs = [("subject", 1.0), ("reference", 2.2), ("reference", 2.4), ("subject", 1.0)].map(leg);
    let draw =
        json!({"cell": cell, "sensitive": false, "length": 9, "same_top": 1, "kl": 0.01, "decisions": decisions});
    let engine = json!({"commit": "abc1234", "clean": true, "binary_sha256": "", "command": "tool"});
    let gate = json!({"id": gate, "axis": axis, "denominator": "other", "after": [], "context": [8], "concurrency": [1], "artifact": {"repo": "some/where", "shape": "small"}});
    json!({
        "schema": 1, "row": "row", "device": "cuda", "gate": gate, "weights": {"synthetic": {"seed": 0}}, "nonce": 1,
        "accuracy": pronghorn_checks::config::Config::read("..".as_ref()).unwrap().accuracy,
        "host": {"gpu": "A card", "cpu": "", "threads": 1, "memory_bytes": 1, "kernel": "", "boot_id": ""},
        "blind": [], "ours": engine, "oracle": engine, "legs": legs, "draws": [draw, draw, draw], "outcome": "COMPLETED",
    })
}

fn score() -> Value {
    let speed = record("fast", "decode");
    let legs: Vec<_> = speed["legs"].as_array().unwrap().iter().cycle().take(12).collect();
    let timed = json!({
        "row": "row", "gate": speed["gate"], "weights": speed["weights"], "nonce": 1,
        "head": speed["ours"], "base": speed["ours"], "legs": legs,
    });
    json!({
        "schema": 1, "device": "cuda", "host": speed["host"], "blind": [], "primary": {"context": 8, "concurrency": 1},
        "accuracy": [record("right", "accuracy")], "timed": [timed], "outcome": "COMPLETED",
    })
}

struct Folder(tempfile::TempDir);

impl Folder {
    fn good() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write(".agents/gates.yaml", include_str!("../../.agents/gates.yaml"));
        folder.write(SPEC, SPEC_TEXT);
        folder.write(ORACLE, ORACLE_TEXT);
        folder.write(LOG, "one\n");
        for (path, gate, axis) in
            [(SMOKE, "smoke", "decode"), (ACCURACY, "right", "accuracy"), (SPEED, "fast", "decode")]
        {
            folder.write(path, &format!("{:#}", record(gate, axis)));
        }
        folder.write(SCORE, &format!("{:#}", score()));
        for page in [report::README, report::RESULTS] {
            folder.write(page, "<!-- Made by `gate report`. -->\n<!-- End of the report. -->\n");
        }
        folder.publish();
        folder.git("init -q");
        folder.commit();
        folder
    }

    fn publish(&self) {
        report::files(&self.project()).unwrap().iter().for_each(|file| self.write(file.path, &file.fresh));
    }

    fn git(&self, line: &str) {
        let options = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false".split(' ');
        assert!(
            Command::new("git").args(options).args(line.split(' ')).current_dir(&self.0).status().unwrap().success()
        );
    }

    fn commit(&self) {
        self.git("add -A");
        self.git("commit -q -m change");
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap()
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }

    fn project(&self) -> Project {
        Project::read(self.0.path()).unwrap()
    }

    fn findings(&self) -> Vec<String> {
        let project = self.project();
        let specs = audit::specs(&project, &["it_loads", "it_decides"].into());
        let all = [
            specs,
            audit::oracles(&project),
            audit::records(&project),
            audit::history(&project).unwrap(),
            report::checklist(&project),
        ];
        project.unreadable.iter().chain(all.iter().flatten()).map(ToString::to_string).collect()
    }

    /// There must be a finding about `problem`, at a line of `path` that has `near`.
    fn assert_finds(&self, path: &str, near: &str, problem: &str) {
        let (text, findings) = (self.read(path), self.findings());
        let mut places = (1..)
            .zip(text.lines())
            .filter(|(_, line)| line.contains(near))
            .map(|(number, _)| format!("{path}:{number}: "));
        let found =
            places.any(|place| findings.iter().any(|finding| finding.starts_with(&place) && finding.contains(problem)));
        assert!(found, "{problem}: {findings:#?}");
    }
}

#[test]
fn a_good_project_has_no_finding_however_its_pages_are_saved() {
    let folder = Folder::good();
    insta::assert_snapshot!(folder.read(report::README) + &folder.read(report::RESULTS));
    assert_eq!(folder.project().passed_on_twins(&folder.project().specs[0]), ["right", "fast"]);
    for path in [SPEC, ORACLE, report::README, report::RESULTS, report::CHART] {
        folder.write(path, &format!("\u{feff}{}", folder.read(path).replace('\n', " \t\r\n")));
    }
    assert_eq!(folder.findings(), [""; 0]);
}

#[test]
fn each_fault_in_a_page_is_found_at_its_line() {
    let owed = "owed: [{gate: fast, record: records/row/3-fast.json, why: noise}]";
    for (path, old, new, near, problem) in [
        (SPEC, "what:", "wot:", "wot", "unknown field"),
        (SPEC, "owed: []\n```", "```\n```yaml \n```", "```yaml ", "2 yaml blocks"),
        (SPEC, "id: idea", "id: loads", "wave: loads", "duplicate id"),
        (SPEC, "after: [loads]", "after: [lodes]", "lodes", "dangling"),
        (SPEC, "after: [loads]", "after: [fast]", "id: right", "cycle"),
        (SPEC, "it_loads", "it_is_gone", "it_is_gone", "no test"),
        (SPEC, "it_decides", "it_is_gone", "it_is_gone", "no test"),
        (SPEC, "after: [right]", "after: [loads]", "id: fast", "after accuracy"),
        (SPEC, "decode, denominator: other", "decode, denominator: x", "id: fast", "unregistered"),
        (SPEC, "axis: decode", "axis: gap", "id: fast", "scope"),
        (SPEC, "axis: decode", "axis: first-start", "id: fast", "not held to a time"),
        (SPEC, "threshold: 2", "threshold: 2, most_seconds: 9", "id: fast", "no first start"),
        (SPEC, "{measured: records/row/3-fast.json}", "{}", "id: idea", "no basis"),
        (SPEC, "done: true", "done: false", "state:", "it is done"),
        (SPEC, "threshold: 2", "threshold: 2, decisions: {or-bandwidth-share: \"85\"}", "id: fast", "unusable or-band"),
        (SPEC, "threshold: 2", "threshold: 3", "state:", "it is done"),
        (SPEC, "shape: small", "shape: large", "state:", "it is done"),
        (SPEC, "owed: []", owed, "state:", "it is done"),
        (SPEC, "owed: []", owed, "owed:", "is settled"),
        (SPEC, "threshold: 2", "threshold: 2.3", "id: fast", "undecided and not owed"),
        (SPEC, "owed: []", "stricter: [{gate: fast, threshold: 3}]", "state:", "it is done"),
        (SPEC, "owed: []", "stricter: [{gate: fast, threshold: 2.3}]", "id: fast", "undecided and not owed"),
        (SPEC, "owed: []", "stricter: [{gate: fats, threshold: 3}]", "stricter", "names no gate"),
        (SPEC, "owed: []", "stricter: [{gate: fast, threshold: 2}]", "stricter", "not above the gate's own"),
        (SPEC, "owed: []", "stricter: [{gate: right, threshold: 3}]", "stricter", "not above the gate's own"),
        (SPEC, "owed: []", "stricter: [{gate: fast, context: [9], threshold: 3}]", "stricter", "the gate lacks"),
        (SPEC, "owed: []", "stricter: [{gate: fast, concurrency: [1, 2], threshold: 3}]", "stricter", "the gate lacks"),
        (ORACLE, "abc1234", "main", "pin:", "can move"),
        (ORACLE, "abc1234", "'>=1.2'", "pin:", "can move"),
        (ORACLE, "sha256", "#", "pin:", "no sha256"),
        (ORACLE, "bench: tool, ", "", "production:", "no production command"),
        (ORACLE, "abc1234", "def5678", "evidence:", "another pin"),
        (ORACLE, "evidence", "#", "gateable:", "no evidence"),
        (report::RESULTS, "2.30", "3.30", "3.30", "not what the records give"),
        (report::README, "2.3×", "3.3×", "3.3×", "not what the records give"),
        (report::CHART, "\n120\n", "\n920\n", "920", "not what the records give"),
    ] {
        let folder = Folder::good();
        folder.write(path, &folder.read(path).replacen(old, new, 1));
        folder.assert_finds(path, near, problem);
    }
}

#[test]
fn each_fault_in_a_record_is_found() {
    for (path, pointer, value, (file, near), problem) in [
        (SPEED, "/ours/clean", json!(false), (SPEED, "false"), "uncommitted"),
        (SPEED, "/oracle/command", json!("tool -fa off"), (SPEED, "-fa off"), "not its production"),
        (SPEED, "/legs/1/measured/samples/0/tokens", json!(65), (SPEED, "legs"), "arms differ"),
        (SPEED, "/legs/3/measured/decisions/cache-type", json!("q8"), (SPEED, "cache-type"), "decision cache-type"),
        (SPEED, "/legs/1/measured/inputs/artifact", json!("b"), (SPEED, "legs"), "artifact or prompts"),
        (SPEED, "/legs/2/measured/inputs/prompts", json!("q"), (SPEED, "legs"), "artifact or prompts"),
        (SPEED, "/legs", json!([]), (SPEED, "outcome"), "too few pairs"),
        (SPEED, "/legs/2/arm", json!("subject"), (SPEED, "legs"), "do not alternate"),
        (SPEED, "/legs/0/readings/foreign_cpu", json!(0.5), (SPEED, "legs"), "contended"),
        (SPEED, "/outcome", json!("GIVING_UP"), (SPEC, "id: fast"), "undecided and not owed"),
        (SPEED, "/nonce", json!(2), (SPEED, "{"), "changed after"),
        (ACCURACY, "/draws/0/kl", json!(0.9), (SPEC, "state:"), "it is done"),
        (SCORE, "/timed/0/legs/5/readings/foreign_cpu", json!(0.5), (SCORE, "legs"), "contended"),
        (SCORE, "/timed/0/legs", record("fast", "decode")["legs"].take(), (SCORE, "outcome"), "2 of 6"),
        (SCORE, "/device", json!("abacus"), (SCORE, "abacus"), "unknown variant"),
        (SMOKE, "/legs", json!([]), (ORACLE, "evidence:"), "no generated tokens"),
    ] {
        let folder = Folder::good();
        let mut record: Value = serde_json::from_str(&folder.read(path)).unwrap();
        *record.pointer_mut(pointer).unwrap() = value;
        folder.write(path, &format!("{record:#}"));
        folder.assert_finds(file, near, problem);
    }
    let folder = Folder::good();
    folder.write(ORACLE, &ORACLE_TEXT.replace("gateable: true", "gateable: false\nwhy: it crashes"));
    folder.assert_finds(SPEED, "denominator", "not gateable");
}

#[test]
fn a_record_counts_only_for_the_cache_type_and_the_kernels_that_it_ran() {
    let choices =
        [json!({}), json!({"cache-type": "q8_0"}), json!({"cache-type": "q4_0"}), json!({"kernels": "portable"})];
    let folder = Folder::good();
    for then in &choices {
        let mut record = record("fast", "decode");
        record["gate"]["decisions"] = then.clone();
        folder.write(SPEED, &format!("{record:#}"));
        for now in &choices {
            folder.write(SPEC, &SPEC_TEXT.replace("threshold: 2", &format!("threshold: 2, decisions: {now}")));
            let verdict = report::json(&folder.project())[1]["verdict"].take();
            assert_eq!(verdict, if then == now { "pass" } else { "not measured" }, "{then}, and now {now}");
        }
    }
}

#[test]
fn a_first_start_is_judged_by_its_seconds_though_the_oracle_is_quicker() {
    let (folder, mut record) = (Folder::good(), record("fast", "first-start"));
    for (leg, seconds) in [(0, 4.4), (3, 9.6)] {
        record["legs"][leg]["measured"]["samples"][0]["cost"] = seconds.into();
    }
    folder.write(SPEED, &format!("{record:#}"));
    for (limit, line) in [
        (10, "| 7,000 ms | 2,300 ms | 0.38 (0.25 to 0.50); limit 10 s | pass |"),
        (8, "| owed | inconclusive |"),
        (4, "limit 4 s | fail |"),
    ] {
        let spec = SPEC_TEXT.replace("axis: decode", "axis: first-start");
        folder.write(SPEC, &spec.replace("threshold: 2", &format!("most_seconds: {limit}")));
        let project = folder.project();
        let lines = report::gate_lines(&project, &project.specs[0], &project.specs[0].gates[1]);
        assert!(lines.contains(line), "{lines}");
    }
}

#[test]
fn a_pair_may_meet_a_share_of_the_bandwidth_in_place_of_the_ratio() {
    // The pairs' ratios are 2.2 and 2.4, and both reach half of the bandwidth.
    for (threshold, share, line) in [
        (3.0, "0.5", "of 3.0, or 50% of the bandwidth where 50% is asked | pass |"),
        (3.0, "0.6", "where 60% is asked | fail |"),
        (2.3, "0.6", "| owed | inconclusive |"),
        (2.0, "0.6", "where 60% is asked | pass |"),
    ] {
        let (folder, mut record) = (Folder::good(), record("fast", "decode"));
        record["gate"]["decisions"] = json!({"or-bandwidth-share": share});
        folder.write(SPEED, &format!("{record:#}"));
        let asked = format!("threshold: {threshold}, decisions: {{or-bandwidth-share: \"{share}\"}}");
        folder.write(SPEC, &SPEC_TEXT.replace("threshold: 2", &asked));
        let project = folder.project();
        let lines = report::gate_lines(&project, &project.specs[0], &project.specs[0].gates[1]);
        assert!(lines.contains(line), "{lines}");
    }
}

#[test]
fn a_stricter_threshold_applies_only_to_its_cells_and_keeps_their_records() {
    // The pairs' ratios are 2.2 and 2.4, at a context of 8 and one sequence.
    for (rules, threshold, line, headline) in [
        ("{gate: fast, concurrency: [1], threshold: 3}", 3.0, "of 3.0 | fail |", "(2.3×)"),
        ("{gate: fast, context: [8], threshold: 2.3}", 2.3, "| owed | inconclusive |", "| owed |"),
        ("{gate: fast, threshold: 3}, {gate: fast, context: [8], threshold: 2.1}", 3.0, "of 3.0 | fail |", "(2.3×)"),
        ("{gate: fast, context: [8], concurrency: [4], threshold: 3}", 2.0, "of 2.0 | pass |", "(2.3×)"),
        ("{gate: fast, context: [16], concurrency: [1], threshold: 3}", 2.0, "of 2.0 | pass |", "(2.3×)"),
        ("{gate: right, threshold: 3}", 2.0, "of 2.0 | pass |", "(2.3×)"),
    ] {
        let folder = Folder::good();
        let spec = SPEC_TEXT.replace("2, context: [8], concurrency: [1]", "2, context: [8, 16], concurrency: [1, 4]");
        folder.write(SPEC, &spec.replace("owed: []", &format!("stricter: [{rules}]")));
        folder.publish();
        assert!(folder.read(report::RESULTS).contains(line), "{rules}");
        assert!(folder.read(report::README).contains(headline), "{rules}");
        assert_eq!(report::json(&folder.project())[1]["cells"][0]["threshold"], threshold, "{rules}");
    }
}

#[test]
fn a_run_cut_short_leaves_the_earlier_verdict_and_is_listed() {
    const LATER: &str = "records/row/5-fast.json";
    for outcome in [json!(null), json!("GIVING_UP"), json!({"NO_QUIET_WINDOW": "noise"})] {
        let (folder, mut later) = (Folder::good(), record("fast", "decode"));
        (later["outcome"], later["legs"]) = (outcome, json!([]));
        folder.write(LATER, &format!("{later:#}"));
        let cell = report::json(&folder.project())[1]["cells"][0].take();
        assert_eq!([&cell["verdict"], &cell["record"], &cell["cut_short"]], ["pass", SPEED, LATER]);
        folder.publish();
        assert!(folder.read(report::RESULTS).contains("of 2.0 | pass | a later run was cut short; synthetic"));
        assert_eq!(folder.findings(), [""; 0]);

        let owed = format!("owed: [{{gate: fast, record: {LATER}, why: noise}}]");
        folder.write(SPEC, &SPEC_TEXT.replace("owed: []", &owed).replace("state: done", "state: active"));
        folder.publish();
        assert_eq!(folder.findings(), [""; 0]);
    }
}

#[test]
fn a_record_is_older_only_once_the_source_that_its_gate_runs_has_changed() {
    for (timed, newest, is_older) in [
        ("bench=a logits=b serve=c", "bench=a logits=x serve=y", false),
        ("bench=a logits=b serve=c", "bench=x logits=b serve=c", true),
        ("whole", "whole", false),
        ("whole", "bench=a logits=b serve=c", true),
    ] {
        let folder = Folder::good();
        let records = [(SPEED, "fast", "decode", timed), ("records/row/5-right.json", "right", "accuracy", newest)];
        for (path, gate, axis, hashes) in records {
            let mut record = record(gate, axis);
            record["ours"]["engine_hash"] = hashes.into();
            folder.write(path, &format!("{record:#}"));
        }
        folder.publish();
        assert_eq!(folder.read(report::README).contains("an older engine"), is_older, "{timed}, then {newest}");
    }
}

#[test]
fn the_readme_shows_the_kl_of_the_sensitive_cut() {
    let (folder, mut record) = (Folder::good(), record("right", "accuracy"));
    let mut sensitive = record["draws"][0].clone();
    (sensitive["sensitive"], sensitive["kl"]) = (true.into(), 0.022.into());
    record["draws"].as_array_mut().unwrap().extend(vec![sensitive; 3]);
    folder.write(ACCURACY, &format!("{record:#}"));
    folder.publish();
    assert!(folder.read(report::README).contains("| 0.02200 |"));
}

#[test]
fn the_readme_marks_a_kl_that_is_older_than_the_speeds() {
    let folder = Folder::good();
    let mut later = record("fast", "decode");
    later["ours"]["engine_hash"] = "changed".into();
    folder.write("records/row/5-fast.json", &format!("{later:#}"));
    folder.publish();
    let readme = folder.read(report::README);
    assert!(readme.contains(" (an older engine) |\n"), "{readme}");
    assert!(readme.contains(": **synthetic weights**."), "{readme}");
}

#[test]
fn each_timed_gpu_cell_comes_after_accuracy_at_its_depth_its_batch_and_its_kernels() {
    use pronghorn_checks::spec::{Axis, Device};
    let project = Project::read("..".as_ref()).unwrap();
    assert!(project.unreadable.is_empty(), "{:?}", project.unreadable);
    for spec in project.specs.iter().filter(|spec| spec.device == Device::Cuda) {
        for (timed, cell) in spec.cells().filter(|(gate, _)| gate.axis != Axis::Accuracy) {
            let earlier = spec.before(timed).into_iter().filter_map(|id| spec.gate(id));
            let alike = earlier.filter(|gate| gate.axis == Axis::Accuracy && gate.is_portable() == timed.is_portable());
            let scored: Vec<_> = alike.flat_map(|gate| gate.cells()).collect();
            let has_batch = scored.iter().any(|other| other.concurrency == cell.concurrency);
            let has_depth = scored.iter().any(|other| other.context >= cell.context);
            assert!(has_batch && has_depth, "{} {} {cell:?}", spec.row, timed.id);
        }
    }
}

#[test]
fn a_log_may_only_grow() {
    let folder = Folder::good();
    folder.write(LOG, "one\ntwo\n");
    folder.commit();
    assert_eq!(folder.findings(), [""; 0]);
    folder.write(LOG, "won\ntwo\n");
    folder.commit();
    folder.assert_finds(LOG, "won", "changed after");
}
