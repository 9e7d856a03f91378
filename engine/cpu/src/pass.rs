//! One pass of a step through the model. Activations are `[tokens][values]`, the pieces one after another.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Instant;

use pronghorn_model::{
    Attention, Blocks, DeltaNet, Entry, Experts, Input, KernelTime, Matrix, Mlp, Model, Ngram, Piece, Step,
};

use crate::isa::Isa;
use crate::math::Rope;
use crate::matmul::Multiplier;
use crate::residual::Residual;
use crate::state::State;

pub struct Token<'a> {
    pub piece: &'a Piece<'a>,
    pub id: u32,
    pub position: usize,
    /// Its index among its piece's provisional tokens, if it is one of them.
    pub draft: Option<usize>,
    pub rope: Rope,
}

pub struct Pass<'a> {
    pub model: &'a Model,
    step: &'a Step<'a>,
    pub tokens: Vec<Token<'a>>,
    /// The slot and the tokens of each piece.
    pub piece_rows: Vec<(usize, Range<usize>)>,
    /// The tokens that the residual has rows for: all, and from the last layer on only the outputs'.
    pub active_rows: Vec<usize>,
    pub multiplier: &'a Multiplier,
    pub state: &'a mut State,
    pub residual: Residual<'a>,
    /// `[outputs][width]`
    pub head_inputs: Vec<f32>,
    pub logits: Vec<f32>,
    /// `[tokens][streams][width]`, if there is a draft block to use them.
    pub hidden: Vec<f32>,
    pub margins: Margins,
    profile: Option<&'a mut Vec<KernelTime>>,
}

/// For each output, the least [margin](crate::math::margin) of the last layer's choices. None before that layer.
#[derive(Default)]
pub struct Margins(Option<Vec<f32>>);

impl Margins {
    pub fn is_kept(&self) -> bool {
        self.0.is_some()
    }

    pub fn lower(&mut self, output: usize, margin: f32) {
        if let Some(margins) = &mut self.0 {
            margins[output] = margins[output].min(margin);
        }
    }

    pub fn into_values(self) -> Vec<f32> {
        self.0.unwrap_or_default()
    }
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Model,
        step: &'a Step,
        multiplier: &'a Multiplier,
        state: &'a mut State,
        profile: Option<&'a mut Vec<KernelTime>>,
    ) -> Self {
        let mut tokens = Vec::new();
        let mut piece_rows = Vec::new();
        for piece in &step.pieces {
            let Input::Tokens(ids) = piece.input else { unreachable!("the backend declares no other input") };
            piece_rows.push((piece.slot, tokens.len()..tokens.len() + ids.len()));
            for (position, &id) in (piece.position..).zip(ids) {
                let draft = position.checked_sub(piece.end() - piece.provisional);
                let rope = Rope::new(&model.rotation, piece.images.position(position));
                tokens.push(Token { piece, id, position, draft, rope });
            }
        }
        multiplier.take_weight_bytes();
        Self {
            model,
            step,
            active_rows: (0..tokens.len()).collect(),
            tokens,
            piece_rows,
            multiplier,
            state,
            residual: Residual { model, multiplier, values: Vec::new() },
            head_inputs: Vec::new(),
            logits: Vec::new(),
            hidden: Vec::new(),
            margins: Margins::default(),
            profile,
        }
    }

    pub fn isa(&self) -> Isa {
        self.multiplier.isa
    }

    pub fn active_tokens(&self) -> impl Iterator<Item = &Token<'a>> {
        self.active_rows.iter().map(|&row| &self.tokens[row])
    }

    /// Unless a draft block does, nothing carries the last layer's result to later tokens. So once that layer has
    /// stored what they need of it, only the outputs' rows are computed. Says whether this call dropped the others.
    fn keep_outputs_if_last(&mut self, layer: usize) -> bool {
        let drops = layer + 1 == self.model.layers.len() && !self.margins.is_kept() && !self.has_draft_block();
        if drops {
            self.keep_outputs();
            self.margins = Margins(Some(vec![f32::INFINITY; self.active_rows.len()]));
        }
        drops
    }

    fn keep_outputs(&mut self) {
        self.active_rows = self.step.output_rows();
        self.residual.values = select_rows(&self.residual.values, self.tokens.len(), &self.active_rows);
    }

    fn has_draft_block(&self) -> bool {
        !self.state.hidden_range.is_empty()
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
        self.timed(name, |pass| {
            let (input, shares) = pass.residual.read(entry);
            let result = body(pass, &input);
            pass.residual.write_back(&result, &shares);
        })
    }

    fn feed_forward(
        &mut self,
        layer: usize,
        name: &str,
        entry: &Entry,
        body: impl FnOnce(&mut Self, &[f32]) -> Vec<f32>,
    ) -> Result<(), Infallible> {
        self.keep_outputs_if_last(layer);
        if self.active_rows.is_empty() { Ok(()) } else { self.block(name, entry, body) }
    }
}

/// Some of the `row_count` rows of `values`.
fn select_rows(values: &[f32], row_count: usize, rows: &[usize]) -> Vec<f32> {
    let size = values.len() / row_count;
    rows.iter().flat_map(|row| &values[row * size..][..size]).copied().collect()
}

impl Blocks for Pass<'_> {
    type Error = Infallible;

    fn embed(&mut self, embedding: &Matrix) -> Result<(), Infallible> {
        let Model { width, streams, .. } = *self.model;
        self.residual.values = self.multiplier.pool.make_rows(self.tokens.len(), streams * width, |token, row| {
            let Token { piece, id, position, .. } = self.tokens[token];
            match piece.images.embedding(position) {
                Some(of_image) => row[..width].copy_from_slice(of_image),
                None => embedding.decode_row(0, id as usize, &mut row[..width]),
            }
            (1..streams).for_each(|stream| row.copy_within(..width, stream * width));
        });
        Ok(())
    }

    fn ngram(&mut self, ngram: &Ngram) -> Result<(), Infallible> {
        self.timed("n-gram", |pass| pass.add_ngram_embedding(ngram))
    }

    fn attention(&mut self, layer: usize, entry: &Entry, attention: &Attention) -> Result<(), Infallible> {
        self.timed("attention", |pass| {
            let (input, mut shares) = pass.residual.read(entry);
            let result = if pass.keep_outputs_if_last(layer) {
                shares = select_rows(&shares, pass.tokens.len(), &pass.active_rows);
                let active_input = select_rows(&input, pass.tokens.len(), &pass.active_rows);
                pass.attend(layer, attention, &input, &active_input)
            } else {
                pass.attend(layer, attention, &input, &input)
            };
            pass.residual.write_back(&result, &shares);
        })
    }

    fn delta_net(&mut self, layer: usize, entry: &Entry, net: &DeltaNet) -> Result<(), Infallible> {
        self.block("delta net", entry, |pass, input| pass.run_delta_net(layer, net, input))
    }

    fn dense(&mut self, layer: usize, entry: &Entry, mlp: &Mlp) -> Result<(), Infallible> {
        self.feed_forward(layer, "feed-forward", entry, |pass, input| pass.run_mlp(mlp, input))
    }

    fn experts(&mut self, layer: usize, entry: &Entry, experts: &Experts) -> Result<(), Infallible> {
        self.feed_forward(layer, "experts", entry, |pass, input| pass.run_experts(experts, input))
    }

    fn head(&mut self, entry: &Entry, output: &Matrix) -> Result<(), Infallible> {
        if self.has_draft_block() {
            self.hidden = self.hidden_states(entry);
            self.keep_outputs();
        }
        if self.step.outputs.is_empty() {
            return Ok(());
        }
        self.timed("head", |pass| {
            pass.head_inputs = pass.residual.read(entry).0;
            pass.logits = pass.multiplier.one(output, &pass.head_inputs);
        })
    }
}
