//! Command lines, variables, files and routes that were meant for llama-server.

mod common;

use std::fs;
use std::process::Command;

use common::server::{Server, tokens, with};
use pronghorn_gguf::{Format, Gguf, TensorEntry};
use serde_json::{Value, json};

const COMMON: &str = "--jinja -fa on -ngl 99 --temp 0.6 --top-p 0.95 --top-k 20 --min-p 0 --presence-penalty 1.5";

fn start(name: &str, flags: &str) -> Result<Server, String> {
    Server::start(format!("-m {} {flags}", common::path(name)).split_whitespace())
}

fn get(server: &Server, path: &str) -> Value {
    serde_json::from_str(&server.get(path).1).unwrap()
}

fn content(server: &Server, more: Value) -> String {
    let body = with(&json!({"prompt": tokens(30, 0), "n_predict": 24, "temperature": 0}), more);
    server.post("/completion", &body)["content"].as_str().unwrap().into()
}

#[test]
fn published_command_lines_start() {
    for flags in [
        "--offline",
        "--verbose-prompt",
        "--numa distribute",
        "--spec-type none --n-cpu-moe 2 --moe-cache-mib 100",
        "-cmoe -ot .ffn_.*_exps.=CPU",
        "--spec-type draft-mtp --spec-draft-n-max 2 -md tests/fixtures/mtp-qwen35moe.gguf",
        "--split-mode none --main-gpu 0 -ctk q8_0 -ctv q8_0",
        "--dry-multiplier 0.8 --xtc-probability 0.5 --mirostat 0 --fit on -fitc 4096 --no-mmap --prio 2",
    ] {
        let line = format!("-m {} {COMMON} {flags}", common::path("qwen35moe"));
        let server = Server::after("export LLAMA_ARG_CONTEXT_SHIFT=0", line.split(' ')).unwrap();
        assert!(!content(&server, json!({"ignore_eos": true})).is_empty(), "{flags}");
    }
    let log = start("llama", "--tools all --lora a --mirostat 2 -ot a=CUDA9").err().unwrap();
    let causes = ["--tools: The server runs no tools", "--lora: Merge it", "--mirostat: The samplers", "a=CUDA9"];
    assert!(log.matches("error:").count() == 1 && causes.iter().all(|cause| log.contains(cause)), "{log}");
}

#[test]
fn variables_and_lists_set_what_their_flags_do() {
    let variables = "export LLAMA_ARG_TEMPERATURE=0.25 LLAMA_ARG_TOP_P=0.5 LLAMA_ARG_MIN_P=0.125 LLAMA_ARG_REPEAT_PENALTY=1.5 \
        LLAMA_ARG_PRESENCE_PENALTY=-1 LLAMA_ARG_FREQUENCY_PENALTY=2 LLAMA_ARG_ENDPOINT_SLOTS=0 LLAMA_ARG_TEMP=9";
    let server = Server::after(variables, ["-m", &common::path("llama"), "-a", "b, a", "--tags", "x"]).unwrap();
    let props = get(&server, "/props");
    let names = ["temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"];
    let values = names.map(|name| props["default_generation_settings"]["params"][name].as_f64().unwrap());
    assert_eq!(values, [0.25, 0.5, 0.125, 1.5, -1.0, 2.0]);
    assert!(props["endpoint_slots"] == false && server.get("/slots").0 == 404 && props["model_ftype"].is_string());
    server.log_line("not a variable of llama-server's: LLAMA_ARG_TEMP");

    let model = get(&server, "/v1/models/a");
    assert!(model["id"] == "b" && model["aliases"] == json!(["b", "a"]) && model["tags"] == json!(["x"]), "{model}");
}

#[test]
fn a_flag_overrides_the_variable_of_its_opposite_or_its_alternative() {
    let variables = "export LLAMA_ARG_NO_WEBUI=1 LLAMA_ARG_NO_CACHE_PROMPT=enabled LLAMA_ARG_ENDPOINT_METRICS=enabled \
        LLAMA_ARG_CHAT_TEMPLATE_FILE=absent LLAMA_ARG_HF_REPO=absent";
    for (flags, page_status, cached_tokens) in [("", 404, 0), ("--webui --cache-prompt", 200, 29)] {
        let line = format!("-m {} --chat-template chatml {flags}", common::path("llama"));
        let server = Server::after(variables, line.split_whitespace()).unwrap();
        let body = json!({"prompt": tokens(30, 0), "n_predict": 1});
        server.post("/completion", &body);
        assert_eq!(server.post("/completion", &body)["timings"]["cache_n"], cached_tokens);
        assert_eq!([server.get("/").0, server.get("/metrics").0], [page_status, 200]);
    }
}

#[test]
fn flags_give_requests_their_defaults() {
    let plain = start("llama", "").unwrap();
    let id = |text: &str| {
        plain.post("/tokenize", &json!({"content": text}))["tokens"].as_array().unwrap().last().unwrap().clone()
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}root ::= \"yes\"\r\n").unwrap();
    for (flags, expected) in [
        (format!("-l {}+900", id("~")), "~".repeat(24)),
        (format!("-l {}+900 -r x -r ~~", id("~")), String::new()),
        (format!("-l {}+900 --special", id("<|im_end|>")), "<|im_end|>".into()),
        (format!("-l {}+900 -l {}+800 --ignore-eos", id("<|im_end|>"), id("~")), "~".repeat(24)),
        (format!("--grammar-file {}", file.path().display()), "yes".into()),
        (r#"-j {"const":7}"#.into(), "7".into()),
    ] {
        assert_eq!(content(&start("llama", &flags).unwrap(), json!({})).trim(), expected, "{flags}");
    }
    assert!(start("llama", "--grammar a::=b").err().unwrap().contains("no rule root"));

    let rotated = content(&start("llama", "--rope-freq-base 7").unwrap(), json!({}));
    assert_ne!(rotated, content(&plain, json!({})));
    assert_eq!(rotated, content(&start("llama", "--override-kv llama.rope.freq_base=float:7").unwrap(), json!({})));
    let yarn = start("qwen3", "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 4096 -c 20000 -np 1").unwrap();
    assert_eq!(get(&yarn, "/props")["default_generation_settings"]["n_ctx"], 16384);
    let [plain, linear, inverse] = ["", "--rope-scale 4", "--rope-freq-scale 0.25"]
        .map(|flags| content(&start("qwen3", flags).unwrap(), json!({})));
    assert!(linear == inverse && linear != plain && ![plain, linear].contains(&content(&yarn, json!({}))));
    for flags in ["--rope-scale 1e-40", "--rope-scale 1e-37", "--rope-freq-scale 1e37", "--rope-freq-base 1e-44"] {
        assert!(start("qwen3", flags).err().unwrap().contains("too near zero"), "{flags}");
    }
    assert!(start("llama", "--kv-unified-per-slot 8192 -fitc 8192").is_ok());
}

#[test]
fn dry_breaks_a_loop_and_xtc_drops_the_likeliest_token() {
    let server = start("llama", "").unwrap();
    let looping = json!({"logit_bias": [["~", 900], ["!", 850]], "n_predict": 8});
    assert_eq!(content(&server, looping.clone()), "~~~~~~~~");
    assert_eq!(content(&server, with(&looping, json!({"dry_multiplier": 100})))[..4], *"~~~!");
    assert_eq!(
        content(&server, with(&looping, json!({"dry_multiplier": 100, "dry_sequence_breakers": ["~"]}))),
        "~~~~~~~~"
    );

    let body =
        json!({"prompt": "a", "n_predict": 1, "n_probs": 3, "top_k": 3, "top_p": 1, "min_p": 0, "temperature": 1});
    let first = |more| server.post("/completion", &with(&body, more))["completion_probabilities"][0].take();
    let excluded = first(json!({"xtc_probability": 1, "xtc_threshold": 0}));
    assert_eq!(excluded["id"], excluded["top_logprobs"][2]["id"]);
    let odds = first(json!({"post_sampling_probs": true}))["top_probs"].take();
    assert!(
        (odds.as_array().unwrap().iter().map(|entry| entry["prob"].as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-5
    );
}

#[test]
fn a_saved_slot_fills_the_cache_of_another_server() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--slot-save-path {}", folder.path().display());
    let ask = |server: &Server, prompt: Value| {
        let body = json!({"prompt": prompt, "n_predict": 5, "id_slot": 1, "temperature": 0, "return_tokens": true, "ignore_eos": true});
        server.post("/completion", &body)
    };
    let first = start("qwen35", &flags).unwrap();
    let answer = ask(&first, json!(tokens(100, 0)));
    assert!(
        answer["id_slot"] == 1 && get(&first, "/slots")[1] == json!({"id": 1, "n_ctx": 8192, "is_processing": false})
    );
    let name = json!({"filename": "a.bin"});
    assert_eq!(first.post("/slots/1?action=save", &name)["n_saved"], 104);
    assert_eq!(first.post("/slots/1?action=erase", &name)["n_erased"], 104);

    let longer = json!(
        [json!(tokens(100, 0)), answer["tokens"].clone()]
            .iter()
            .flat_map(|list| list.as_array().unwrap())
            .collect::<Vec<_>>()
    );
    let second = start("qwen35", &flags).unwrap();
    assert_eq!(second.post("/slots/0?action=restore", &name)["n_restored"], 104);
    let continued = ask(&second, longer.clone());
    assert!(continued["timings"]["prompt_n"] == 1 && continued["tokens"] == ask(&first, longer)["tokens"]);

    let mut bytes = fs::read(folder.path().join("a.bin")).unwrap();
    bytes[60] ^= 1;
    fs::write(folder.path().join("damaged"), bytes).unwrap();
    fs::create_dir(folder.path().join("inner")).unwrap();
    for (route, name, cause) in [
        ("0?action=save", "inner", "a folder has that name"),
        ("0?action=restore", "damaged", "damaged"),
        ("0?action=restore", "absent", "No such file"),
        ("0?action=save", "../a", "no slash"),
        ("4?action=save", "a", "from 0 to 3"),
    ] {
        let (status, text) = second.send(&format!("/slots/{route}"), json!({"filename": name}).to_string().as_bytes());
        assert!(status == 400 && text.contains(cause), "{text}");
    }

    let _running = second.open("/completion", &json!({"prompt": "a", "id_slot": 2, "ignore_eos": true}));
    second.wait_for("llamacpp:tokens_predicted_total", |tokens| tokens > 8.0);
    assert_eq!(get(&second, "/slots")[2]["is_processing"], true);
}

#[test]
fn infill_frames_the_gap_and_stops_at_a_models_own_marks() {
    let body = json!({"input_prefix": "ab", "prompt": "<|fim_pad|>", "input_suffix": "cd", "input_extra": [{"filename": "f", "text": "e"}]});
    let (status, text) = start("llama", "").unwrap().send("/infill", body.to_string().as_bytes());
    assert!(status == 400 && text.contains("no tokens for it"), "{text}");

    let file = tempfile::NamedTempFile::new().unwrap();
    common::edit("llama", file.path(), |metadata, _| {
        let mut tokens: Vec<String> = metadata.required("tokenizer.ggml.tokens").unwrap();
        let mut types: Vec<i32> = metadata.required("tokenizer.ggml.token_type").unwrap();
        for (id, name) in (290..).zip(["fim_prefix", "fim_suffix", "fim_middle", "fim_pad", "file_sep"]) {
            (tokens[id], types[id]) = (format!("<|{name}|>"), 3);
        }
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", types);
    });
    let server = Server::start(["-m", file.path().to_str().unwrap(), "-c", "256"]).unwrap();
    let reply = server.post("/infill", &with(&body, json!({"logit_bias": [[293, 100]]})));
    let prompt = "<|file_sep|>f\ne<|file_sep|>current\n<|fim_prefix|>ab<|fim_pad|><|fim_suffix|>cd<|fim_middle|>";
    assert!(
        reply["prompt"].as_str().unwrap().ends_with(prompt) && reply["tokens_evaluated"].as_u64() > Some(28),
        "{reply}"
    );
    assert!(reply["stop_type"] == "eos" && reply["tokens_predicted"] == 1);

    let long = json!({"input_prefix": "~".repeat(999), "input_suffix": "!".repeat(999), "n_predict": 16});
    assert_eq!(server.post("/infill", &long)["tokens_evaluated"], 240);
    server.log_line("tokens that do not fit");
}

#[test]
fn ollamas_layout_gives_the_originals_text_and_rotated_weights_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let serve = || Server::start(["-m", file.path().to_str().unwrap()]);
    for name in ["qwen35", "qwen35moe"] {
        let original = Gguf::open(common::path(name)).unwrap();
        let mut metadata = pronghorn_gguf::Metadata::default();
        let kept = original.metadata().iter().filter(|(key, _)| !key.ends_with("recurrent_layers"));
        kept.for_each(|(key, value)| drop(metadata.insert(key, value.clone())));
        let key = format!("{name}.attention.head_count_kv");
        let heads: u32 = metadata.required(&key).unwrap();
        let layers = 0..metadata.required::<usize>(&format!("{name}.block_count")).unwrap();
        let by_layer = layers.map(|layer| original.tensor(&format!("blk.{layer}.ssm_a")).map_or(heads, |_| 0));
        metadata.insert(key, by_layer.collect::<Vec<_>>());

        let entry = |name: &str, dims: &[usize], format| TensorEntry {
            name: name.replace("ssm_dt.bias", "ssm_dt"),
            dims: dims.into(),
            format,
        };
        let mut entries: Vec<_> =
            original.tensors().iter().map(|tensor| entry(tensor.name(), tensor.dims(), tensor.format())).collect();
        entries.extend(
            ["v.blk.0.attn_q.weight", "mtp.fc.weight", "mm.0.weight"].map(|name| entry(name, &[8], Format::F32)),
        );
        let fill = |index: usize, _, bytes: &mut [u8]| {
            original.tensors().get(index).inspect(|tensor| bytes.copy_from_slice(tensor.bytes()));
        };
        pronghorn_gguf::write(file.path(), &metadata, &entries, fill).unwrap();
        assert_eq!(content(&serve().unwrap(), json!({})), content(&start(name, "").unwrap(), json!({})));
    }
    common::edit("llama", file.path(), |metadata, _| drop(metadata.insert("prism.hadamard.version", 1u32)));
    assert!(serve().err().unwrap().contains("prism.hadamard.version"));
    assert!(
        start("llama", "--override-kv llama.rope.scaling.type=str:longrope")
            .err()
            .unwrap()
            .contains("rope scaling longrope")
    );
}

#[test]
fn qwen3_nexts_first_files_give_the_same_text() {
    const KEY_HEADS: usize = 2;
    const KEY_ROWS: usize = 32;
    const VALUE_ROWS: usize = 96;
    let original = Gguf::open(common::path("qwen3next")).unwrap();
    let mut entries = Vec::new();
    let mut contents = Vec::new();
    for tensor in original.tensors().iter().filter(|tensor| !tensor.name().contains("attn_gate")) {
        let mut entry = TensorEntry { name: tensor.name().into(), dims: tensor.dims().into(), format: tensor.format() };
        let mut bytes = tensor.bytes().to_vec();
        if tensor.name().contains("attn_qkv") {
            let gate = original.tensor(&tensor.name().replace("attn_qkv", "attn_gate")).unwrap();
            let apart = [tensor.bytes(), gate.bytes()].concat();
            let row_bytes = entry.format.bytes(entry.dims[0]);
            bytes.clear();
            for head in 0..KEY_HEADS {
                let mut first_row = 0;
                for rows in [KEY_ROWS, KEY_ROWS, VALUE_ROWS, VALUE_ROWS] {
                    bytes.extend(&apart[(first_row + head * rows) * row_bytes..][..rows * row_bytes]);
                    first_row += KEY_HEADS * rows;
                }
            }
            entry.name = tensor.name().replace("attn_qkv", "ssm_in");
            entry.dims[1] += gate.dims()[1];
        }
        entries.push(entry);
        contents.push(bytes);
    }
    assert!(entries.iter().any(|entry| entry.name.contains("ssm_in")));
    let file = tempfile::NamedTempFile::new().unwrap();
    let fill = |index: usize, _, bytes: &mut [u8]| bytes.copy_from_slice(&contents[index]);
    pronghorn_gguf::write(file.path(), original.metadata(), &entries, fill).unwrap();
    let first = Server::start(["-m", file.path().to_str().unwrap()]).unwrap();
    assert_eq!(content(&first, json!({})), content(&start("qwen3next", "").unwrap(), json!({})));
}

#[test]
fn run_takes_a_llama_cli_command_line_and_the_log_can_go_to_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let [prompt, log] = ["prompt.txt", "log"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&prompt, "\u{feff}one\r\ntwo\r\n").unwrap();
    let run = |more: &[&str]| {
        let line = format!("run -m {} -n 8 --temp 0 -no-cnv -ngl 0 -st --color -fa on -c 0", common::path("llama"));
        let output = Command::new(env!("CARGO_BIN_EXE_pronghorn")).args(line.split(' ')).args(more).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output
    };
    let quiet = run(&["-p", "one\ntwo", "--log-disable"]);
    assert!(quiet.stderr.is_empty() && quiet.stdout == run(&["-f", &prompt, "--log-file", &log]).stdout);
    assert!(fs::read_to_string(log).unwrap().contains("ignored: --single-turn, --color, --flash-attn"));
}
