//! Attention: projections, the cache, the indexer's choice, tiles of prompts, lone tokens, and the output.

use pronghorn_model::{Attention, Indexer, PAGE_TOKENS};

use super::matmul::Projected;
use super::residual::PROJECTIONS;
use super::{Purpose, Writer};
use crate::description::TILE_ROWS;
use crate::launch::{Argument, Launch, Traffic};

/// What the kernels of one layer share.
struct Layer<'a> {
    attention: &'a Attention,
    projected: Projected,
    cache: Argument,
    queries: Argument,
    index_queries: Argument,
    chosen: Argument,
    attended: Argument,
}

impl Layer<'_> {
    fn launch(&self, kernel: &'static str, blocks: [usize; 2], threads: usize) -> Launch {
        let Attention { heads, kv_heads, head_size, gated, ref indexer, .. } = *self.attention;
        let sizes = |indexer: &Indexer| (indexer.heads, indexer.head_size, indexer.block_tokens, indexer.budget);
        let (index_heads, index_size, block_tokens, budget) = indexer.as_ref().map_or((0, 0, 1, 0), sizes);
        Launch::new(kernel, blocks, threads)
            .constants([("HEADS", heads), ("KV_HEADS", kv_heads), ("HEAD_SIZE", head_size), ("GATED", gated.into())])
            .constants([("INDEX_HEADS", index_heads), ("INDEX_SIZE", index_size), ("BLOCK_TOKENS", block_tokens)])
            .constants([("BUDGET", budget), ("STRIDE", self.projected.stride)])
            .argument("projections", self.projected.values)
            .argument("cache", self.cache)
            .argument("queries", self.queries)
            .argument("index_queries", self.index_queries)
            .argument("chosen", self.chosen)
            .argument("attended", self.attended)
    }
}

impl Writer<'_> {
    pub(super) fn write_attention(&mut self, index: usize, attention: &Attention, input: Argument) {
        let Attention { heads, kv_heads, head_size, .. } = *attention;
        let indexer = attention.indexer.as_ref();
        let mut matrices = vec![&attention.query, &attention.key, &attention.value];
        matrices.extend(indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]));
        let index_keys = indexer.map_or(0, |indexer| PAGE_TOKENS / indexer.block_tokens * indexer.head_size);
        let layer = Layer {
            attention,
            projected: self.project("attention in", &matrices, input, PROJECTIONS, false),
            cache: self
                .layout
                .cache(index, self.limits.pages * 2 * (2 * PAGE_TOKENS * kv_heads * head_size + index_keys)),
            queries: self.per_row("queries", 2 * heads * head_size),
            index_queries: self.per_row("index queries", indexer.map_or(0, |indexer| 2 * indexer.query.rows())),
            chosen: self.per_row("chosen", indexer.map_or(0, |indexer| 4 * (indexer.budget + 1))),
            attended: self.per_row("attended", 2 * heads * head_size),
        };
        self.prepare(index, &layer);
        if let Some(indexer) = indexer.filter(|indexer| self.limits.context / indexer.block_tokens > indexer.budget) {
            self.choose(indexer, &layer);
        }
        self.attend(&layer);
        self.leave("attention out", &attention.output, layer.attended);
    }

    fn prepare(&mut self, index: usize, layer: &Layer) {
        let (attention, rotation) = (layer.attention, &self.model.rotation);
        let indexer = attention.indexer.as_ref();
        let heads = attention.heads + 2 * attention.kv_heads + indexer.map_or(0, |indexer| indexer.heads + 1);
        let column = |index: usize| layer.projected.columns.get(index).copied().unwrap_or(0);
        let state = indexer.map(|indexer| self.layout.state(("index", index), 4 * indexer.head_size));
        let mut vector = |values: Option<&Vec<f32>>| values.map_or(Argument::NULL, |values| self.layout.vector(values));
        let launch = (layer.launch("prepare", [self.program.rows, heads.div_ceil(4)], 128))
            .constants([("KEY_COLUMN", column(1)), ("VALUE_COLUMN", column(2))])
            .constants([("INDEX_QUERY_COLUMN", column(3)), ("INDEX_KEY_COLUMN", column(4))])
            .constants([("PAIRS", rotation.frequencies.len()), ("NEIGHBOURS", rotation.neighbours.into())])
            .define("INDEXED", if indexer.is_some() { "1" } else { "0" })
            .argument("frequencies", vector(Some(&rotation.frequencies)))
            .argument("query_norm", vector(attention.norms.as_ref().map(|norms| &norms[0])))
            .argument("key_norm", vector(attention.norms.as_ref().map(|norms| &norms[1])))
            .argument("index_query_norm", vector(indexer.map(|indexer| &indexer.query_norm)))
            .argument("index_key_norm", vector(indexer.map(|indexer| &indexer.key_norm)))
            .argument("state", state.unwrap_or(Argument::NULL))
            .argument("epsilon", self.model.epsilon);
        self.push(launch);
    }

    fn choose(&mut self, indexer: &Indexer, layer: &Layer) {
        const THREADS: usize = 512;
        let (blocks, candidates) = (2 * self.card.multiprocessors, self.limits.context / indexer.block_tokens);
        let tokens = self.rows().min(blocks);
        // One pass of a block scores a candidate for every two threads.
        let scorers = (blocks / tokens).min(candidates.div_ceil(THREADS / 2)).min(32);
        let launch = (layer.launch("choose", [scorers, tokens], THREADS))
            .argument("scores", self.layout.scratch("scores", 4 * tokens * candidates))
            .argument("score_stride", candidates)
            .argument("arrivals", self.counters(tokens));
        self.push(launch);
    }

    fn attend(&mut self, layer: &Layer) {
        let Attention { heads, kv_heads, head_size, .. } = *layer.attention;
        let [lone, runs, tiles] = self.division.bounds(self.rows(), self.sequences());
        let partials = self.layout.scratch("partials", 4 * runs * heads * (head_size + 2));
        let (row_bytes, stage_keys) = (2 * head_size, self.division.stage_keys);
        let stage_bytes = 2 * stage_keys * row_bytes;
        if self.program.purpose == Purpose::Mixed {
            let launch = (layer.launch("attend", [tiles, kv_heads], 2 * TILE_ROWS).label("attend prompts"))
                .constants([("WIDE", 1), ("DECODE", 0), ("WARP_KEYS", stage_keys), ("STAGES", 2)])
                .shared(TILE_ROWS * row_bytes + 2 * stage_bytes)
                .argument("partials", partials);
            self.push(launch);
        }
        // Two blocks share a multiprocessor where its memory allows.
        let stages = ((self.card.shared_bytes / 2 - 1024).saturating_sub(16 * row_bytes) / stage_bytes).clamp(2, 4);
        let launch = (layer.launch("attend", [runs, kv_heads], 2 * stage_keys))
            .constants([
                ("WIDE", 0),
                ("DECODE", (self.program.purpose == Purpose::Decode).into()),
                ("WARP_KEYS", 16),
                ("STAGES", stages),
            ])
            .shared(16 * row_bytes + stages * stage_bytes)
            .traffic(Traffic { per_key: 4 * kv_heads * head_size, ..Traffic::default() })
            .argument("partials", partials);
        self.push(launch);
        let cut = lone.min(self.division.runs / 2).max(1);
        let pairs = (16 * cut.next_power_of_two()).min(256);
        let launch = (layer.launch("combine", [cut, (heads * head_size / 2).div_ceil(pairs)], 256))
            .constants([("PAIRS", pairs)])
            .argument("partials", partials);
        self.push(launch);
    }
}
