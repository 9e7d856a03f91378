//! llama.cpp's flags that mean something else here.

use anyhow::{Result, bail, ensure};
use clap::Args;
use pronghorn_model::Model;

use super::chat::Switch;
use crate::device::{DeviceFlags, DeviceKind, TablePlace};
use crate::flags::count;

#[derive(Args)]
#[command(next_help_heading = "As in llama.cpp")]
pub struct Compatible {
    /// 0 is --device cpu; any other number must cover the model
    #[arg(long, aliases = ["ngl", "gpu-layers"], value_name = "N|all|auto", allow_negative_numbers = true, env = "LLAMA_ARG_N_GPU_LAYERS")]
    n_gpu_layers: Option<String>,
    /// An upper bound on -ub
    #[arg(short, long, value_name = "N", value_parser = count(1 << 30), env = "LLAMA_ARG_BATCH")]
    batch_size: Option<usize>,
    /// Keys are always f16
    #[arg(long, alias = "ctk", value_name = "TYPE", value_parser = CACHE_TYPES, env = "LLAMA_ARG_CACHE_TYPE_K")]
    cache_type_k: Option<String>,
    /// Values are always f16
    #[arg(long, alias = "ctv", value_name = "TYPE", value_parser = CACHE_TYPES, env = "LLAMA_ARG_CACHE_TYPE_V")]
    cache_type_v: Option<String>,
    /// Only per_layer_token_embd=CPU, which is --ngram-table host
    #[arg(long, alias = "ot", value_name = "RULE", value_delimiter = ',', env = "LLAMA_ARG_OVERRIDE_TENSOR")]
    override_tensor: Vec<String>,
    /// on is --ngram-table host
    #[arg(long, alias = "lzm", value_enum, env = "LLAMA_ARG_LAZY_MODE")]
    lazy_mode: Option<Switch>,
}

const CACHE_TYPES: [&str; 9] = ["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];

impl Compatible {
    /// What can be said before the model is known.
    pub fn check(&self) -> Result<()> {
        if let Some(kind) = self.cache_type_k.iter().chain(&self.cache_type_v).find(|kind| *kind != "f16") {
            tracing::warn!("the cache is kept as f16, not {kind}");
        }
        let is_table = |rule: &&String| {
            rule.trim_start_matches(['^', '.', '*']).starts_with("per_layer_token_embd") && rule.ends_with("=CPU")
        };
        match self.override_tensor.iter().find(|rule| !is_table(rule)) {
            Some(rule) => bail!("--override-tensor {rule} is not supported, only per_layer_token_embd=CPU"),
            None => Ok(()),
        }
    }

    pub fn apply(&self, device: &mut DeviceFlags, model: &Model) -> Result<()> {
        match self.n_gpu_layers.as_deref() {
            None | Some("all" | "auto" | "-1" | "-2") => {}
            Some("0") => {
                ensure!(device.device != DeviceKind::Cuda, "-ngl 0 contradicts --device cuda");
                device.device = DeviceKind::Cpu;
            }
            Some(layers) => {
                let whole = layers.parse().is_ok_and(|layers: u64| layers >= model.layers.len() as u64);
                ensure!(whole, "-ngl {layers} is not supported: all {} layers go on one device", model.layers.len());
            }
        }
        if self.lazy_mode == Some(Switch::On) || !self.override_tensor.is_empty() {
            device.ngram_table.get_or_insert(TablePlace::Host);
        }
        device.batch_bound = self.batch_size;
        Ok(())
    }
}
