//! `convert`: a `llama` or `qwen3` checkpoint in safetensors to GGUF.

mod config;
mod vocabulary;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use half::f16;
use memmap2::Mmap;
use pronghorn_gguf::{Format, Gguf, Metadata, TensorEntry};
use pronghorn_model::Model;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use config::Config;

const BLOCK_NAMES: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Args)]
pub struct Convert {
    /// Holds config.json, tokenizer.json and the .safetensors files
    pub folder: PathBuf,
    pub out: PathBuf,
    #[arg(long = "type", value_enum, ignore_case = true, default_value = "q8_0")]
    pub precision: Precision,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Precision {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || anyhow::Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?);
    parse().with_context(|| path.display().to_string())
}

/// The value under `keys`, such as `rope_parameters.rope_theta`. One of another type is an error, never a default.
fn optional<T: DeserializeOwned>(json: &Value, keys: &str) -> Result<Option<T>> {
    let value = keys.split('.').fold(json, |value, key| &value[key]);
    Option::deserialize(value).with_context(|| keys.to_owned())
}

fn required<T: DeserializeOwned>(json: &Value, keys: &str) -> Result<T> {
    optional(json, keys)?.with_context(|| format!("{keys} is missing"))
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let config = Config::read(&self.folder)?;
        let mut metadata = config.metadata(self.precision);
        vocabulary::describe(&self.folder, &config, &mut metadata)?;

        let maps = map_weights(&self.folder)?;
        let mut tensors = Vec::new();
        for (path, map) in &maps {
            let file = SafeTensors::deserialize(map).with_context(|| format!("{} is damaged", path.display()))?;
            for (name, view) in file.tensors().into_iter().filter(|(name, _)| !name.ends_with("rotary_emb.inv_freq")) {
                let stored = match view.dtype() {
                    Dtype::F32 => Format::F32,
                    Dtype::F16 => Format::F16,
                    Dtype::BF16 => Format::BF16,
                    other => bail!("tensor {name} is {other:?}, which is not supported"),
                };
                let dims: Vec<_> = view.shape().iter().rev().copied().collect();
                let format = match dims[..] {
                    [columns, _] if self.precision == Precision::Q8_0 && columns % 32 == 0 => Format::Q8_0,
                    [_, _] => Format::F16,
                    _ => Format::F32,
                };
                let name = rename(&name).with_context(|| format!("tensor {name} is not supported"))?;
                let paired =
                    config.pairs_neighbours() && (name.ends_with("attn_q.weight") || name.ends_with("attn_k.weight"));
                let whole_heads = dims.last().is_some_and(|rows| rows % config.head_size() == 0);
                ensure!(!paired || whole_heads, "tensor {name} is not a whole number of heads");
                tensors.push((TensorEntry { name, dims, format }, stored, view.data(), paired));
            }
        }
        tensors.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        let entries: Vec<_> = tensors.iter().map(|tensor| tensor.0.clone()).collect();
        config.check_complete(&entries)?;
        check_loads(&metadata, &entries)?;

        pronghorn_gguf::write(&self.out, &metadata, &entries, |index, first_row, bytes| {
            let (entry, stored, data, paired) = &tensors[index];
            let (mut values, size) = (vec![0.0; entry.dims[0]], config.head_size());
            for (row, out) in (first_row..).zip(bytes.chunks_mut(entry.format.bytes(values.len()))) {
                // GGUF's `llama` rotates neighbours, so rows j and j + size/2 of each head become rows 2j and 2j + 1.
                let source = if *paired { row - row % size + row % size / 2 + row % 2 * (size / 2) } else { row };
                let length = stored.bytes(values.len());
                stored.decode(&data[source * length..][..length], &mut values);
                encode(entry.format, &values, out);
            }
        })?;
        tracing::info!("wrote {}", self.out.display());
        Ok(())
    }
}

/// Loads a sparse file with the same header, so that no file is written that cannot be run.
fn check_loads(metadata: &Metadata, tensors: &[TensorEntry]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("header.gguf");
    pronghorn_gguf::write_header(&path, metadata, &Vec::from_iter(tensors.iter().map(TensorEntry::any)))?;
    Model::load(&Gguf::open(path)?).context("config.json and the tensors do not make a model that can be run")?;
    Ok(())
}

fn map_weights(folder: &Path) -> Result<Vec<(PathBuf, Mmap)>> {
    let mut maps = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            // SAFETY: the mapping is only read, and is sound while no other process rewrites the checkpoint.
            let map = File::open(&path)
                .and_then(|file| unsafe { Mmap::map(&file) })
                .with_context(|| path.display().to_string())?;
            ensure!(
                !map.starts_with(b"version https://git-lfs"),
                "{} is a Git LFS pointer; run `git lfs pull`",
                path.display()
            );
            maps.push((path, map));
        }
    }
    ensure!(!maps.is_empty(), "{} holds no .safetensors file", folder.display());
    Ok(maps)
}

fn rename(name: &str) -> Option<String> {
    let stem = match name.strip_suffix(".weight")? {
        "model.embed_tokens" => "token_embd".into(),
        "model.norm" => "output_norm".into(),
        "lm_head" => "output".into(),
        other => {
            let (layer, part) = other.strip_prefix("model.layers.")?.split_once('.')?;
            format!("blk.{layer}.{}", BLOCK_NAMES.iter().find(|names| names.0 == part)?.1)
        }
    };
    Some(format!("{stem}.weight"))
}

fn encode(format: Format, values: &[f32], out: &mut [u8]) {
    if format.is_float() {
        let mut values = values.iter().copied();
        return format.fill_floats(out, || values.next().unwrap_or(0.0));
    }
    for (run, block) in values.chunks(32).zip(out.chunks_mut(Format::Q8_0.block_bytes())) {
        let scale = run.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
        let inverse = if scale > 0.0 { 1.0 / scale } else { 0.0 };
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        block[2..].iter_mut().zip(run).for_each(|(byte, value)| *byte = (value * inverse).round() as i8 as u8);
    }
}
