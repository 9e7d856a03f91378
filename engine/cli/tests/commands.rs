//! The commands, run as a user runs them.

mod common;

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use common::{Fixture, edit};
use pronghorn_gguf::{Format, Metadata, TensorEntry};

const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Returns stdout, or stderr if the command fails. `line` is split at spaces.
fn pronghorn(line: &str, more: &[&str], stdin: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
    command.args(line.split(' ')).args(more).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.env("CUDA_VISIBLE_DEVICES", "").spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).ok();
    let output = child.wait_with_output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!errors.contains("panicked"), "{errors}");
    if output.status.success() { Ok(out) } else { Err(errors) }
}

fn vector(name: &str) -> TensorEntry {
    TensorEntry { name: name.into(), dims: vec![128], format: Format::F32 }
}

#[test]
fn greedy_text_from_real_weights_equals_that_of_transformers() {
    let expected: Vec<(String, String)> =
        serde_json::from_str(&fs::read_to_string("tests/fixtures/smollm2.json").unwrap()).unwrap();
    for (prompt, answer) in expected {
        assert_eq!(pronghorn(&format!("run -hf {SMOL}:F16 --temp 0 -n 32 -p"), &[&prompt], "").unwrap(), answer + "\n");
    }
}

#[test]
fn a_chat_on_real_quantised_weights_remembers_its_turns() {
    let text =
        pronghorn(&format!("run -hf {SMOL} --temp 0 -n 12"), &[], "What is the capital of France?\nAnd of Italy?\n")
            .unwrap();
    assert!(text.contains("Paris") && text.contains("Rome"), "{text}");
}

#[test]
fn logits_are_the_same_however_they_are_fed_and_draft_blocks_are_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let [tokens, out, drafted] =
        ["tokens", "out", "drafted.gguf"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&tokens, Fixture::open("qwen35moe").tokens.iter().map(|id| format!("{id}\n")).collect::<String>())
        .unwrap();
    edit("qwen35moe", drafted.as_ref(), |metadata, tensors| {
        metadata.insert("qwen35moe.block_count", 5u32);
        metadata.insert("qwen35moe.nextn_predict_layers", 1u32);
        tensors.extend(["blk.4.nextn.enorm.weight", "blk.4.attn_norm.weight"].map(vector));
    });
    let logits = |model: &str, flags: &str| {
        pronghorn(&format!("logits {flags} --tokens"), &[&tokens, "--out", &out, "-m", model], "").unwrap();
        fs::read(&out).unwrap()
    };
    let whole = logits(&common::path("qwen35moe"), "-t 1");
    assert_eq!(whole.len(), 170 * 300 * 4);
    assert!(logits(&drafted, "--chunk 3 --last 10 --parallel 4") == whole[160 * 300 * 4..]);

    let ids = format!("\u{feff}{}", fs::read_to_string(&tokens).unwrap());
    fs::write(&tokens, Vec::from_iter(ids.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    let model = fs::read(&drafted).unwrap();
    for (flag, other_flag) in [("--out", "--log-file"), ("--log-file", "--out")] {
        let error = pronghorn("logits --tokens", &[&tokens, "-m", &drafted, flag, &drafted, other_flag, &out], "");
        assert!(error.unwrap_err().contains("is a GGUF file") && fs::read(&drafted).unwrap() == model);
    }
    assert!(logits(&drafted, "-t 1") == whole);
}

#[test]
fn a_wrong_file_is_refused_with_its_cause() {
    type Change = fn(&mut Metadata, &mut Vec<TensorEntry>);
    let changes: [(&str, Change); 9] = [
        ("architecture gemma3", |metadata, _| drop(metadata.insert("general.architecture", "gemma3"))),
        ("rope scaling longrope", |metadata, _| drop(metadata.insert("qwen3.rope.scaling.type", "longrope"))),
        ("sliding_window = 64", |metadata, _| drop(metadata.insert("qwen3.attention.sliding_window", 64u32))),
        ("pre-tokenizer tekken", |metadata, _| drop(metadata.insert("tokenizer.ggml.pre", "tekken"))),
        ("block_count cannot be 4000000000", |metadata, _| {
            drop(metadata.insert("qwen3.block_count", 4_000_000_000u32))
        }),
        ("head_count cannot be 0", |metadata, _| drop(metadata.insert("qwen3.attention.head_count", 0u32))),
        ("ffn_gate.weight has shape [128, 160]", |metadata, _| {
            drop(metadata.insert("qwen3.feed_forward_length", 96u32))
        }),
        ("tensor blk.0.attn_q.bias", |_, tensors| tensors.push(vector("blk.0.attn_q.bias"))),
        ("blk.1.ffn_up.weight is missing", |_, tensors| tensors.retain(|tensor| tensor.name != "blk.1.ffn_up.weight")),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for (cause, change) in changes {
        edit("qwen3", file.path(), change);
        let error = pronghorn("run -p hi -n 1 -m", &[file.path().to_str().unwrap()], "").unwrap_err();
        assert!(error.contains(cause) && error.contains(file.path().to_str().unwrap()), "{error}");
    }
}

#[test]
fn a_device_that_cannot_be_had_is_an_error() {
    let model = common::path("qwen3");
    assert!(pronghorn("run -p hi --device cuda -m", &[&model], "").unwrap_err().contains("no usable GPU"));
    assert!(pronghorn("inspect -c 1000000000", &[&model], "").unwrap_err().contains("would fit: use -c "));
    let error = pronghorn("bench -npp 8000 -npl 512 --host-memory 1G -m", &[&model], "").unwrap_err();
    assert!(error.contains("would fit: lower -npp"), "{error}");
    let inspect = |flags: &str| pronghorn(&format!("inspect qwen3-8b --host-memory 200M -np 1 -ub {flags}"), &[], "");
    assert!(inspect("4096").unwrap_err().contains("use a smaller -ub") && inspect("32").is_ok());
}

#[test]
fn the_instruction_set_is_the_best_or_the_one_forced_and_a_missing_one_is_an_error() {
    let inspect = |flags: &str| pronghorn(&format!("inspect -t 3{flags}"), &[&common::path("qwen3")], "");
    let best = pronghorn_cpu::InstructionSet::best();
    assert!(inspect("").unwrap().contains(&format!("CPU, 3 threads, {best}")));
    assert!(inspect(" --cpu-isa scalar").unwrap().contains("CPU, 3 threads, scalar"));
    assert!(inspect(" --cpu-isa mmx").unwrap_err().contains("mmx is not an instruction set"));
    let foreign = if cfg!(target_arch = "x86_64") { "neon-i8mm" } else { "avx2" };
    assert!(inspect(&format!(" --cpu-isa {foreign}")).unwrap_err().contains(&format!("does not have {foreign}")));
}

#[test]
fn inspect_plans_for_the_dense_shape() {
    let plan = pronghorn("inspect qwen3-8b --card 24G --host 64G", &[], "").unwrap();
    assert!(plan.contains("36 attention") && plan.contains("largest context: 40960 tokens"), "{plan}");
}

#[test]
fn inspect_says_what_would_fit_a_small_card() {
    let inspect = |flags: &str| pronghorn(&format!("inspect qwen3.6-35b-a3b {flags}"), &[], "");
    let plan = inspect("--card 4G --host 64G -c 64").unwrap();
    let largest: usize = plan.split_once("largest context: ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!(inspect(&format!("--card 4G --host 64G -np 1 -c {largest}")).is_ok());
    assert!(inspect(&format!("--card 4G --host 64G -np 1 -c {}", largest + 1024)).is_err());

    assert!(inspect("--card 6G --host 16G").unwrap_err().contains("would also fit with more free RAM"));
    let error = inspect("--card 1G --host 64G").unwrap_err();
    assert!(error.contains("lower --fit-target from 1024") && !error.contains("more free RAM"), "{error}");
}

#[test]
fn inspect_and_logits_take_the_flags_for_yarn() {
    const YARN: &str = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx";
    let plan = pronghorn(&format!("inspect qwen3-30b-a3b --card 80G --host 64G {YARN} 32768"), &[], "").unwrap();
    assert!(plan.contains("largest context: 131072 tokens"), "{plan}");

    let folder = tempfile::tempdir().unwrap();
    let [tokens, out] = ["tokens", "out"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&tokens, "5 9 200 31").unwrap();
    let [plain, stretched] = ["logits".into(), format!("logits {YARN} 64")].map(|line: String| {
        pronghorn(&line, &["--tokens", &tokens, "--out", &out, "-m", &common::path("qwen3")], "").unwrap();
        fs::read(&out).unwrap()
    });
    assert!(plain.len() == stretched.len() && plain != stretched);
}

#[test]
fn a_synthetic_model_can_be_inspected_tokenized_and_measured() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = [file.path().to_str().unwrap()];
    pronghorn(
        "synth qwen3.8-flash-next --layers 4 --experts 10 --ngram-rows 100000 --vocabulary 1000 --type q2_k",
        &path,
        "",
    )
    .unwrap();
    let report = pronghorn("inspect", &path, "").unwrap();
    for fact in
        ["synthetic weights", "1 attention (1 sparse), 3 DeltaNet", "Q2_K", "n-gram table: 8.6 MiB as IQ4_NL, mapped"]
    {
        assert!(report.contains(fact), "{report}");
    }
    assert_eq!(pronghorn("tokenize -m", &path, "a b<|im_end|>").unwrap(), "[97,257,998]\n");
    let rows = pronghorn("bench -npp 3 -ntg 2 -npl 1,2 --profile --output-format jsonl -m", &path, "").unwrap();
    let last: serde_json::Value = serde_json::from_str(rows.lines().nth(1).unwrap()).unwrap();
    assert!(
        last["pl"] == 2 && last["speed_tg"].as_f64() > Some(0.0) && last["profile"][0]["bytes"].as_f64() > Some(0.0)
    );
    assert!(last["least_t_tg"].as_f64() > Some(0.0), "the CPU's bandwidth is measured: {last}");

    let decode_calls = |flags: &str| {
        let row = pronghorn(&format!("bench -npp 3 -ntg 6 -npl 2 {flags} --output-format jsonl -m"), &path, "")?;
        let row: serde_json::Value = serde_json::from_str(&row).unwrap();
        let decoding = row["profile"].as_array().unwrap().iter().filter(|stage| stage["phase"] == "decode");
        Ok::<u64, String>(decoding.map(|stage| stage["calls"].as_u64().unwrap()).sum())
    };
    let calls_in_six_steps = decode_calls("--profile").unwrap();
    assert!(calls_in_six_steps > 0);
    assert_eq!(3 * decode_calls("--profile-steps 2").unwrap(), calls_in_six_steps);
    assert!(decode_calls("--profile-steps 7").unwrap_err().contains("cannot be more than -ntg"));
}
