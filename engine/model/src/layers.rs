//! What a model is made of. docs/models.md gives the arithmetic. Every norm is a plain multiply by its weights.

use crate::Matrix;

#[derive(Clone)]
pub struct Model {
    pub architecture: String,
    pub width: usize,
    /// Copies of the residual, each `width` wide: 1, or more under the gated residual.
    pub streams: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for, or the longer one that YaRN reaches.
    pub context_length: usize,
    pub epsilon: f32,
    pub rotation: Rotation,
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub output_entry: Entry,
    pub output: Matrix,
}

#[derive(Clone)]
pub struct Rotation {
    /// Radians for each position, one for each pair. Elements past the pairs are not rotated.
    pub frequencies: Vec<f32>,
    /// Pair `j` is elements `2j` and `2j + 1`, rather than `j` and `j + pairs`.
    pub neighbours: bool,
}

#[derive(Clone)]
pub struct Layer {
    pub ngram: Option<Ngram>,
    pub mixer_entry: Entry,
    pub mixer: Mixer,
    pub feed_entry: Entry,
    pub feed: FeedForward,
}

/// How a block reads the residual, and so how its result is written back.
#[derive(Clone)]
#[allow(clippy::large_enum_variant)] // As for `Mixer`.
pub enum Entry {
    Norm(Vec<f32>),
    Gated(GatedEntry),
}

#[derive(Clone)]
pub struct GatedEntry {
    /// `[streams][width]`
    pub norm: Vec<f32>,
    pub down: Matrix,
    pub up: Matrix,
    /// A row for each stream. The output's entry has none, as it writes nothing back.
    pub inject: Option<Matrix>,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant)] // One for each layer: the padding is of no account.
pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Each head's rows of `query` are followed by as many rows for its output gate.
    pub gated: bool,
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub output: Matrix,
    /// For queries and for keys, each `[head_size]`.
    pub norms: Option<[Vec<f32>; 2]>,
    pub indexer: Option<Indexer>,
}

/// Chooses the blocks of tokens that sparse attention (QSA) reads.
#[derive(Clone)]
pub struct Indexer {
    pub heads: usize,
    pub head_size: usize,
    pub block_tokens: usize,
    /// The most blocks chosen. The tokens after the last whole block come on top.
    pub budget: usize,
    pub query: Matrix,
    pub key: Matrix,
    pub query_norm: Vec<f32>,
    pub key_norm: Vec<f32>,
}

#[derive(Clone)]
pub struct DeltaNet {
    pub key_heads: usize,
    /// Value head `h` uses key head `h % key_heads`, unless the model [groups them](Model::groups_value_heads).
    pub value_heads: usize,
    pub head_size: usize,
    pub qkv: Matrix,
    pub gate: Matrix,
    pub beta: Matrix,
    pub alpha: Matrix,
    pub output: Matrix,
    pub taps: usize,
    /// `[channels][taps]`; the last tap meets the current token.
    pub convolution: Vec<f32>,
    /// For each value head; negative.
    pub decay: Vec<f32>,
    pub step_bias: Vec<f32>,
    pub norm: Vec<f32>,
    pub output_gate: OutputGate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputGate {
    Silu,
    Sigmoid,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant)] // As for `Mixer`.
pub enum FeedForward {
    Dense(Mlp),
    Experts(Experts),
}

#[derive(Clone)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

#[derive(Clone)]
pub struct Experts {
    pub router: Matrix,
    pub used: usize,
    pub routed: Mlp,
    pub shared: Option<SharedExpert>,
}

#[derive(Clone)]
pub struct SharedExpert {
    /// One row.
    pub gate: Matrix,
    pub mlp: Mlp,
}

/// The hashed n-gram embedding (PLE).
#[derive(Clone)]
pub struct Ngram {
    pub table: Matrix,
    /// Multiplies the table's rows, on top of any [scale of the matrix's own](Matrix::scales).
    pub table_scale: f32,
    /// One for the current token and one for each that the longest n-gram reaches back.
    pub multipliers: Vec<u64>,
    /// The table rows that each head owns, as (first, count). The heads of 2-grams come first.
    pub head_ranges: Vec<(u64, u64)>,
    pub end_of_text: u32,
    pub key: Matrix,
    pub value: Matrix,
    /// Each `[streams][width]`.
    pub key_norm: Vec<f32>,
    pub query_norm: Vec<f32>,
    pub convolution_norm: Vec<f32>,
    pub taps: usize,
    /// `[streams × width][taps]`; the taps are [`Ngram::size`] tokens apart.
    pub convolution: Vec<f32>,
}

impl Model {
    pub fn attention_layers(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        })
    }

    pub fn delta_net_layers(&self) -> impl Iterator<Item = &DeltaNet> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::DeltaNet(net) => Some(net),
            Mixer::Attention(_) => None,
        })
    }

    pub fn ngram(&self) -> Option<&Ngram> {
        self.layers.iter().find_map(|layer| layer.ngram.as_ref())
    }

    /// Whether DeltaNet's value heads that share a key head are neighbours, as in transformers. llama.cpp's converter
    /// reorders those of later models, which cannot be done here without cutting the output matrix's blocks.
    pub fn groups_value_heads(&self) -> bool {
        self.architecture == "qwen3next"
    }

    /// Whether a sequence has state beside its pages. If so, it can be resumed only from a snapshot.
    pub fn is_recurrent(&self) -> bool {
        self.delta_net_layers().next().is_some()
            || self.ngram().is_some()
            || self.attention_layers().any(|attention| attention.indexer.is_some())
    }
}

impl DeltaNet {
    /// All query heads, then all key heads, then all value heads.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }
}

impl Ngram {
    /// The tokens in the longest n-gram.
    pub fn size(&self) -> usize {
        self.multipliers.len()
    }

    /// How many tokens back the convolution reaches.
    pub fn reach(&self) -> usize {
        (self.taps - 1) * self.size()
    }

    /// Each head's row of the table. `recent` is the current token, then those before it, as far as there are any.
    pub fn rows(&self, recent: &[u32]) -> Vec<usize> {
        let mut hash = u64::from(recent[0]).wrapping_mul(self.multipliers[0]);
        let (mut cut, mut rows) = (false, Vec::with_capacity(self.head_ranges.len()));
        for (back, heads) in (1..).zip(self.head_ranges.chunks(self.head_ranges.len() / (self.size() - 1))) {
            let token = recent.get(back).copied().filter(|_| !cut).unwrap_or(self.end_of_text);
            cut = token == self.end_of_text;
            hash ^= u64::from(token).wrapping_mul(self.multipliers[back]);
            rows.extend(heads.iter().map(|(first, count)| (first + hash % count) as usize));
        }
        rows
    }
}
