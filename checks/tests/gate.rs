//! The `gate` binary from end to end, on engines that are shell scripts. It is blind to the host's load.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;

/// Stands in for either engine. It is slower on each model by the factor in a file, and its logits are a file too.
const ENGINE: &str = r#"#!/bin/bash
case $1 in
  --version) echo "pronghorn commit=abc engine=$(basename "$0") clean=true $(cat "$0.hashes" 2>/dev/null)"; exit;;
  synth) echo "$2" > "${@: -1}"; exit;;
esac
while (($#)); do
  case $1 in -m) model=$(cat "$2");; -npp) pp=$2;; -npl) pl=$2;; --out) out=$2;; esac
  shift
done
if [[ $out ]]; then for _ in {1..6}; do cat "$0.logits"; done > "$out"; exit; fi
echo started >> "$0.starts"
[[ $(wc -l < "$0.starts") == "$(cat "$0.crash" 2>/dev/null)" ]] && { echo "a crash"; exit 1; }
for c in ${pl//,/ }; do
  echo "{\"pp\": ${pp##*,}, \"tg\": 64, \"pl\": $c, \"t_pp\": 1, \"t_tg\": $(cat "$0.$model")}"
done
"#;
const ORACLE: &str = "```yaml
{upstream: somewhere, pin: abc1234, build: make, gateable: true, scope: {architectures: [llama], axes: []},
 production: {cpu: {bench: 'oracle -m {model} -npp {contexts} -npl {concurrencies}', logits: 'oracle --out {out}'}}}
```";

struct Lab(tempfile::TempDir);

impl Lab {
    fn new() -> Self {
        let lab = Self(tempfile::tempdir().unwrap());
        let config = include_str!("../../.agents/gates.yaml").replace("  seconds: 5", "  seconds: 0");
        let config = config.replace("cpu: 9, score: 6", "cpu: 2, score: 2").replace("positions: 128", "positions: 2");
        lab.write(".agents/gates.yaml", config);
        lab.write("oracles/other.md", ORACLE);
        for (row, more) in [("main", "guards: [guard], anchor: guard,"), ("guard", "")] {
            let gate = "denominator: other, context: [8]";
            let spec = format!(
                "```yaml
{{row: {row}, state: active, architecture: llama, device: cpu, artifact: {{shape: {row}}}, {more} waves: [], gates: [
  {{id: right, axis: accuracy, after: [], concurrency: [1], {gate}}},
  {{id: one, axis: decode, after: [right], threshold: 2, concurrency: [1], {gate}}},
  {{id: many, axis: decode, after: [right], threshold: 3, concurrency: [4], {gate}}}]}}
```"
            );
            lab.write(&format!(".agents/specs/{row}.md"), spec);
        }
        for (engine, seconds) in [("oracle", "2.5"), ("base", "1"), ("head", "1")] {
            lab.write(engine, ENGINE);
            fs::set_permissions(lab.0.path().join(engine), fs::Permissions::from_mode(0o755)).unwrap();
            lab.write(&format!("{engine}.logits"), [0f32, 9.0].map(f32::to_le_bytes).concat());
            ["main", "guard"].iter().for_each(|row| lab.write(&format!("{engine}.{row}"), seconds));
        }
        lab
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }

    /// The exit code, and all that was printed.
    fn gate(&self, line: &str) -> (i32, String) {
        let measures = line.starts_with("run") || line.starts_with("score");
        let setup = " --oracle . --pronghorn ./head --blind cpu".split_whitespace().filter(|_| measures);
        let output = Command::new(env!("CARGO_BIN_EXE_gate"))
            .args(line.split(' ').chain(setup))
            .env("TMPDIR", self.0.path())
            .current_dir(&self.0)
            .output();
        let output = output.unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stderr, output.stdout].concat()).unwrap())
    }

    fn starts(&self, engine: &str) -> usize {
        fs::read_to_string(self.0.path().join(format!("{engine}.starts"))).unwrap().lines().count()
    }

    fn assert_ends(&self, line: &str, code: i32, ending: &str) -> String {
        let (exit, output) = self.gate(line);
        assert!(exit == code && output.contains(ending), "{line}: exit {exit}\n{output}");
        output
    }
}

fn gates_share_their_legs_and_a_crashed_run_resumes() {
    let lab = Lab::new();
    lab.assert_ends("run main --gate one", 5, "not open until right");
    lab.write("oracle.crash", "2");
    lab.assert_ends("run main", 3, "a crash");
    lab.assert_ends("run main --gate one,many", 1, "| many | 8 | 4 | 256 | 102 | 2.50 (2.50 to 2.50) of 3.0 | fail |");
    assert_eq!((lab.starts("head"), lab.starts("oracle")), (2, 3));
    let report: Value = serde_json::from_str(&lab.gate("report --json").1).unwrap();
    let verdicts: Vec<_> = report.as_array().unwrap().iter().map(|gate| gate["verdict"].as_str().unwrap()).collect();
    assert_eq!(verdicts[2..], ["not measured", "pass", "pass", "fail"]);

    lab.write("head.logits", [9f32, 0.0].map(f32::to_le_bytes).concat());
    lab.assert_ends("run main --gate right", 1, "same top 0%");

    let spec = fs::read_to_string(lab.0.path().join(".agents/specs/main.md")).unwrap();
    lab.write(".agents/specs/main.md", spec.replace("gates:", "stricter: [{gate: noe, threshold: 9}], gates:"));
    lab.assert_ends("report --json", 3, "threshold 9 of noe names no gate");
}

fn a_change_is_scored_guarded_and_entered_in_its_own_frontier() {
    let (lab, score) = (Lab::new(), "score main --primary one:8x1 --base-binary ./base");
    lab.write("head.main", "0.8");
    lab.assert_ends(score, 5, "no rate for this cell on the anchor row");
    lab.gate("run guard");
    let output = lab.assert_ends(score, 0, "XL, at +25.0%");
    let record = output.split_whitespace().find(|word| word.contains("/scores/")).unwrap();
    lab.assert_ends(&format!("frontier {record}"), 0, ": 80.0");
    assert!(!lab.0.path().join("records/guard/frontier.jsonl").exists());
    lab.assert_ends(score, 5, "well below its frontier");

    lab.write("base.main", "0.8");
    lab.write("head.guard", "1.05");
    lab.assert_ends(score, 1, "REJECT: guard one 8x1 runs at 0.952");
    lab.write("head.logits", [9f32, 0.0].map(f32::to_le_bytes).concat());
    lab.assert_ends(score, 1, "REJECT: it fails accuracy");
    lab.assert_ends("score main --primary one:9x1 --base-binary ./base", 3, "not among the cells");
}

fn only_gates_whose_source_changed_are_stale() {
    let lab = Lab::new();
    lab.write("head.hashes", "bench=a logits=b serve=c");
    lab.gate("run main");
    for (hashes, stale) in [
        ("bench=a logits=b serve=x", ""),
        ("bench=x logits=b serve=c", "main --gate one,many\n"),
        ("bench=a logits=x serve=c", "main --gate right\n"),
    ] {
        lab.write("head.hashes", hashes);
        assert_eq!(lab.gate("stale --pronghorn ./head"), (0, format!("guard --gate right,one,many\n{stale}")));
    }
}

/// One test, since a script cannot be run while a process forked by another thread has it open for writing.
#[test]
fn the_gate_runs_and_scores() {
    gates_share_their_legs_and_a_crashed_run_resumes();
    a_change_is_scored_guarded_and_entered_in_its_own_frontier();
    only_gates_whose_source_changed_are_stale();
}
