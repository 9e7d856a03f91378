//! The descriptors of a step's passes through the draft block. kernels/accept_drafts.cu completes them.
//!
//! Their headers follow the step's own, and their lists lie among its lists.

use bytemuck::Zeroable;
use pronghorn_model::{Input, Limits, PAGE_TOKENS, Step};

use super::structs::{Header, List, NONE, Output, Piece, Proposal, Seed, Token};
use super::{Descriptor, HEADER_WORDS, KeySplits, StepPlan};

/// Where the draft block's tokens lie in `scratch::SAMPLED_TOKENS`, after the outputs' own.
#[derive(Clone, Copy)]
pub struct DraftTokens {
    first: usize,
    most_proposals: usize,
}

impl DraftTokens {
    pub fn new(limits: &Limits) -> Self {
        Self { first: limits.batch_outputs.max(1), most_proposals: limits.slots }
    }

    /// Of a proposal's input to a pass, which after the first is the guess of the pass before.
    pub fn index(self, pass: usize, proposal: usize) -> usize {
        self.first + pass * self.most_proposals + proposal
    }
}

impl Descriptor {
    /// `outputs` are the step's own, as written.
    pub(super) fn drafts(&mut self, step: &Step, plan: &StepPlan, outputs: &[Output], header: &mut Header) {
        let mut proposals = Vec::new();
        let mut rows = Vec::new();
        let mut page_tables = Vec::new();
        for proposal in &step.proposals {
            let piece = &step.pieces[step.outputs[proposal.output].sequence];
            let seeds = proposal.seeds.iter().take(piece.provisional + step.draft_depth);
            proposals.push(Proposal {
                output: proposal.output as i32,
                token: outputs[proposal.output].row,
                guesses: piece.provisional as i32,
                accepted: proposal.accepted.map_or(NONE, |accepted| accepted as i32),
                seeds: self.list(&seeds.map(|&seed| Seed::new(seed)).collect::<Vec<_>>()),
            });
            // Keys are split for the furthest position that a pass may have. The kernels go by the true one.
            let end = piece.end() + step.draft_depth;
            rows.push(pronghorn_model::Piece::new(Input::Sampled(0), end - 1, piece.slot, piece.pages));
            page_tables.push(self.page_table(&piece.pages[..end.div_ceil(PAGE_TOKENS)], piece.images, plan));
        }
        header.proposals = self.list(&proposals);
        let key_splits = KeySplits::new(plan.shape, &rows);
        let decode_splits = self.list(&key_splits.decode);
        let split_tokens = self.list(&key_splits.split_tokens);

        for pass in 0..step.draft_depth {
            let origin = ((1 + pass) * HEADER_WORDS) as i32;
            let token = |(index, page_table): (i32, &i32)| Token {
                output: NONE,
                piece: index,
                page_table: page_table - origin,
                ..Token::zeroed()
            };
            let piece = |(index, row): (i32, &pronghorn_model::Piece)| Piece {
                first: index,
                count: 1,
                slot: row.slot as i32,
                is_decode: 1,
                ..Piece::zeroed()
            };
            let output = |(index, proposal): (i32, &Proposal)| {
                let verifying = outputs[proposal.output as usize];
                let edits = verifying.edits.seen_from(origin);
                Output { row: index, forced: NONE, logprobs: NONE, edits, allowed: List::zeroed(), ..verifying }
            };
            let pass_header = Header {
                tokens: self.list(&(0..).zip(&page_tables).map(token).collect::<Vec<_>>()).seen_from(origin),
                pieces: self.list(&(0..).zip(&rows).map(piece).collect::<Vec<_>>()).seen_from(origin),
                outputs: self.list(&(0..).zip(&proposals).map(output).collect::<Vec<_>>()).seen_from(origin),
                decode_splits: decode_splits.seen_from(origin),
                split_tokens: split_tokens.seen_from(origin),
                first_pages: header.first_pages.seen_from(origin),
                stream_count: (rows.len() * plan.streams) as i32,
                first_sample: (plan.first_sample + step.outputs.len() + pass * rows.len()) as i32,
                ..Header::zeroed()
            };
            self.set_header(1 + pass, pass_header);
        }
    }
}
