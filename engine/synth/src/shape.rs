//! A file's metadata and table of tensors, read from a manifest and cut to size.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use pronghorn_gguf::{AnyFormat, AnyTensorEntry, Format, Metadata, Value};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::topics::Topics;
use crate::vocabulary::Vocabulary;

/// The MoE models' names and manifests. Its length is part of its public type, so [`Shape::names`] lists more.
pub const BUILT_IN: [(&str, &str); 3] = [
    ("qwen3-30b-a3b", include_str!("../shapes/qwen3-30b-a3b.json")),
    ("qwen3.6-35b-a3b", include_str!("../shapes/qwen3.6-35b-a3b.json")),
    ("qwen3.8-flash-next", include_str!("../shapes/qwen3.8-flash-next.json")),
];
const MORE_BUILT_IN: &[(&str, &str)] = &[("qwen3-8b", include_str!("../shapes/qwen3-8b.json"))];
const MAX_LAYERS: usize = 4096;

#[derive(Deserialize)]
struct Manifest {
    file: String,
    #[serde(flatten)]
    vocabulary: Vocabulary,
    metadata: BTreeMap<String, Field>,
    /// Name, dimensions and format. One entry may stand for several blocks: `blk.0-2,5.attn_k.weight`.
    tensors: Vec<(String, Vec<usize>, String)>,
}

#[derive(Deserialize)]
struct Field {
    r#type: String,
    value: Json,
}

pub struct Shape {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: Vec<AnyTensorEntry>,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) architecture: String,
    pub(crate) topics: Option<Topics>,
}

fn built_in() -> impl Iterator<Item = (&'static str, &'static str)> {
    BUILT_IN.into_iter().chain(MORE_BUILT_IN.iter().copied())
}

impl Shape {
    /// Of all the built-in shapes.
    pub fn names() -> Vec<&'static str> {
        built_in().map(|(name, _)| name).collect()
    }

    /// `source` is a built-in name or the path of a manifest.
    pub fn open(source: &str) -> Result<Self> {
        let text = match built_in().find(|(name, _)| *name == source) {
            Some((_, text)) => text.to_owned(),
            None => std::fs::read_to_string(source)
                .with_context(|| format!("{source} is neither a manifest nor one of {}", Self::names().join(", ")))?,
        };
        Self::parse(text.trim_start_matches('\u{feff}')).with_context(|| format!("in manifest {source}"))
    }

    /// One `llama` layer of odd sizes, for trying a format's kernels.
    pub fn small_dense() -> Self {
        Self::parse(include_str!("../shapes/small-dense.json")).expect("a constant")
    }

    fn parse(text: &str) -> Result<Self> {
        let manifest: Manifest = serde_json::from_str(text)?;
        let mut metadata = Metadata::default();
        for (key, Field { r#type, value }) in manifest.metadata {
            metadata.insert(&key, typed(&r#type, value).with_context(|| format!("key {key}"))?);
        }
        metadata.insert("general.name", format!("{} (synthetic weights)", manifest.file));
        let mut tensors = Vec::new();
        for (pattern, dims, format) in manifest.tensors {
            let format = format.parse().map_err(anyhow::Error::msg)?;
            ensure!(!dims.is_empty(), "tensor {pattern} has no dimensions");
            let names = expand(&pattern).with_context(|| format!("tensor {pattern} has a bad list of blocks"))?;
            tensors.extend(names.into_iter().map(|name| AnyTensorEntry { name, dims: dims.clone(), format }));
        }
        tensors.sort_by_cached_key(|tensor| (layer(tensor), tensor.name.clone()));
        manifest.vocabulary.check()?;
        Ok(Self {
            architecture: metadata.required("general.architecture")?,
            metadata,
            tensors,
            vocabulary: manifest.vocabulary,
            topics: None,
        })
    }

    pub fn bytes(&self) -> usize {
        self.entries().iter().map(AnyTensorEntry::bytes).sum()
    }

    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn resize(&mut self, endings: &[&str], size: usize) {
        let chosen = self.tensors.iter_mut().filter(|tensor| endings.iter().any(|end| tensor.name.ends_with(end)));
        chosen.filter_map(|tensor| tensor.dims.last_mut()).for_each(|dim| *dim = size);
    }

    pub fn keep_layers(&mut self, count: usize) -> Result<()> {
        ensure!(!self.has_draft_block(), "the layers of a shape with a draft block cannot be cut");
        let fewest = self.metadata.optional(&self.key("full_attention_interval"))?.unwrap_or(1);
        let most = self.metadata.required(&self.key("block_count"))?;
        ensure!((fewest..=most).contains(&count), "this shape takes {fewest} to {most} layers");
        self.metadata.insert(self.key("block_count"), count as u32);
        if let Some(mut ratios) = self.metadata.optional::<Vec<i32>>(&self.key("attention.compress_ratios"))? {
            ratios.truncate(count);
            self.metadata.insert(self.key("attention.compress_ratios"), ratios);
        }
        self.tensors.retain(|tensor| layer(tensor).is_none_or(|layer| layer < count));
        Ok(())
    }

    pub fn set_experts(&mut self, count: u32) -> Result<()> {
        let used = self.metadata.optional(&self.key("expert_used_count"))?.context("this shape has no experts")?;
        ensure!(count >= used, "this shape needs at least {used} experts");
        self.metadata.insert(self.key("expert_count"), count);
        self.resize(&["_exps.weight", ".ffn_gate_inp.weight"], count as usize);
        Ok(())
    }

    /// Resizes the n-gram table, if there is one. Each head keeps a prime number of rows to itself.
    pub fn set_ngram_rows(&mut self, rows: u32) -> Result<()> {
        let Some(old) = self.metadata.optional::<Vec<u64>>(&self.key("ple.head_vocab_sizes"))? else { return Ok(()) };
        let is_prime = |number: &u64| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
        let share = u64::from(rows) / old.len().max(1) as u64;
        let mut sizes: Vec<u64> = (2..=share).rev().filter(is_prime).take(old.len()).collect();
        ensure!(sizes.len() == old.len(), "{rows} rows are too few for {} n-gram heads", old.len());
        sizes.reverse();
        let offsets: Vec<u64> = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
        self.metadata.insert(self.key("ple.head_vocab_sizes"), sizes);
        self.metadata.insert(self.key("ple.head_offsets"), offsets);
        self.resize(&["per_layer_token_embd.weight"], rows as usize);
        Ok(())
    }

    /// Cuts the vocabulary to `size` tokens, keeping the control tokens at its end.
    pub fn set_vocabulary(&mut self, size: u32) -> Result<()> {
        let moved = self.vocabulary.resize(size)?;
        for key in ["ple.eos_token_id", "ple.image_token_id"].map(|key| self.key(key)) {
            if let Some(id) = self.metadata.optional(&key)? {
                self.metadata.insert(key, moved.get(&id).copied().unwrap_or(0));
            }
        }
        let tables =
            self.tensors.iter_mut().filter(|tensor| ["token_embd.weight", "output.weight"].contains(&&*tensor.name));
        tables.for_each(|tensor| tensor.dims = vec![tensor.dims[0], size as usize]);
        Ok(())
    }

    /// Sets how many tokens sparse attention keeps, if the shape has it.
    pub fn set_sparse_budget(&mut self, tokens: u32) {
        if self.metadata.get(&self.key("attention.indexer.top_k")).is_some() {
            self.metadata.insert(self.key("attention.indexer.top_k"), tokens);
        }
    }

    pub fn set_format(&mut self, format: Format) {
        self.set_any_format(format.any());
    }

    /// Stores every quantised tensor in `format`, where its rows are a whole number of blocks.
    pub fn set_any_format(&mut self, format: AnyFormat) {
        let fits = |tensor: &&mut AnyTensorEntry| {
            !tensor.format.is_float() && tensor.dims[0].is_multiple_of(format.block_weights())
        };
        self.tensors.iter_mut().filter(fits).for_each(|tensor| tensor.format = format);
    }
}

pub(crate) fn layer(tensor: &AnyTensorEntry) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

fn expand(pattern: &str) -> Option<Vec<String>> {
    let Some(rest) = pattern.strip_prefix("blk.") else { return Some(vec![pattern.into()]) };
    let (list, name) = rest.split_once('.')?;
    let mut names = Vec::new();
    for run in list.split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let last = last.parse().ok().filter(|&last: &usize| last < MAX_LAYERS)?;
        names.extend((first.parse().ok()?..=last).map(|layer| format!("blk.{layer}.{name}")));
    }
    Some(names)
}

fn typed(kind: &str, json: Json) -> Result<Value> {
    use serde_json::from_value as read;
    if let Some(item) = kind.strip_prefix("ARRAY[").and_then(|rest| rest.strip_suffix(']')) {
        return Ok(Value::Array(
            read::<Vec<Json>>(json)?.into_iter().map(|json| typed(item, json)).collect::<Result<_>>()?,
        ));
    }
    Ok(match kind {
        "UINT8" => Value::U8(read(json)?),
        "INT8" => Value::I8(read(json)?),
        "UINT16" => Value::U16(read(json)?),
        "INT16" => Value::I16(read(json)?),
        "UINT32" => Value::U32(read(json)?),
        "INT32" => Value::I32(read(json)?),
        "UINT64" => Value::U64(read(json)?),
        "INT64" => Value::I64(read(json)?),
        "FLOAT32" => Value::F32(read(json)?),
        "FLOAT64" => Value::F64(read(json)?),
        "BOOL" => Value::Bool(read(json)?),
        "STRING" => Value::String(read(json)?),
        _ => bail!("{kind} is not a type of value"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn built_in_shapes_have_the_published_files_bytes() {
        for (name, text) in BUILT_IN {
            let published = serde_json::from_str::<Json>(text).unwrap()["tensor_bytes"].as_u64();
            assert_eq!(Some(Shape::open(name).unwrap().bytes() as u64), published, "{name}");
        }
    }

    #[test]
    fn the_dense_shape_has_its_models_parameters_in_the_formats_of_q4_k_m() {
        const PARAMETERS: usize = 8_190_735_360;
        const LAYERS: usize = 36;
        // llama-quantize's rule.
        let has_more_bits =
            |layer: usize| !(LAYERS / 8..7 * LAYERS / 8).contains(&layer) || (layer - LAYERS / 8) % 3 == 2;
        let tensors = Shape::open("qwen3-8b").unwrap().tensors;
        assert_eq!(tensors.iter().map(|tensor| tensor.dims.iter().product::<usize>()).sum::<usize>(), PARAMETERS);
        for tensor in &tensors {
            let is_favoured = ["attn_v", "ffn_down"].iter().any(|name| tensor.name.contains(name));
            let format = match layer(tensor) {
                _ if tensor.dims.len() == 1 => AnyFormat::F32,
                None if tensor.name == "output.weight" => AnyFormat::Q6_K,
                Some(layer) if is_favoured && has_more_bits(layer) => AnyFormat::Q6_K,
                _ => AnyFormat::Q4_K,
            };
            assert_eq!(tensor.format, format, "{}", tensor.name);
        }
    }
}
