//! Attention over the paged cache, dense or over the blocks that an indexer chooses.

use std::ops::Range;

use pronghorn_model::{Attention, Indexer, Matrix};

use crate::heads::{Head, attend_group};
use crate::math::{Rope, add_scaled, margin, top_indices};
use crate::matmul::{Matmul, Multiplier};
use crate::pass::{Pass, Token};
use crate::state::index_ring;

/// The tokens of a prompt that share one reading of the keys and values.
const TILE_TOKENS: usize = 8;
/// A task with fewer heads would take as long, since it must still read every key.
const LEAST_HEADS: usize = 4;

/// The positions that a token may read.
type Visible = Vec<Range<usize>>;

impl Pass<'_> {
    /// Every token of `input` enters the cache. The result has only the active rows, whose input is `active_input`.
    pub fn attend(&mut self, layer: usize, attention: &Attention, input: &[f32], active_input: &[f32]) -> Vec<f32> {
        let matmul = |matrix, input| Matmul { matrix, index: 0, input };
        let matmuls =
            [matmul(&attention.query, active_input), matmul(&attention.key, input), matmul(&attention.value, input)];
        let [mut queries, mut keys, values] = self.multiplier.array(matmuls);
        self.fill_cache(layer, attention, &mut keys, &values);

        let size = attention.head_size;
        let stride = if attention.gated { 2 * size } else { size };
        self.multiplier.pool.for_rows(&mut queries, attention.heads * stride, |row, query| {
            let norm = attention.norms.as_ref().map(|[query_norm, _]| &query_norm[..]);
            let token = &self.tokens[self.active_rows[row]];
            query.chunks_mut(stride).for_each(|head| self.prepare_head(token, norm, &mut head[..size]));
        });
        let visible = match &attention.indexer {
            Some(indexer) => {
                let inputs: [(&Matrix, _); 2] = [(&indexer.query, active_input), (&indexer.key, input)];
                let [queries, raw_keys] = self.multiplier.array(inputs.map(|(matrix, input)| matmul(matrix, input)));
                self.fill_index(layer, indexer, &raw_keys);
                self.select_blocks(layer, indexer, queries)
            }
            None => self.active_tokens().map(|token| std::iter::once(0..token.position + 1).collect()).collect(),
        };
        let joined = self.read_cache(layer, attention, &queries, &visible);
        self.multiplier.one(&attention.output, &joined)
    }

    /// Normalises and rotates a query or a key.
    fn prepare_head(&self, token: &Token, norm: Option<&[f32]>, head: &mut [f32]) {
        if let Some(norm) = norm {
            self.isa().rms_norm(head, head.len(), norm, self.model.epsilon);
        }
        token.rope.apply(head);
    }

    fn fill_cache(&mut self, layer: usize, attention: &Attention, keys: &mut [f32], values: &[f32]) {
        let width = attention.kv_heads * attention.head_size;
        self.multiplier.pool.for_rows(keys, width, |row, key| {
            let norm = attention.norms.as_ref().map(|[_, key_norm]| &key_norm[..]);
            key.chunks_mut(attention.head_size).for_each(|head| self.prepare_head(&self.tokens[row], norm, head));
        });
        let cache = &mut self.state.caches[layer];
        for ((token, key), value) in self.tokens.iter().zip(keys.chunks(width)).zip(values.chunks(width)) {
            cache.keys.write(token.piece.pages, token.position, key);
            cache.values.write(token.piece.pages, token.position, value);
        }
    }

    /// Returns `[active rows][heads][head size]`.
    fn read_cache(&self, layer: usize, attention: &Attention, queries: &[f32], visible: &[Visible]) -> Vec<f32> {
        let Attention { heads, kv_heads, head_size: size, .. } = *attention;
        let stride = if attention.gated { 2 * size } else { size };
        // Neighbours in a prompt see the same keys, but for the last few.
        let are_neighbours = |a: &&Token, b: &&Token| {
            attention.indexer.is_none() && std::ptr::eq(a.piece, b.piece) && a.position <= b.position
        };
        let tokens: Vec<_> = self.active_tokens().collect();
        let Multiplier { pool, isa, .. } = self.multiplier;
        let mut joined = pool.make_rows(tokens.len(), heads * size, |_, _| {});
        let mut results = joined.chunks_mut(size);
        let mut tasks = Vec::new();
        let mut first = 0;
        for tile in tokens.chunk_by(are_neighbours).flat_map(|tokens| tokens.chunks(TILE_TOKENS)) {
            let mut groups: Vec<Vec<Head>> = (0..kv_heads).map(|_| Vec::new()).collect();
            for (index, result) in (first * heads..(first + tile.len()) * heads).zip(&mut results) {
                let keys = visible[index / heads].iter().map(Range::len).sum();
                let (query, gate) = queries[index * stride..][..stride].split_at(size);
                groups[index % heads / (heads / kv_heads)].push(Head { query, gate, keys, result });
            }
            first += tile.len();
            tasks.extend(groups.into_iter().enumerate().map(|group| (tile[0].piece.pages, &visible[first - 1], group)));
        }
        let cache = &self.state.caches[layer];
        // With more threads than groups, several read the same keys.
        let shares = (pool.threads() / tasks.len().max(1)).max(1);
        let tasks = tasks.iter_mut().flat_map(|&mut (pages, visible, (kv_head, ref mut heads))| {
            let share = heads.len().div_ceil(shares).max(LEAST_HEADS);
            heads.chunks_mut(share).map(move |heads| (pages, visible, kv_head, heads))
        });
        pool.map(tasks, |(pages, visible, kv_head, heads)| attend_group(*isa, cache, pages, visible, kv_head, heads));
        joined
    }

    /// A block's index key is the mean of its tokens' raw keys. The slot keeps the latest of those in a ring.
    fn fill_index(&mut self, layer: usize, indexer: &Indexer, raw_keys: &[f32]) {
        let Indexer { head_size: size, block_tokens, .. } = *indexer;
        let index_keys = &mut self.state.caches[layer].index_keys;
        for (token, raw_key) in self.tokens.iter().zip(raw_keys.chunks(size)) {
            let ring = &mut self.state.slots[token.piece.slot].values[self.state.ranges[layer].clone()];
            let kept = |position: usize| position % index_ring(indexer) * size;
            ring[kept(token.position)..][..size].copy_from_slice(raw_key);
            if (token.position + 1) % block_tokens == 0 {
                let start = token.position + 1 - block_tokens;
                let mut mean = vec![0.0; size];
                for position in start..=token.position {
                    add_scaled(&mut mean, 1.0 / block_tokens as f32, &ring[kept(position)..][..size]);
                }
                self.multiplier.isa.rms_norm(&mut mean, size, &indexer.key_norm, self.model.epsilon);
                Rope::new(&self.model.rotation, token.piece.images.position(start)).apply(&mut mean);
                index_keys.write(token.piece.pages, token.position / block_tokens, &mean);
            }
        }
    }

    fn select_blocks(&mut self, layer: usize, indexer: &Indexer, mut queries: Vec<f32>) -> Vec<Visible> {
        let Indexer { head_size: size, block_tokens, .. } = *indexer;
        let index_keys = &self.state.caches[layer].index_keys;
        let (isa, wants_margins) = (self.isa(), self.margins.is_kept());
        isa.rms_norm(&mut queries, size, &indexer.query_norm, self.model.epsilon);
        let rows = self.active_tokens().zip(queries.chunks_mut(indexer.heads * size));
        let selections = self.multiplier.pool.map(rows, |(token, query)| {
            query.chunks_mut(size).for_each(|head| token.rope.apply(head));
            index_keys.rotate(query);
            let candidates = (token.position + 1) / block_tokens;
            let mut key = vec![0.0; size];
            let score = |block| {
                index_keys.read(isa, token.piece.pages, block, &mut key);
                isa.index_score(query, &key)
            };
            let scores: Vec<_> = (0..candidates).map(score).collect();
            let chosen = top_indices(&scores, indexer.budget);
            let blocks = chosen.iter().map(|block| block * block_tokens..(block + 1) * block_tokens);
            let tail = candidates * block_tokens..token.position + 1;
            (blocks.chain([tail]).collect::<Visible>(), wants_margins.then(|| margin(&scores, &chosen)))
        });
        let (visible, margins): (Vec<_>, Vec<_>) = selections.into_iter().unzip();
        margins.into_iter().flatten().enumerate().for_each(|(row, margin)| self.margins.lower(row, margin));
        visible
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
        const OLD: usize = 60;
        let model = Model::load(&Gguf::open("../cli/tests/fixtures/qwen4exp.gguf").unwrap()).unwrap();
        let budget = model.attention_layers().last().unwrap().indexer.as_ref().unwrap().budget;
        let limits = Limits { slots: 1, pages: 2, batch_tokens: OLD, batch_outputs: 1, context: 64 };
        let mut backend = CpuBackend::new(model.into(), limits, CpuOptions::default()).unwrap();
        let tokens: Vec<u32> = (0..=OLD as u32).map(|index| index * 37 % 290).collect();
        let feed = |backend: &mut CpuBackend, position, tokens| {
            let sequences = vec![Sequence { tokens, position, slot: 0, pages: &[0] }];
            backend.step(&Batch { sequences, outputs: vec![Output::greedy(0, 0)] }).unwrap();
            backend.logits(0).unwrap()
        };
        feed(&mut backend, 0, &tokens[..OLD]);
        let before = backend.snapshot(0).unwrap();
        backend.copy_page(0, 1).unwrap();
        assert!(budget < OLD / 4);
        let read = (0..OLD / 4).filter(|block| {
            backend.restore(0, &before).unwrap();
            backend.copy_page(1, 0).unwrap();
            let cache = backend.state.caches.last_mut().unwrap();
            for paged in [&mut cache.keys, &mut cache.values] {
                (4 * block..4 * block + 4).for_each(|position| paged.write(&[0], position, &[f32::NAN; 128]));
            }
            feed(&mut backend, OLD, &tokens[OLD..])[0].is_nan()
        });
        assert_eq!(read.count(), budget);
    }
}
