//! The drafting gates from end to end, on engines that are one script. No assertion depends on how fast it is.

mod lab;

use lab::{Lab, SPEC};
use pronghorn_checks::drafting::best_depth;
use pronghorn_checks::{audit, report};

const SPEC_TEXT: &str = "```yaml
{row: row, state: active, architecture: llama, device: cuda, artifact: {shape: small}, waves: [], gates: [
  {id: both, axis: serving, denominator: other, after: [], threshold: 0.00001, context: [8], concurrency: [1, 2],
   decisions: {synthetic-acceptance: '0.8,0.6,0.5'}},
  {id: rejected, axis: serving, denominator: pronghorn-plain, after: [], threshold: 0.00001, context: [8],
   concurrency: [1, 2], decisions: {synthetic-acceptance: '0,0,0'}},
  {id: filled, axis: prefill, denominator: pronghorn-plain, after: [], threshold: 0.96, context: [8], concurrency: [1]}]}
```";
const ORACLE_TEXT: &str = "```yaml
{upstream: somewhere, pin: abc1234, build: make, gateable: true, scope: {architectures: [llama], axes: [serving]},
 production: {cuda: {server: 'oracle --port {port} -np {slots}'}}}
```";

impl Lab {
    /// The slots and the drafting flags of each start of a server since the last call.
    fn take_starts(&self, engine: &str) -> Vec<String> {
        let log = self.take(&format!("{engine}.starts"));
        let describe = |line: &str| {
            let slots = line.split_once("-np ")?.1.split(' ').next()?;
            Some(format!("{slots}{}", line.find(" --spec-").map_or("", |start| &line[start..])))
        };
        log.lines().filter_map(describe).collect()
    }

    fn readme(&self) -> String {
        report::files(&self.project()).unwrap().remove(0).fresh
    }
}

fn the_oracle_runs_at_its_best_depth_with_as_many_slots_as_streams(lab: &Lab) {
    assert!(!lab.readme().contains("drafting"));
    let output = lab.run("both", 0);
    assert!(output.contains("synthetic acceptance 0.8, 0.6, 0.5; synthetic weights; the oracle at depth"), "{output}");
    assert!(lab.0.path().join("target/twins/small--draft.gguf").exists());
    let ours = |slots| format!("{slots} --spec-synth-rates 0.8,0.6,0.5");
    assert_eq!(lab.take_starts("ours"), [1, 2, 1, 2].map(ours));

    let oracle = |slots: usize, depth: usize| match ["", "0.8", "0.8,0.6", "0.8,0.6,0.5"][depth] {
        "" => slots.to_string(),
        rates => format!("{slots} --spec-type draft-mtp --spec-draft-n-max {depth} --spec-synth-rates {rates}"),
    };
    let record = &lab.project().records[0];
    let best: Vec<_> = record.gate.cells().into_iter().map(|cell| best_depth(&record.legs, cell).unwrap()).collect();
    let survey = [1, 2].into_iter().flat_map(|slots| (0..=3).map(move |depth| oracle(slots, depth)));
    let expected: Vec<_> = survey.chain([oracle(1, best[0]), oracle(2, best[1])]).collect();
    assert_eq!(lab.take_starts("oracle"), expected);
    assert_eq!(record.legs[0].measured.decisions["accepted-8x2"], "7600/12000");

    let readme = lab.readme();
    let line_end = format!(" | {} | 0.8, 0.6, 0.5 |\n", best[0]);
    assert!(readme.contains("**synthetic acceptance**") && readme.contains(&line_end), "{readme}");
}

fn plain_pronghorn_is_a_denominator(lab: &Lab) {
    let output = lab.run("rejected,filled", 1);
    let prefill = "| 0.80 (0.80 to 0.80) of 0.96 | fail | against Pronghorn with drafting off;";
    assert!(output.contains(prefill) && output.contains("synthetic acceptance 0, 0, 0"), "{output}");
    let [default, plain] = ["2 --spec-synth-rates 0,0,0", "2 --spec-type none"];
    assert_eq!(lab.take_starts("ours"), [default, plain, plain, default]);
}

fn gates_that_run_together_take_turns_within_each_leg(lab: &Lab) {
    lab.take("ours.requests");
    lab.run("rejected,filled --together", 1);
    let starts = lab.take("ours.starts");
    let tools: Vec<_> = starts.lines().filter_map(|line| line.split(' ').nth(1)).collect();
    assert_eq!(tools, ["serve", "bench"].repeat(4));
    // In each of four legs, one stream sends eight timed requests and two streams send four each.
    assert_eq!(lab.take("ours.requests").matches(r#""n_predict":64"#).count(), 4 * (8 + 8));
}

fn records_that_break_the_method_are_found(lab: &Lab) {
    let project = lab.project();
    assert_eq!(audit::records(&project).len(), 0, "{:#?}", audit::records(&project));
    for (gate, pointer, value, problem) in [
        ("both", "/legs/1/measured/decisions/rate-by-depth-8x2", "1,2,3", "best of all its depths"),
        ("both", "/legs/2/measured/decisions/depth-8x1", "4", "best of all its depths"),
        ("both", "/oracle/command", "oracle --port {port} -np {slots}", "not its production"),
        ("both", "/ours/command", "pronghorn --spec-synth-rates 1,1,1", "at the gate's rates"),
        ("rejected", "/oracle/binary_sha256", "another", "not the same binary"),
    ] {
        lab.assert_fault_is_found(gate, pointer, value, problem);
    }
}

fn other_rates_void_a_record_and_bad_ones_are_found(lab: &Lab) {
    for (old, new, problem) in [
        ("0.8,0.6,0.5", "0.5,0.6,0.8", "unusable acceptance rates"),
        ("0.8,0.6,0.5", "0.8,0.6", "unusable acceptance rates"),
        ("both, axis: serving", "both, axis: decode", "is not served"),
    ] {
        lab.write(SPEC, &SPEC_TEXT.replace(old, new));
        let project = lab.project();
        assert_eq!(project.never_run(&project.specs[0]), ["both"]);
        let findings = audit::specs(&project, &Default::default());
        assert!(findings.iter().any(|finding| finding.problem.contains(problem)), "{new}: {findings:#?}");
    }
    lab.write(SPEC, SPEC_TEXT);
}

fn an_engine_that_ignores_the_rates_stops_the_run(lab: &Lab) {
    lab.write("oracle.timings", "{}");
    assert!(lab.run("both --concurrency 1", 3).contains("the oracle accepted 0/0 drafts at depth 1, too few"));
    lab.write("ours.timings", r#"{"draft_n": 900, "draft_n_accepted": 0}"#);
    assert!(lab.run("rejected", 3).contains("drafted 7200 tokens with drafting off"));
    lab.write("ours.timings", r#"{"draft_n": 900, "draft_n_accepted": 900}"#);
    assert!(lab.run("both", 3).contains("more than the rates allow"));
}

/// One test, since a script cannot be run while a process forked by another thread has it open for writing.
#[test]
fn the_drafting_gates_run() {
    let lab = &Lab::new(SPEC_TEXT, ORACLE_TEXT);
    the_oracle_runs_at_its_best_depth_with_as_many_slots_as_streams(lab);
    plain_pronghorn_is_a_denominator(lab);
    records_that_break_the_method_are_found(lab);
    gates_that_run_together_take_turns_within_each_leg(lab);
    assert_eq!(audit::records(&lab.project()).len(), 0);
    other_rates_void_a_record_and_bad_ones_are_found(lab);
    an_engine_that_ignores_the_rates_stops_the_run(lab);
}
