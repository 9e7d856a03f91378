//! What a request gets unless it says otherwise, beyond the sampling that every command has.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use pronghorn_chat::{Guides, Place};
use pronghorn_runtime::{Dry, Filters};
use pronghorn_server::Offer;

use crate::source::read_text;

#[derive(Args)]
#[command(next_help_heading = "Defaults of requests")]
pub struct RequestDefaults {
    /// How much DRY penalises a token that would extend a repetition; 0 is off
    #[arg(long, value_name = "N", default_value_t = Dry::default().multiplier)]
    dry_multiplier: f32,
    /// The penalty grows by this factor with each token of the repetition
    #[arg(long, value_name = "N", default_value_t = Dry::default().base)]
    dry_base: f32,
    /// Shorter repetitions are free
    #[arg(long, value_name = "N", default_value_t = Dry::default().allowed_length)]
    dry_allowed_length: usize,
    /// Tokens that DRY sees; -1 is all
    #[arg(long, value_name = "N", default_value_t = Dry::default().window as i64)]
    dry_penalty_last_n: i64,
    /// Text that no repetition runs through, or none; may be repeated [a line break, :, " and *]
    #[arg(long, value_name = "TEXT")]
    dry_sequence_breaker: Vec<String>,
    /// How often XTC drops all but the least likely of the tokens at or above its threshold
    #[arg(long, value_name = "N", default_value_t = Filters::default().xtc_probability)]
    xtc_probability: f32,
    #[arg(long, value_name = "N", default_value_t = Filters::default().xtc_threshold)]
    xtc_threshold: f32,
    /// Locally typical sampling; 1 is off
    #[arg(long, value_name = "N", default_value_t = Filters::default().typical_p)]
    typical: f32,
    /// Keep the logits within this many standard deviations of the largest; -1 is off
    #[arg(long, value_name = "N", default_value_t = Filters::default().top_n_sigma)]
    top_nsigma: f32,
    /// As in 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID+BIAS", value_parser = parse_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Never end an answer before its limit
    #[arg(long)]
    ignore_eos: bool,
    /// A stop string; may be repeated
    #[arg(short, long, value_name = "TEXT")]
    reverse_prompt: Vec<String>,
    /// Show control tokens in answers
    #[arg(long)]
    special: bool,
    /// A grammar that answers are held to
    #[arg(long, value_name = "GBNF", group = "shape")]
    grammar: Option<String>,
    #[arg(long, value_name = "FILE", group = "shape")]
    grammar_file: Option<PathBuf>,
    /// A schema that answers are held to
    #[arg(short, long, value_name = "JSON", group = "shape")]
    json_schema: Option<String>,
    #[arg(long, value_name = "FILE", group = "shape")]
    json_schema_file: Option<PathBuf>,
    /// /infill puts the suffix before the prefix
    #[arg(long)]
    spm_infill: bool,
}

fn parse_bias(text: &str) -> Result<(u32, f32)> {
    let (token, bias) = text.split_at(text.find(['+', '-']).context("expected a token's id, a sign and a number")?);
    Ok((token.parse()?, bias.parse()?))
}

/// A shell has no easy way to type these.
fn unescape(text: &str) -> String {
    text.replace(r"\n", "\n").replace(r"\t", "\t")
}

impl RequestDefaults {
    pub fn apply(self, offer: &mut Offer) -> Result<()> {
        let dry = &mut offer.sampler.dry;
        dry.multiplier = self.dry_multiplier;
        dry.base = self.dry_base;
        dry.allowed_length = self.dry_allowed_length;
        dry.window = self.dry_penalty_last_n.try_into().unwrap_or(usize::MAX);
        if !self.dry_sequence_breaker.is_empty() {
            offer.dry_breakers =
                self.dry_sequence_breaker.iter().filter(|text| *text != "none").map(|text| unescape(text)).collect();
        }
        let filters = &mut offer.sampler.filters;
        filters.xtc_probability = self.xtc_probability;
        filters.xtc_threshold = self.xtc_threshold;
        filters.typical_p = self.typical;
        filters.top_n_sigma = self.top_nsigma;
        offer.sampler.bias.extend(self.logit_bias);
        offer.sampler.check().map_err(anyhow::Error::msg)?;
        if let Some(token) = offer.sampler.bias.keys().find(|&&token| token as usize >= offer.tokenizer.vocabulary()) {
            anyhow::bail!("--logit-bias: token {token} is outside the vocabulary");
        }

        offer.ignores_endings = self.ignore_eos;
        offer.stops = self.reverse_prompt.iter().map(|text| unescape(text)).collect();
        offer.shows_control_tokens = self.special;
        offer.infills_suffix_first = self.spm_infill;

        let grammar = self.grammar_file.as_deref().map(read_text).transpose()?.or(self.grammar);
        offer.shape.gbnf = grammar.filter(|text| !text.trim().is_empty());
        let schema = self.json_schema_file.as_deref().map(read_text).transpose()?.or(self.json_schema);
        offer.shape.schema =
            schema.map(|text| serde_json::from_str(&text)).transpose().context("the schema is not JSON")?;
        // A mistake in either would otherwise fail every request.
        if !offer.shape.is_free() {
            Guides::new(offer.tokenizer.clone()).guide(Place::Answer, None, &offer.shape)?;
        }
        Ok(())
    }
}
