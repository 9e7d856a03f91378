//! `synth`: a model of random weights.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pronghorn_gguf::Format;
use pronghorn_model::Size;
use pronghorn_synth::{Recipe, Shape};

#[derive(Args)]
pub struct Synth {
    /// qwen3-30b-a3b, qwen3.6-35b-a3b, qwen3.8-flash-next, or a manifest file
    shape: String,
    out: PathBuf,
    /// Keep the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Routed experts in each layer
    #[arg(long, value_name = "N")]
    experts: Option<u32>,
    /// Rows of the n-gram table
    #[arg(long, value_name = "N")]
    ngram_rows: Option<u32>,
    /// Tokens in the vocabulary
    #[arg(long, value_name = "N")]
    vocabulary: Option<u32>,
    /// Append a draft (MTP) block, for the two hybrids
    #[arg(long)]
    draft: bool,
    /// Store every quantised tensor whose rows allow it in this format
    #[arg(long = "type", value_name = "FORMAT")]
    format: Option<Format>,
    #[arg(long, default_value = "0")]
    seed: u64,
    /// Scale the weights so that every block shows in the logits
    #[arg(long)]
    sensitive: bool,
}

impl Synth {
    pub fn run(self) -> Result<()> {
        let mut shape = Shape::open(&self.shape)?;
        self.layers.map(|count| shape.keep_layers(count)).transpose()?;
        self.experts.map(|count| shape.set_experts(count)).transpose()?;
        self.ngram_rows.map(|count| shape.set_ngram_rows(count)).transpose()?;
        self.vocabulary.map(|count| shape.set_vocabulary(count)).transpose()?;
        if self.draft {
            shape.add_draft_block()?;
        }
        self.format.inspect(|&format| shape.set_format(format));
        shape.write(&self.out, Recipe { seed: self.seed, sensitive: self.sensitive })?;
        tracing::info!("wrote {} of synthetic weights to {}", Size(shape.bytes()), self.out.display());
        Ok(())
    }
}
