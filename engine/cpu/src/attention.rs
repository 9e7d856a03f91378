//! Attention over the paged cache, dense or over the blocks that an indexer chooses.

use std::ops::Range;

use pronghorn_model::{Attention, Indexer};

use crate::heads::{Head, attend_group};
use crate::math::{Turn, add_scaled, dot, rms_norm, top_indices};
use crate::step::{Step, Token};

/// The tokens of a prompt that share one reading of the keys and values.
const TOKENS: usize = 8;

impl Step<'_> {
    pub fn attend(&mut self, layer: usize, attention: &Attention, input: &[f32]) -> Vec<f32> {
        let Attention { heads, kv_heads, head_size: size, .. } = *attention;
        let [mut queries, mut keys, values] =
            self.multiplier.each([&attention.query, &attention.key, &attention.value], input);
        let stride = if attention.gated { 2 * size } else { size };
        let cache = &mut self.state.caches[layer];
        let rows = queries.chunks_mut(heads * stride).zip(keys.chunks_mut(kv_heads * size));
        for ((token, (query, key)), value) in self.tokens.iter().zip(rows).zip(values.chunks(kv_heads * size)) {
            let query_heads = query.chunks_mut(stride).map(|head| (0, &mut head[..size]));
            for (kind, head) in query_heads.chain(key.chunks_mut(size).map(|head| (1, head))) {
                if let Some(norms) = &attention.norms {
                    rms_norm(head, size, &norms[kind], self.model.epsilon);
                }
                token.turn.apply(head);
            }
            cache.keys.write(token.sequence.pages, token.position, key);
            cache.values.write(token.sequence.pages, token.position, value);
        }

        let visible = match &attention.indexer {
            Some(indexer) => self.choose_blocks(layer, indexer, input),
            None => self.tokens.iter().map(|token| std::iter::once(0..token.position + 1).collect()).collect(),
        };
        let cache = &self.state.caches[layer];
        // Neighbours in a prompt see the same keys, but for the last few.
        let neighbours = |a: &Token, b: &Token| attention.indexer.is_none() && std::ptr::eq(a.sequence, b.sequence);
        let (mut joined, mut tasks, mut first) = (vec![0.0; self.tokens.len() * heads * size], Vec::new(), 0);
        let mut results = joined.chunks_mut(size);
        for tokens in self.tokens.chunk_by(neighbours).flat_map(|tokens| tokens.chunks(TOKENS)) {
            let mut groups: Vec<Vec<Head>> = (0..kv_heads).map(|_| Vec::new()).collect();
            for (index, result) in (first * heads..(first + tokens.len()) * heads).zip(&mut results) {
                let keys = visible[index / heads].iter().map(Range::len).sum();
                let (query, gate) = queries[index * stride..][..stride].split_at(size);
                groups[index % heads / (heads / kv_heads)].push(Head { query, gate, keys, result });
            }
            first += tokens.len();
            tasks.extend(
                groups.into_iter().enumerate().map(|group| (tokens[0].sequence.pages, &visible[first - 1], group)),
            );
        }
        self.multiplier
            .pool
            .map(tasks, |(pages, visible, (kv_head, heads))| attend_group(cache, pages, visible, kv_head, heads));
        self.multiplier.one(&attention.output, &joined)
    }

    /// Adds the new tokens to the index, and returns the positions that each may read.
    fn choose_blocks(&mut self, layer: usize, indexer: &Indexer, input: &[f32]) -> Vec<Vec<Range<usize>>> {
        let Indexer { head_size: size, block_tokens, .. } = *indexer;
        let [mut queries, raw_keys] = self.multiplier.each([&indexer.query, &indexer.key], input);
        let index_keys = &mut self.state.caches[layer].index_keys;
        for (token, raw_key) in self.tokens.iter().zip(raw_keys.chunks(size)) {
            let mean = &mut self.state.slots[token.sequence.slot][self.state.parts[layer].clone()];
            add_scaled(mean, 1.0 / block_tokens as f32, raw_key);
            if (token.position + 1) % block_tokens == 0 {
                rms_norm(mean, size, &indexer.key_norm, self.model.epsilon);
                Turn::new(&self.model.rotation, token.position + 1 - block_tokens).apply(mean);
                index_keys.write(token.sequence.pages, token.position / block_tokens, mean);
                mean.fill(0.0);
            }
        }
        rms_norm(&mut queries, size, &indexer.query_norm, self.model.epsilon);
        self.multiplier.pool.map(self.tokens.iter().zip(queries.chunks_mut(indexer.heads * size)), |(token, query)| {
            query.chunks_mut(size).for_each(|head| token.turn.apply(head));
            let candidates = (token.position + 1) / block_tokens;
            let mut key = vec![0.0; size];
            let score = |block| {
                index_keys.read(token.sequence.pages, block, 0, &mut key);
                query.chunks(size).map(|head| dot(head, &key).max(0.0)).sum::<f32>()
            };
            let chosen = top_indices(&(0..candidates).map(score).collect::<Vec<_>>(), indexer.budget);
            let tail = candidates * block_tokens..token.position + 1;
            chosen.into_iter().map(|block| block * block_tokens..(block + 1) * block_tokens).chain([tail]).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Gguf;
    use pronghorn_model::{Backend, Batch, Limits, Model, Output, Sequence};

    use crate::{CpuBackend, CpuOptions};

    /// A masked key is still multiplied, and NaN survives a weight of zero, so this tells a gather from a mask.
    #[test]
    fn sparse_attention_reads_only_its_budget_of_blocks() {
        const OLD: usize = 120;
        let model = Model::load(&Gguf::open("../cli/tests/fixtures/qwen4exp.gguf").unwrap()).unwrap();
        let budget = model.attention_layers().last().unwrap().indexer.as_ref().unwrap().budget;
        let limits = Limits { slots: 1, pages: 2, batch_tokens: OLD, batch_outputs: 1, context: 128 };
        let mut backend = CpuBackend::new(model.into(), limits, CpuOptions::default()).unwrap();
        let tokens: Vec<u32> = (0..=OLD as u32).map(|index| index * 37 % 290).collect();
        let feed = |backend: &mut CpuBackend, position, tokens| {
            let sequences = vec![Sequence { tokens, position, slot: 0, pages: &[0, 1] }];
            backend.step(&Batch { sequences, outputs: vec![Output::greedy(0, 0)] }).unwrap();
            backend.logits(0).unwrap()
        };
        let read = (0..OLD / 4).filter(|block| {
            feed(&mut backend, 0, &tokens[..OLD]);
            let cache = backend.state.caches.last_mut().unwrap();
            for paged in [&mut cache.keys, &mut cache.values] {
                (4 * block..4 * block + 4).for_each(|position| paged.write(&[0, 1], position, &[f32::NAN; 128]));
            }
            feed(&mut backend, OLD, &tokens[OLD..])[0].is_nan()
        });
        assert_eq!(read.count(), budget);
    }
}
