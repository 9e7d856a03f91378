//! From a GGUF file to a [`Model`].

mod blocks;
mod draft;
mod rope;
mod source;
mod vision;

use pronghorn_gguf::Gguf;

use crate::{Entry, FeedForward, Layer, Mixer, Model, OutputGate};
use source::Source;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error(transparent)]
    File(#[from] pronghorn_gguf::Error),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("{0}")]
    Inconsistent(String),
}

type Result<T> = std::result::Result<T, LoadError>;

/// What a file's keys and tensors do not say about its architecture.
struct Architecture {
    name: &'static str,
    /// Mixes DeltaNet with gated attention, and gives the experts a shared one.
    hybrid: Option<OutputGate>,
    experts: bool,
    /// The norm before the feed-forward, or `None` under the gated residual.
    feed_norm: Option<&'static str>,
}

const ARCHITECTURES: [Architecture; 7] = {
    use OutputGate::{Sigmoid, Silu};
    [
        Architecture { name: "llama", hybrid: None, experts: false, feed_norm: Some("ffn_norm") },
        Architecture { name: "qwen3", hybrid: None, experts: false, feed_norm: Some("ffn_norm") },
        Architecture { name: "qwen3moe", hybrid: None, experts: true, feed_norm: Some("ffn_norm") },
        Architecture { name: "qwen3next", hybrid: Some(Silu), experts: true, feed_norm: Some("post_attention_norm") },
        Architecture { name: "qwen35", hybrid: Some(Silu), experts: false, feed_norm: Some("post_attention_norm") },
        Architecture { name: "qwen35moe", hybrid: Some(Silu), experts: true, feed_norm: Some("post_attention_norm") },
        Architecture { name: "qwen4exp", hybrid: Some(Sigmoid), experts: true, feed_norm: None },
    ]
};

/// Keys that would change the arithmetic, each with the values at which it does not.
const UNSUPPORTED_KEYS: [(&str, &[f32]); 13] = [
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.yarn_ext_factor", &[1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("attention.sliding_window", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
];

impl Architecture {
    fn named(name: &str) -> Result<&'static Self> {
        ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = ARCHITECTURES.map(|known| known.name).join(", ");
            LoadError::Unsupported(format!("architecture {name} (not one of {known})"))
        })
    }
}

impl Model {
    pub fn load(file: &Gguf) -> Result<Self> {
        let name: String = file.metadata().required("general.architecture")?;
        let architecture = Architecture::named(&name)?;
        let source = &Source::new(file, architecture.name)?;
        refuse_features(source, architecture)?;

        let drafts = source.optional::<usize>("nextn_predict_layers")?.unwrap_or(0);
        let trunk = source.size("block_count")?.saturating_sub(drafts);
        let is_sidecar = drafts > 0 && !file.tensors().iter().any(|tensor| tensor.name().starts_with("blk.0."));
        source.require(trunk > 0 && !is_sidecar, "the file holds only draft blocks")?;
        let trunk_layer = |index| layer(source, architecture, index, is_recurrent(source, index)?);
        let layers = (0..trunk).map(trunk_layer).collect::<Result<Vec<_>>>()?;
        let vocabulary = source.tensor("token_embd.weight")?.dims().get(1).copied().unwrap_or(1);
        let embedding = source.embedding("token_embd", vocabulary)?;
        let model = Self {
            architecture: name,
            width: source.width,
            streams: source.streams,
            vocabulary,
            context_length: rope::context_length(source)?,
            epsilon: source.number("attention.layer_norm_rms_epsilon", None)?,
            rotation: rope::rotation(source, architecture)?,
            layers,
            output_entry: match architecture.feed_norm {
                Some(_) => Entry::Norm(source.vector("output_norm.weight", &[source.width])?),
                None => blocks::gated_entry(source, "output_hc", false)?,
            },
            output: match source.has("output") {
                true => source.matrix("output", source.width, vocabulary)?,
                false => embedding.clone(),
            },
            embedding,
        };
        source.refuse_unread(|block| block.is_none_or(|block| !(trunk..trunk + drafts).contains(&block)))?;
        if let count @ 1.. = file.tensors().iter().filter(|tensor| source::is_calibration(tensor.name())).count() {
            tracing::info!("{count} scales for activations and the cache are unused: neither is rounded to FP4 or FP8");
        }
        Ok(model)
    }
}

fn refuse_features(source: &Source, architecture: &Architecture) -> Result<()> {
    if source.optional("attention.causal")? == Some(false) {
        return Err(LoadError::Unsupported("attention that is not causal".into()));
    }
    let experts = (!architecture.experts).then_some(("expert_count", &[0.0][..]));
    for (key, neutral) in UNSUPPORTED_KEYS.into_iter().chain(experts) {
        if let Some(value) = source.optional::<f32>(key)?.filter(|value| !neutral.contains(value)) {
            return Err(LoadError::Unsupported(format!("{}.{key} = {value}", architecture.name)));
        }
    }
    Ok(())
}

/// Whether a trunk layer of a hybrid is DeltaNet.
fn is_recurrent(source: &Source, index: usize) -> Result<bool> {
    match source.optional::<Vec<bool>>("attention.recurrent_layers")? {
        Some(flags) => source.item("attention.recurrent_layers", &flags, index),
        None => Ok(!(index + 1).is_multiple_of(source.optional("full_attention_interval")?.unwrap_or(4))),
    }
}

fn layer(source: &Source, architecture: &Architecture, index: usize, recurrent: bool) -> Result<Layer> {
    let block = &format!("blk.{index}");
    let entry = |norm: &str, gated: &str| match architecture.feed_norm {
        Some(_) => source.vector(&format!("{block}.{norm}.weight"), &[source.width]).map(Entry::Norm),
        None => blocks::gated_entry(source, &format!("{block}.{gated}"), true),
    };
    let ngram_layers: Vec<usize> = source.optional("ple.layers")?.unwrap_or_default();
    if ngram_layers.len() > 1 {
        return Err(LoadError::Unsupported("an n-gram embedding in more than one layer".into()));
    }
    Ok(Layer {
        ngram: ngram_layers.contains(&index).then(|| blocks::ngram(source, block)).transpose()?,
        mixer_entry: entry("attn_norm", "hc_attn")?,
        mixer: match architecture.hybrid {
            Some(gate) if recurrent => Mixer::DeltaNet(blocks::delta_net(source, block, gate)?),
            _ => Mixer::Attention(blocks::attention(source, architecture, index)?),
        },
        feed_entry: entry(architecture.feed_norm.unwrap_or_default(), "hc_ffn")?,
        feed: match architecture.experts {
            true => FeedForward::Experts(blocks::experts(source, block, architecture.hybrid.is_some())?),
            false => FeedForward::Dense(blocks::mlp(source, block, "", source.size("feed_forward_length")?)?),
        },
    })
}
