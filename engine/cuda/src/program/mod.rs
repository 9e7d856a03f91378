//! Programs: the launches of a step, written with no device at hand.
//!
//! A program serves every step of up to its number of tokens, since kernels take the true counts from the step's
//! description. The head is a program of its own, as a step's outputs are unrelated in number to its tokens.

mod attention;
mod delta_net;
mod feed_forward;
mod gemm;
mod matmul;
mod ngram;
mod product;
mod residual;
mod shape;
mod support;

use std::collections::HashMap;
use std::convert::Infallible;

use pronghorn_model::{
    Attention, Blocks, DeltaNet, Entry, Experts, FeedForward, Limits, MAX_EDITS, MAX_TOP_LOGPROBS, Matrix, Mlp, Model,
    Ngram, forward,
};

use crate::description::{DeviceDraw, Division, OUTPUT_COUNT, TOKEN_COUNT};
use crate::formats::as_packed;
use crate::launch::{Argument, Launch, Region};
use crate::layout::{Layout, Order, padded};
use crate::{Card, Result};
use product::Product;
use shape::{Problem, Shape};

pub const LOGITS: Region = Region::Scratch("logits");
/// The time at which each launch of the step began, and then the end: the body's, then from its `first_stamp` the head's.
pub const STAMPS: Region = Region::Scratch("stamps");
const COUNTERS: Region = Region::Scratch("counters");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Every sequence has one token.
    Decode,
    Mixed,
    Head,
}

pub struct Program {
    pub purpose: Purpose,
    /// Tokens, or for the head outputs.
    pub rows: usize,
    pub launches: Vec<Launch>,
    /// Of the last block's result.
    pub pending_parts: usize,
    pub first_stamp: usize,
}

/// Everything about how a model runs on a card.
pub struct Blueprint {
    /// For each purpose, the smallest first.
    pub programs: Vec<Program>,
    pub layout: Layout,
    pub division: Division,
}

impl Blueprint {
    pub fn new(model: &Model, limits: &Limits, card: &Card) -> Result<Self> {
        support::check(model, limits)?;
        let doubling = |from: usize, most: usize| {
            (0..).map(move |power| from << power).take_while(move |&rows| rows < most).chain([most])
        };
        let mixed =
            doubling(16, limits.batch_tokens).filter(|&rows| rows == limits.batch_tokens || ![32, 128].contains(&rows));
        let sizes = (doubling(1, limits.slots.min(limits.batch_tokens)).map(|rows| (Purpose::Decode, rows)))
            .chain(mixed.map(|rows| (Purpose::Mixed, rows)))
            .chain(doubling(1, limits.batch_outputs.max(1)).map(|rows| (Purpose::Head, rows)));

        let (mut layout, division) = (Layout::default(), Division::new(model, card));
        let (mut programs, mut shapes) = (Vec::<Program>::new(), HashMap::new());
        for (purpose, rows) in sizes {
            let bodies = programs.iter().filter(|body| purpose == Purpose::Head && body.purpose != Purpose::Head);
            let first_stamp = bodies.map(|body| body.launches.len()).max().unwrap_or(0);
            let program = Program { purpose, rows, launches: Vec::new(), pending_parts: 0, first_stamp };
            let mut writer = Writer {
                model,
                limits,
                card,
                division,
                layout: &mut layout,
                shapes: &mut shapes,
                program,
                counters: 0,
                weighted: purpose == Purpose::Head
                    && model.layers.last().is_some_and(|layer| matches!(layer.feed, FeedForward::Experts(_))),
            };
            let Ok(()) = if purpose == Purpose::Head {
                writer.head(&model.output_entry, &model.output)
            } else {
                forward(model, &mut writer)
            };
            programs.push(writer.finish());
        }
        layout.reserve(Region::State, limits.slots * layout.slot_bytes);
        layout.reserve(Region::Step, division.description_bytes(limits, model.vocabulary));
        // Only now is the size of a slot known.
        for launch in programs.iter_mut().flat_map(|program| &mut program.launches) {
            if launch.arguments.iter().any(|argument| matches!(argument, Argument::Address(Region::State, _))) {
                *launch = launch.clone().argument("slot_bytes", layout.slot_bytes);
            }
        }
        Ok(Self { programs, layout, division })
    }
}

struct Writer<'a> {
    model: &'a Model,
    limits: &'a Limits,
    card: &'a Card,
    division: Division,
    layout: &'a mut Layout,
    shapes: &'a mut HashMap<Problem, Shape>,
    program: Program,
    /// How many have been handed out.
    counters: usize,
    /// Whether the last block's parts are experts, each with its weight.
    weighted: bool,
}

impl Writer<'_> {
    fn rows(&self) -> usize {
        self.program.rows
    }

    fn sequences(&self) -> usize {
        self.rows().min(self.limits.slots)
    }

    fn is_head(&self) -> bool {
        self.program.purpose == Purpose::Head
    }

    /// Where the step's description has the true number of rows.
    fn row_count(&self) -> Argument {
        Argument::Address(Region::Step, if self.is_head() { OUTPUT_COUNT } else { TOKEN_COUNT })
    }

    /// Scratch memory with this many bytes for each row.
    fn per_row(&mut self, name: &'static str, bytes: usize) -> Argument {
        self.layout.scratch(name, self.program.rows * bytes)
    }

    /// Scratch memory for a product's input.
    fn input(&mut self, name: &'static str, columns: usize) -> Argument {
        let region = if padded(columns) == columns { Region::Scratch(name) } else { Region::Padded(name, columns) };
        self.layout.reserve(region, self.rows() * 2 * padded(columns))
    }

    /// Integers that are zero at the start of every step.
    fn counters(&mut self, count: usize) -> Argument {
        self.counters += count;
        self.layout.reserve(COUNTERS, 4 * self.counters);
        Argument::Address(COUNTERS, 4 * (self.counters - count))
    }

    fn push(&mut self, launch: Launch) {
        let stamp = 8 * (self.program.first_stamp + self.program.launches.len());
        self.layout.reserve(STAMPS, stamp + 16);
        self.program
            .launches
            .push(launch.argument("step", Region::Step).argument("stamp", Argument::Address(STAMPS, stamp)));
    }

    fn finish(mut self) -> Program {
        if !self.is_head() {
            let counters = self.layout.reserve(COUNTERS, 0);
            let embed = &mut self.program.launches[0];
            *embed = embed.clone().argument("counters", counters).argument("counter_count", self.counters);
        }
        self.program
    }
}

type Written = std::result::Result<(), Infallible>;

impl Blocks for Writer<'_> {
    type Error = Infallible;

    fn embed(&mut self, embedding: &Matrix) -> Written {
        let launch = Launch::new("embed", [self.rows(), 1], 128)
            .constants([("WIDTH", self.model.width), ("STREAMS", self.model.streams)])
            .define("Format", as_packed(embedding.format()).name())
            .argument("tiles", self.layout.tiles(embedding, Order::Natural))
            .argument("table", self.layout.table(embedding.format()))
            .argument("residual", self.residual());
        self.push(launch);
        Ok(())
    }

    fn ngram(&mut self, ngram: &Ngram) -> Written {
        self.write_ngram(ngram);
        Ok(())
    }

    fn attention(&mut self, layer: usize, entry: &Entry, attention: &Attention) -> Written {
        let input = self.enter(entry);
        self.write_attention(layer, attention, input);
        Ok(())
    }

    fn delta_net(&mut self, layer: usize, entry: &Entry, net: &DeltaNet) -> Written {
        let input = self.enter(entry);
        self.write_delta_net(layer, net, input);
        Ok(())
    }

    fn dense(&mut self, _: usize, entry: &Entry, mlp: &Mlp) -> Written {
        let input = self.enter(entry);
        self.write_mlps(&[mlp], None, input);
        Ok(())
    }

    fn experts(&mut self, _: usize, entry: &Entry, experts: &Experts) -> Written {
        let input = self.enter(entry);
        self.write_experts(experts, input);
        Ok(())
    }

    fn head(&mut self, entry: &Entry, output: &Matrix) -> Written {
        if !self.is_head() {
            return Ok(());
        }
        let input = self.enter(entry);
        let logits = self.project("head", Product::of(&[output], input), LOGITS);
        let launch = Launch::new("sample", [self.rows(), 1], 1024)
            .constants([("VOCABULARY", self.model.vocabulary), ("STRIDE", logits.stride)])
            .constants([("MOST_EDITS", MAX_EDITS), ("TOP_LOGPROBS", MAX_TOP_LOGPROBS)])
            .argument("logits", logits.values)
            .argument("unedited", self.per_row("unedited", 4 * MAX_EDITS))
            .argument("draws", self.layout.reserve(Region::Draws, self.program.rows * size_of::<DeviceDraw>()));
        self.push(launch);
        Ok(())
    }
}
