//! `synth`: a model of random weights.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use pronghorn_gguf::AnyFormat;
use pronghorn_model::Size;
use pronghorn_synth::{Recipe, Shape};

#[derive(Args)]
pub struct Synth {
    /// qwen3-8b, qwen3-30b-a3b, qwen3.6-35b-a3b, qwen3.8-flash-next, or a manifest file
    shape: String,
    out: PathBuf,
    /// Keep the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Routed experts in each layer
    #[arg(long, value_name = "N")]
    experts: Option<u32>,
    /// Rows of the n-gram table, if the shape has one
    #[arg(long, value_name = "N")]
    ngram_rows: Option<u32>,
    /// Tokens in the vocabulary
    #[arg(long, value_name = "N")]
    vocabulary: Option<u32>,
    /// Append a draft (MTP) block, for the two hybrids
    #[arg(long)]
    draft: bool,
    /// Write the image encoder of one of the two hybrids, in F16, instead of the model
    #[arg(long, conflicts_with_all = ["experts", "ngram_rows", "vocabulary", "draft", "topics", "format"])]
    mmproj: bool,
    /// Make routing depend on the topic, which is 1,024 neighbouring ids: of an embedding's runs of 256 columns, all
    /// tokens share the first A and each topic the next B
    #[arg(long, value_name = "A,B", value_parser = parse_topics)]
    topics: Option<(usize, usize)>,
    /// Store every quantised tensor whose rows allow it in this format
    #[arg(long = "type", value_name = "FORMAT")]
    format: Option<AnyFormat>,
    #[arg(long, default_value = "0")]
    seed: u64,
    /// Scale the weights so that every block shows in the logits
    #[arg(long)]
    sensitive: bool,
}

fn parse_topics(text: &str) -> Result<(usize, usize)> {
    let (common, topical) = text.split_once(',').context("expected two numbers, such as 1,3")?;
    Ok((common.trim().parse()?, topical.trim().parse()?))
}

impl Synth {
    pub fn run(self) -> Result<()> {
        let recipe = Recipe { seed: self.seed, sensitive: self.sensitive };
        let bytes = if self.mmproj { self.write_mmproj(recipe)? } else { self.write_model(recipe)? };
        tracing::info!("wrote {} of synthetic weights to {}", Size(bytes), self.out.display());
        Ok(())
    }

    fn write_mmproj(&self, recipe: Recipe) -> Result<usize> {
        let mut mmproj = Shape::open(&self.shape)?.mmproj()?;
        self.layers.map(|count| mmproj.keep_layers(count)).transpose()?;
        mmproj.write(&self.out, recipe)?;
        Ok(mmproj.bytes())
    }

    fn write_model(&self, recipe: Recipe) -> Result<usize> {
        let mut shape = Shape::open(&self.shape)?;
        self.layers.map(|count| shape.keep_layers(count)).transpose()?;
        self.experts.map(|count| shape.set_experts(count)).transpose()?;
        self.ngram_rows.map(|count| shape.set_ngram_rows(count)).transpose()?;
        self.vocabulary.map(|count| shape.set_vocabulary(count)).transpose()?;
        self.topics.map(|(common, topical)| shape.set_topics(common, topical)).transpose()?;
        if self.draft {
            shape.add_draft_block()?;
        }
        self.format.inspect(|&format| shape.set_any_format(format));
        shape.write(&self.out, recipe)?;
        Ok(shape.bytes())
    }
}
