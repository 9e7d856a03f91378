//! The forward pass, written once for all backends.

use crate::{Attention, DeltaNet, Entry, Experts, FeedForward, Layer, Matrix, Mixer, Mlp, Model, Ngram};

/// The operations of a backend. Each is a whole block, with the entry that reads the residual and the write-back that
/// follows. Each backend owns the residual buffer, so it may put off a write-back until the next block.
pub trait Blocks {
    type Error;

    fn embed(&mut self, embedding: &Matrix) -> Result<(), Self::Error>;
    fn ngram(&mut self, ngram: &Ngram) -> Result<(), Self::Error>;
    fn attention(&mut self, layer: usize, entry: &Entry, attention: &Attention) -> Result<(), Self::Error>;
    fn delta_net(&mut self, layer: usize, entry: &Entry, net: &DeltaNet) -> Result<(), Self::Error>;
    fn dense(&mut self, layer: usize, entry: &Entry, mlp: &Mlp) -> Result<(), Self::Error>;
    fn experts(&mut self, layer: usize, entry: &Entry, experts: &Experts) -> Result<(), Self::Error>;
    fn head(&mut self, entry: &Entry, output: &Matrix) -> Result<(), Self::Error>;
}

pub fn forward<B: Blocks>(model: &Model, blocks: &mut B) -> Result<(), B::Error> {
    blocks.embed(&model.embedding)?;
    for (index, layer) in model.layers.iter().enumerate() {
        forward_layer(index, layer, blocks)?;
    }
    blocks.head(&model.output_entry, &model.output)
}

pub fn forward_layer<B: Blocks>(index: usize, layer: &Layer, blocks: &mut B) -> Result<(), B::Error> {
    if let Some(ngram) = &layer.ngram {
        blocks.ngram(ngram)?;
    }
    match &layer.mixer {
        Mixer::Attention(attention) => blocks.attention(index, &layer.mixer_entry, attention)?,
        Mixer::DeltaNet(net) => blocks.delta_net(index, &layer.mixer_entry, net)?,
    }
    match &layer.feed {
        FeedForward::Dense(mlp) => blocks.dense(index, &layer.feed_entry, mlp),
        FeedForward::Experts(experts) => blocks.experts(index, &layer.feed_entry, experts),
    }
}
