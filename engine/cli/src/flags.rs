//! Groups of flags that several commands take.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use pronghorn_chat::Tokenizer;
use pronghorn_gguf::{Gguf, Metadata};
use pronghorn_model::Model;
use pronghorn_runtime::Sampler;

/// Parses a count from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Args)]
pub struct ModelFlags {
    /// A GGUF file, any shard of one, or a name that `list` shows
    #[arg(short, long, value_name = "FILE", env = "LLAMA_ARG_MODEL")]
    pub model: Option<PathBuf>,
    /// A Hugging Face repository, also spelt -hf
    #[arg(long, aliases = ["hf", "hfr"], value_name = "REPO[:QUANT]", env = "LLAMA_ARG_HF_REPO")]
    pub hf_repo: Option<String>,
}

pub struct Loaded {
    pub file: Gguf,
    pub model: Arc<Model>,
}

impl ModelFlags {
    pub fn open(&self) -> Result<Gguf> {
        Ok(match (&self.model, &self.hf_repo) {
            (Some(path), None) => Gguf::open_any_format(crate::hub::cache::resolve(path)?)?,
            (None, Some(repository)) => Gguf::open_any_format(crate::hub::fetch(repository)?)?,
            _ => bail!("name one model, with -m FILE or -hf REPO"),
        })
    }

    pub fn load(&self) -> Result<Loaded> {
        Loaded::new(self.open()?)
    }
}

impl Loaded {
    pub fn new(file: Gguf) -> Result<Self> {
        let model = Model::load(&file).with_context(|| file.path().display().to_string())?;
        Ok(Self { file, model: model.into() })
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = Tokenizer::new(self.file.metadata()).with_context(|| self.file.path().display().to_string())?;
        let (tokens, rows) = (tokenizer.vocabulary(), self.model.vocabulary);
        ensure!(
            tokens <= rows,
            "{}: the vocabulary has {tokens} tokens, but the embedding {rows}",
            self.file.path().display()
        );
        Ok(tokenizer)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (unset: what the file recommends, or else the value shown)")]
pub struct SamplingFlags {
    /// 0 always takes the likeliest token [0.8]
    #[arg(long, alias = "temperature", allow_negative_numbers = true)]
    temp: Option<f32>,
    /// 0 keeps all [40]
    #[arg(long, allow_negative_numbers = true, env = "LLAMA_ARG_TOP_K")]
    top_k: Option<i64>,
    /// 1 keeps all [0.95]
    #[arg(long)]
    top_p: Option<f32>,
    /// 0 keeps all [0.05]
    #[arg(long)]
    min_p: Option<f32>,
    /// -1 is random [-1]
    #[arg(short, long, allow_negative_numbers = true)]
    seed: Option<i64>,
    /// 1 is off [1]
    #[arg(long)]
    repeat_penalty: Option<f32>,
    /// Tokens that the penalties see; -1 is all [64]
    #[arg(long, allow_negative_numbers = true)]
    repeat_last_n: Option<i64>,
    /// 0 is off [0]
    #[arg(long, allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// 0 is off [0]
    #[arg(long, allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
}

impl SamplingFlags {
    pub fn seed(&self) -> Option<u64> {
        self.seed.and_then(|seed| seed.try_into().ok())
    }

    pub fn sampler(&self, metadata: &Metadata) -> Result<Sampler> {
        let mut sampler = Sampler::recommended(metadata)?;
        let numbers = [
            (&mut sampler.sampling.temperature, self.temp),
            (&mut sampler.sampling.top_p, self.top_p),
            (&mut sampler.sampling.min_p, self.min_p),
            (&mut sampler.repeat_penalty, self.repeat_penalty),
            (&mut sampler.presence_penalty, self.presence_penalty),
            (&mut sampler.frequency_penalty, self.frequency_penalty),
        ];
        numbers.into_iter().for_each(|(setting, flag)| *setting = flag.unwrap_or(*setting));
        sampler.sampling.top_k = self.top_k.map_or(sampler.sampling.top_k, |count| count.try_into().unwrap_or(0));
        sampler.window = self.repeat_last_n.map_or(sampler.window, |count| count.try_into().unwrap_or(usize::MAX));
        sampler.seed = self.seed().unwrap_or_else(|| RandomState::new().hash_one(0));
        sampler.check().map_err(anyhow::Error::msg)?;
        Ok(sampler)
    }
}
