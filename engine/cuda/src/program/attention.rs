//! Attention: projections, the cache, the indexer's choice, tiles of prompts, lone tokens, and the output.

use pronghorn_model::{Attention, Indexer, PAGE_TOKENS};

use super::product::{Ahead, Product, Projected};
use super::residual::PROJECTIONS;
use super::{Purpose, Writer};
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
        let page_bytes = 2 * (2 * PAGE_TOKENS * kv_heads * head_size + index_keys);
        let cache = self.layout.cache(index, self.limits.pages * page_bytes);
        let ahead = Some(Ahead { what: "PAGES", start: cache, size: page_bytes });
        let layer = Layer {
            attention,
            projected: self.project("attention in", Product { ahead, ..Product::of(&matrices, input) }, PROJECTIONS),
            cache,
            queries: self.per_row("queries", 2 * heads * head_size),
            index_queries: self.per_row("index queries", indexer.map_or(0, |indexer| 2 * indexer.query.rows())),
            chosen: self.per_row("chosen", indexer.map_or(0, |indexer| 4 * (indexer.budget + 1))),
            attended: self.input("attended", heads * head_size),
        };
        if !self.attend_prepares(attention) {
            self.prepare(index, &layer);
        }
        if let Some(indexer) = indexer.filter(|indexer| self.limits.context / indexer.block_tokens > indexer.budget) {
            self.choose(indexer, &layer);
        }
        self.attend(&layer);
        self.leave("attention out", &attention.output, layer.attended);
    }

    /// Whether kernels/fresh_heads.cuh serves.
    fn attend_prepares(&self, attention: &Attention) -> bool {
        self.program.purpose == Purpose::Decode
            && attention.indexer.is_none()
            && matches!(attention.head_size, 64 | 128)
            && 2 * self.model.rotation.frequencies.len() == attention.head_size
            && attention.heads + 2 * attention.kv_heads <= 16 * attention.kv_heads
    }

    fn optional_vector(&mut self, values: Option<&Vec<f32>>) -> Argument {
        values.map_or(Argument::NULL, |values| self.layout.vector(values))
    }

    /// Adds what a kernel needs to normalise and rotate queries and keys.
    fn with_rotation(&mut self, launch: Launch, layer: &Layer) -> Launch {
        let (norms, rotation) = (layer.attention.norms.as_ref(), &self.model.rotation);
        launch
            .constants([("KEY_COLUMN", layer.projected.columns[1]), ("VALUE_COLUMN", layer.projected.columns[2])])
            .constants([("PAIRS", rotation.frequencies.len()), ("NEIGHBOURS", rotation.neighbours.into())])
            .argument("frequencies", self.layout.vector(&rotation.frequencies))
            .argument("query_norm", self.optional_vector(norms.map(|norms| &norms[0])))
            .argument("key_norm", self.optional_vector(norms.map(|norms| &norms[1])))
            .argument("epsilon", self.model.epsilon)
    }

    fn prepare(&mut self, index: usize, layer: &Layer) {
        let (attention, indexer) = (layer.attention, layer.attention.indexer.as_ref());
        let heads = attention.heads + 2 * attention.kv_heads + indexer.map_or(0, |indexer| indexer.heads + 1);
        let column = |index: usize| layer.projected.columns.get(index).copied().unwrap_or(0);
        let state = indexer.map(|indexer| self.layout.state(("index", index), 4 * indexer.head_size));
        let launch = (self.with_rotation(layer.launch("prepare", [self.rows(), heads.div_ceil(4)], 128), layer))
            .constants([("INDEX_QUERY_COLUMN", column(3)), ("INDEX_KEY_COLUMN", column(4))])
            .define("INDEXED", if indexer.is_some() { "1" } else { "0" })
            .argument("index_query_norm", self.optional_vector(indexer.map(|indexer| &indexer.query_norm)))
            .argument("index_key_norm", self.optional_vector(indexer.map(|indexer| &indexer.key_norm)))
            .argument("state", state.unwrap_or(Argument::NULL));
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
            let launch = (layer.launch("attend", [tiles * kv_heads, 1], 128).label("attend prompts"))
                .constants([("WIDE", 1), ("DECODE", 0), ("WARP_KEYS", stage_keys), ("STAGES", 2)])
                .constants([("TILES", self.division.tile_rows / 64)])
                .define("PREPARES", "0")
                .shared(self.division.tile_rows * row_bytes + 2 * stage_bytes)
                .argument("partials", partials);
            self.push(launch);
        }
        // Two blocks share a multiprocessor where its memory allows.
        let stages = ((self.card.shared_bytes / 2 - 1024).saturating_sub(16 * row_bytes) / stage_bytes).clamp(2, 4);
        let launch = (layer.launch("attend", [runs * kv_heads, 1], 2 * stage_keys))
            .constants([
                ("WIDE", 0),
                ("DECODE", (self.program.purpose == Purpose::Decode).into()),
                ("WARP_KEYS", 16),
                ("STAGES", stages),
                ("TILES", 1),
            ])
            .shared(16 * row_bytes + stages * stage_bytes)
            .traffic(Traffic { per_key: 4 * kv_heads * head_size, ..Traffic::default() })
            .argument("partials", partials);
        let launch = match self.attend_prepares(layer.attention) {
            true => self.with_rotation(launch, layer).define("PREPARES", "1"),
            false => launch.define("PREPARES", "0"),
        };
        self.push(launch);
        let cut = lone.min(self.division.runs / 2).max(1);
        let pairs = (16 * cut.next_power_of_two()).min(256);
        let launch = (layer.launch("combine", [cut, (heads * head_size / 2).div_ceil(pairs)], 256))
            .constants([("PAIRS", pairs)])
            .argument("partials", partials);
        self.push(launch);
    }
}
