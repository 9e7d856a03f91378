//! llama-server's flags for speculative decoding. Its kinds of lookup differ in their data structures, so all of them
//! turn on the one that we have.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use pronghorn_gguf::Gguf;
use pronghorn_model::{Backend, DraftBlock, MAX_DRAFT_DEPTH};
use pronghorn_runtime::{Drafting, SyntheticRates};

use crate::device::Workload;
use crate::flags::{Loaded, count};
use crate::hub::{Wishes, fetch_sidecar};

pub const DEFAULT_DRAFT_DEPTH: usize = 3;
const DEFAULT_LOOKUP_TOKENS: usize = 48;
const MAX_SIZE: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SpecType {
    None,
    DraftMtp,
    NgramSimple,
    NgramMapK,
    #[value(name = "ngram-map-k4v")]
    NgramMapK4v,
    NgramMod,
    NgramCache,
}

#[derive(Args)]
#[command(next_help_heading = "Speculative decoding")]
pub struct DraftFlags {
    /// draft-mtp is the model's draft block; any ngram kind drafts what followed the last tokens earlier in the text
    /// [draft-mtp, if there is a block]
    #[arg(long, value_enum, value_name = "KINDS", value_delimiter = ',', env = "LLAMA_ARG_SPEC_TYPE")]
    spec_type: Vec<SpecType>,
    /// Add lookups, as ngram-mod does
    #[arg(long)]
    spec_default: bool,
    /// A file that holds the model's draft block, also spelt -md
    #[arg(long, aliases = ["md", "model-draft"], value_name = "FILE", env = "LLAMA_ARG_SPEC_DRAFT_MODEL")]
    spec_draft_model: Option<PathBuf>,
    /// The most tokens in a draft from the block; each step drafts as many as pay
    #[arg(long, value_name = "N", default_value_t = DEFAULT_DRAFT_DEPTH, env = "LLAMA_ARG_SPEC_DRAFT_N_MAX")]
    spec_draft_n_max: usize,
    /// The fewest tokens that a lookup must match [3, with short matches trusted as far as they prove right]
    #[arg(
        long,
        value_name = "N",
        value_parser = count(MAX_SIZE),
        aliases = ["spec-ngram-simple-size-n", "spec-ngram-map-k-size-n", "spec-ngram-map-k4v-size-n"]
    )]
    spec_ngram_mod_n_match: Option<usize>,
    /// The most tokens in a lookup draft; each step drafts as many as pay [48]
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(..=MAX_SIZE as i64),
        aliases = ["spec-ngram-simple-size-m", "spec-ngram-map-k-size-m", "spec-ngram-map-k4v-size-m"]
    )]
    spec_ngram_mod_n_max: Option<u16>,
    /// For benchmarks: the chances that a draft's first 1, 2, ... tokens are accepted. The text is then meaningless
    #[arg(long, value_name = "P0,P1,...", value_delimiter = ',', env = "LLAMA_ARG_SPEC_SYNTH_RATES")]
    spec_synth_rates: Vec<f32>,
    /// For benchmarks: geometric rates at which a step gives this many tokens
    #[arg(long, value_name = "L", conflicts_with = "spec_synth_rates", env = "LLAMA_ARG_SPEC_SYNTH_LEN")]
    spec_synth_len: Option<f32>,
}

/// What the flags come to for a model.
pub struct DraftPlan {
    block: Option<Arc<DraftBlock>>,
    drafting: Drafting,
}

impl DraftFlags {
    /// `repository` is where the model came from, if from the hub.
    pub fn plan(&self, loaded: &Loaded, repository: Option<&str>, wishes: Wishes) -> Result<DraftPlan> {
        let block = self.block(loaded, repository, wishes)?.map(Arc::new);
        let is_lookup = |&kind: &SpecType| kind != SpecType::None && kind != SpecType::DraftMtp;
        let looks_up = self.spec_default || self.spec_type.iter().any(is_lookup);
        let lookup_tokens = self.spec_ngram_mod_n_max.map_or(DEFAULT_LOOKUP_TOKENS, usize::from);
        let block_depth = if block.is_some() { self.spec_draft_n_max.min(MAX_DRAFT_DEPTH) } else { 0 };
        let mut drafting = Drafting::new(block_depth, if looks_up { lookup_tokens } else { 0 });
        drafting.match_tokens = drafting.match_tokens.max(self.spec_ngram_mod_n_match.unwrap_or(0));
        drafting.synthetic_rates = self.synthetic_rates()?;
        ensure!(
            drafting.synthetic_rates.is_none() || block.is_some(),
            "synthetic acceptance needs a draft block, and none is in use"
        );
        Ok(DraftPlan { block, drafting })
    }

    fn block(&self, loaded: &Loaded, repository: Option<&str>, wishes: Wishes) -> Result<Option<DraftBlock>> {
        let is_required = self.spec_type.contains(&SpecType::DraftMtp);
        if !(is_required || self.spec_type.is_empty()) || self.spec_draft_n_max == 0 {
            self.spec_draft_model
                .iter()
                .for_each(|path| tracing::info!("{} is unused, as the block is off", path.display()));
            return Ok(None);
        }
        if let Some(path) = &self.spec_draft_model {
            return load_sidecar(path, loaded).map(Some);
        }
        let path = loaded.file.path().display();
        let unusable = || format!("{path} has a draft block that cannot be used (--spec-type none does without)");
        if let Some(block) = DraftBlock::load(&loaded.file, &loaded.model).with_context(unusable)? {
            return Ok(Some(block));
        }
        // Only the hybrids have a block.
        let repository = repository.filter(|_| loaded.model.is_recurrent());
        match repository.map(|name| fetch_sidecar(name, wishes)).transpose()?.flatten() {
            Some(sidecar) => load_sidecar(&sidecar, loaded).map(Some),
            None if is_required => bail!("{path} has no draft block for draft-mtp; name a file that has one with -md"),
            None => Ok(None),
        }
    }

    fn synthetic_rates(&self) -> Result<Option<SyntheticRates>> {
        let depth = self.spec_draft_n_max;
        let rates = match self.spec_synth_len {
            None if self.spec_synth_rates.is_empty() => return Ok(None),
            None => self.spec_synth_rates.clone(),
            Some(length) => {
                let depth = depth.min(MAX_DRAFT_DEPTH);
                ensure!(
                    (1.0..=1.0 + depth as f32).contains(&length),
                    "--spec-synth-len must be from 1 to {}",
                    1 + depth
                );
                geometric_rates(length, depth)
            }
        };
        ensure!(rates.len() == depth, "--spec-draft-n-max is {depth}, but there are {} synthetic rates", rates.len());
        SyntheticRates::new(&rates).map(Some).map_err(anyhow::Error::msg).context("--spec-synth-rates")
    }
}

fn load_sidecar(path: &Path, loaded: &Loaded) -> Result<DraftBlock> {
    let mut file = Gguf::open_any_format(path)?;
    crate::rope::copy_scaling(loaded.file.metadata(), file.metadata_mut());
    let block = DraftBlock::load(&file, &loaded.model).with_context(|| path.display().to_string())?;
    block.with_context(|| {
        format!("{} has no draft (MTP) block, and separate draft models are not supported", path.display())
    })
}

/// The powers of one chance, whose sum is `length` less the token that every step gives.
fn geometric_rates(length: f32, depth: usize) -> Vec<f32> {
    let powers = |chance: f32| (1..=depth as i32).map(move |power| chance.powi(power));
    let mut low = 0f32;
    let mut high = 1f32;
    for _ in 0..f32::MANTISSA_DIGITS {
        let middle = low.midpoint(high);
        if 1.0 + powers(middle).sum::<f32>() < length {
            low = middle;
        } else {
            high = middle;
        }
    }
    powers(low).collect()
}

impl DraftPlan {
    pub fn make_room(&self, workload: &mut Workload) {
        workload.draft_block = self.block.clone();
        workload.draft_depth = self.drafting.block_depth;
        workload.draft_tokens = self.drafting.lookup_tokens.max(self.drafting.block_depth);
    }

    /// Logs what the backend makes of it.
    pub fn drafting(&self, backend: &dyn Backend) -> Option<Drafting> {
        let Drafting { block_depth, lookup_tokens, match_tokens, synthetic_rates, .. } = self.drafting;
        if block_depth > 0 {
            tracing::info!("drafts: up to {block_depth} tokens from the model's draft block");
        }
        if lookup_tokens > 0 {
            let tokens = lookup_tokens.min(backend.abilities().draft_tokens);
            tracing::info!("drafts: lookups of up to {tokens} tokens, after a match of at least {match_tokens}");
        }
        if let Some(rates) = synthetic_rates {
            tracing::warn!("synthetic acceptance at the rates {:?}: the text is meaningless", rates.rates());
        }
        (block_depth + lookup_tokens > 0).then_some(self.drafting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn geometric_rates_give_the_mean_length() {
        let rates = geometric_rates(1.875, 3);
        assert!(rates.iter().zip([0.5, 0.25, 0.125]).all(|(rate, exact)| (rate - exact).abs() < 1e-5), "{rates:?}");
    }
}
