//! The step descriptor: the one block of memory from which the kernels learn a step's tokens, pages and outputs.

mod drafts;
mod key_splits;
mod prompt_splits;
pub mod structs;

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use pronghorn_model::{
    Choice, Images, Input, Limits, MAX_DRAFT_DEPTH, MAX_EDITS, MAX_IMAGES, Mask, PAGE_TOKENS, Sampling, Step,
};

pub use drafts::DraftTokens;
pub use key_splits::{AttentionShape, DECODE_TILE_ROWS, KeySplits};
use structs::{
    Chunk, Header, Image, KeySplit, List, LogitEdit, NONE, Output, Piece, Proposal, Seed, SplitToken, Token,
};

use crate::slots::LogStep;

/// The tokens of a prompt that DeltaNet takes at a time.
pub const CHUNK_TOKENS: usize = 16;
/// The most pages that are listed for prefetching.
const FIRST_PAGES: usize = 512;
const HEADER_WORDS: usize = size_of::<Header>() / size_of::<u32>();

/// Where the header has these counts, in bytes.
pub const TOKEN_COUNT: usize = offset_of!(Header, tokens) + List::<Token>::COUNT_OFFSET;
pub const OUTPUT_COUNT: usize = offset_of!(Header, outputs) + List::<Output>::COUNT_OFFSET;

pub const STREAM_COUNT: usize = offset_of!(Header, stream_count);

/// Where the header of a pass through the draft block lies, in bytes.
pub fn pass_offset(pass: usize) -> usize {
    (1 + pass) * size_of::<Header>()
}

/// A bound on the chunks of the prompts in a step.
pub fn max_chunks(tokens: usize, pieces: usize) -> usize {
    (tokens / CHUNK_TOKENS + pieces).min(tokens / 2).max(1)
}

/// A bound on the size of any step's descriptor, if a decode piece has at most `piece_tokens`.
pub fn max_bytes(shape: &AttentionShape, limits: &Limits, piece_tokens: usize, vocabulary: usize) -> usize {
    let bounds = shape.bounds(limits.batch_tokens, limits.slots, piece_tokens, true);
    let piece = size_of::<Piece>() + size_of::<u32>() * limits.context.div_ceil(PAGE_TOKENS);
    let output = size_of::<Output>() + size_of::<LogitEdit>() * MAX_EDITS + size_of::<u32>() * vocabulary.div_ceil(32);
    let splits = shape.bounds(limits.slots, limits.slots, 1, false).decode_splits * size_of::<KeySplit>();
    let passes = MAX_DRAFT_DEPTH * (size_of::<Token>() + size_of::<Piece>() + size_of::<Output>());
    let seeds = (piece_tokens + MAX_DRAFT_DEPTH) * size_of::<Seed>();
    let proposal = size_of::<Proposal>() + size_of::<SplitToken>() + seeds + piece + passes;
    pass_offset(MAX_DRAFT_DEPTH)
        + splits
        + limits.slots * (piece + proposal)
        + limits.batch_tokens * (size_of::<Token>() + size_of::<SplitToken>())
        + (bounds.decode_splits + bounds.prompt_splits) * size_of::<KeySplit>()
        + max_chunks(limits.batch_tokens, limits.slots) * size_of::<Chunk>()
        + FIRST_PAGES * size_of::<u32>()
        + limits.batch_outputs * output
}

/// What images add to [`max_bytes`]. A proposal lists its piece's again.
pub fn max_image_bytes(limits: &Limits) -> usize {
    2 * limits.slots * (MAX_IMAGES.min(limits.context) + 1) * size_of::<Image>()
}

/// The first page of each list, then the second of each, and so on.
fn in_turns(lists: &[Vec<u32>]) -> Vec<u32> {
    let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest).flat_map(|rank| lists.iter().filter_map(move |pages| pages.get(rank).copied())).collect()
}

/// What the backend has decided about a step.
pub struct StepPlan<'a> {
    pub shape: &'a AttentionShape,
    pub key_splits: &'a KeySplits,
    /// One for each piece.
    pub log_steps: &'a [LogStep],
    pub pending_parts: usize,
    pub first_sample: usize,
    pub draft_tokens: DraftTokens,
    /// Of the residual.
    pub streams: usize,
    /// Whether the kernels look for images.
    pub takes_images: bool,
}

/// Keeps its memory from step to step.
#[derive(Default)]
pub struct Descriptor {
    words: Vec<u32>,
}

impl Descriptor {
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    pub fn write(&mut self, step: &Step, plan: &StepPlan) {
        self.words.clear();
        self.words.resize((1 + step.draft_depth) * HEADER_WORDS, 0);
        let outputs = self.outputs(step);
        let mut header = Header {
            decode_splits: self.list(&plan.key_splits.decode),
            prompt_splits: self.list(&plan.key_splits.prompt),
            split_tokens: self.list(&plan.key_splits.split_tokens),
            outputs: self.list(&outputs),
            stream_count: (step.tokens() * plan.streams) as i32,
            pending_parts: plan.pending_parts as i32,
            first_sample: plan.first_sample as i32,
            ..Header::zeroed()
        };
        self.pieces(step, plan, &outputs, &mut header);
        if step.draft_depth > 0 {
            self.drafts(step, plan, &outputs, &mut header);
        }
        self.set_header(0, header);
    }

    fn set_header(&mut self, index: usize, header: Header) {
        self.words[index * HEADER_WORDS..][..HEADER_WORDS].copy_from_slice(bytemuck::cast_slice(&[header]));
    }

    fn pieces(&mut self, step: &Step, plan: &StepPlan, outputs: &[Output], header: &mut Header) {
        let mut pieces = Vec::new();
        let mut tokens = Vec::new();
        let mut chunks = Vec::new();
        let mut first_pages: Vec<Vec<u32>> = Vec::new();
        for ((index, piece), log) in (0..).zip(&step.pieces).zip(plan.log_steps) {
            let count = piece.token_count() as i32;
            let pages = &piece.pages[..piece.end().div_ceil(PAGE_TOKENS)];
            pieces.push(Piece {
                first: tokens.len() as i32,
                count,
                provisional: piece.provisional as i32,
                position: piece.position as i32,
                slot: piece.slot as i32,
                is_decode: piece.is_decode().into(),
                first_chunk: chunks.len() as i32,
                logged: log.logged as i32,
                fold_after: log.fold_after.map_or(NONE, |tokens| tokens as i32),
            });
            let page_table = self.page_table(pages, piece.images, plan);
            let first =
                Token { output: NONE, position: piece.position as i32, piece: index, page_table, ..Token::zeroed() };
            match piece.input {
                Input::Tokens(ids) => {
                    let token = |(position, &id)| Token { id: id as i32, position, ..first };
                    tokens.extend((first.position..).zip(ids).map(token));
                }
                Input::Sampled(output) => tokens.push(Token { output: output as i32, ..first }),
                Input::Drafted { token, proposal, guesses } => {
                    let guess = |pass: usize| Token {
                        output: plan.draft_tokens.index(pass, proposal) as i32,
                        position: first.position + pass as i32,
                        ..first
                    };
                    tokens.push(Token { id: token as i32, ..first });
                    tokens.extend((1..=guesses).map(guess));
                }
                _ => unreachable!("the backend declares no other input"),
            }
            if !piece.is_decode() {
                let chunk = |offset| Chunk { piece: index, offset, count: (count - offset).min(CHUNK_TOKENS as i32) };
                chunks.extend((0..count).step_by(CHUNK_TOKENS).map(chunk));
            } else if piece.position + 1 < plan.shape.sparse_from {
                let order = plan.shape.prefetch_order(pages.len(), plan.key_splits);
                first_pages.push(order.map(|page| pages[page]).take(FIRST_PAGES / step.pieces.len()).collect());
            }
        }
        for output in outputs {
            tokens[output.row as usize].is_wanted = 1;
        }
        header.pieces = self.list(&pieces);
        header.tokens = self.list(&tokens);
        header.chunks = self.list(&chunks);
        // A step's attention ends with its slowest block, so every piece gets an equal share of the prefetch.
        header.first_pages = self.list(&in_turns(&first_pages));
    }

    /// Returns where the table starts. The sequence's images lie before it, as kernels/images.cuh has them.
    fn page_table(&mut self, pages: &[u32], images: &Images, plan: &StepPlan) -> i32 {
        if plan.takes_images {
            self.list(&[Image::zeroed()]);
        }
        for placed in images.iter() {
            self.list(&[Image {
                start: placed.start as i32,
                end: placed.tokens().end as i32,
                columns: placed.image.columns() as i32,
                position: placed.position as i32,
                next_position: placed.next_position() as i32,
            }]);
        }
        self.list(pages).start()
    }

    fn outputs(&mut self, step: &Step) -> Vec<Output> {
        step.outputs.iter().zip(step.output_rows()).map(|(output, row)| self.output(output, row)).collect()
    }

    /// Writes the output's edits and mask.
    fn output(&mut self, output: &pronghorn_model::Output, row: usize) -> Output {
        let (forced, sampling, seed, edits, allowed) = match &output.choice {
            Choice::Forced(token) => (*token as i32, &Sampling::GREEDY, 0, &[][..], None),
            Choice::Sample { sampling, seed, edits, allowed } => (NONE, sampling, *seed, &edits[..], allowed.as_ref()),
        };
        let edit =
            |&pronghorn_model::LogitEdit { token, bias, repeat, penalty }| LogitEdit { token, bias, repeat, penalty };
        Output {
            row: row as i32,
            forced,
            logprobs: output.logprobs.map_or(NONE, |count| count as i32),
            top_k: sampling.top_k.try_into().unwrap_or(i32::MAX),
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            seed: Seed::new(seed),
            edits: self.list(&edits.iter().map(edit).collect::<Vec<_>>()),
            allowed: self.list(allowed.map_or(&[][..], Mask::words)),
        }
    }

    fn list<T: Pod>(&mut self, items: &[T]) -> List<T> {
        let list = List::new(self.words.len(), items.len());
        self.words.extend_from_slice(bytemuck::cast_slice(items));
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_take_turns_in_the_prefetch() {
        assert_eq!(in_turns(&[vec![1, 2, 3], vec![], vec![7], vec![4, 5]]), [1, 7, 4, 2, 5, 3]);
    }
}
