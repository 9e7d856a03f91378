//! The recurrent state of one sequence, and how its provisional tokens are taken back.

use std::collections::BTreeMap;
use std::ops::Range;

use pronghorn_model::{Mixer, Model};

use crate::delta_net::{Update, apply_updates};
use crate::matmul::Multiplier;

pub struct Slot {
    /// Divided among the layers by `State::ranges`.
    pub values: Vec<f32>,
    /// The oldest first.
    provisional: Vec<Provisional>,
}

#[derive(Default)]
struct Provisional {
    /// Where the token changed `values`, and what was there before.
    overwritten: Vec<(usize, Vec<f32>)>,
    /// By layer, the updates that DeltaNet's states lack.
    deferred: BTreeMap<usize, Update<Vec<f32>>>,
}

impl Slot {
    pub fn new(values: usize) -> Self {
        Self { values: vec![0.0; values], provisional: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.values.fill(0.0);
        self.provisional.clear();
    }

    pub fn restore(&mut self, values: &[f32]) {
        self.values.copy_from_slice(values);
        self.provisional.clear();
    }

    pub fn provisional_tokens(&self) -> usize {
        self.provisional.len()
    }

    pub fn add_provisional(&mut self, tokens: usize) {
        self.provisional.extend((0..tokens).map(|_| Provisional::default()));
    }

    /// Values for a token to change. `draft` is its index among the provisional tokens, if it is one of them.
    pub fn edit(&mut self, range: Range<usize>, draft: Option<usize>) -> &mut [f32] {
        if let Some(draft) = draft {
            self.provisional[draft].overwritten.push((range.start, self.values[range.clone()].to_vec()));
        }
        &mut self.values[range]
    }

    pub fn defer(&mut self, draft: usize, layer: usize, update: Update<Vec<f32>>) {
        self.provisional[draft].deferred.insert(layer, update);
    }

    pub fn take_back(&mut self, tokens: usize) {
        let kept = self.provisional.len() - tokens;
        for token in self.provisional.drain(kept..).rev() {
            for (start, before) in token.overwritten.into_iter().rev() {
                self.values[start..][..before.len()].copy_from_slice(&before);
            }
        }
    }

    pub fn make_final(&mut self, model: &Model, ranges: &[Range<usize>], multiplier: &Multiplier) {
        let tokens = std::mem::take(&mut self.provisional);
        for (index, layer) in model.layers.iter().enumerate() {
            let updates: Vec<_> = tokens.iter().filter_map(|token| token.deferred.get(&index)).collect();
            if let Mixer::DeltaNet(net) = &layer.mixer
                && !updates.is_empty()
            {
                apply_updates(multiplier, net, &ranges[index], &mut self.values, &updates);
            }
        }
    }
}
