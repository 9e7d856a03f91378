//! One step's work, as [`Backend::submit`](crate::Backend::submit) takes it: a piece of each sequence, and the outputs.

use std::collections::HashSet;

use crate::{
    BackendError, Batch, Choice, Draw, Images, Limits, MAX_EDITS, MAX_TOP_LOGPROBS, Output, PAGE_TOKENS, Proposal,
    Sequence,
};

/// What a backend can do beyond running a [`Batch`]. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abilities {
    /// The most draft tokens in a piece: tokens that follow its first and can be taken back.
    pub draft_tokens: usize,
    /// Whether a step may be submitted before the one before it is collected, with [`Input::Sampled`].
    pub overlap: bool,
    /// The most tokens that the model's draft block gives a proposal: 0 if the backend has no block.
    pub draft_depth: usize,
    /// The most proposals in a step.
    pub proposals: usize,
    /// Whether a step's samples can be collected while its draft block still runs, and the next step submitted
    /// meanwhile with [`Input::Drafted`].
    pub overlap_drafts: bool,
    /// Whether it gives its outputs' [hidden states](crate::Backend::hidden_state).
    pub hidden_states: bool,
    /// If not 0, a sequence's logits are the same bit for bit in any company, given three rules. No step has both
    /// [decode](Piece::is_decode) pieces and others. A token is always in the same of those two kinds of piece. The
    /// others start at multiples of this.
    pub prompt_alignment: usize,
    /// The width of the embeddings of a piece's [images](Piece::images): 0 if it takes none.
    pub image_width: usize,
}

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Step<'a> {
    pub pieces: Vec<Piece<'a>>,
    /// An output's `sequence` is an index into `pieces`.
    pub outputs: Vec<Output>,
    /// In the order of their outputs.
    pub proposals: Vec<Proposal>,
    /// The tokens that the draft block gives each proposal. Its piece must have pages for that many more.
    pub draft_depth: usize,
}

/// The new tokens of one sequence.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Piece<'a> {
    pub input: Input<'a>,
    /// How many tokens came before. At 0, whatever the slot held is forgotten.
    pub position: usize,
    /// How many of the last tokens can be taken back. If any can, at most one token comes before them.
    pub provisional: usize,
    pub slot: usize,
    /// Enough for the old tokens and the new.
    pub pages: &'a [u32],
    /// Of the whole sequence, since earlier images shift the positions of later tokens.
    pub images: &'a Images,
}

#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Input<'a> {
    Tokens(&'a [u32]),
    /// The token that this output of the previous step sampled, which the host need not have seen yet.
    Sampled(usize),
    /// `token`, and then the first `guesses` of this proposal of the previous step. The host need not have seen those.
    Drafted {
        token: u32,
        proposal: usize,
        guesses: usize,
    },
}

/// Stands for a step that has been submitted.
#[must_use]
pub struct Ticket(Claim);

enum Claim {
    Ready(Vec<Draw>),
    Pending(u64),
}

impl Ticket {
    /// For a step that is already computed.
    pub fn ready(samples: Vec<Draw>) -> Self {
        Self(Claim::Ready(samples))
    }

    /// For a step that is still running, which its backend knows by `number`.
    pub fn pending(number: u64) -> Self {
        Self(Claim::Pending(number))
    }

    /// The samples, or else the number of the step to wait for.
    pub fn redeem(self) -> Result<Vec<Draw>, u64> {
        match self.0 {
            Claim::Ready(samples) => Ok(samples),
            Claim::Pending(number) => Err(number),
        }
    }
}

impl<'a> Piece<'a> {
    /// A piece with no provisional tokens.
    pub fn new(input: Input<'a>, position: usize, slot: usize, pages: &'a [u32]) -> Self {
        Self { input, position, provisional: 0, slot, pages, images: Images::NONE }
    }

    pub fn with_images(self, images: &'a Images) -> Self {
        Self { images, ..self }
    }

    pub fn with_provisional(self, provisional: usize) -> Self {
        Self { provisional, ..self }
    }

    pub fn token_count(&self) -> usize {
        match self.input {
            Input::Tokens(tokens) => tokens.len(),
            Input::Sampled(_) => 1,
            Input::Drafted { guesses, .. } => guesses.saturating_add(1),
        }
    }

    /// The length of the sequence once the piece is added.
    pub fn end(&self) -> usize {
        self.position.saturating_add(self.token_count())
    }

    /// Whether this is one token, or a token and its drafts, rather than a part of a prompt.
    pub fn is_decode(&self) -> bool {
        self.token_count() <= self.provisional + 1
    }

    fn check(&self, limits: &Limits, vocabulary: usize, abilities: Abilities) -> Result<(), BackendError> {
        match self.input {
            Input::Tokens(tokens) => {
                require(!tokens.is_empty(), "a sequence has no new tokens")?;
                require(
                    tokens.iter().all(|&token| (token as usize) < vocabulary),
                    "a token is outside the vocabulary",
                )?;
                require(self.provisional <= abilities.draft_tokens, "a piece has too many provisional tokens")?;
            }
            Input::Sampled(_) => require(abilities.overlap, "this backend takes no sampled token as an input")?,
            Input::Drafted { token, guesses, .. } => {
                require(abilities.overlap_drafts, "this backend takes no unseen draft as an input")?;
                require((token as usize) < vocabulary, "a token is outside the vocabulary")?;
                let is_a_draft = guesses == self.provisional && guesses <= abilities.draft_tokens;
                require(is_a_draft, "a piece's guesses are too many, or are not its provisional tokens")?;
            }
        }
        let well_formed = self.provisional == 0 || self.provisional <= self.token_count() && self.is_decode();
        require(well_formed, "provisional tokens must be the whole of a piece, or all but its first")?;
        require(self.images.is_empty() || abilities.image_width > 0, "this backend takes no images")?;
        self.images.check(limits.context, abilities.image_width).map_err(BackendError::Invalid)?;
        require(self.end() <= limits.context, "a sequence is longer than the context")?;
        require(self.pages.len() >= self.end().div_ceil(PAGE_TOKENS), "a sequence has too few pages")?;
        require(self.pages.iter().all(|&page| (page as usize) < limits.pages), "a page is out of range")
    }
}

impl<'a> From<&Batch<'a>> for Step<'a> {
    fn from(batch: &Batch<'a>) -> Self {
        let piece = |&Sequence { tokens, position, slot, pages }: &Sequence<'a>| {
            Piece::new(Input::Tokens(tokens), position, slot, pages)
        };
        Self::new(batch.sequences.iter().map(piece).collect(), batch.outputs.clone())
    }
}

impl<'a> Step<'a> {
    pub fn new(pieces: Vec<Piece<'a>>, outputs: Vec<Output>) -> Self {
        Self { pieces, outputs, proposals: Vec::new(), draft_depth: 0 }
    }

    pub fn tokens(&self) -> usize {
        self.pieces.iter().map(Piece::token_count).sum()
    }

    /// The row, among all the step's tokens, of each output.
    pub fn output_rows(&self) -> Vec<usize> {
        let mut first_rows = Vec::with_capacity(self.pieces.len());
        let mut next_row = 0;
        for piece in &self.pieces {
            first_rows.push(next_row);
            next_row += piece.token_count();
        }
        self.outputs.iter().map(|output| first_rows[output.sequence] + output.offset).collect()
    }

    /// For a backend with no abilities.
    pub(crate) fn as_batch(&self) -> Result<Batch<'a>, BackendError> {
        let sequence = |piece: &Piece<'a>| match *piece {
            Piece { input: Input::Tokens(tokens), provisional: 0, position, slot, pages, images }
                if images.is_empty() =>
            {
                Ok(Sequence { tokens, position, slot, pages })
            }
            _ => Err(BackendError::Invalid(
                "this backend takes only known tokens of text, and none provisionally".into(),
            )),
        };
        require(self.proposals.is_empty(), "this backend has no draft block")?;
        let sequences = self.pieces.iter().map(sequence).collect::<Result<_, _>>()?;
        Ok(Batch { sequences, outputs: self.outputs.clone() })
    }

    /// Backends call this first, and may then trust every index in the step but those into the previous step.
    pub fn check(&self, limits: &Limits, vocabulary: usize, abilities: Abilities) -> Result<(), BackendError> {
        require((1..=limits.batch_tokens).contains(&self.tokens()), "the batch is empty or has too many tokens")?;
        require(self.outputs.len() <= limits.batch_outputs, "the batch has too many outputs")?;
        let mut slots = HashSet::new();
        for piece in &self.pieces {
            require(piece.slot < limits.slots && slots.insert(piece.slot), "a slot is out of range or is used twice")?;
            piece.check(limits, vocabulary, abilities)?;
        }
        for output in &self.outputs {
            let piece = self.pieces.get(output.sequence);
            require(piece.is_some_and(|piece| output.offset < piece.token_count()), "an output has no token")?;
            check_output(output, vocabulary)?;
        }
        require(self.proposals.is_empty() == (self.draft_depth == 0), "proposals and a draft depth go together")?;
        let can_draft = self.draft_depth <= abilities.draft_depth && self.proposals.len() <= abilities.proposals;
        require(can_draft, "the drafts are too deep or too many")?;
        let mut pieces = HashSet::new();
        for proposal in &self.proposals {
            require(pieces.insert(self.check_proposal(proposal, limits)?), "a piece has two proposals")?;
        }
        Ok(())
    }

    /// Returns the index of its piece.
    fn check_proposal(&self, proposal: &Proposal, limits: &Limits) -> Result<usize, BackendError> {
        require(proposal.output < self.outputs.len(), "a proposal has no output")?;
        let outputs = &self.outputs[proposal.output..];
        let index = outputs[0].sequence;
        let piece = &self.pieces[index];
        let is_known = !matches!(piece.input, Input::Sampled(_));
        require(
            is_known && piece.token_count() == piece.provisional + 1,
            "a proposal is not for a token and its draft",
        )?;
        let has_output = |offset| {
            outputs.get(offset).is_some_and(|output: &Output| (output.sequence, output.offset) == (index, offset))
        };
        require((0..piece.token_count()).all(has_output), "a proposal's piece lacks an output for some token")?;
        require(proposal.seeds.len() >= piece.provisional + self.draft_depth, "a proposal has too few seeds")?;
        require(proposal.accepted.unwrap_or(0) <= piece.provisional, "a proposal accepts more than its draft")?;
        let end = piece.end() + self.draft_depth;
        require(
            end <= limits.context && end <= piece.pages.len() * PAGE_TOKENS,
            "a proposal has no room for its draft",
        )?;
        Ok(index)
    }
}

fn check_output(output: &Output, vocabulary: usize) -> Result<(), BackendError> {
    let is_known = |token: u32| (token as usize) < vocabulary;
    require(output.logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS, "too many log-probabilities are asked for")?;
    match &output.choice {
        Choice::Forced(token) => require(is_known(*token), "a forced token is outside the vocabulary"),
        Choice::Sample { edits, allowed, .. } => {
            let mask_fits = allowed.iter().all(|mask| mask.words().len() == vocabulary.div_ceil(32));
            require(mask_fits, "a mask is for another vocabulary")?;
            require(edits.len() <= MAX_EDITS, "an output has too many logit edits")?;
            require(edits.iter().all(|edit| is_known(edit.token)), "an edit is outside the vocabulary")
        }
    }
}

fn require(holds: bool, problem: &str) -> Result<(), BackendError> {
    if holds { Ok(()) } else { Err(BackendError::Invalid(problem.into())) }
}
