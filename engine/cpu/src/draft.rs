//! The draft block: filling its cache after the trunk, and drafting with it.

use pronghorn_model::{
    Blocks, Choice, DraftBlock, Draw, Entry, Input, Mixer, Output, Piece, Proposal, Step, draw, forward_layer,
};

use crate::CpuBackend;
use crate::pass::Pass;

impl Pass<'_> {
    /// `[tokens][streams][width]`, of a model or a block whose head has this entry.
    pub fn hidden_states(&self, output_entry: &Entry) -> Vec<f32> {
        match output_entry {
            Entry::Norm(_) => self.residual.read(output_entry).0,
            Entry::Gated(_) => self.residual.values.clone(),
        }
    }

    /// Starts the block's residual. `previous` has, for each token, the hidden state of the token before it.
    fn enter_block(&mut self, block: &DraftBlock, mut previous: Vec<f32>) {
        let (width, epsilon) = (self.model.width, self.model.epsilon);
        self.isa().rms_norm(&mut previous, width, &block.hidden_norm, epsilon);
        let mut embedding = vec![0.0; width];
        let mut input = Vec::with_capacity(2 * previous.len());
        for (token, streams) in self.tokens.iter().zip(previous.chunks(self.model.streams * width)) {
            block.embedding.decode_row(0, token.id as usize, &mut embedding);
            self.isa().rms_norm(&mut embedding, width, &block.embedding_norm, epsilon);
            input.extend(streams.chunks(width).flat_map(|stream| embedding.iter().chain(stream)));
        }
        self.residual.values = self.multiplier.one(&block.projection, &input);
    }

    /// Gives the block's cache a row for each token. The slot keeps the last hidden state for the next step's first row.
    pub fn fill_block(&mut self, block: &DraftBlock, hidden: &[f32]) {
        let range = self.state.hidden_range.clone();
        let mut previous = Vec::with_capacity(hidden.len());
        for (token, own) in self.tokens.iter().zip(hidden.chunks(range.len())) {
            let last = self.state.slots[token.piece.slot].edit(range.clone(), token.draft);
            previous.extend_from_slice(last);
            last.copy_from_slice(own);
        }
        self.enter_block(block, previous);
        self.active_rows.clear();
        if let Mixer::Attention(attention) = &block.layer.mixer {
            let (input, _) = self.residual.read(&block.layer.mixer_entry);
            self.attend(self.model.layers.len(), attention, &input, &[]);
        }
    }
}

/// One proposal's way through the block.
struct Chain<'a> {
    proposal: &'a Proposal,
    piece: &'a Piece<'a>,
    accepted: usize,
    /// The token that was sampled, and then the guesses.
    tokens: Vec<u32>,
}

impl CpuBackend {
    /// The guesses for each of a step's proposals. `hidden` is the trunk's, for each token of the step.
    pub(crate) fn draft(&mut self, block: &DraftBlock, step: &Step, samples: &[Draw], hidden: &[f32]) -> Vec<Vec<u32>> {
        let size = self.state.hidden_range.len();
        let output_rows = step.output_rows();
        let mut chains = Vec::new();
        let mut previous = Vec::new();
        for proposal in &step.proposals {
            let piece = &step.pieces[step.outputs[proposal.output].sequence];
            let Input::Tokens(tokens) = piece.input else { unreachable!("the backend declares no other input") };
            let pairs = tokens[1..].iter().zip(&samples[proposal.output..]);
            let accepted =
                proposal.accepted.unwrap_or(pairs.take_while(|(guess, sample)| **guess == sample.token).count());
            let output = proposal.output + accepted;
            previous.extend_from_slice(&hidden[output_rows[output] * size..][..size]);
            chains.push(Chain { proposal, piece, accepted, tokens: vec![samples[output].token] });
        }
        for depth in 0..step.draft_depth {
            let rows = chains.iter().enumerate().map(|(index, chain)| chain.row(step, index, depth));
            let (pieces, outputs) = rows.unzip();
            let rows = Step::new(pieces, outputs);
            let mut pass = Pass::new(&self.model, &rows, &self.multiplier, &mut self.state, self.profile.as_mut());
            pass.enter_block(block, previous);
            let Ok(()) = forward_layer(self.model.layers.len(), &block.layer, &mut pass);
            let Ok(()) = pass.head(&block.output_entry, &block.output);
            previous = std::mem::take(&mut pass.hidden);
            self.draft_logits = pass.logits;
            let logits = self.draft_logits.chunks(self.model.vocabulary).zip(&rows.outputs);
            let guesses = self.multiplier.pool.map(logits, |(logits, output)| draw(logits, output).token);
            chains.iter_mut().zip(guesses).for_each(|(chain, guess)| chain.tokens.push(guess));
        }
        chains.into_iter().map(|chain| chain.tokens[1..].to_vec()).collect()
    }
}

impl Chain<'_> {
    /// The block's row at this depth, as piece `index` of a step.
    fn row(&self, step: &Step, index: usize, depth: usize) -> (Piece<'_>, Output) {
        let position = self.piece.position + self.accepted + 1 + depth;
        let mut output = Output::greedy(index, 0);
        if let Choice::Sample { sampling, edits, .. } = &step.outputs[self.proposal.output].choice {
            let seed = self.proposal.seeds[self.accepted + depth];
            output.choice = Choice::Sample { sampling: *sampling, seed, edits: edits.clone(), allowed: None };
        }
        let piece = Piece::new(Input::Tokens(&self.tokens[depth..]), position, self.piece.slot, self.piece.pages);
        (piece.with_images(self.piece.images), output)
    }
}
