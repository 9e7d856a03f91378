//! The scenario gates from end to end, on engines that are one script. No assertion depends on how fast it is.

mod lab;

use std::collections::HashSet;
use std::process::Command;

use lab::{Lab, SPEC};
use pronghorn_checks::audit;
use pronghorn_checks::scenario::best_setup;
use serde_json::Value;

const SPEC_TEXT: &str = "```yaml
{row: row, state: active, architecture: llama, device: cuda, artifact: {shape: small}, waves: [], gates: [
  {id: streams, axis: serving, denominator: other, after: [], threshold: 0.00001, context: [8], concurrency: [1, 2],
   generate: 5, decisions: {workload: topics, topics: '1,3', card-gib: '12', host-gib: '32'}},
  {id: prompt, axis: ttft, denominator: other, after: [], threshold: 0.00001, context: [40], concurrency: [1],
   generate: 2, decisions: {topics: '1,3', card-gib: '12', host-gib: '32'}},
  {id: agents, axis: serving, denominator: other, after: [], threshold: 0.00001, context: [32], concurrency: [2],
   decisions: {workload: agents}},
  {id: image, axis: ttft, denominator: other, after: [], threshold: 0.00001, context: [64], concurrency: [1],
   decisions: {workload: images}},
  {id: default, axis: serving, denominator: other, after: [], threshold: 0.00001, context: [8], concurrency: [1],
   decisions: {prefix-cache: 'on'}},
  {id: cached, axis: serving, denominator: pronghorn-base, after: [], threshold: 0.00001, context: [8],
   concurrency: [1], decisions: {prefix-cache: 'on'}}]}
```";
const ORACLE_TEXT: &str = "```yaml
{upstream: somewhere, pin: abc1234, build: make, gateable: true, scope: {architectures: [llama], axes: [serving, ttft]},
 production: {cuda: {server: 'oracle --port {port} -c {pool} -cram 0 -ctxcp 0'}}}
```";

impl Lab {
    /// The flags of each start of a server, from this one on.
    fn take_starts(&self, engine: &str, first_flag: &str) -> Vec<String> {
        let log = self.take(&format!("{engine}.starts"));
        log.lines().filter_map(|line| Some(line[line.find(first_flag)?..].into())).collect()
    }

    /// Those that Pronghorn got. The oracle must have got the same.
    fn take_requests(&self) -> Vec<Value> {
        let [ours, oracles] = ["ours", "oracle"].map(|engine| self.take(&format!("{engine}.requests")));
        assert_eq!(ours.lines().collect::<HashSet<_>>(), oracles.lines().collect());
        ours.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn prompt(request: &Value) -> Vec<u64> {
    serde_json::from_value(request["prompt"].clone()).unwrap()
}

fn both_engines_fill_the_same_small_card(lab: &Lab) {
    lab.write("nvml.c", include_str!("mock_nvml.c"));
    let flags = ["-shared", "-fPIC", "nvml.c", "-o", "libnvidia-ml.so.1"];
    assert!(Command::new("cc").args(flags).current_dir(&lab.0).status().unwrap().success());
    let output = lab.run("streams,prompt", 0);
    assert!(
        output.contains("75% hits and 2 MB fetched a token") && output.contains("in 12 GiB of the card"),
        "{output}"
    );
    assert!(output.contains("75% hits and 10 MB fetched a request"), "{output}");
    assert!(lab.0.path().join("target/twins/small--topics=1,3.gguf").exists());
    let ours = "--card-memory 12G -fitt 150 --metrics --host-memory 32G --spec-type none";
    assert_eq!(lab.take_starts("ours", "--card-memory"), [ours; 2]);

    // With a cache of 1 GiB it took 6, so 7 fill the card but for the margin.
    let fill = |setup: &str| setup.replace("{cache}", "7018").replace("{surplus}", "69782");
    let project = lab.project();
    let setups = project.records[0].gate.oracle_setups();
    let starts = lab.take_starts("oracle", "-c 33792 -cram 0 -ctxcp 0 -t ");
    let starts: Vec<_> = starts.iter().map(|flags| flags.split_once(" -lm none ").unwrap().1.to_owned()).collect();
    assert!(output.contains("1 of the oracle's setups failed"));
    assert_eq!(starts[0], "-cmoe --moe-cache-mib 1024");
    assert_eq!(starts[1..=4], setups.iter().map(|setup| fill(setup)).collect::<Vec<_>>());
    let streams = project.records.iter().find(|record| record.gate.id == "streams").unwrap();
    assert!(
        streams
            .legs
            .iter()
            .flat_map(|leg| &leg.measured.samples)
            .all(|sample| sample.tokens == 10 * sample.cell.concurrency)
    );
    let cells =
        project.records.iter().flat_map(|record| record.gate.cells().into_iter().map(move |cell| (record, cell)));
    let best: HashSet<_> =
        cells.map(|(record, cell)| fill(best_setup(&record.legs, &record.gate, cell).unwrap())).collect();
    assert_eq!((starts[5..].len(), HashSet::from_iter(starts[5..].iter().cloned())), (best.len(), best));

    let requests = lab.take_requests();
    for request in requests.iter().filter(|request| prompt(request).len() == 8) {
        let first = request["logit_bias"][0][0].as_u64().unwrap();
        assert!(first % 1024 == 0 && prompt(request).iter().all(|token| (first..first + 1024).contains(token)));
    }
    assert!(requests.iter().any(|request| request["n_predict"] == 2 && request["temperature"] == 0));
}

fn agents_share_a_prefix_and_extend_their_own_prompts(lab: &Lab) {
    lab.run("agents", 0);
    assert!(lab.take_starts("ours", "-c 256").iter().all(|flags| !flags.contains("-cram")));
    assert_eq!(lab.take_starts("oracle", "-c ")[..2], ["-c 256 -no-kvu", "-c 256 -no-kvu --no-cache-idle-slots"]);
    let requests = lab.take_requests();
    let turns = requests.iter().filter(|request| request["n_predict"] == 64 && request["cache_prompt"] == true);
    let prompts: HashSet<_> = turns.map(prompt).collect();
    let mut lengths: Vec<_> = prompts.iter().map(Vec::len).collect();
    lengths.sort_unstable();
    assert_eq!(lengths, [43, 46, 49, 51, 52, 54, 55, 57, 58, 60, 61, 63, 64, 66, 69, 72]);
    let distinct = |length: usize| prompts.iter().map(|prompt| &prompt[..length]).collect::<HashSet<_>>().len();
    assert_eq!([32, 43].map(distinct), [1, 2]);
}

fn each_image_is_new_and_must_be_read(lab: &Lab) {
    lab.run("image", 0);
    assert_eq!(lab.take_starts("oracle", "--mmproj"), ["--mmproj target/twins/small.mmproj.gguf"; 2]);
    assert!(lab.take("ours.starts").contains("synth small --mmproj target/twins/small.mmproj.gguf"));
    let requests = lab.take_requests();
    let urls = requests.iter().filter_map(|request| request.pointer("/messages/0/content/0/image_url/url")?.as_str());
    assert_eq!(urls.collect::<HashSet<_>>().len(), 3);
}

fn only_pronghorn_pays_for_a_prefix_cache_that_no_prompt_uses(lab: &Lab) {
    lab.run("default", 0);
    let lacks_cache = |engine| lab.take_starts(engine, "-c ").iter().map(|flags| flags.contains("-cram 0")).collect();
    let lacks_cache: [Vec<bool>; 2] = ["ours", "oracle"].map(lacks_cache);
    assert_eq!(lacks_cache, [[false; 2], [true; 2]]);
}

fn pronghorn_without_its_options_is_a_denominator(lab: &Lab) {
    assert!(lab.run("cached", 0).contains("against Pronghorn without its `prefix-cache` option"));
    let starts = lab.take_starts("ours", "-c ");
    assert_eq!(starts.iter().map(|flags| flags.contains("-cram 0")).collect::<Vec<_>>(), [false, true, true, false]);
    assert!(starts.iter().all(|flags| flags.ends_with("--spec-type none")));
}

fn records_that_break_the_method_are_found(lab: &Lab) {
    let project = lab.project();
    assert_eq!(audit::records(&project).len(), 0, "{:#?}", audit::records(&project));
    for (gate, pointer, value, problem) in [
        ("streams", "/legs/1/measured/decisions/cost-by-setup-streams-8x2", "1,2,3", "best of all its setups"),
        ("agents", "/legs/2/measured/decisions/setup-agents-32x2", "3", "best of all its setups"),
        ("streams", "/legs/0/measured/decisions/card-bytes-streams-8x1", "13e9", "within 12 GiB of the card"),
        ("prompt", "/legs/3/measured/decisions/resident-bytes-prompt-40x1", "35e9", "within 32 GiB of the host"),
        ("streams", "/legs/0/measured/decisions/hits-streams-8x2", "", "lacks the expert cache's counts"),
        ("prompt", "/ours/command", "pronghorn serve", "not the one that the gate gives"),
        ("cached", "/oracle/command", "pronghorn serve", "without the gate's options"),
    ] {
        lab.assert_fault_is_found(gate, pointer, value, problem);
    }
}

fn another_scenario_voids_a_record_and_a_bad_one_is_found(lab: &Lab) {
    for (old, new, void, problem) in [
        ("workload: agents", "workload: agent", &["agents"][..], "unknown workload"),
        ("card-gib: '12'", "card-gib: 12G", &["streams", "prompt"], "unusable card-gib"),
        ("prefix-cache: 'on'", "prefix-cache: 'off'", &["default", "cached"], "no option that its denominator lacks"),
        ("image, axis: ttft", "image, axis: decode", &["image"], "is not served"),
    ] {
        lab.write(SPEC, &SPEC_TEXT.replace(old, new));
        let project = lab.project();
        assert_eq!(project.never_run(&project.specs[0]), void);
        let findings = audit::specs(&project, &Default::default());
        assert!(findings.iter().any(|finding| finding.problem.contains(problem)), "{new}: {findings:#?}");
    }
    lab.write(SPEC, &SPEC_TEXT.replace("context: [64]", "context: [256]"));
    assert!(lab.run("image", 3).contains("a prompt had 10 tokens, but its image alone should have 32"));
}

/// One test, since a script cannot be run while a process forked by another thread has it open for writing.
#[test]
fn the_scenario_gates_run() {
    let lab = &Lab::new(SPEC_TEXT, ORACLE_TEXT);
    both_engines_fill_the_same_small_card(lab);
    agents_share_a_prefix_and_extend_their_own_prompts(lab);
    each_image_is_new_and_must_be_read(lab);
    only_pronghorn_pays_for_a_prefix_cache_that_no_prompt_uses(lab);
    pronghorn_without_its_options_is_a_denominator(lab);
    records_that_break_the_method_are_found(lab);
    another_scenario_voids_a_record_and_a_bad_one_is_found(lab);
}
