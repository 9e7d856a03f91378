//! A checkpoint's config.json.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pronghorn_gguf::{Metadata, TensorEntry};
use serde_json::{Map, Value};

use super::{BLOCK_NAMES, Precision, optional, read_json, required};

/// As in transformers.
const DEFAULT_ROPE_THETA: f32 = 10_000.0;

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
    rope_theta: f32,
    tie_word_embeddings: bool,
    pub(super) rest: Value,
}

impl Config {
    /// Fails if the checkpoint is of a kind that cannot be converted.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::of(read_json(&path)?).with_context(|| path.display().to_string())
    }

    fn of(json: Value) -> Result<Self> {
        let kind: String = optional(&json, "model_type")?.unwrap_or("(none)".into());
        ensure!(
            matches!(&*kind, "llama" | "qwen3"),
            "model type {kind} cannot be converted, only llama and qwen3; use a GGUF file"
        );
        for section in ["rope_scaling", "rope_parameters"] {
            optional::<Map<String, Value>>(&json, section)?;
            for key in ["rope_type", "type"] {
                let scaling: String = optional(&json, &format!("{section}.{key}"))?.unwrap_or("default".into());
                ensure!(scaling == "default", "rope scaling {scaling} is not supported");
            }
        }
        let activation: String = optional(&json, "hidden_act")?.unwrap_or("silu".into());
        ensure!(activation == "silu", "activation {activation} is not supported");
        ensure!(optional(&json, "use_sliding_window")? != Some(true), "a sliding window is not supported");
        ensure!(json["quantization_config"].is_null(), "a quantised checkpoint cannot be converted");
        let rope_theta = optional(&json, "rope_parameters.rope_theta")?.or(optional(&json, "rope_theta")?);
        let config = Self {
            model_type: kind,
            vocab_size: required(&json, "vocab_size")?,
            hidden_size: required(&json, "hidden_size")?,
            intermediate_size: required(&json, "intermediate_size")?,
            num_hidden_layers: required(&json, "num_hidden_layers")?,
            num_attention_heads: required(&json, "num_attention_heads")?,
            num_key_value_heads: optional(&json, "num_key_value_heads")?,
            head_dim: optional(&json, "head_dim")?,
            max_position_embeddings: required(&json, "max_position_embeddings")?,
            rms_norm_eps: required(&json, "rms_norm_eps")?,
            rope_theta: rope_theta.unwrap_or(DEFAULT_ROPE_THETA),
            tie_word_embeddings: optional(&json, "tie_word_embeddings")?.unwrap_or(false),
            rest: json,
        };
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
        metadata.insert(key("rope.freq_base"), self.rope_theta);
        metadata.insert(key("attention.layer_norm_rms_epsilon"), self.rms_norm_eps);
        metadata
    }
}
