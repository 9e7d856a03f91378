//! Running an engine, from outside and in the same way for both.

mod accuracy;
mod bench;
mod client;
mod drafting;
mod loads;
mod served;
mod setups;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};

pub use accuracy::{compare, draws};

use crate::drafting::PLAIN_FLAGS;
use crate::oracle::Tool;
use crate::pairs::{Arm, Leg, Runner, kept_pairs};
use crate::record::{Inputs, Measured, Sample};
use crate::scenario::SETUP;
use crate::spec::{Axis, Device, Gate};

/// Beyond the prompt, for each sequence.
const HEADROOM: usize = 256;
/// Beyond the answer too, where there are drafts: an engine drafts less as it nears the end of its context.
const DRAFT_HEADROOM: usize = 512;
/// Of each end of a model's file, to tell at every leg that it is the same.
const SAMPLED_BYTES: u64 = 16 << 20;
/// Of a prompt, for the same purpose.
const SAMPLED_TOKENS: usize = 4096;
/// Of a failed engine's output, from its end.
const QUOTED_BYTES: usize = 600;

/// An engine's binary, and its command line with words in braces.
#[derive(Clone)]
pub struct Program {
    pub binary: PathBuf,
    pub command: String,
}

pub fn our_command(gate: &Gate, device: Device) -> String {
    // Drafting is on by default, at a depth that the engine chooses.
    let rates = gate.acceptance().map(|rates| format!(" --spec-synth-rates {rates}"));
    common_command(gate, device) + &rates.unwrap_or_default()
}

/// The denominator of a gate against Pronghorn with drafting off.
pub fn plain_command(gate: &Gate, device: Device) -> String {
    common_command(gate, device) + PLAIN_FLAGS
}

/// The denominator of a gate against Pronghorn without the gate's options.
pub fn base_command(gate: &Gate, device: Device) -> String {
    our_command(&gate.without_options(), device)
}

/// Where a model's image encoder lies.
pub fn mmproj_of(model: &Path) -> PathBuf {
    model.with_extension("mmproj.gguf")
}

fn common_command(gate: &Gate, device: Device) -> String {
    let tool = match Tool::of(gate.axis) {
        Tool::Bench => "bench -npp {contexts} -ntg {generate} -npl {concurrencies} --output-format jsonl",
        Tool::Server if gate.caches_prompts() => "serve -np {slots} -c {pool} --port {port}",
        Tool::Server => "serve -np {slots} -c {pool} -cram 0 --port {port}",
        Tool::Logits => "logits --tokens {tokens} --out {out} --last {last} --chunk 1 --parallel {slots}",
    };
    let device = match (device, gate.decisions.get("ngram-residency").map(String::as_str)) {
        (Device::Cpu, _) => "cpu -t {threads}",
        (_, Some("host-quantized")) => "cuda --ngram-table host",
        (_, Some(_)) => "cuda --ngram-table device",
        (_, None) => "cuda",
    };
    let portable = if gate.is_portable() { " --portable" } else { "" };
    format!("pronghorn -v {tool} -m {{model}} --device {device}{portable}{}", gate.our_scenario_flags())
}

/// What both engines are given at one start. Its gates are ones that [`group`] put together.
#[derive(Clone)]
pub struct Workload {
    pub gates: Vec<Gate>,
    pub device: Device,
    pub model: PathBuf,
    pub threads: usize,
    pub nonce: u64,
    /// Token ids to draw prompts from.
    pub text: Arc<Vec<u32>>,
}

/// Puts together the resolved gates that one start of an engine can measure with no work added and no setting changed.
pub fn group(gates: Vec<Gate>) -> Vec<Vec<Gate>> {
    let fits = |a: &Gate, b: &Gate| {
        let settings = |gate: &'_ Gate| (Tool::of(gate.axis), gate.denominator.clone(), gate.after.clone());
        // Starts are slow on a small card, so there one start serves every workload.
        let share_a_card = a.card_gib().is_some() && a.server_decisions() == b.server_decisions();
        let cells = match Tool::of(a.axis) {
            // A benchmark runs every context at every concurrency.
            Tool::Bench => a.context == b.context || a.concurrency == b.concurrency,
            Tool::Server => a.cells() == b.cells() && ![a.axis, b.axis].contains(&Axis::FirstStart),
            Tool::Logits => false,
        };
        let have_one_workload = cells && (a.generate, &a.decisions) == (b.generate, &b.decisions);
        (have_one_workload || share_a_card) && settings(a) == settings(b) && a.artifact == b.artifact
    };
    let mut groups: Vec<Vec<Gate>> = Vec::new();
    for gate in gates {
        match groups.iter_mut().find(|group| group.iter().all(|other| fits(other, &gate))) {
            Some(group) => group.push(gate),
            None => groups.push(vec![gate]),
        }
    }
    groups
}

impl Workload {
    fn generate(&self) -> usize {
        self.gates.iter().map(|gate| gate.generate).max().unwrap_or(0)
    }

    fn is_first_start(&self) -> bool {
        self.gates[0].axis == Axis::FirstStart
    }

    fn is_drafting(&self) -> bool {
        self.gates[0].acceptance().is_some()
    }

    /// The gates' contexts or concurrencies, each once and the smallest first.
    fn sizes(&self, of: fn(&Gate) -> &Vec<usize>) -> Vec<usize> {
        self.gates.iter().flat_map(of).copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The tokens that `slots` sequences need, with room beyond the longest prompt.
    fn pool(&self, slots: usize, longest: usize) -> usize {
        let for_drafts = if self.is_drafting() { DRAFT_HEADROOM } else { 0 };
        slots * (longest + HEADROOM.max(self.generate()) + for_drafts)
    }

    /// The model as it is now, and what draws the prompts. A file's first bytes hold its whole table of tensors.
    fn inputs(&self) -> Result<Inputs> {
        let read = || {
            let mut file = File::open(&self.model)?;
            let mut ends = Vec::new();
            (&mut file).take(SAMPLED_BYTES).read_to_end(&mut ends)?;
            let length = file.metadata()?.len();
            file.seek(SeekFrom::Start(length.saturating_sub(SAMPLED_BYTES)))?;
            file.read_to_end(&mut ends).map(|_| [&length.to_le_bytes(), &ends[..]].concat())
        };
        let prompts = self.prompt(0, SAMPLED_TOKENS).into_iter().flat_map(u32::to_le_bytes).collect();
        let digest = |bytes: Vec<u8>| hex(&Sha256::digest(bytes)[..8]);
        Ok(Inputs {
            artifact: digest(read().with_context(|| self.model.display().to_string())?),
            prompts: digest(prompts),
        })
    }

    /// A stretch of the text, `length` tokens long, that depends on the nonce and on `which`.
    fn prompt(&self, which: u64, length: usize) -> Vec<u32> {
        let start = mix(self.nonce ^ mix(which)) as usize % self.text.len();
        self.text[start..].iter().chain(self.text.iter().cycle()).take(length).copied().collect()
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn list(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// SplitMix64's output function.
pub fn mix(seed: u64) -> u64 {
    let bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// A running engine, which is killed on drop. Its stdout and stderr go to one file.
struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
    /// What a first start is given in place of the user's caches.
    _caches: Option<tempfile::TempDir>,
}

impl Program {
    fn spawn(&self, workload: &Workload, values: &[(&str, String)]) -> Result<Process> {
        let common = [
            ("model", workload.model.display().to_string()),
            ("mmproj", mmproj_of(&workload.model).display().to_string()),
            ("threads", workload.threads.to_string()),
        ];
        let fill = |word: &str| match word.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            Some(name) => values
                .iter()
                .chain(&common)
                .find(|value| value.0 == name)
                .map(|value| value.1.clone())
                .with_context(|| format!("{word} has no value")),
            None => Ok(word.to_owned()),
        };
        let words = self.command.split_whitespace().skip(1).map(fill).collect::<Result<Vec<_>>>()?;
        let log = tempfile::NamedTempFile::new()?;
        let mut command = Command::new(&self.binary);
        // Either engine would take settings from these that the record does not show.
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("LLAMA_") {
                command.env_remove(name);
            }
        }
        command.args(words).stdin(Stdio::null()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        let caches = workload.is_first_start().then(tempfile::tempdir).transpose()?;
        command.envs(caches.iter().map(|folder| ("XDG_CACHE_HOME", folder.path())));
        let child = command.spawn().with_context(|| format!("cannot start {}", self.binary.display()))?;
        Ok(Process { child, log, _caches: caches })
    }

    /// One result for each of the workload's gates.
    pub fn measure(&self, workload: &Workload) -> Result<Vec<Measured>> {
        self.measure_after(workload, None)
    }

    /// `earlier` is what this program's first kept leg measured of the workload's first gate.
    fn measure_after(&self, workload: &Workload, earlier: Option<&Measured>) -> Result<Vec<Measured>> {
        let inputs = workload.inputs()?;
        let (decisions, samples) = match Tool::of(workload.gates[0].axis) {
            Tool::Bench => return bench::leg(self, workload, &inputs),
            _ if workload.is_drafting() => drafting::leg(self, workload, earlier)?,
            _ if self.command.contains(SETUP) => setups::leg(self, workload, earlier)?,
            _ => served::leg(self, workload)?.observed,
        };
        let measured = |samples| Measured { inputs: inputs.clone(), decisions: decisions.clone(), samples };
        Ok(samples.into_iter().map(measured).collect())
    }
}

/// The engine's decisions, and each gate's samples.
type Observed = (BTreeMap<String, String>, Vec<Vec<Sample>>);

impl Process {
    fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&std::fs::read(&self.log)?).into_owned())
    }

    fn peak_resident_bytes(&self) -> Option<f64> {
        let status = procfs::process::Process::new(self.child.id() as i32).ok()?.status().ok()?;
        status.vmhwm.map(|kibibytes| 1024.0 * kibibytes as f64)
    }

    fn failure(&self) -> String {
        format!("the engine failed:\n{}", last_words(&self.output().unwrap_or_default()))
    }

    fn finish(mut self) -> Result<String> {
        ensure!(self.child.wait()?.success(), self.failure());
        self.output()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// The end of a failed engine's output, without the frames of a backtrace, which would crowd out the cause.
fn last_words(output: &str) -> String {
    let is_frame = |line: &str| line.contains(")[0x");
    let words = output.lines().filter(|line| !is_frame(line)).collect::<Vec<_>>().join("\n");
    words[words.floor_char_boundary(words.len().saturating_sub(QUOTED_BYTES))..].into()
}

/// The `name=value` words of a line.
pub fn settings(line: &str) -> BTreeMap<String, String> {
    line.split_whitespace()
        .filter_map(|word| word.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn decisions(output: &str) -> BTreeMap<String, String> {
    output.lines().find(|line| line.contains("in effect: ")).map(settings).unwrap_or_default()
}

#[derive(Clone)]
pub struct Comparison {
    pub subject: Program,
    pub reference: Program,
    pub workload: Workload,
}

/// Runs each leg on a thread, while the harness watches the machine. A leg measures every gate of every comparison.
pub struct Engines {
    comparisons: Vec<Comparison>,
    running: Option<JoinHandle<Result<Vec<Measured>>>>,
    /// The reference's leg of the first kept pair, or nothing before there is one.
    first_reference: Vec<Measured>,
}

impl Engines {
    pub fn new(comparisons: Vec<Comparison>) -> Self {
        Self { comparisons, running: None, first_reference: Vec::new() }
    }
}

impl Runner for Engines {
    type Measured = Vec<Measured>;

    fn recall(&mut self, legs: &[Leg<Vec<Measured>>]) {
        self.first_reference = kept_pairs(legs).first().map(|(_, reference)| reference.to_vec()).unwrap_or_default();
    }

    fn start(&mut self, arm: Arm) -> Result<()> {
        let comparisons = self.comparisons.clone();
        let earlier = if arm == Arm::Reference { self.first_reference.clone() } else { Vec::new() };
        self.running = Some(std::thread::spawn(move || {
            let mut measured = Vec::new();
            for Comparison { subject, reference, workload } in &comparisons {
                let program = if arm == Arm::Subject { subject } else { reference };
                measured.extend(program.measure_after(workload, earlier.get(measured.len()))?);
            }
            Ok(measured)
        }));
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<Measured>>> {
        let finished = self.running.take_if(|thread| thread.is_finished());
        finished.map(|thread| thread.join().map_err(|_| anyhow!("the leg's thread panicked"))?).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gate(axis: &str) -> Gate {
        let gate = serde_json::json!({"id": axis, "axis": axis, "denominator": "", "after": [], "context": [8], "concurrency": [1]});
        serde_json::from_value(gate).unwrap()
    }

    #[test]
    fn a_failure_quotes_its_cause_and_not_the_backtrace_after_it() {
        let frames = "/lib/libc.so.6(+0x2a1ca)[0x7feab562a1ca]\n".repeat(40);
        let output = format!("{}\nfailed to remove sequence 3\n{frames}", "é".repeat(QUOTED_BYTES));
        let quoted = last_words(&output);
        assert!(quoted.ends_with("é\nfailed to remove sequence 3") && quoted.len() <= QUOTED_BYTES + 1, "{quoted}");
    }

    #[test]
    fn only_a_first_start_has_legs_and_a_new_cache_of_its_own() {
        let groups = group(["serving", "first-start", "start"].map(gate).into());
        assert_eq!(groups.iter().map(Vec::len).collect::<Vec<_>>(), [2, 1]);
        let cache_given = |gates: &[Gate]| {
            let (model, text) = Default::default();
            let workload = Workload { gates: gates.into(), device: Device::Cuda, model, threads: 1, nonce: 0, text };
            let program = Program { binary: "env".into(), command: "env".into() };
            let variables = program.spawn(&workload, &[]).unwrap().finish().unwrap();
            variables.lines().find_map(|line| line.strip_prefix("XDG_CACHE_HOME=")).map(str::to_owned)
        };
        assert_eq!(cache_given(&groups[0]), std::env::var("XDG_CACHE_HOME").ok());
        assert_ne!(cache_given(&groups[1]), cache_given(&groups[1]));
    }
}
