//! The description of a step that the kernels read. It mirrors kernels/step.cuh.

use pronghorn_model::{Batch, Choice, Limits, MAX_EDITS, MAX_TOP_LOGPROBS, Mask, Model, PAGE_TOKENS, Sampling};

use crate::Card;

/// The most runs into which one token's keys are cut.
const MOST_PARTS: usize = 64;
/// The tokens of a prompt that DeltaNet takes at a time.
const CHUNK_TOKENS: usize = 16;
/// The most pages that are listed for fetching ahead.
const FIRST_PAGES: usize = 512;

const LISTS: usize = 8;
const HEADER_WORDS: usize = 2 * LISTS + 1;
/// Where the header has these counts, in bytes.
pub const TOKEN_COUNT: usize = 4;
pub const OUTPUT_COUNT: usize = 44;

/// What the sampler writes for an output.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct DeviceDraw {
    pub token: u32,
    pub logprob: f32,
    pub top_tokens: [u32; MAX_TOP_LOGPROBS],
    pub top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

/// How attention's work is divided among blocks. All of a model's attention layers have the same heads.
#[derive(Clone, Copy)]
pub struct Division {
    /// Query heads for each KV head.
    pub group: usize,
    /// The (token, head) rows in a tile of a prompt's attention.
    pub tile_rows: usize,
    /// The keys that a block takes in at a time.
    pub stage_keys: usize,
    /// The runs of keys that fill the card.
    pub runs: usize,
    /// The shortest context at which some layer is sparse.
    sparse_from: usize,
    /// The most keys that any layer reads for a token.
    most_keys: usize,
}

impl Division {
    pub fn new(model: &Model, card: &Card) -> Self {
        let (heads, kv_heads, size) =
            model.attention_layers().next().map_or((1, 1, 0), |layer| (layer.heads, layer.kv_heads, layer.head_size));
        let dense_until = || {
            let indexers = model.attention_layers().map(|layer| layer.indexer.as_ref());
            indexers.map(|indexer| indexer.map_or(usize::MAX, |indexer| (indexer.budget + 1) * indexer.block_tokens))
        };
        Self {
            group: heads / kv_heads,
            tile_rows: if size > 128 { 64 } else { 128 },
            stage_keys: if size > 128 { 32 } else { 64 },
            runs: (2 * card.multiprocessors / kv_heads).max(1),
            sparse_from: dense_until().min().unwrap_or(usize::MAX),
            most_keys: dense_until().max().unwrap_or(0),
        }
    }

    /// Bounds on the lists of a step of at most these tokens and sequences: lone tokens, their runs, and tiles.
    pub fn bounds(&self, tokens: usize, sequences: usize) -> [usize; 3] {
        let lone = if self.sparse_from == usize::MAX { sequences } else { tokens };
        [lone, self.runs.max(lone).min(lone * MOST_PARTS), tokens * self.group / self.tile_rows + sequences]
    }

    /// A bound on the chunks of the sequences that have more than one token.
    pub fn chunks(tokens: usize, sequences: usize) -> usize {
        (tokens / CHUNK_TOKENS + sequences).min(tokens / 2).max(1)
    }

    pub fn description_bytes(&self, limits: &Limits, vocabulary: usize) -> usize {
        let [lone, runs, tiles] = self.bounds(limits.batch_tokens, limits.slots);
        let sequences = limits.slots * (5 + limits.context.div_ceil(PAGE_TOKENS));
        4 * (HEADER_WORDS
            + sequences
            + 4 * limits.batch_tokens
            + 3 * (lone + runs + tiles + Self::chunks(limits.batch_tokens, limits.slots))
            + FIRST_PAGES
            + limits.batch_outputs * (13 + 4 * MAX_EDITS + vocabulary.div_ceil(32)))
    }

    /// Gives each token one run, and shares what is left of `self.runs` in proportion to their keys. No more than
    /// that are made, since one block too many would have the card to itself at the end.
    fn parts(&self, keys: &[usize]) -> Vec<usize> {
        let stages: Vec<usize> = keys.iter().map(|keys| keys.div_ceil(self.stage_keys)).collect();
        let parts = |each: usize| stages.iter().map(move |stages| stages.div_ceil(each).min(MOST_PARTS));
        let (mut low, mut high) = (1, stages.iter().copied().max().unwrap_or(1));
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if parts(middle).sum::<usize>() <= self.runs { (low, middle) } else { (middle + 1, high) };
        }
        parts(low).collect()
    }
}

/// Keeps its memory from step to step.
#[derive(Default)]
pub struct Description {
    pub words: Vec<u32>,
    /// That lone tokens attend to, in all.
    pub keys: usize,
}

impl Description {
    pub fn write(&mut self, batch: &Batch, division: &Division, pending_parts: usize) {
        self.words.clear();
        self.words.resize(HEADER_WORDS, 0);
        self.words[2 * LISTS] = pending_parts as u32;

        let (mut tokens, mut sequences, mut tiles) = (Vec::new(), Vec::new(), Vec::new());
        let (mut lone, mut keys, mut chunks, mut first_pages) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (index, sequence) in batch.sequences.iter().enumerate() {
            let (first, count, position, pages) =
                (tokens.len(), sequence.tokens.len(), sequence.position, self.words.len());
            self.words.extend(&sequence.pages[..(position + count).div_ceil(PAGE_TOKENS)]);
            sequences.push([first, count, position, sequence.slot, chunks.len()]);
            if count > 1 {
                chunks.extend(
                    (0..count).step_by(CHUNK_TOKENS).map(|offset| [index, offset, CHUNK_TOKENS.min(count - offset)]),
                );
            } else if position + 1 < division.sparse_from {
                first_pages.extend(
                    self.words[pages..].iter().take(FIRST_PAGES - first_pages.len()).map(|&page| [page as usize]),
                );
            }
            tokens
                .extend((position..).zip(sequence.tokens).map(|(position, &id)| [id as usize, position, index, pages]));
            let tiled = if count == 1 { 0 } else { count.min(division.sparse_from.saturating_sub(position + 1)) };
            // The tiles with the most keys go first.
            tiles.extend((0..tiled * division.group).step_by(division.tile_rows).rev().map(|row| [first, tiled, row]));
            lone.extend(first + tiled..first + count);
            keys.extend((position + tiled..position + count).map(|position| division.most_keys.min(position + 1)));
        }
        self.keys = keys.iter().sum();
        let (mut runs, mut cut) = (Vec::new(), Vec::new());
        for (token, parts) in lone.into_iter().zip(division.parts(&keys)) {
            cut.extend((parts > 1).then_some([token, runs.len(), parts]));
            runs.extend((0..parts).map(|part| [token, part, parts]));
        }
        let outputs = self.outputs(batch);
        self.list(0, &tokens);
        self.list(1, &sequences);
        self.list(2, &runs);
        self.list(3, &cut);
        self.list(4, &tiles);
        self.list(5, &outputs);
        self.list(6, &chunks);
        self.list(7, &first_pages);
    }

    /// Writes the outputs' edits and masks, and returns the outputs.
    fn outputs(&mut self, batch: &Batch) -> Vec<[usize; 13]> {
        const NONE: usize = u32::MAX as usize;
        let outputs = batch.outputs.iter().zip(batch.output_rows()).map(|(output, row)| {
            let (forced, sampling, seed, edits, allowed) = match &output.choice {
                Choice::Forced(token) => (*token as usize, &Sampling::GREEDY, 0, &[][..], None),
                Choice::Sample { sampling, seed, edits, allowed } => {
                    (NONE, sampling, *seed as usize, &edits[..], allowed.as_ref())
                }
            };
            let start = self.words.len();
            self.words.extend(
                edits
                    .iter()
                    .flat_map(|edit| [edit.token, edit.bias.to_bits(), edit.repeat.to_bits(), edit.penalty.to_bits()]),
            );
            let (mask_start, mask) = (self.words.len(), allowed.map_or(&[][..], Mask::words));
            self.words.extend(mask);
            let [temperature, top_p, min_p] =
                [sampling.temperature, sampling.top_p, sampling.min_p].map(|number| number.to_bits() as usize);
            let (logprobs, top_k) = (output.logprobs.unwrap_or(NONE), sampling.top_k.min(i32::MAX as usize));
            [
                row,
                forced,
                logprobs,
                top_k,
                temperature,
                top_p,
                min_p,
                seed,
                seed >> 32,
                start,
                edits.len(),
                mask_start,
                mask.len(),
            ]
        });
        outputs.collect()
    }

    fn list<const WORDS: usize>(&mut self, index: usize, items: &[[usize; WORDS]]) {
        (self.words[2 * index], self.words[2 * index + 1]) = (self.words.len() as u32, items.len() as u32);
        self.words.extend(items.as_flattened().iter().map(|&word| word as u32));
    }
}
