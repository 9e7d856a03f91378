//! A checkpoint's tokenizer and chat template, as GGUF keys.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pronghorn_gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::{Config, optional, read_json};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const ADDED: i32 = 4;
const UNUSED: i32 = 5;

#[derive(Deserialize)]
struct TokenizerFile {
    model: Bpe,
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

pub fn describe(folder: &Path, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let file: TokenizerFile = read_json(&folder.join("tokenizer.json"))?;
    // The tokenizer applies none. Qwen's is NFC, which changes little text, and llama.cpp's BPE leaves it out too.
    let is_harmless = |step: &Value| step.is_null() || step["type"] == "NFC";
    let normalizer = &file.normalizer;
    ensure!(steps(normalizer, "normalizers").iter().all(is_harmless), "normalizer {normalizer} is not supported");
    let settings_path = folder.join("tokenizer_config.json");
    let settings: Value = if settings_path.exists() { read_json(&settings_path)? } else { Value::Null };

    let mut entries: Vec<_> = (0..config.vocab_size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let added = file
        .added_tokens
        .into_iter()
        .map(|token| (token.id, token.content, if token.special { CONTROL } else { ADDED }));
    for (id, text, kind) in file.model.vocab.into_iter().map(|(text, id)| (id, text, NORMAL)).chain(added) {
        *entries.get_mut(id).with_context(|| format!("token {id} is outside the model's vocabulary"))? = (text, kind);
    }
    let (tokens, kinds): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
    for role in ["bos", "eos"] {
        let named = &settings[format!("{role}_token")];
        let by_name =
            named.as_str().or(named["content"].as_str()).and_then(|name| tokens.iter().position(|token| token == name));
        let key = format!("{role}_token_id");
        let by_id: Option<u64> = match config.rest[&key].get(0) {
            Some(first) => Option::deserialize(first).context(key)?,
            None => optional(&config.rest, &key)?,
        };
        if let Some(id) = by_name.map(|id| id as u64).or(by_id) {
            ensure!(id < tokens.len() as u64, "the {role} token is outside the model's vocabulary");
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id as u32);
        }
    }
    let merges = file.model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(text) => text,
        Merge::Pair(pair) => pair.join(" "),
    });
    let adds_begin =
        steps(&file.post_processor, "processors").iter().any(|step| step["single"][0].get("SpecialToken").is_some());
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", pre_tokenizer_name(&file.pre_tokenizer)?);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);
    metadata.insert("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    metadata.insert("tokenizer.ggml.add_bos_token", optional(&settings, "add_bos_token")?.unwrap_or(adds_begin));
    if let Some(template) = chat_template(folder, &settings)? {
        metadata.insert("tokenizer.chat_template", template);
    }
    Ok(())
}

/// From its own file, or else from the tokenizer's settings, where several may be listed by name.
fn chat_template(folder: &Path, settings: &Value) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    if path.symlink_metadata().is_ok() {
        let text = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        ensure!(!text.contains('\0'), "{} is not UTF-8 text", path.display());
        return Ok(Some(text.trim_start_matches('\u{feff}').into()));
    }
    let Some(listed) = settings["chat_template"].as_array() else { return optional(settings, "chat_template") };
    let default = listed.iter().find(|entry| entry["name"] == "default");
    optional(default.context("chat_template lists no template named default")?, "template")
}

fn steps<'a>(stage: &'a Value, list: &str) -> &'a [Value] {
    stage[list].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

fn pre_tokenizer_name(stage: &Value) -> Result<&'static str> {
    let bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel" && step["add_prefix_space"] != true && (step["use_regex"] != false) == splits
    };
    let pattern = |digits: &str| {
        let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    };
    Ok(match steps(stage, "pretokenizers") {
        [only] if bytes(only, true) => "gpt-2",
        [first, last] if first["individual_digits"] == true && bytes(last, true) => "smollm",
        [first, last] if first["pattern"]["Regex"] == pattern(r"\p{N}") && bytes(last, false) => "qwen2",
        [first, last] if first["pattern"]["Regex"] == pattern(r"\p{N}{1,3}") && bytes(last, false) => "llama-bpe",
        _ => bail!("pre-tokenizer {stage} is not supported"),
    })
}
