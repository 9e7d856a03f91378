//! One pass of a batch through the model. Activations are `[tokens][values]`, the sequences one after another.

use std::convert::Infallible;
use std::time::Instant;

use pronghorn_model::{
    Attention, Batch, Blocks, DeltaNet, Entry, Experts, KernelTime, Matrix, Mlp, Model, Ngram, Sequence,
};

use crate::math::Turn;
use crate::matmul::Multiplier;
use crate::residual::Residual;
use crate::state::State;

pub struct Token<'a> {
    pub sequence: &'a Sequence<'a>,
    pub id: u32,
    pub position: usize,
    pub turn: Turn,
}

pub struct Step<'a> {
    pub model: &'a Model,
    pub batch: &'a Batch<'a>,
    pub tokens: Vec<Token<'a>>,
    pub multiplier: &'a Multiplier,
    pub state: &'a mut State,
    pub residual: Residual<'a>,
    pub logits: Vec<f32>,
    profile: Option<&'a mut Vec<KernelTime>>,
}

impl<'a> Step<'a> {
    pub fn new(
        model: &'a Model,
        batch: &'a Batch,
        multiplier: &'a Multiplier,
        state: &'a mut State,
        profile: Option<&'a mut Vec<KernelTime>>,
    ) -> Self {
        let mut tokens = Vec::new();
        for sequence in &batch.sequences {
            if sequence.position == 0 {
                state.slots[sequence.slot].fill(0.0);
            }
            let token = |(position, &id)| Token { sequence, id, position, turn: Turn::new(&model.rotation, position) };
            tokens.extend((sequence.position..).zip(sequence.tokens).map(token));
        }
        multiplier.take_weight_bytes();
        let residual = Residual { model, multiplier, values: Vec::new() };
        Self { model, batch, tokens, multiplier, state, residual, logits: Vec::new(), profile }
    }

    fn timed(&mut self, name: &str, work: impl FnOnce(&mut Self)) -> Result<(), Infallible> {
        let start = Instant::now();
        work(self);
        if let Some(profile) = &mut self.profile {
            let index = profile.iter().position(|time| time.name == name).unwrap_or_else(|| {
                profile.push(KernelTime { name: name.into(), ..KernelTime::default() });
                profile.len() - 1
            });
            profile[index].calls += 1;
            profile[index].seconds += start.elapsed().as_secs_f64();
            profile[index].bytes += self.multiplier.take_weight_bytes() as f64;
        }
        Ok(())
    }

    fn block(
        &mut self,
        name: &str,
        entry: &Entry,
        body: impl FnOnce(&mut Self, &[f32]) -> Vec<f32>,
    ) -> Result<(), Infallible> {
        self.timed(name, |step| {
            let (input, shares) = step.residual.read(entry);
            let result = body(step, &input);
            step.residual.write_back(&result, &shares);
        })
    }

    /// Nothing carries the last layer's result to later tokens, so from there on only the outputs' rows are computed.
    fn feed_forward(
        &mut self,
        layer: usize,
        name: &str,
        entry: &Entry,
        body: impl FnOnce(&mut Self, &[f32]) -> Vec<f32>,
    ) -> Result<(), Infallible> {
        if layer + 1 == self.model.layers.len() {
            self.residual.keep_rows(&self.batch.output_rows());
        }
        if self.residual.values.is_empty() { Ok(()) } else { self.block(name, entry, body) }
    }
}

impl Blocks for Step<'_> {
    type Error = Infallible;

    fn embed(&mut self, embedding: &Matrix) -> Result<(), Infallible> {
        let mut row = vec![0.0; self.model.width];
        for token in &self.tokens {
            embedding.decode_row(0, token.id as usize, &mut row);
            (0..self.model.streams).for_each(|_| self.residual.values.extend(&row));
        }
        Ok(())
    }

    fn ngram(&mut self, ngram: &Ngram) -> Result<(), Infallible> {
        self.timed("n-gram", |step| step.add_ngram_embedding(ngram))
    }

    fn attention(&mut self, layer: usize, entry: &Entry, attention: &Attention) -> Result<(), Infallible> {
        self.block("attention", entry, |step, input| step.attend(layer, attention, input))
    }

    fn delta_net(&mut self, layer: usize, entry: &Entry, net: &DeltaNet) -> Result<(), Infallible> {
        self.block("delta net", entry, |step, input| step.run_delta_net(layer, net, input))
    }

    fn dense(&mut self, layer: usize, entry: &Entry, mlp: &Mlp) -> Result<(), Infallible> {
        self.feed_forward(layer, "feed-forward", entry, |step, input| step.run_mlp(mlp, input))
    }

    fn experts(&mut self, layer: usize, entry: &Entry, experts: &Experts) -> Result<(), Infallible> {
        self.feed_forward(layer, "experts", entry, |step, input| step.run_experts(experts, input))
    }

    fn head(&mut self, entry: &Entry, output: &Matrix) -> Result<(), Infallible> {
        if self.batch.outputs.is_empty() {
            return Ok(());
        }
        self.timed("head", |step| {
            step.logits = step.multiplier.one(output, &step.residual.read(entry).0);
        })
    }
}
