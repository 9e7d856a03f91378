//! llama-server's flags that mean something else here, nothing at all, or something that we lack.

use anyhow::{Result, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use pronghorn_model::Model;

use super::chat::Switch;
use crate::device::{DeviceFlags, DeviceKind, TablePlace};
use crate::flags::count;

/// A flag's spellings, and then `=` if it takes a value or `?` if it may.
const WITHOUT_EFFECT: [&str; 24] = [
    "jinja",
    "flash-attn fa ?",
    "threads-batch tb =",
    "cont-batching cb",
    "kv-unified kvu",
    "no-kv-unified no-kvu",
    "load-mode lm =",
    "mmap",
    "no-mmap",
    "mlock",
    "warmup",
    "no-warmup",
    "threads-http =",
    "cache-reuse =",
    "cache-prompt",
    "ctx-checkpoints ctxcp swa-checkpoints =",
    "swa-full",
    "no-context-shift",
    "no-mmproj",
    "backend-sampling bs",
    "slots",
    "no-slots",
    "no-perf",
    "log-verbosity lv verbosity =",
];
const REFUSED: [&str; 18] = [
    "n-cpu-moe ncmoe =",
    "cpu-moe cmoe",
    "shard =",
    "mmproj mm =",
    "slot-save-path =",
    "rope-scaling =",
    "rope-scale =",
    "yarn-orig-ctx =",
    "lora =",
    "lora-scaled =",
    "models-dir =",
    "models-preset =",
    "tensor-split ts =",
    "split-mode sm =",
    "main-gpu mg =",
    "embedding embeddings",
    "reranking rerank",
    "context-shift",
];

#[derive(Args)]
#[command(next_help_heading = "As in llama-server")]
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
    #[command(flatten)]
    listed: Listed,
}

const CACHE_TYPES: [&str; 9] = ["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];

impl Compatible {
    /// What can be said before the model is known.
    pub fn check(&self) -> Result<()> {
        let given = |list: &[&'static str]| {
            let names = list.iter().map(|flag| name(flag)).filter(|name| self.listed.0.contains(name));
            names.map(|name| format!("--{name}")).collect::<Vec<_>>().join(", ")
        };
        ensure!(given(&REFUSED).is_empty(), "not supported: {}", given(&REFUSED));
        if !given(&WITHOUT_EFFECT).is_empty() {
            tracing::info!("not needed here, and ignored: {}", given(&WITHOUT_EFFECT));
        }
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

/// The names of the listed flags that were given.
struct Listed(Vec<&'static str>);

fn name(flag: &'static str) -> &'static str {
    flag.split(' ').next().unwrap_or(flag)
}

impl Args for Listed {
    fn augment_args(command: Command) -> Command {
        command.args(WITHOUT_EFFECT.into_iter().chain(REFUSED).map(|flag| {
            let aliases = flag.split(' ').skip(1).filter(|word| !matches!(*word, "=" | "?"));
            let arg = Arg::new(name(flag)).long(name(flag)).aliases(aliases).hide(true).action(ArgAction::Set);
            match flag.chars().last() {
                Some('=') => arg.allow_negative_numbers(true),
                Some('?') => arg.num_args(0..=1),
                _ => arg.num_args(0),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Listed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let in_environment =
            |name: &str| std::env::var_os(format!("LLAMA_ARG_{}", name.replace('-', "_").to_uppercase())).is_some();
        let names = WITHOUT_EFFECT.into_iter().chain(REFUSED).map(name);
        Ok(Self(names.filter(|name| matches.contains_id(name) || in_environment(name)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|listed| *self = listed)
    }
}
