//! How one request's tokens are cut into pieces for a deterministic backend.
//!
//! Such a backend rounds a prompt's tokens in one way and decoded tokens in another, and takes a prompt in chunks that
//! start at multiples of its [alignment](pronghorn_model::Abilities::prompt_alignment). So a prompt is cut only there,
//! and what was generated is always computed a token at a time, even when it is computed again after a pause.

use crate::prefix::Prefix;

#[derive(Clone, Copy)]
pub struct Alignment {
    chunk: usize,
    prompt_length: usize,
}

impl Alignment {
    /// None if the backend has no alignment.
    pub fn new(chunk: usize, prompt_length: usize) -> Option<Self> {
        (chunk > 0).then_some(Self { chunk, prompt_length })
    }

    fn round_down(self, length: usize) -> usize {
        length / self.chunk * self.chunk
    }

    /// A last chunk of one token counts as decoded, since a piece of one token is a decode piece.
    fn first_decoded(self) -> usize {
        self.prompt_length - usize::from(self.prompt_length % self.chunk == 1)
    }

    pub fn is_in_prompt(self, position: usize) -> bool {
        position < self.first_decoded()
    }

    /// Where a piece may end that starts at `start` and has room up to `end`.
    pub fn piece_end(self, start: usize, end: usize) -> usize {
        match self.is_in_prompt(start) {
            true if self.is_in_prompt(end) => self.round_down(end),
            true => self.first_decoded(),
            false => end.min(start + 1),
        }
    }

    /// How much of a cached prefix of this length the request can go on from.
    pub fn resumable(self, length: usize) -> usize {
        if self.is_in_prompt(length) { self.round_down(length) } else { length }
    }

    /// The longest prefix, of up to this length, that a longer prompt would have computed in the same way.
    pub fn shareable(self, length: usize) -> usize {
        self.round_down(length.min(self.prompt_length))
    }

    /// Keeps the tokens after that from all requests but those whose prompts end at the same place.
    pub fn tag(self, prefix: &mut Prefix) {
        prefix.tag(self.shareable(usize::MAX), 1 + (self.prompt_length % self.chunk) as u32);
    }
}
