//! How attention's work is divided among thread blocks (split-KV, as in flash decoding).
//!
//! A few rows of queries over a long context would occupy a few multiprocessors, so their keys are split among blocks,
//! and kernels/merge_splits.cu joins the partial results. `prompt_splits.rs` chooses the splits of prompts.

use pronghorn_model::{CacheTypes, Model, PAGE_TOKENS, Piece};

use super::structs::{KeySplit, SplitToken};
use crate::Card;

/// The most splits of one token's keys.
pub(super) const MAX_SPLITS: usize = 132;
/// The (token, head) rows in a tile of the decode kernel.
pub const DECODE_TILE_ROWS: usize = 16;
/// The stages of an f16 cache that a block of the decode kernel loads before it waits for the previous kernel.
const EARLY_STAGES: usize = 2;
const MAX_WGMMA_PROMPT_WAVES: usize = 3;
/// Every decode tile reads the keys again. Drafts that would read more keys than this again take the prompt kernel.
const MAX_REREAD_KEYS: usize = 16_384;
/// While a step has at most a quarter of a wave of tiles, a long sequence gets splits enough within one wave.
const CROWDED_FROM_WAVE_SHARE: usize = 4;

/// Where splits are fixed, a decode token has one for each so many of its keys.
const FIXED_SPLIT_KEYS: usize = 256;
/// Every token of a step has room for this many partial results.
const MAX_FIXED_SPLITS: usize = 64;
/// There the decode kernel has at most this many waves of blocks, which take the splits in turn.
const FIXED_WAVES: usize = 2;

/// On a deterministic backend, how a token's keys are split depends on nothing but its position and its role. A decode
/// token has a tile to itself, and a prompt's keys are not split.
#[derive(Clone, Copy)]
pub struct FixedSplits {
    most: usize,
    /// The most tokens in a step that verifies drafts. A larger one runs as prompts do.
    verified_tokens: usize,
}

/// The sizes of attention's work for a model and a card. All of a model's attention layers have the same heads.
#[derive(Clone, Copy, Default)]
pub struct AttentionShape {
    /// Query heads for each KV head.
    pub group: usize,
    /// Whether the prompt kernel is kernels/prompt_attention.cu.
    pub wgmma_prompts: bool,
    /// Whether a kernel may start before the one before it has ended.
    starts_early: bool,
    /// The (token, head) rows in a tile of the prompt kernel.
    pub prompt_tile_rows: usize,
    /// The keys that a block takes in at a time.
    pub stage_keys: usize,
    /// The key splits that the card runs at once.
    pub wave: usize,
    /// The same for the prompt kernel.
    pub(super) prompt_wave: usize,
    /// The shortest context at which some layer is sparse.
    pub sparse_from: usize,
    /// The most keys that any layer reads for a token.
    max_keys: usize,
    pub fixed: Option<FixedSplits>,
}

/// Bounds on the lists of a step, for sizing grids and buffers.
pub struct SplitBounds {
    pub decode_splits: usize,
    pub prompt_splits: usize,
    pub partials: usize,
}

/// Tokens of one piece that share their tiles, and so their number of splits.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Queries {
    pub token: usize,
    pub count: usize,
    pub position: usize,
    pub tiles: usize,
    /// The keys of the last token, in stages.
    stages: usize,
}

/// The lists of one step.
#[derive(Default)]
pub struct KeySplits {
    pub decode: Vec<KeySplit>,
    pub prompt: Vec<KeySplit>,
    pub split_tokens: Vec<SplitToken>,
    /// That the decode kernel reads, in all.
    pub decode_keys: usize,
    partials: usize,
}

impl AttentionShape {
    pub fn new(model: &Model, card: &Card, cache_types: CacheTypes) -> Self {
        let first = model.attention_layers().next();
        let (heads, kv_heads, size) = first.map_or((1, 1, 0), |layer| (layer.heads, layer.kv_heads, layer.head_size));
        let dense_until = || {
            let indexers = model.attention_layers().map(|layer| layer.indexer.as_ref());
            indexers.map(|indexer| indexer.map_or(usize::MAX, |indexer| (indexer.budget + 1) * indexer.block_tokens))
        };
        let wgmma_prompts = card.hopper && !cache_types.is_quantised() && matches!(size, 64 | 128 | 256);
        let wave = |resident: usize| (resident * card.multiprocessors / kv_heads).max(1);
        Self {
            group: heads / kv_heads,
            wgmma_prompts,
            starts_early: card.hopper,
            prompt_tile_rows: if size > 128 && !wgmma_prompts { 64 } else { 128 },
            stage_keys: if size > 128 { 32 } else { 64 },
            wave: wave(2),
            prompt_wave: wave(if wgmma_prompts { 1 } else { 2 }),
            sparse_from: dense_until().min().unwrap_or(usize::MAX),
            max_keys: dense_until().max().unwrap_or(0),
            fixed: None,
        }
    }

    pub fn fix_splits(&mut self, context: usize, verified_tokens: usize) {
        self.fixed = Some(FixedSplits { most: self.fixed_splits(context), verified_tokens });
    }

    fn fixed_splits(&self, keys: usize) -> usize {
        keys.min(self.max_keys).div_ceil(FIXED_SPLIT_KEYS).clamp(1, MAX_FIXED_SPLITS)
    }

    /// The decode kernel's blocks for each KV head.
    pub fn decode_blocks(&self, bounds: &SplitBounds) -> usize {
        self.fixed.map_or(bounds.decode_splits, |_| bounds.decode_splits.min(FIXED_WAVES * self.wave))
    }

    /// For steps of at most these tokens and pieces, in which a decode piece has at most `piece_tokens`.
    pub fn bounds(&self, tokens: usize, pieces: usize, piece_tokens: usize, has_prompts: bool) -> SplitBounds {
        let split_prompt_tiles = self.most_prompt_waves() * self.prompt_wave;
        // Each piece may end in a partial tile, and one may be cut in two.
        let prompt_splits = tokens * self.group / self.prompt_tile_rows + pieces + 1 + split_prompt_tiles;
        if let Some(FixedSplits { most, .. }) = self.fixed {
            let splits = most * tokens.min(pieces * piece_tokens);
            let partials = if has_prompts { 0 } else { splits };
            return SplitBounds { decode_splits: splits.max(tokens), prompt_splits, partials };
        }
        let dense_tiles = tokens.min(pieces * (piece_tokens * self.group).div_ceil(DECODE_TILE_ROWS));
        let decode_tiles = if self.sparse_from == usize::MAX { dense_tiles } else { tokens };
        let spare = if self.is_crowd(decode_tiles) { decode_tiles + self.wave } else { self.wave.max(decode_tiles) };
        // The tiles that are split make at most two waves in decoding.
        let decode_partials = 2 * self.wave * DECODE_TILE_ROWS.div_ceil(self.group).min(piece_tokens);
        let tile_tokens = self.prompt_tile_rows.div_ceil(self.group);
        let prompt_partials = if has_prompts { split_prompt_tiles * tile_tokens } else { 0 };
        SplitBounds {
            decode_splits: spare.min(decode_tiles * MAX_SPLITS),
            prompt_splits,
            partials: (decode_partials + prompt_partials).min(tokens * MAX_SPLITS),
        }
    }

    /// That split prompt tiles may make. The kernel with one block to a multiprocessor loses most by a ragged last wave.
    pub(super) fn most_prompt_waves(&self) -> usize {
        if self.wgmma_prompts { MAX_WGMMA_PROMPT_WAVES } else { 1 }
    }

    /// The indices of a decode piece's pages, in the order in which they are worth prefetching. Where attention
    /// starts early, it loads each split's first stages itself, so the pages that follow those come first.
    pub fn prefetch_order(&self, pages: usize, lists: &KeySplits) -> impl Iterator<Item = usize> {
        let splits = lists.decode.first().filter(|_| self.starts_early).map(|first| first.splits);
        let split_pages = splits.map_or(1, |splits| pages.div_ceil(splits as usize));
        let loaded_pages = (EARLY_STAGES * self.stage_keys).div_ceil(PAGE_TOKENS);
        (loaded_pages..loaded_pages + split_pages)
            .flat_map(move |page| (page % split_pages..pages).step_by(split_pages))
    }

    fn is_crowd(&self, tiles: usize) -> bool {
        tiles * CROWDED_FROM_WAVE_SHARE > self.wave
    }

    pub(super) fn queries(&self, token: usize, count: usize, position: usize, tile_rows: usize) -> Queries {
        let tiles = (count * self.group).div_ceil(tile_rows);
        Queries { token, count, position, tiles, stages: self.max_keys.min(position + count).div_ceil(self.stage_keys) }
    }

    /// The most stages in a decode split.
    fn decode_split_stages(&self, all: &[Queries]) -> usize {
        // The shortest with which all fit one wave, as one block too many would have the card to itself at the end.
        let splits = |stages: usize| -> usize {
            all.iter().map(|queries| queries.tiles * queries.stages.div_ceil(stages).min(MAX_SPLITS)).sum()
        };
        let mut low = 1;
        let mut high = all.iter().map(|queries| queries.stages).max().unwrap_or(1);
        while low < high {
            let middle = low.midpoint(high);
            if splits(middle) <= self.wave {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        if !self.is_crowd(all.iter().map(|queries| queries.tiles).sum()) {
            return low;
        }
        // A crowd uses the wave up, and would leave a long sequence to a single block. So no split is much longer than
        // both the typical sequence and an even share of the work.
        let mut lengths: Vec<usize> = all.iter().map(|queries| queries.stages).collect();
        let median = *lengths.select_nth_unstable(all.len() / 2).1;
        low.min(total_stages(all).div_ceil(self.wave).max(median + median / 4 + 1))
    }
}

impl FixedSplits {
    fn is_decode_step(&self, pieces: &[Piece]) -> bool {
        let tokens: usize = pieces.iter().map(Piece::token_count).sum();
        tokens == pieces.len() || tokens <= self.verified_tokens && pieces.iter().all(Piece::is_decode)
    }
}

fn total_stages(all: &[Queries]) -> usize {
    all.iter().map(|queries| queries.tiles * queries.stages).sum()
}

impl KeySplits {
    pub fn new(shape: &AttentionShape, pieces: &[Piece]) -> Self {
        let mut decode = Vec::new();
        let mut prompt = Vec::new();
        let mut first = 0;
        for piece in pieces {
            let count = piece.token_count();
            let dense = count.min(shape.sparse_from.saturating_sub(piece.position + 1));
            let has_own_tiles = shape.fixed.is_some() && piece.is_decode();
            let dense = if has_own_tiles { 0 } else { dense };
            if dense > 0 {
                let as_decode = shape.queries(first, dense, piece.position, DECODE_TILE_ROWS);
                let rereads_little = as_decode.tiles.saturating_sub(2) * piece.position <= MAX_REREAD_KEYS;
                if piece.is_decode() && rereads_little {
                    decode.push(as_decode);
                } else {
                    prompt.push(shape.queries(first, dense, piece.position, shape.prompt_tile_rows));
                }
            }
            // Each sparse token has a list of keys of its own.
            let sparse = |offset| shape.queries(first + offset, 1, piece.position + offset, DECODE_TILE_ROWS);
            decode.extend((dense..count).map(sparse));
            first += count;
        }

        let decode_keys = decode.iter().map(|queries| shape.max_keys.min(queries.position + queries.count)).sum();
        let mut lists = Self { decode_keys, ..Self::default() };
        let split_stages = shape.decode_split_stages(&decode);
        let is_decode_step = shape.fixed.is_some_and(|fixed| fixed.is_decode_step(pieces));
        let decode_splits = |queries: &Queries| match shape.fixed {
            None => queries.stages.div_ceil(split_stages).min(MAX_SPLITS),
            Some(_) if is_decode_step => shape.fixed_splits(queries.position + 1),
            Some(_) => 1,
        };
        // The longest splits start first, so that the last wave is of short ones.
        let mut decode: Vec<_> = decode.iter().map(|queries| (*queries, decode_splits(queries))).collect();
        decode.sort_by_key(|&(queries, splits)| std::cmp::Reverse(queries.stages.div_ceil(splits)));
        lists.decode = lists.split(shape, &decode, DECODE_TILE_ROWS);
        // All sequences are split at the same positions. Those that share a prefix then read its pages at the same
        // time, and the L2 cache serves all but the first.
        if shape.fixed.is_none() {
            lists.decode.iter_mut().for_each(|split| split.least_keys = (split_stages * shape.stage_keys) as i32);
        }

        let mut prompt = shape.divide_prompts(&prompt, decode_keys);
        prompt.sort_by_key(|(queries, _)| queries.token);
        lists.prompt = lists.split(shape, &prompt, shape.prompt_tile_rows);
        lists.prompt.sort_by_cached_key(|split| {
            let (queries, _) = prompt[prompt.partition_point(|(queries, _)| queries.token < split.token as usize)];
            std::cmp::Reverse((queries.position + split.first_row as usize / shape.group) / split.splits as usize)
        });
        lists
    }

    /// `all` has each run of tokens with its number of splits.
    fn split(&mut self, shape: &AttentionShape, all: &[(Queries, usize)], tile_rows: usize) -> Vec<KeySplit> {
        let mut list = Vec::new();
        for &(queries, splits) in all {
            let splits = splits as i32;
            let (token, count, first_partial) = (queries.token as i32, queries.count as i32, self.partials as i32);
            if splits > 1 {
                self.partials += queries.count * splits as usize;
                let split_token = |offset| SplitToken {
                    token: token + offset,
                    first_partial: first_partial + offset * splits,
                    splits,
                };
                self.split_tokens.extend((0..count).map(split_token));
            }
            // The tiles with the most keys go first.
            for first_row in (0..(queries.count * shape.group) as i32).step_by(tile_rows).rev() {
                list.extend((0..splits).map(|split| KeySplit {
                    token,
                    count,
                    first_row,
                    split,
                    splits,
                    least_keys: 0,
                    first_partial,
                }));
            }
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;
    use pronghorn_model::Input;

    use super::*;

    /// Qwen3-30B's attention on an H100, with the portable kernels.
    const SHAPE: AttentionShape = AttentionShape {
        group: 8,
        wgmma_prompts: false,
        starts_early: false,
        prompt_tile_rows: 128,
        stage_keys: 64,
        wave: 66,
        prompt_wave: 66,
        sparse_from: usize::MAX,
        max_keys: usize::MAX,
        fixed: None,
    };
    const TOKENS: [u32; 1024] = [0; 1024];

    fn piece(position: usize, count: usize) -> Piece<'static> {
        Piece::new(Input::Tokens(&TOKENS[..count]), position, 0, &[])
    }

    #[test]
    fn a_short_piece_at_depth_fills_the_card() {
        assert_eq!(KeySplits::new(&SHAPE, &[piece(32_000, 16)]).prompt.len(), 62);
        assert_eq!(KeySplits::new(&SHAPE, &[piece(32_000, 4).with_provisional(3)]).decode.len(), 2 * 32);
        assert_eq!(KeySplits::new(&SHAPE, &[piece(32_000, 16).with_provisional(15)]).prompt.len(), 62);
        assert!(KeySplits::new(&SHAPE, &[piece(0, 512)]).split_tokens.is_empty());
    }

    #[test]
    fn a_prompt_is_split_if_its_last_wave_would_be_mostly_idle() {
        let shape = AttentionShape { wgmma_prompts: true, prompt_wave: 24, ..SHAPE };
        assert_eq!(KeySplits::new(&shape, &[piece(12_000, 512)]).prompt.len(), 24 + 3 * 8);
        assert_eq!(KeySplits::new(&shape, &[piece(12_000, 384)]).prompt.len(), 24);
    }

    #[test]
    fn a_turn_splits_only_its_last_wave_and_leaves_room_for_the_streams() {
        let shape = AttentionShape { wgmma_prompts: true, prompt_wave: 33, ..SHAPE };
        let splits_of = |pieces: &[Piece]| -> Vec<_> {
            KeySplits::new(&shape, pieces).prompt.iter().map(|split| split.splits).collect()
        };
        let mut pieces = vec![piece(21_000, 700)];
        assert_eq!(splits_of(&pieces), [vec![1; 33], vec![3; 33]].concat());
        pieces.extend(vec![piece(21_000, 1); 7]);
        assert_eq!(splits_of(&pieces), [vec![1; 33], vec![2; 22]].concat());
    }

    #[test]
    fn a_long_sequence_is_split_in_a_crowd_and_its_neighbours_are_not() {
        let mut pieces = vec![piece(250, 1); 127];
        pieces.push(piece(32_767, 1));
        let lists = KeySplits::new(&SHAPE, &pieces);
        let split: Vec<_> = lists.split_tokens.iter().map(|token| (token.token, token.splits)).collect();
        assert_eq!((split, lists.decode[0].token), (vec![(127, 32)], 127));
    }

    #[test]
    fn sequences_of_different_lengths_are_split_at_the_same_positions() {
        let lengths = [13_000, 17_500, 21_000, 30_000];
        let lists = KeySplits::new(&SHAPE, &lengths.map(|length| piece(length - 1, 1)));
        for split in &lists.decode {
            assert_eq!(split.least_keys, 20 * 64);
            assert_eq!(split.splits as usize, lengths[split.token as usize].div_ceil(20 * 64));
        }
    }

    #[test]
    fn a_lone_token_prefetches_the_pages_that_an_early_start_has_not_loaded() {
        let lists = KeySplits::new(&SHAPE, &[piece(32_767, 1)]);
        let early = AttentionShape { starts_early: true, ..SHAPE };
        let mut order: Vec<_> = early.prefetch_order(512, &lists).collect();
        assert_eq!((&order[..3], &order[63..65]), (&[2, 10, 18][..], &[506, 3][..]));
        order.sort();
        assert!(order.into_iter().eq(0..512));
        assert!(SHAPE.prefetch_order(512, &lists).eq(0..512));
    }

    #[test]
    fn every_step_keeps_within_its_bounds_and_covers_each_row_once() {
        let mut random = Random::new(1);
        for _ in 0..3000 {
            let sparse_from = [usize::MAX, 2052][random.below(2)];
            let (group, wave) = ([1, 3, 8, 12, 16][random.below(5)], [3, 66, 132][random.below(3)]);
            let mut shape = AttentionShape { group, wave, sparse_from, max_keys: sparse_from, ..SHAPE };
            shape.wgmma_prompts = random.below(2) == 0;
            shape.prompt_wave = wave / (1 + usize::from(shape.wgmma_prompts));
            if random.below(3) == 0 {
                shape.fix_splits(201_000, usize::MAX);
            }
            let (piece_tokens, has_prompts) = ([1, 4, 16][random.below(3)], random.below(2) == 0);
            let piece_count = 1 + random.below(128) / (1 + random.below(64));
            let any_piece = |_| {
                let position = random.below(200_000) >> random.below(12);
                let count = 1 + random.below(piece_tokens);
                match has_prompts && random.below(4) == 0 {
                    true => piece(position, 2 + (random.below(500) >> random.below(8))),
                    false => piece(position, count).with_provisional(count - 1),
                }
            };
            let pieces: Vec<_> = (0..piece_count).map(any_piece).collect();
            let tokens = pieces.iter().map(Piece::token_count).sum();
            let lists = KeySplits::new(&shape, &pieces);
            let is_mixed = !lists.prompt.is_empty() || shape.fixed.is_some() && !pieces.iter().all(Piece::is_decode);
            let bounds = shape.bounds(tokens, pieces.len(), piece_tokens, is_mixed);
            assert!(lists.decode.len() <= bounds.decode_splits && lists.prompt.len() <= bounds.prompt_splits);
            assert!(lists.partials <= bounds.partials);

            let mut covered = vec![0.0; tokens * group];
            for (list, tile_rows) in [(&lists.decode, DECODE_TILE_ROWS), (&lists.prompt, shape.prompt_tile_rows)] {
                for split in list {
                    let rows = (split.first_row as usize..split.count as usize * group).take(tile_rows);
                    rows.for_each(|row| covered[split.token as usize * group + row] += 1.0 / f64::from(split.splits));
                }
            }
            assert!(covered.iter().all(|share| (share - 1.0).abs() < 1e-9));
        }
    }
}
