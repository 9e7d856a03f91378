//! A checkpoint's config.json.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pronghorn_gguf::{Metadata, TensorEntry};
use serde::Deserialize;
use serde_json::Value;

use super::{BLOCK_NAMES, Precision, read_json};

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub(super) vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(flatten)]
    pub(super) rest: Value,
}

impl Config {
    /// Fails if the checkpoint is of a kind that cannot be converted.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json: Value = read_json(&path)?;
        let kind = json["model_type"].as_str().unwrap_or("(none)");
        ensure!(
            matches!(kind, "llama" | "qwen3"),
            "model type {kind} cannot be converted, only llama and qwen3; use a GGUF file"
        );
        let rope = [&json["rope_scaling"], &json["rope_parameters"]].map(|rope| [&rope["rope_type"], &rope["type"]]);
        for scaling in rope.as_flattened().iter().filter_map(|kind| kind.as_str()) {
            ensure!(scaling == "default", "rope scaling {scaling} is not supported");
        }
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "activation {activation} is not supported");
        ensure!(json["use_sliding_window"] != true, "a sliding window is not supported");
        ensure!(json["quantization_config"].is_null(), "a quantised checkpoint cannot be converted");
        let config: Self = serde_json::from_value(json).with_context(|| path.display().to_string())?;
        ensure!(
            config.head_size() > 0 && config.head_size().is_multiple_of(2),
            "a head cannot have size {}",
            config.head_size()
        );
        ensure!(config.vocab_size < 1 << 22, "a vocabulary cannot have {} tokens", config.vocab_size);
        Ok(config)
    }

    pub(super) fn head_size(&self) -> usize {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0) as usize
    }

    pub(super) fn pairs_neighbours(&self) -> bool {
        self.model_type == "llama"
    }

    pub(super) fn check_complete(&self, tensors: &[TensorEntry]) -> Result<()> {
        let parts = BLOCK_NAMES.iter().filter(|names| self.model_type == "qwen3" || !names.0.ends_with("_norm"));
        let blocks = (0..self.num_hidden_layers)
            .flat_map(|layer| parts.clone().map(move |names| format!("blk.{layer}.{}", names.1)));
        let ends = ["token_embd", "output_norm"].into_iter().chain((!self.tie_word_embeddings).then_some("output"));
        for stem in ends.map(String::from).chain(blocks) {
            let copies = tensors.iter().filter(|tensor| tensor.name.strip_suffix(".weight") == Some(&stem)).count();
            ensure!(copies == 1, "the checkpoint has {copies} tensors for {stem}; is a file missing, or there twice?");
        }
        Ok(())
    }

    pub(super) fn metadata(&self, precision: Precision) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", self.model_type.clone());
        metadata.insert("general.file_type", if precision == Precision::F16 { 1u32 } else { 7 });
        metadata.insert("general.quantization_version", 2u32);
        let key = |name: &str| format!("{}.{name}", self.model_type);
        for (name, size) in [
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.num_key_value_heads.unwrap_or(self.num_attention_heads)),
            ("attention.key_length", self.head_size() as u32),
            ("attention.value_length", self.head_size() as u32),
            ("rope.dimension_count", self.head_size() as u32),
        ] {
            metadata.insert(key(name), size);
        }
        let base = self.rest["rope_parameters"]["rope_theta"].as_f64().or(self.rest["rope_theta"].as_f64());
        metadata.insert(key("rope.freq_base"), base.unwrap_or(10_000.0) as f32);
        metadata.insert(key("attention.layer_norm_rms_epsilon"), self.rms_norm_eps);
        metadata
    }
}
