//! The profiles of decode gates from end to end, on engines that are one script.

mod lab;

use lab::{Lab, SPEC};
use pronghorn_checks::pairs::Arm;
use pronghorn_checks::spec::Cell;
use pronghorn_checks::{audit, report};

const SPEC_TEXT: &str = "```yaml
{row: row, state: active, architecture: llama, device: cuda, artifact: {shape: small}, waves: [], gates: [
  {id: decode, axis: decode, denominator: other, after: [], threshold: 1, context: [8], concurrency: [1, 10]},
  {id: prefill, axis: prefill, denominator: other, after: [], threshold: 1, context: [8], concurrency: [10]},
  {id: fixed, axis: decode, denominator: pronghorn-base, after: [], threshold: 1, context: [8], concurrency: [1, 2],
   generate: 4, decisions: {deterministic: 'on'}}]}
```";
const ORACLE_TEXT: &str = "```yaml
{upstream: somewhere, pin: abc1234, build: make, gateable: true, scope: {architectures: [llama], axes: [decode, prefill]},
 production: {cuda: {bench: 'oracle bench -npl {concurrencies}'}, cpu: {bench: 'oracle bench -npl {concurrencies}'}}}
```";
const TABLE: &str = "
| Sequences | 1 | 10 |
|---|--:|--:|
| head | 900 (800) | 900 (800) |
| attention in | 100 (40.0) | 1,000 (400) |
| merge | | 60.0 (2.0) |
| all others | 12.0 (1.0) | 12.0 (1.0) |
| **the step** | 1,012 (841) | 1,972 (1,203) |
";

impl Lab {
    fn results(&self) -> String {
        report::files(&self.project()).unwrap().remove(1).fresh
    }

    /// For each benchmark that an engine has run since the last call, the steps that it was asked to profile.
    fn take_profiled_steps(&self, engine: &str) -> Vec<Option<usize>> {
        let log = self.take(&format!("{engine}.starts"));
        let steps = |line: &str| line.split_once(" --profile-steps ").map(|(_, steps)| steps.parse().unwrap());
        log.lines().filter(|line| line.contains("bench")).map(steps).collect()
    }
}

fn an_older_binary_is_timed_without_a_profile(lab: &Lab) {
    lab.write("ours.old", "");
    lab.run("decode", 0);
    lab.take("ours.old");
    assert_eq!(lab.take_profiled_steps("ours"), [None; 2]);
    assert!(!lab.results().contains("microseconds"));
}

fn only_our_legs_of_the_decode_gate_hold_one(lab: &Lab) {
    lab.run("decode,prefill", 0);
    assert_eq!(lab.take_profiled_steps("ours"), [Some(8); 2]);
    assert_eq!(lab.take_profiled_steps("oracle"), [None; 4]);
    for record in &lab.project().records[1..] {
        assert!(record.ours.command.ends_with(" --profile-steps 8"));
        for leg in &record.legs {
            let launches = leg.measured.profile(Cell { context: 8, concurrency: 10 });
            assert_eq!(launches.len(), if record.gate.id == "decode" && leg.arm == Arm::Subject { 5 } else { 0 });
        }
    }
    assert!(lab.results().contains(TABLE), "{}", lab.results());
}

fn a_short_scenario_has_one_and_passes_the_audit(lab: &Lab) {
    lab.run("fixed", 0);
    assert_eq!(lab.take_profiled_steps("ours"), [Some(4), None, None, Some(4)]);
    let project = lab.project();
    let record = project.records.last().unwrap();
    assert_eq!(record.legs[0].measured.decisions["profile-8x2-attention in"], "calls=4 us=200.0 floor-us=80.0");
    assert_eq!(audit::records(&project).len(), 0, "{:#?}", audit::records(&project));
    let with_more = format!("{} --portable", record.ours.command);
    lab.assert_fault_is_found("fixed", "/ours/command", &with_more, "not the one that the gate gives");
    assert!(lab.results().contains(TABLE));
}

fn the_cpu_has_none(lab: &Lab) {
    lab.write(SPEC, &SPEC_TEXT.replace("device: cuda", "device: cpu"));
    lab.run("decode", 0);
    assert_eq!(lab.take_profiled_steps("ours"), [None; 9]);
}

/// One test, since a script cannot be run while a process forked by another thread has it open for writing.
#[test]
fn decode_gates_record_a_profile() {
    let lab = &Lab::new(SPEC_TEXT, ORACLE_TEXT);
    an_older_binary_is_timed_without_a_profile(lab);
    only_our_legs_of_the_decode_gate_hold_one(lab);
    a_short_scenario_has_one_and_passes_the_audit(lab);
    the_cpu_has_none(lab);
}
