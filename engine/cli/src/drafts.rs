//! llama-server's flags for speculative decoding. Its kinds of lookup differ in their data structures, so all of them
//! turn on the one that we have.

use clap::{Args, ValueEnum};
use pronghorn_model::Backend;
use pronghorn_runtime::Drafting;

use crate::flags::count;

const DEFAULT_LOOKUP_TOKENS: usize = 48;
const MAX_SIZE: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SpecType {
    None,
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
    /// Any ngram kind drafts what followed the last tokens earlier in the text
    #[arg(long, value_enum, value_name = "KINDS", value_delimiter = ',', env = "LLAMA_ARG_SPEC_TYPE")]
    spec_type: Vec<SpecType>,
    /// The same as --spec-type ngram-mod
    #[arg(long)]
    spec_default: bool,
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
}

impl DraftFlags {
    /// The longest draft that is asked for: 0 for none.
    pub fn draft_tokens(&self) -> usize {
        let looks_up = self.spec_default || self.spec_type.iter().any(|&kind| kind != SpecType::None);
        if looks_up { self.spec_ngram_mod_n_max.map_or(DEFAULT_LOOKUP_TOKENS, usize::from) } else { 0 }
    }

    /// Logs what the backend makes of it.
    pub fn drafting(&self, backend: &dyn Backend) -> Option<Drafting> {
        if self.draft_tokens() == 0 {
            return None;
        }
        let mut drafting = Drafting::new(self.draft_tokens().min(backend.abilities().draft_tokens));
        drafting.match_tokens = drafting.match_tokens.max(self.spec_ngram_mod_n_match.unwrap_or(0));
        tracing::info!(
            "drafts: lookups of up to {} tokens, after a match of at least {}",
            drafting.draft_tokens,
            drafting.match_tokens
        );
        Some(drafting)
    }
}
