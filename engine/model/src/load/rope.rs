//! The rotary embedding's frequencies, and the scalings that stretch them over a longer context.

use std::f64::consts::TAU;

use super::{Architecture, LoadError, Result, Source, blocks};
use crate::{Matrix, Rotation};

const DEFAULT_BASE: f32 = 10_000.0;
/// Under YaRN, a pair that turns this often over the original context keeps its frequency.
const DEFAULT_BETA_FAST: f32 = 32.0;
/// One that turns less often than this is slowed by the whole factor.
const DEFAULT_BETA_SLOW: f32 = 1.0;
/// YaRN multiplies each sine and cosine by 1 plus this times the logarithm of its factor.
const YARN_GAIN: f32 = 0.1;
/// An angle is a position times a frequency, and the sine of an infinite angle is NaN.
const LAST_POSITION: f32 = u32::MAX as f32;

struct Scaling {
    /// Frequencies are divided by up to this.
    factor: f32,
    /// None if all are divided alike.
    yarn: Option<Yarn>,
}

struct Yarn {
    original_context: usize,
    beta_fast: f32,
    beta_slow: f32,
    /// Whether the ramp between the two starts and ends at whole pairs.
    truncates: bool,
}

impl Scaling {
    fn read(source: &Source) -> Result<Self> {
        let key = match source.optional::<f32>("rope.scaling.factor")? {
            Some(_) => "rope.scaling.factor",
            None => "rope.scale_linear",
        };
        let factor = if source.optional(key)? == Some(0.0) { 1.0 } else { source.number(key, Some(1.0))? };
        match source.optional::<String>("rope.scaling.type")?.as_deref() {
            Some("none") => Ok(Self { factor: 1.0, yarn: None }),
            Some("linear") | None => Ok(Self { factor, yarn: None }),
            Some("yarn") => {
                source.require(factor >= 1.0, &format!("YaRN's factor must be 1 or more, not {factor}"))?;
                Ok(Self { factor, yarn: Some(Yarn::read(source)?) })
            }
            Some(kind) => Err(LoadError::Unsupported(format!("rope scaling {kind}"))),
        }
    }
}

impl Yarn {
    fn read(source: &Source) -> Result<Self> {
        let original_context = source.optional("rope.scaling.original_context_length")?.filter(|&tokens| tokens > 0);
        Ok(Self {
            original_context: original_context.map_or_else(|| source.size("context_length"), Ok)?,
            beta_fast: source.number("rope.scaling.yarn_beta_fast", Some(DEFAULT_BETA_FAST))?,
            beta_slow: source.number("rope.scaling.yarn_beta_slow", Some(DEFAULT_BETA_SLOW))?,
            truncates: source.optional("rope.scaling.yarn_truncate")?.unwrap_or(true),
        })
    }

    /// How much of the factor a pair takes: none for the fast pairs, and all for the slow.
    fn share(&self, pair: usize, pairs: usize, base: f64) -> f64 {
        const NARROWEST_RAMP: f64 = 0.001;
        let pair_that_turns =
            |turns: f32| pairs as f64 * (self.original_context as f64 / (TAU * f64::from(turns))).log(base);
        let (mut start, mut end) = (pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow));
        if self.truncates {
            (start, end) = (start.floor(), end.ceil());
        }
        let (start, end) = (start.max(0.0), end.min((2 * pairs - 1) as f64));
        ((pair as f64 - start) / (end - start).max(NARROWEST_RAMP)).clamp(0.0, 1.0)
    }
}

/// The elements of each head that are rotated, which are its first.
fn rotated_elements(source: &Source) -> Result<usize> {
    let head_size = blocks::head_size(source)?;
    let rotated = source.optional("rope.dimension_count")?.unwrap_or(head_size);
    let narrowest = source.optional("attention.indexer.key_length")?.unwrap_or(head_size).min(head_size);
    let fits = rotated > 0 && rotated.is_multiple_of(2) && rotated <= narrowest;
    source.require(fits, "rope.dimension_count must be even and no larger than a head")?;
    Ok(rotated)
}

pub fn rotation(source: &Source, architecture: &Architecture) -> Result<Rotation> {
    let pairs = rotated_elements(source)? / 2;
    if let Some(sections) = source.optional::<Vec<usize>>("rope.dimension_sections")?
        && sections.iter().take(3).sum::<usize>() < pairs
    {
        return Err(LoadError::Unsupported(format!("rope.dimension_sections {sections:?}, which leave pairs out,")));
    }
    let base = f64::from(source.number("rope.freq_base", Some(DEFAULT_BASE))?);
    let divisors =
        if source.has("rope_freqs") { source.vector("rope_freqs.weight", &[pairs])? } else { vec![1.0; pairs] };
    let Scaling { factor, yarn } = Scaling::read(source)?;
    source.require(yarn.is_none() || base > 1.0, "YaRN needs a rope.freq_base above 1")?;
    let frequency = |(pair, divisor): (usize, f32)| {
        let share = yarn.as_ref().map_or(1.0, |yarn| yarn.share(pair, pairs, base));
        let slowing = 1.0 - share * (1.0 - 1.0 / f64::from(factor));
        (base.powf(-(pair as f64) / pairs as f64) * slowing) as f32 / divisor
    };
    let frequencies: Vec<f32> = divisors.into_iter().enumerate().map(frequency).collect();
    let angles_are_finite = frequencies.iter().all(|frequency| (frequency * LAST_POSITION).is_finite());
    source.require(angles_are_finite, "rope.freq_base, rope.scaling.factor or rope_freqs is too near zero")?;
    Ok(Rotation { frequencies, neighbours: architecture.name == "llama" })
}

/// The file's context, or the longer one that YaRN reaches.
pub fn context_length(source: &Source) -> Result<usize> {
    let stated = source.size("context_length")?;
    let Scaling { factor, yarn: Some(yarn) } = Scaling::read(source)? else { return Ok(stated) };
    let reached = (yarn.original_context as f64 * f64::from(factor)) as u32;
    tracing::info!("YaRN stretches a context of {} tokens {factor} times", yarn.original_context);
    if let Some(gain) = source.optional::<f32>("rope.scaling.yarn_attn_factor")? {
        tracing::warn!("rope.scaling.yarn_attn_factor = {gain} is ignored, as in llama.cpp; the factor sets the gain");
    }
    Ok(stated.max(reached as usize))
}

/// What each sine and cosine is multiplied by.
fn gain(source: &Source) -> Result<f32> {
    let Scaling { factor, yarn } = Scaling::read(source)?;
    let of_yarn = if yarn.is_some() { 1.0 + YARN_GAIN * factor.ln() } else { 1.0 };
    Ok(of_yarn * source.number("rope.scaling.attn_factor", Some(1.0))?)
}

/// The weights of a norm whose result is then rotated. A rotation is linear, so they take the [`gain`], and no kernel
/// needs to know of it.
pub fn norm_before_rotation(source: &Source, name: &str, head_size: usize) -> Result<Vec<f32>> {
    let mut weights = source.vector(name, &[head_size])?;
    let gain = gain(source)?;
    weights.iter_mut().take(rotated_elements(source)?).for_each(|weight| *weight *= gain);
    Ok(weights)
}

/// The same for queries and keys that have no norms. A score is their product, so the queries take the gain of both.
pub fn query_before_rotation(source: &Source, query: Matrix) -> Result<Matrix> {
    let gain = gain(source)?;
    if gain == 1.0 {
        return Ok(query);
    }
    if rotated_elements(source)? < blocks::head_size(source)? {
        return Err(LoadError::Unsupported("YaRN for heads that have no norms and are only partly rotated".into()));
    }
    Ok(query.times(gain * gain))
}
