//! llama.cpp's flags that put chosen tensors on the CPU. Here each is a budget: the card is left as many bytes as they
//! would leave it, and placement decides what to keep there.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pronghorn_model::{Matrix, Model, Size};
use regex::Regex;

use crate::device::{DeviceFlags, DeviceKind, TablePlace};

#[derive(Args)]
#[command(next_help_heading = "Budgets for the card's memory (unset: as much as is free)")]
pub struct Budgets {
    /// Use as much of the card as this many layers take; 0 is --device cpu
    #[arg(long, aliases = ["ngl", "gpu-layers"], value_name = "N|all|auto", allow_negative_numbers = true, value_parser = parse_layers, env = "LLAMA_ARG_N_GPU_LAYERS")]
    n_gpu_layers: Option<usize>,
    /// Give the experts only the smallest cache, or --moe-cache-mib
    #[arg(long)]
    cpu_moe: bool,
    /// Leave free as much as the first N layers' experts take
    #[arg(long, value_name = "N", default_value = "0")]
    n_cpu_moe: usize,
    /// Leave free as much as the first N layers' dense feed-forwards take
    #[arg(long, value_name = "N", default_value = "0")]
    n_cpu_ffn: usize,
    /// MiB for the expert cache, on top of what the other budgets leave
    #[arg(long, value_name = "MIB", default_value = "0")]
    moe_cache_mib: u32,
    /// PATTERN=CPU leaves free as much as the tensors that match take; for an n-gram table it is --ngram-table host
    #[arg(long, alias = "ot", value_name = "RULE", value_delimiter = ',', env = "LLAMA_ARG_OVERRIDE_TENSOR")]
    override_tensor: Vec<String>,
}

struct Rule {
    pattern: Regex,
    is_cpu: bool,
}

fn parse_layers(text: &str) -> Result<usize> {
    match text {
        "all" | "auto" | "-1" | "-2" => Ok(usize::MAX),
        _ => text.parse().context("expected a number of layers, all or auto"),
    }
}

fn parse_rule(text: &str) -> Result<Rule> {
    let (pattern, place) = text.rsplit_once('=').context("expected PATTERN=CPU")?;
    let is_cpu = match place.to_ascii_uppercase().as_str() {
        "CPU" | "CUDA_HOST" => true,
        "CUDA0" => false,
        _ => bail!("a tensor can go to CPU or CUDA0"),
    };
    // Some write the pattern as a shell would.
    Ok(Rule { pattern: Regex::new(pattern.trim_start_matches('*'))?, is_cpu })
}

/// Whether a rule sends the matrix to the CPU. The first that matches decides, as in llama.cpp.
fn ruled_to_cpu(rules: &[Rule], matrix: &Matrix) -> Option<bool> {
    rules.iter().find(|rule| rule.pattern.is_match(matrix.name())).map(|rule| rule.is_cpu)
}

fn layer_of(matrix: &Matrix) -> Option<usize> {
    matrix.name().strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

fn is_routed(matrix: &Matrix) -> bool {
    matrix.name().contains("_exps.")
}

fn bytes<'a>(matrices: impl Iterator<Item = &'a &'a Matrix>) -> usize {
    matrices.map(|matrix| matrix.total_bytes()).sum()
}

impl Budgets {
    pub fn check(&self) -> Result<()> {
        self.rules().map(drop)
    }

    fn rules(&self) -> Result<Vec<Rule>> {
        let parse =
            |text: &String| parse_rule(text).with_context(|| format!("--override-tensor {text} is not supported"));
        self.override_tensor.iter().map(parse).collect()
    }

    /// Whether llama.cpp would keep a matrix of a layer off the card.
    fn is_off_card(&self, rules: &[Rule], matrix: &Matrix, layers: usize) -> bool {
        let Some(layer) = layer_of(matrix) else { return false };
        let is_dense_feed = [".ffn_gate.", ".ffn_up.", ".ffn_down."].iter().any(|name| matrix.name().contains(name));
        ruled_to_cpu(rules, matrix).unwrap_or(
            layer < layers.saturating_sub(self.n_gpu_layers.unwrap_or(layers))
                || is_routed(matrix) && (self.cpu_moe || layer < self.n_cpu_moe)
                || is_dense_feed && layer < self.n_cpu_ffn,
        )
    }

    pub fn apply(&self, device: &mut DeviceFlags, model: &Model) -> Result<()> {
        if self.n_gpu_layers == Some(0) {
            ensure!(device.device != DeviceKind::Cuda, "-ngl 0 contradicts --device cuda");
            device.device = DeviceKind::Cpu;
            return Ok(());
        }
        let rules = self.rules()?;
        if model.ngram().is_some_and(|ngram| ruled_to_cpu(&rules, &ngram.table) == Some(true)) {
            device.ngram_table.get_or_insert(TablePlace::Host);
        }
        let (matrices, layers) = (model.matrices(), model.layers.len());
        let off_card = bytes(matrices.iter().filter(|matrix| self.is_off_card(&rules, matrix, layers)));
        let routed = bytes(matrices.iter().filter(|matrix| is_routed(matrix)));
        let cache = (self.moe_cache_mib as usize) << 20;
        if routed == 0 {
            let in_layers = bytes(matrices.iter().filter(|matrix| layer_of(matrix).is_some()));
            device.host_layers = (off_card * layers).div_ceil(in_layers);
        } else if off_card > 0 || cache > 0 {
            let left = if off_card > 0 { routed.saturating_sub(off_card) } else { 0 };
            device.expert_bytes = Some(left + cache);
            tracing::info!(
                "the flags leave the experts {} of a card; without them the experts get all that is free",
                Size(left + cache)
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use pronghorn_gguf::Gguf;
    use pronghorn_synth::Shape;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        budgets: Budgets,
        #[command(flatten)]
        device: DeviceFlags,
    }

    fn apply(model: &Model, flags: &str) -> DeviceFlags {
        let Line { budgets, mut device } = Line::parse_from(format!("test {flags}").split_whitespace());
        budgets.apply(&mut device, model).unwrap();
        device
    }

    #[test]
    fn each_flag_leaves_the_experts_what_llama_cpp_would() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Shape::open("qwen3.6-35b-a3b").unwrap().write_header(file.path()).unwrap();
        let model = Model::load(&Gguf::open(file.path()).unwrap()).unwrap();
        // Three of the last layers have wider experts.
        let layer = 256 * 1_900_544;
        let all = 37 * layer + 3 * 256 * 2_039_808;
        let cases = [
            ("--n-gpu-layers 99 --n-cpu-moe 0", None),
            ("--cpu-moe", Some(0)),
            ("--cpu-moe --moe-cache-mib 7168", Some(7168 << 20)),
            ("--moe-cache-mib 100", Some(100 << 20)),
            ("--n-cpu-moe 10", Some(all - 10 * layer)),
            ("--ot exps=CPU", Some(0)),
            (r"--ot blk\.[0-4]\.ffn_.*_exps\.=CPU", Some(all - 5 * layer)),
            (r"--ot blk\.0\.=CUDA0,exps=CPU", Some(layer)),
        ];
        for (flags, budget) in cases {
            assert_eq!(apply(&model, flags).expert_bytes, budget, "{flags}");
        }
        // The layers' other matrices count too.
        let partial = apply(&model, "--n-gpu-layers 30").expert_bytes.unwrap();
        assert!((all - 11 * layer..all - 10 * layer).contains(&partial));
    }

    #[test]
    fn a_dense_model_keeps_whole_layers_on_the_host() {
        let model = Model::load(&Gguf::open("tests/fixtures/llama.gguf").unwrap()).unwrap();
        let layers = model.layers.len();
        assert_eq!(apply(&model, "--n-gpu-layers 1").host_layers, layers - 1);
        assert_eq!(apply(&model, "--n-cpu-ffn 1").host_layers, 1);
        assert_eq!(apply(&model, "--cpu-moe --n-gpu-layers all").host_layers, 0);
    }
}
