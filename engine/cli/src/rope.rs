//! llama.cpp's flags for the rotary embedding. Each stands for a key of the file, which it replaces.

use anyhow::Result;
use clap::Args;
use pronghorn_gguf::{Metadata, Value};

#[derive(Args)]
pub struct RopeFlags {
    /// In place of the file's; 0 keeps that
    #[arg(long, value_name = "N")]
    rope_freq_base: Option<f32>,
    /// How the context is stretched [default: as the file says, or else linear]
    #[arg(long, value_name = "KIND", value_parser = ["none", "linear", "yarn"])]
    rope_scaling: Option<String>,
    /// Stretch the context this many times
    #[arg(long, value_name = "N", overrides_with = "rope_freq_scale")]
    rope_scale: Option<f32>,
    /// The inverse of --rope-scale; 0 keeps the file's
    #[arg(long, value_name = "N")]
    rope_freq_scale: Option<f32>,
    /// The context that YaRN stretches; 0 keeps the file's
    #[arg(long, value_name = "N")]
    yarn_orig_ctx: Option<u32>,
    /// YaRN keeps the frequencies that turn more often than this over that context [default: 32]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    yarn_beta_fast: Option<f32>,
    /// YaRN divides those that turn less often than this by the whole factor [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    yarn_beta_slow: Option<f32>,
}

impl RopeFlags {
    pub fn apply(&self, metadata: &mut Metadata) -> Result<()> {
        let unless_zero = |value: Option<f32>| value.filter(|&value| value != 0.0);
        let unless_negative = |value: Option<f32>| value.filter(|value| !value.is_sign_negative());
        let factor = unless_zero(self.rope_scale).or(unless_zero(self.rope_freq_scale).map(f32::recip));
        let keys = [
            ("freq_base", unless_zero(self.rope_freq_base).map(Value::from)),
            ("scaling.type", self.rope_scaling.clone().map(Value::from)),
            ("scaling.factor", factor.map(Value::from)),
            ("scaling.original_context_length", self.yarn_orig_ctx.filter(|&tokens| tokens > 0).map(Value::from)),
            ("scaling.yarn_beta_fast", unless_negative(self.yarn_beta_fast).map(Value::from)),
            ("scaling.yarn_beta_slow", unless_negative(self.yarn_beta_slow).map(Value::from)),
        ];
        for (key, value) in keys {
            if let Some(value) = value {
                let architecture: String = metadata.required("general.architecture")?;
                metadata.insert(format!("{architecture}.rope.{key}"), value);
            }
        }
        Ok(())
    }
}

/// A draft block in a file of its own is stretched as its model is.
pub fn copy_scaling(model: &Metadata, sidecar: &mut Metadata) {
    for (key, value) in model.iter().filter(|(key, _)| key.contains(".rope.scaling.")) {
        sidecar.insert(key, value.clone());
    }
}
