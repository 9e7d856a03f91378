//! Machines that are not here: the emulator's driver stands in for a GB10, an RTX 5090, WSL2 and old drivers.

mod common;

use std::path::Path;
use std::process::Command;

use common::{Fixture, GPU_TOLERANCE, LIMITS};
use pronghorn_cuda::{CudaBackend, CudaOptions, ExpertCache, TablePlace};
use pronghorn_model::Backend;
use pronghorn_synth::Shape;

const EMULATOR: &str = "../cuda/emulator";
const GIB: f64 = (1 << 30) as f64;

/// Returns stdout and then stderr.
fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

/// `machine` holds the emulator's settings, as NAME=VALUE.
fn emulated(machine: &str) -> Command {
    let mut command = Command::new(format!("{EMULATOR}/run.sh"));
    command.arg("env").args(machine.split_whitespace().map(|setting| format!("EMULATED_{setting}")));
    command
}

fn inspect(machine: &str, line: &str) -> Result<String, String> {
    output(emulated(machine).args([env!("CARGO_BIN_EXE_pronghorn"), "inspect"]).args(line.split(' ')))
}

fn planned_gib(text: &str) -> f64 {
    text.split_once("\nmemory: ").unwrap().1.split_once(" GiB").unwrap().0.parse().unwrap()
}

#[test]
#[ignore = "needs g++"]
fn an_integrated_card_has_the_hosts_memory_but_leaves_some_to_the_system_and_the_snapshots() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut shape = Shape::open("qwen3.6-35b-a3b").unwrap();
    shape.keep_layers(4).unwrap();
    shape.set_experts(16).unwrap();
    shape.write_header(file.path()).unwrap();
    assert!(shape.bytes() as f64 > GIB);

    let plan = inspect("INTEGRATED=1 FREE_MIB=100", &format!("{} --host-memory 6G", file.path().display())).unwrap();
    // The pool could use far more. The system keeps 2 GiB, --fit-target 1, and the snapshots an eighth.
    assert!((2.2..=2.25).contains(&planned_gib(&plan)) && !plan.contains("expert cache"), "{plan}");
}

#[test]
#[ignore = "needs g++"]
fn a_table_that_the_host_cannot_hold_stays_on_disk_or_is_refused_with_both_sizes() {
    let line = "qwen3.8-flash-next --host-memory 6G";
    assert!(inspect("FREE_MIB=49152", line).unwrap().contains("26.82 GiB as IQ4_NL, read from its file"));
    let refusal = inspect("FREE_MIB=49152", &format!("{line} --ngram-table host")).unwrap_err();
    assert!(refusal.contains("need 26.82 GiB, but it has 4.00 GiB to spare"), "{refusal}");
}

#[test]
#[ignore = "needs g++"]
fn a_profile_has_the_floors_that_the_cards_bandwidth_gives() {
    const BYTES_A_SECOND: f64 = 64e9;
    const FLAGS: &str = "bench -npp 3 -ntg 3 -npl 1 --profile-steps 2 --output-format jsonl --device cuda -m";
    let mut bench = emulated("CAPABILITY=86");
    let text =
        output(bench.arg(env!("CARGO_BIN_EXE_pronghorn")).args(FLAGS.split(' ')).arg(common::path("llama"))).unwrap();
    let row: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let stages = row["profile"].as_array().unwrap();
    let total = |field: &str| stages.iter().map(|stage| stage[field].as_f64().unwrap()).sum::<f64>();
    assert!((total("least_seconds") * BYTES_A_SECOND / total("bytes") - 1.0).abs() < 1e-9, "{text}");
    assert_eq!(stages.last().unwrap()["calls"], 2, "{text}");
}

#[test]
#[ignore = "needs g++"]
fn only_hoppers_own_kernels_need_cuda_12_3() {
    let model = common::path("llama");
    assert!(inspect("DRIVER=12020", &model).unwrap().contains("using the portable kernels"));
    assert!(!inspect("DRIVER=12030", &model).unwrap().contains("portable"));
    assert!(inspect("DRIVER=12020 CAPABILITY=86", &model).unwrap().contains("device: the emulator"));
    assert!(inspect("DRIVER=11080", &model).unwrap_err().contains("CUDA 11.8 (12.0 is needed)"));
}

#[test]
#[ignore = "needs g++"]
fn wide_formats_are_planned_within_99_kb_of_shared_memory() {
    let manifest = std::fs::read_to_string("../synth/shapes/small-dense.json").unwrap();
    let manifest = (manifest.replace("768", "1024").replace("\"value\": 12}", "\"value\": 16}"))
        .replace(r#"gate.weight", [1024, 1280], "Q8_0""#, r#"gate.weight", [1024, 1280], "BF16""#)
        .replace(r#"up.weight", [1024, 1280], "Q8_0""#, r#"up.weight", [1024, 1280], "Q4_K""#);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wide.json");
    std::fs::write(&path, manifest).unwrap();
    Shape::open(path.to_str().unwrap()).unwrap().write_header(&path.with_extension("gguf")).unwrap();
    let plan = inspect("CAPABILITY=86", path.with_extension("gguf").to_str().unwrap()).unwrap();
    assert!(plan.contains("BF16") && plan.contains("4096 in a step"), "{plan}");
}

/// An NVRTC that compiles nothing, and says which it is.
fn build_nvrtc(folder: &Path, version: u32) {
    std::fs::create_dir_all(folder).unwrap();
    let compile = format!("-DCOMPILE=\"sh -c 'echo this is NVRTC {version} >&2; false' --\"");
    let mut build = Command::new("g++");
    build.args(["-std=c++20", "-shared", "-fPIC", &compile, &format!("-DVERSION={version}")]);
    output(build.arg(format!("{EMULATOR}/nvrtc.cpp")).arg("-o").arg(folder.join("libnvrtc.so.12"))).unwrap();
}

#[test]
#[ignore = "needs g++"]
fn an_nvrtc_that_is_too_old_for_the_card_is_passed_over() {
    let [toolkit, python] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let run = |capability: u32| {
        let mut command = emulated(&format!("DRIVER=12090 CAPABILITY={capability}"));
        command.env("CUDA_HOME", toolkit.path()).env("VIRTUAL_ENV", python.path());
        command.args([
            env!("CARGO_BIN_EXE_pronghorn"),
            "bench",
            "-m",
            &common::path("llama"),
            "-npp",
            "8",
            "-npl",
            "1",
        ]);
        output(command.args(["-ntg", "1"])).unwrap_err()
    };
    build_nvrtc(&toolkit.path().join("lib64"), 120);
    assert!(run(120).contains("needs NVRTC 12.8 to compile its kernels, but the newest found is 12.0"), "{}", run(120));
    build_nvrtc(&python.path().join("lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib"), 129);
    assert!(run(120).contains("this is NVRTC 129"));
    assert!(run(86).contains("this is NVRTC 120"));
}

/// The driver is loaded once in a process, so the test runs itself again on the emulator.
#[test]
#[ignore = "needs g++"]
fn where_nothing_can_be_pinned_the_model_runs_and_the_log_warns() {
    if std::env::var_os("EMULATED_PINNED_KIB").is_none() {
        let mut command = emulated("PINNED_KIB=0");
        command.arg(std::env::current_exe().unwrap()).args(["--ignored", "--nocapture", "where_nothing_can_be_pinned"]);
        let log = output(&mut command).unwrap();
        for warning in ["snapshots cannot be pinned", "4 of 4 layers cannot be pinned", "stays on disk"] {
            assert!(log.contains(warning), "{log}");
        }
        return;
    }
    tracing_subscriber::fmt().init();
    let fixture = Fixture::open("qwen4exp");
    let mut options = CudaOptions::default();
    options.expert_cache = Some(ExpertCache::new(2));
    options.table_place = TablePlace::Host;
    let gpu = pronghorn_placement::open_gpu(true).unwrap();
    let mut backend = CudaBackend::with_options(gpu, fixture.model.clone().into(), LIMITS, options).unwrap();
    assert!(fixture.run(&mut backend, 0, &[0], 0..20, &[20]) < GPU_TOLERANCE);
    let snapshot = backend.snapshot(0).unwrap();
    backend.restore(1, &snapshot).unwrap();
    assert!(fixture.run(&mut backend, 1, &[0], 20..24, &[1]) < GPU_TOLERANCE);
}
