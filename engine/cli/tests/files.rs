//! Files with odd values in them, and commands that cannot finish.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

/// Whether it succeeded, and all that it printed.
fn pronghorn(words: &[&str], cache: &Path) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
    let output =
        command.args(words).env_clear().env("HF_HUB_CACHE", cache).env("HF_HUB_OFFLINE", "1").output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// All of a checkpoint but its weights.
fn write_checkpoint(folder: &Path, config: serde_json::Value) {
    let plain = json!({
        "model_type": "llama", "vocab_size": 1, "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1,
        "num_attention_heads": 1, "max_position_embeddings": 8, "rms_norm_eps": 1e-5,
    });
    let model = json!({"vocab": {"a": 0}, "merges": []});
    let tokenizer =
        json!({"model": model, "added_tokens": [], "pre_tokenizer": {"type": "ByteLevel"}, "post_processor": null});
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("config.json"), common::server::with(&plain, config).to_string()).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

#[test]
fn a_files_text_reaches_the_terminal_escaped() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for key in ["general.name", "general.architecture", "llama.rope.scaling.type"] {
        common::edit("llama", file.path(), |metadata, _| drop(metadata.insert(key, "a\u{1b}[2J\u{9b}\r")));
        let text = pronghorn(&["inspect", "--device", "cpu", file.path().to_str().unwrap()], file.path()).1;
        assert!(text.contains(r"a\u{1b}[2J\u{9b}\r") && !text.contains(['\u{1b}', '\u{9b}', '\r']), "{text:?}");
    }
}

#[test]
fn convert_names_a_setting_or_a_template_that_it_cannot_read() {
    let folder = tempfile::tempdir().unwrap();
    let (source, out) = (folder.path(), folder.path().join("out.gguf"));
    let refusal = || pronghorn(&["convert", source.to_str().unwrap(), out.to_str().unwrap()], source).1;
    for (config, cause) in [
        (json!({}), "holds no .safetensors"),
        (json!({"rope_theta": "500000"}), "rope_theta: invalid type: string"),
        (json!({"rope_parameters": {"rope_theta": [1]}}), "rope_parameters.rope_theta"),
        (json!({"rope_scaling": "yarn"}), "rope_scaling"),
        (json!({"use_sliding_window": "true"}), "use_sliding_window"),
        (json!({"eos_token_id": "0"}), "eos_token_id"),
        (json!({"hidden_size": "2"}), "hidden_size"),
    ] {
        write_checkpoint(source, config);
        assert!(refusal().contains(cause), "{cause}: {}", refusal());
    }
    write_checkpoint(source, json!({}));
    for template in [&b"\xff\xfe{\0{\0"[..], b"{\0{\0"] {
        fs::write(source.join("chat_template.jinja"), template).unwrap();
        assert!(refusal().contains("chat_template.jinja") && refusal().contains("UTF-8"), "{}", refusal());
    }
}

#[test]
fn convert_writes_no_model_that_would_not_load_or_would_misread_text() {
    let folder = tempfile::tempdir().unwrap();
    let (source, out) = (folder.path(), folder.path().join("out.gguf"));
    let convert = || pronghorn(&["convert", source.to_str().unwrap(), out.to_str().unwrap()], source);
    let zeros = [0; 32 * 32 * size_of::<f32>()];
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let bytes = &zeros[..shape.iter().product::<usize>() * size_of::<f32>()];
        (format!("{name}.weight"), TensorView::new(Dtype::F32, shape, bytes).unwrap())
    };
    let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"];
    let matrices = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
    let mut shapes = vec![("model.embed_tokens".to_owned(), vec![1, 32])];
    shapes.extend(norms.map(|name| (format!("model.{name}"), vec![32])));
    shapes.extend(matrices.map(|name| (format!("model.layers.0.{name}_proj"), vec![32, 32])));
    let weights = safetensors::serialize(shapes.into_iter().map(tensor), None).unwrap();
    fs::write(source.join("model.safetensors"), weights).unwrap();
    let config = |ffn_width| json!({"hidden_size": 32, "intermediate_size": ffn_width, "tie_word_embeddings": true});

    write_checkpoint(source, config(64));
    assert!(convert().1.contains("ffn_gate.weight has shape") && !out.exists(), "{}", convert().1);

    write_checkpoint(source, config(32));
    let tokenizer = serde_json::from_slice(&fs::read(source.join("tokenizer.json")).unwrap()).unwrap();
    for (kind, is_converted) in [("Lowercase", false), ("NFC", true)] {
        let normalizer = json!({"normalizer": {"type": "Sequence", "normalizers": [{"type": kind}]}});
        fs::write(source.join("tokenizer.json"), common::server::with(&tokenizer, normalizer).to_string()).unwrap();
        let (succeeded, text) = convert();
        assert_eq!([succeeded, out.exists(), !text.contains(kind)], [is_converted; 3], "{text}");
    }
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let cache = tempfile::tempdir().unwrap();
    let folder = cache.path().join("models--owner--model");
    write_checkpoint(&folder.join("snapshots/abc"), json!({}));
    fs::create_dir(folder.join("refs")).unwrap();
    // A file in the folder's place stops even the superuser, as permissions would not.
    for (name, text) in [("snapshots/abc/model.safetensors", ""), ("refs/main", "abc"), ("pronghorn", "")] {
        fs::write(folder.join(name), text).unwrap();
    }
    let (succeeded, text) = pronghorn(&["inspect", "-hf", "owner/model"], cache.path());
    assert!(!succeeded && text.contains(&format!("cannot write {}/pronghorn/abc", folder.display())), "{text}");
}
