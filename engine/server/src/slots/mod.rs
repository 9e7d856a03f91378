//! llama-server's slots, as its clients see them.
//!
//! The cache here belongs to no slot: any request finds any prefix. So a slot is only a numbered place that shows a
//! running answer, and afterwards remembers that answer's tokens so that they can be saved.

pub mod file;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pronghorn_runtime::RequestId;

/// A prompt and what was generated after it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// The lengths at which recurrent state is kept.
    pub checkpoints: Vec<usize>,
}

#[derive(Default)]
pub struct Slot {
    /// None while it is idle.
    pub request: Option<RequestId>,
    pub prompt_tokens: usize,
    pub generated: usize,
    /// Its tokens alone then do not say what the model saw.
    pub has_images: bool,
    /// Empty unless slots can be saved.
    pub sequence: Sequence,
}

/// What an answer brings to a slot when it starts.
#[derive(Default)]
pub struct Claim {
    pub wanted: Option<usize>,
    pub prompt_tokens: usize,
    pub has_images: bool,
    pub sequence: Sequence,
}

pub struct Slots(Mutex<Vec<Slot>>);

impl Slots {
    pub fn new(count: usize) -> Self {
        Self(Mutex::new((0..count).map(|_| Slot::default()).collect()))
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A slot that is asked for is given even if it is busy, as no answer needs one to run. Otherwise it is an idle one,
    /// that with the least to remember. There is none if paused answers hold them all.
    pub fn take(&self, request: RequestId, claim: Claim) -> Option<usize> {
        let Claim { wanted, prompt_tokens, has_images, sequence } = claim;
        let mut slots = self.lock();
        let idle = (0..slots.len()).filter(|&number| slots[number].request.is_none());
        let number = wanted.or(idle.min_by_key(|&number| slots[number].sequence.tokens.len()))?;
        slots[number] = Slot { request: Some(request), prompt_tokens, generated: 0, has_images, sequence };
        Some(number)
    }

    pub fn add_token(&self, number: usize, request: RequestId, token: u32) {
        let slot = &mut self.lock()[number];
        if slot.request == Some(request) {
            slot.generated += 1;
            if !slot.sequence.tokens.is_empty() {
                slot.sequence.tokens.push(token);
            }
        }
    }

    pub fn release(&self, request: RequestId) {
        if let Some(slot) = self.lock().iter_mut().find(|slot| slot.request == Some(request)) {
            slot.request = None;
            // The last token was drawn, but never computed.
            if slot.generated > 0 {
                slot.sequence.tokens.pop();
            }
        }
    }
}
