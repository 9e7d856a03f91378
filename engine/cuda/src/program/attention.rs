//! Attention: projections, rotation and the cache, the indexer's selection, the prompt and decode kernels, the output.

use pronghorn_model::{Attention, CacheTypes, Indexer, MAX_DRAFT_DEPTH, PAGE_TOKENS};

use super::ProgramKind;
use super::builder::{Builder, Role};
use super::matmul::{Activations, Matmul, Prefetch, Projected};
use crate::descriptor::{AttentionShape, DECODE_TILE_ROWS};
use crate::launch::{Argument, Launch, RESERVED_SHARED_BYTES, Traffic};
use crate::layout::SlotSection;
use crate::scratch::{self, Half};

const PROMPT_STAGES: usize = 2;
const MAX_DECODE_STAGES: usize = 4;
/// What the driver keeps, and the angles of kernels/fused_rope.cuh.
const OTHER_DECODE_SHARED_BYTES: usize = RESERVED_SHARED_BYTES + 1024;
/// The rows of an `mma` come in eights.
const ROW_OCTET: usize = 8;
const MAX_SCORING_BLOCKS: usize = 32;
const MIN_TOKENS_TO_SHARE_ANGLES: usize = 512;
const ROPE_WARPS_FOR_TOKEN: usize = 8;
const FIXED_MERGE_PAIRS: usize = 64;
/// The least that a kernel copies to shared memory.
const VECTOR_BYTES: usize = 16;

/// Of one head of one token, as in kernels/cache.cuh.
fn scale_bytes(types: CacheTypes, head_size: usize) -> usize {
    let scales = types.keys.scales(head_size) + types.values.scales(head_size);
    (size_of::<Half>() * scales).next_multiple_of(VECTOR_BYTES)
}

/// Of one head of one token: its key, its value and their scales.
fn cached_bytes(types: CacheTypes, head_size: usize) -> usize {
    head_size * (types.keys.bits() + types.values.bits()) / 8 + scale_bytes(types, head_size)
}

/// Of one page's index keys, with their scales.
fn index_bytes(types: CacheTypes, indexer: &Indexer) -> usize {
    types.index_keys().bytes(PAGE_TOKENS / indexer.block_tokens * indexer.head_size).next_multiple_of(VECTOR_BYTES)
}

/// What the kernels of one layer share.
struct Layer<'a> {
    attention: &'a Attention,
    cache_types: CacheTypes,
    projected: Projected,
    cache: Argument,
    cache_bytes: usize,
    queries: Argument,
    index_queries: Argument,
    selected: Argument,
    attended: Activations,
}

impl Layer<'_> {
    fn launch(&self, kernel: &'static str, blocks: [usize; 2], threads: usize) -> Launch {
        let Attention { heads, kv_heads, head_size, gated, ref indexer, .. } = *self.attention;
        let sizes = |indexer: &Indexer| (indexer.heads, indexer.head_size, indexer.block_tokens, indexer.budget);
        let (index_heads, index_size, block_tokens, budget) = indexer.as_ref().map_or((0, 0, 1, 0), sizes);
        let [_, value_rotation] = self.cache_types.rotations(head_size);
        Launch::new(kernel, blocks, threads)
            .constants([("HEADS", heads), ("KV_HEADS", kv_heads), ("HEAD_SIZE", head_size), ("GATED", gated.into())])
            .constants([("INDEX_HEADS", index_heads), ("INDEX_SIZE", index_size), ("BLOCK_TOKENS", block_tokens)])
            .constants([("BUDGET", budget), ("STRIDE", self.projected.stride)])
            .constants([("KEY_BITS", self.cache_types.keys.bits()), ("VALUE_BITS", self.cache_types.values.bits())])
            .constants([("VALUE_ROTATION", value_rotation)])
            .constants([("SCALE_BYTES", scale_bytes(self.cache_types, head_size))])
            .constants([("INDEX_BITS", self.cache_types.index_keys().bits())])
            .switch("HALF_PROJECTIONS", self.projected.are_halves)
            .argument("projections", self.projected.values)
            .argument("cache", self.cache)
            .argument("queries", self.queries)
            .argument("index_queries", self.index_queries)
            .argument("selected", self.selected)
            .argument("attended", self.attended.address)
    }
}

impl Builder<'_> {
    pub fn add_attention(&mut self, index: usize, attention: &Attention, input: Activations) {
        let layer = self.project_attention(index, attention, input);
        if self.kind == ProgramKind::Decode {
            // What attention reads before it waits, no kernel of a decode step writes.
            self.release_at_once();
        }
        if !self.fuses_rope(attention) {
            self.rope_cache(index, &layer);
        }
        let selects = |indexer: &&Indexer| self.limits.context / indexer.block_tokens > indexer.budget;
        if let Some(indexer) = attention.indexer.as_ref().filter(selects) {
            self.select_blocks(indexer, &layer);
        }
        self.attend(&layer);
        self.end_mixer("attention out", &attention.output, layer.attended);
    }

    /// Only what later tokens need of the layer.
    pub fn add_cache_rows(&mut self, index: usize, attention: &Attention, input: Activations) {
        let layer = self.project_attention(index, attention, input);
        self.rope_cache(index, &layer);
    }

    /// The layer's KV cache, for a matmul to prefetch those pages of it that the step lists.
    pub fn page_prefetch(&mut self, index: usize, attention: &Attention) -> Prefetch {
        let index_bytes = attention.indexer.as_ref().map_or(0, |indexer| index_bytes(self.cache_types, indexer));
        let size = PAGE_TOKENS * attention.kv_heads * cached_bytes(self.cache_types, attention.head_size) + index_bytes;
        Prefetch { what: "PAGES", start: self.layout.cache(index, self.limits.pages * size), size }
    }

    fn project_attention<'a>(&mut self, index: usize, attention: &'a Attention, input: Activations) -> Layer<'a> {
        let Attention { heads, head_size, .. } = *attention;
        let indexer = attention.indexer.as_ref();
        let mut matrices = vec![&attention.query, &attention.key, &attention.value];
        matrices.extend(indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]));
        let pages = self.page_prefetch(index, attention);
        let projections = Matmul { prefetch: Some(pages), ..Matmul::of(&matrices, input) };
        Layer {
            attention,
            cache_types: self.cache_types,
            projected: self.project_for_mixer("attention in", projections),
            cache: pages.start,
            cache_bytes: self.limits.pages * pages.size,
            queries: self.per_row(scratch::HIDDEN, heads * head_size),
            index_queries: self.per_row(scratch::INDEX_QUERIES, indexer.map_or(0, |indexer| indexer.query.rows())),
            selected: self.per_row(scratch::SELECTED, indexer.map_or(0, |indexer| indexer.budget + 1)),
            attended: self.activations(scratch::NORMED, heads * head_size),
        }
    }

    /// Whether kernels/fused_rope.cuh serves.
    fn fuses_rope(&self, attention: &Attention) -> bool {
        self.kind == ProgramKind::Decode
            && !self.takes_images
            && self.role().is_none()
            && !self.cache_types.is_quantised()
            && attention.indexer.is_none()
            && matches!(attention.head_size, 64 | 128)
            && 2 * self.model.rotation.frequencies.len() == attention.head_size
            && attention.heads + 2 * attention.kv_heads <= 16 * attention.kv_heads
    }

    fn optional_vector(&mut self, values: Option<&Vec<f32>>) -> Argument {
        values.map_or(Argument::NULL, |values| self.layout.vector(values))
    }

    /// Adds what a kernel needs to normalise and rotate queries and keys.
    fn with_rope(&mut self, launch: Launch, layer: &Layer) -> Launch {
        let (norms, rotation) = (layer.attention.norms.as_ref(), &self.model.rotation);
        launch
            .constants([("KEY_COLUMN", layer.projected.columns[1]), ("VALUE_COLUMN", layer.projected.columns[2])])
            .constants([("PAIRS", rotation.frequencies.len()), ("NEIGHBOURS", rotation.neighbours.into())])
            .argument("frequencies", self.layout.vector(&rotation.frequencies))
            .argument("query_norm", self.optional_vector(norms.map(|norms| &norms[0])))
            .argument("key_norm", self.optional_vector(norms.map(|norms| &norms[1])))
            .argument("epsilon", self.model.epsilon)
    }

    fn rope_cache(&mut self, index: usize, layer: &Layer) {
        const WARPS: usize = 4;
        let (attention, indexer) = (layer.attention, layer.attention.indexer.as_ref());
        let heads = attention.heads + 2 * attention.kv_heads + indexer.map_or(0, |indexer| indexer.heads + 1);
        let column = |index: usize| layer.projected.columns.get(index).copied().unwrap_or(0);
        // The draft block also writes the positions of its draft.
        let ahead = self.max_provisional() + if index == self.model.layers.len() { MAX_DRAFT_DEPTH } else { 0 };
        let ring = indexer.map_or(0, |indexer| indexer.block_tokens + ahead);
        let state = indexer.map_or(Argument::NULL, |indexer| {
            self.layout.state(SlotSection::IndexKeys(index), size_of::<f32>() * ring * indexer.head_size)
        });
        // With many tokens, a warp takes several heads, which share their angles. The compiler may round the two forms
        // differently, so all programs of one role take the same.
        let shares_angles = self.role().map_or(self.rows >= MIN_TOKENS_TO_SHARE_ANGLES, |role| role == Role::Prompt);
        let warp_heads = if shares_angles { heads.div_ceil(ROPE_WARPS_FOR_TOKEN) } else { 1 };
        let launch = self
            .with_rope(layer.launch("rope_cache", [self.rows, heads.div_ceil(WARPS * warp_heads)], 32 * WARPS), layer)
            .constants([("WARP_HEADS", warp_heads)])
            .constants([("INDEX_QUERY_COLUMN", column(3)), ("INDEX_KEY_COLUMN", column(4)), ("INDEX_RING", ring)])
            .switch("INDEXED", indexer.is_some())
            .switch("IMAGES", self.takes_images)
            .argument("index_query_norm", self.optional_vector(indexer.map(|indexer| &indexer.query_norm)))
            .argument("index_key_norm", self.optional_vector(indexer.map(|indexer| &indexer.key_norm)))
            .argument("state", state);
        self.push(launch);
    }

    fn select_blocks(&mut self, indexer: &Indexer, layer: &Layer) {
        const THREADS: usize = 512;
        let blocks = 2 * self.card.multiprocessors;
        // Scores are read four at a time.
        let candidates = (self.limits.context / indexer.block_tokens).next_multiple_of(4);
        let tokens = self.rows.min(blocks);
        // One pass of a block scores a candidate for every two threads.
        let scorers = (blocks / tokens).min(candidates.div_ceil(THREADS / 2)).min(MAX_SCORING_BLOCKS);
        let launch = layer
            .launch("select_blocks", [scorers, tokens], THREADS)
            .argument("scores", self.layout.scratch(scratch::INDEX_SCORES, tokens * candidates))
            .argument("score_stride", candidates)
            .argument("arrivals", self.counters(tokens));
        self.push(launch);
    }

    fn prompts_by_mma(&self, layer: &Layer, blocks: usize) -> Launch {
        const WARPS: usize = 4;
        let AttentionShape { prompt_tile_rows: rows, stage_keys, .. } = self.attention;
        let head_size = layer.attention.head_size;
        let stage_bytes = stage_keys * cached_bytes(self.cache_types, head_size);
        layer
            .launch("attention", [blocks, 1], 32 * WARPS)
            .constants([("ROWS", rows), ("TILES", rows / WARPS / 16), ("STAGES", PROMPT_STAGES)])
            .constants([("STAGE_KEYS", stage_keys), ("WARP_KEYS", stage_keys)])
            .constants([("FOLLOWS_PROMPTS", 0)])
            .switch("FUSED_ROPE", false)
            .shared(rows * size_of::<Half>() * head_size + PROMPT_STAGES * stage_bytes)
    }

    fn prompts_by_wgmma(&self, layer: &Layer, blocks: usize) -> Launch {
        const THREADS: usize = 384;
        const MAX_SLOTS: usize = 6;
        /// Of wgmma's panels.
        const ALIGNMENT: usize = 1024;
        let rows = self.attention.prompt_tile_rows;
        let row_bytes = size_of::<Half>() * layer.attention.head_size;
        // As many as the registers hold the scores of, beside a head's sums.
        let keys = if layer.attention.head_size > 128 { 64 } else { 128 };
        let before_slots = ALIGNMENT + rows * row_bytes;
        let room = self.card.shared_bytes - RESERVED_SHARED_BYTES - before_slots;
        let slots = (room / (keys * row_bytes)).min(MAX_SLOTS);
        layer
            .launch("prompt_attention", [blocks.min(self.persistent_blocks()), 1], THREADS)
            .constants([("ROWS", rows), ("TILES", 1), ("SLOTS", slots), ("STAGE_KEYS", keys), ("WARP_KEYS", keys)])
            .shared(before_slots + slots * keys * row_bytes)
    }

    fn attend(&mut self, layer: &Layer) {
        let Attention { heads, kv_heads, head_size, .. } = *layer.attention;
        let is_fixed = self.role().is_some();
        let has_prompts = self.kind == ProgramKind::Mixed;
        let bounds = self.attention.bounds(self.rows, self.pieces(), self.piece_tokens(), has_prompts);
        let partials = self.layout.scratch(scratch::PARTIALS, bounds.partials * heads * (head_size + 2));
        let row_bytes = size_of::<Half>() * head_size;
        let stage_keys = self.attention.stage_keys;
        let key_bytes = cached_bytes(self.cache_types, head_size);
        let stage_bytes = stage_keys * key_bytes;
        if has_prompts {
            let blocks = bounds.prompt_splits * kv_heads;
            let launch = match self.attention.wgmma_prompts {
                true => self.prompts_by_wgmma(layer, blocks),
                false => self.prompts_by_mma(layer, blocks),
            };
            let launch = launch
                .label("prompt attention")
                .switch("PROMPT", true)
                .constants([("ONE_TOKEN", 0), ("FIXED_SPLITS", 0)])
                .argument("partials", partials);
            self.push(launch);
        }

        let has_one_token = is_fixed || self.piece_tokens() == 1;
        let rows = if has_one_token { self.attention.group.next_multiple_of(ROW_OCTET) } else { DECODE_TILE_ROWS };
        // Two blocks share a multiprocessor where its memory allows.
        let query_bytes = rows * row_bytes;
        let room = (self.card.shared_bytes / 2).saturating_sub(OTHER_DECODE_SHARED_BYTES + query_bytes);
        let stages = (room / stage_bytes).clamp(2, MAX_DECODE_STAGES);
        // At the end the same memory holds the partial results of each warp, which has 16 of a stage's keys.
        let merged_bytes = rows * (stage_keys / 16) * (head_size + 2) * size_of::<f32>();
        let fuses_rope = self.fuses_rope(layer.attention);
        let launch = layer
            .launch("attention", [self.attention.decode_blocks(&bounds) * kv_heads, 1], 2 * stage_keys)
            .label("decode attention")
            .switch("PROMPT", false)
            .constants([("ONE_TOKEN", has_one_token.into()), ("TILES", 1)])
            .constants([("WARP_KEYS", 16), ("STAGES", stages), ("FIXED_SPLITS", is_fixed.into())])
            .constants([("ROWS", rows), ("STAGE_KEYS", stage_keys), ("FOLLOWS_PROMPTS", has_prompts.into())])
            .switch("HAS_EIGHT_ROWS", rows == ROW_OCTET)
            .switch("FUSED_ROPE", fuses_rope)
            .shared(merged_bytes.max(query_bytes + stages * stage_bytes))
            .traffic(Traffic { per_key: kv_heads * key_bytes, ..Traffic::default() })
            .argument("partials", partials);
        let mut launch = if fuses_rope { self.with_rope(launch, layer) } else { launch };
        // A long sequence's keys would otherwise flush the L2 cache. Several sequences may read the same pages.
        launch.read_once = (self.rows == 1).then_some((layer.cache, layer.cache_bytes));
        self.push(launch);

        let most_tokens = if has_prompts { 2 * self.attention.wave } else { self.attention.wave / 2 };
        let tokens_at_once = self.rows.min(most_tokens).max(1);
        // This sets the order in which the splits are joined.
        let pairs = if is_fixed { FIXED_MERGE_PAIRS } else { (16 * tokens_at_once.next_power_of_two()).min(256) };
        let launch = layer
            .launch("merge_splits", [tokens_at_once, (heads * head_size / 2).div_ceil(pairs)], 256)
            .constants([("PAIRS", pairs)])
            .argument("partials", partials);
        self.push(launch);
    }
}
