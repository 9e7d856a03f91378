//! The draft block: the end of every body, which fills its cache, and the programs that draft with it.

use pronghorn_model::{DraftBlock, Entry, Mixer, forward_layer};

use super::builder::Builder;
use super::matmul::{Activations, Matmul};
use crate::descriptor::{self, DraftTokens, STREAM_COUNT};
use crate::launch::{Argument, Launch, Region};
use crate::layout::SlotSection;
use crate::scratch::{self, Half};

const INPUT_THREADS: usize = 256;

/// Where a row finds the hidden state of the token before it: see kernels/draft_input.cu.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Filling,
    Pass(usize),
}

impl Builder<'_> {
    /// Completes the trunk's residual, and gives the block's cache a row for each token.
    pub fn add_fill(&mut self, block: &DraftBlock) {
        let hidden = self.hidden_states(block, &self.model.output_entry);
        self.enter_block(block, hidden, Role::Filling);
        if let Mixer::Attention(attention) = &block.layer.mixer {
            let input = self.block_input(&block.layer.mixer_entry);
            self.add_cache_rows(self.model.layers.len(), attention, input);
        }
    }

    pub fn add_drafting(&mut self, block: &DraftBlock, depth: usize) {
        let launch = Launch::new("accept_drafts", [1, 1], self.rows.max(INPUT_THREADS))
            .constants([("DEPTH", depth)])
            .argument("sampled_tokens", self.layout.scratch(scratch::SAMPLED_TOKENS, 0))
            .argument("draft_tokens", self.pass_tokens(0));
        self.push(launch);
        // Kernels read their descriptor before they wait.
        self.finish_earlier_launches();

        let mut hidden = self.activations(scratch::NORMED, self.model.streams * self.model.width);
        for pass in 0..depth {
            self.descriptor = Argument::Address(Region::Step, descriptor::pass_offset(pass));
            self.enter_block(block, hidden, Role::Pass(pass));
            let Ok(()) = forward_layer(self.model.layers.len(), &block.layer, self);
            let input = self.block_input(&block.output_entry);
            let guesses = self.pass_tokens(pass + 1);
            self.add_sampler("draft head", &block.output, input, scratch::DRAFT_LOGITS, guesses);
            // Under a plain norm, the head's input is the hidden state.
            if pass + 1 < depth && matches!(block.output_entry, Entry::Gated(_)) {
                hidden = self.hidden_states(block, &block.output_entry);
            }
        }
    }

    /// Each proposal's input to a pass.
    fn pass_tokens(&mut self, pass: usize) -> Argument {
        let first = DraftTokens::new(self.limits).index(pass, 0);
        self.layout.scratch(scratch::SAMPLED_TOKENS, first + self.rows).offset_by(first * size_of::<u32>())
    }

    /// Under the gated residual they already have the block's own norm.
    fn hidden_states(&mut self, block: &DraftBlock, output_entry: &Entry) -> Activations {
        match output_entry {
            Entry::Norm(weights) => self.add_norm(weights),
            Entry::Gated(_) => self.add_norm(&block.hidden_norm),
        }
    }

    /// Starts the block's residual.
    fn enter_block(&mut self, block: &DraftBlock, hidden: Activations, role: Role) {
        let (width, streams) = (self.model.width, self.model.streams);
        // Every position that the sequence may be taken back to, and one more, so that a piece never writes what it reads.
        let ring = self.max_provisional() + 2;
        let input_bytes = self.rows * streams * 2 * width * size_of::<Half>();
        let input = Activations { address: self.borrow_results(input_bytes), stride: 2 * width };
        let tokens = match role {
            Role::Filling => Argument::NULL,
            Role::Pass(pass) => self.pass_tokens(pass),
        };
        let launch = Launch::new("draft_input", [self.rows * streams, 1], INPUT_THREADS)
            .constants([("WIDTH", width), ("STREAMS", streams), ("RING", ring)])
            .constants([("FILLING", (role == Role::Filling).into()), ("FIRST", (role == Role::Pass(0)).into())])
            .constants([("NORMALISE_AGAIN", matches!(block.output_entry, Entry::Norm(_)).into())])
            .argument("hidden", hidden.address)
            .argument("state", self.layout.state(SlotSection::HiddenStates, ring * streams * width * size_of::<Half>()))
            .argument("draft_tokens", tokens)
            .argument("embedding_norm", self.layout.vector(&block.embedding_norm))
            .argument("hidden_norm", self.layout.vector(&block.hidden_norm))
            .argument("epsilon", self.model.epsilon)
            .argument("input", input.address);
        let launch = self.with_embedding(launch, &block.embedding);
        self.push(launch);

        // Each stream is a row of this matmul, so its results are the residual.
        self.residual = scratch::DRAFT_RESIDUAL;
        self.with_rows(self.rows * streams, STREAM_COUNT, |builder| {
            builder.project("draft in", Matmul::of(&[&block.projection], input), scratch::DRAFT_RESIDUAL);
        });
    }
}
