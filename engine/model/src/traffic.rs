//! The bytes that a model holds, and that a plain step moves.

use crate::{CacheTypes, Entry, FeedForward, Layer, Matrix, Mixer, Mlp, Model};

impl Mlp {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl Entry {
    pub(crate) fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Norm(_) => Vec::new(),
            Self::Gated(gated) => [&gated.down, &gated.up].into_iter().chain(&gated.inject).collect(),
        }
    }
}

impl Layer {
    pub(crate) fn matrices(&self) -> Vec<&Matrix> {
        let mut all = Vec::new();
        all.extend(self.ngram.iter().flat_map(|ngram| [&ngram.key, &ngram.value]));
        all.extend([self.mixer_entry.matrices(), self.feed_entry.matrices()].concat());
        match &self.mixer {
            Mixer::Attention(attention) => {
                all.extend([&attention.query, &attention.key, &attention.value, &attention.output]);
                all.extend(attention.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]));
            }
            Mixer::DeltaNet(net) => all.extend([&net.qkv, &net.gate, &net.beta, &net.alpha, &net.output]),
        }
        match &self.feed {
            FeedForward::Dense(mlp) => all.extend(mlp.matrices()),
            FeedForward::Experts(experts) => {
                all.push(&experts.router);
                all.extend(experts.routed.matrices());
                if let Some(shared) = &experts.shared {
                    all.push(&shared.gate);
                    all.extend(shared.mlp.matrices());
                }
            }
        }
        all
    }
}

impl Model {
    /// Every matrix that is multiplied: all but the embedding and the n-gram table.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut all = self.output_entry.matrices();
        all.push(&self.output);
        for layer in &self.layers {
            all.extend(layer.matrices());
        }
        all
    }

    /// The bytes that decoding one token for each of `sequences` must move at `depth`: each distinct weight once
    /// (experts as if chosen at random), the keys and values attended to, and recurrent state in and out.
    pub fn decode_bytes(&self, sequences: usize, depth: usize) -> f64 {
        self.decode_bytes_with_cache(sequences, depth, CacheTypes::default())
    }

    /// As [`Self::decode_bytes`], which is for a cache in f16.
    pub fn decode_bytes_with_cache(&self, sequences: usize, depth: usize, types: CacheTypes) -> f64 {
        let mut bytes = self.matrices().iter().map(|matrix| matrix.total_bytes() as f64).sum::<f64>();
        for layer in &self.layers {
            if let FeedForward::Experts(experts) = &layer.feed {
                let idle = (1.0 - experts.used as f64 / experts.router.rows() as f64).powi(sequences as i32);
                bytes -= idle * experts.routed.matrices().map(Matrix::total_bytes).iter().sum::<usize>() as f64;
            }
            let carried = match &layer.mixer {
                Mixer::DeltaNet(net) => 2 * 4 * net.value_heads * net.head_size * net.head_size,
                Mixer::Attention(attention) => {
                    let (keys, index) = attention.indexer.as_ref().map_or((depth, 0), |indexer| {
                        let blocks = depth / indexer.block_tokens;
                        (depth.min(indexer.budget * indexer.block_tokens), blocks * indexer.head_size)
                    });
                    let values = keys * attention.kv_heads * attention.head_size;
                    types.keys.bytes(values) + types.values.bytes(values) + 2 * index
                }
            };
            bytes += (sequences * carried) as f64;
        }
        bytes
    }
}
