//! Products of weights and activations, whichever kernel works them out.

use pronghorn_model::Matrix;

use super::Writer;
use crate::launch::{Argument, Launch, Region, Traffic};
use crate::layout::{Order, padded};

/// As in kernels/finish.cuh.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Store,
    SwiGlu,
    Down,
    Leave,
    Mix,
}

/// A segment of a product.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub first: &'a Matrix,
    /// The up matrix, if `first` is the gate.
    pub second: Option<&'a Matrix>,
    pub routed: bool,
}

impl<'a> Operand<'a> {
    pub fn plain(matrix: &'a Matrix) -> Self {
        Self { first: matrix, second: None, routed: false }
    }

    pub fn both(&self) -> [&'a Matrix; 2] {
        [self.first, self.second.unwrap_or(self.first)]
    }
}

/// What kernels/route.cu leaves.
#[derive(Clone, Copy)]
pub struct Routing {
    pub experts: usize,
    pub used: usize,
    /// Branches for each token: the experts used, and the shared one if there is one.
    pub fan: usize,
    pub group_tokens: usize,
    pub most_groups: usize,
    pub counters: Argument,
    pub groups: Argument,
    pub members: Argument,
    pub member_stride: usize,
}

impl Routing {
    /// The share of the experts that `tokens` are likely to use.
    pub fn share_used(&self, tokens: usize) -> f64 {
        1.0 - (1.0 - self.used as f64 / self.experts as f64).powi(tokens as i32)
    }
}

/// What the next kernel will read: see kernels/ahead.cuh.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub what: &'static str,
    pub start: Argument,
    /// Of one page, state or expert.
    pub size: usize,
}

pub struct Product<'a> {
    pub finish: Finish,
    pub operands: Vec<Operand<'a>>,
    pub input: Argument,
    pub input_stride: usize,
    /// The normalised streams, for `Mix`.
    pub normed: Argument,
    pub routing: Option<Routing>,
    pub ahead: Option<Ahead>,
    /// Whether the reader of the results can add up parts.
    pub may_cut: bool,
}

impl<'a> Product<'a> {
    pub fn new(finish: Finish, operands: Vec<Operand<'a>>, input: Argument, input_stride: usize) -> Self {
        Self {
            finish,
            operands,
            input,
            input_stride,
            normed: Argument::NULL,
            routing: None,
            ahead: None,
            may_cut: false,
        }
    }

    /// One input by several matrices, with the results side by side.
    pub fn of(matrices: &[&'a Matrix], input: Argument) -> Self {
        let operands = matrices.iter().map(|matrix| Operand::plain(matrix)).collect();
        Self::new(Finish::Store, operands, input, padded(matrices[0].columns()))
    }

    pub fn cut(self) -> Self {
        Self { may_cut: true, ..self }
    }

    fn order(&self) -> Order {
        match self.finish {
            Finish::SwiGlu => Order::AsInput,
            Finish::Mix => Order::ByStreams,
            _ => Order::Natural,
        }
    }

    /// The pairs of tiles in one of an operand's matrices.
    pub fn pairs(&self, operand: &Operand) -> usize {
        self.order().rows(operand.first.rows()) / if operand.second.is_some() { 16 } else { 32 }
    }

    /// Where each operand's results start in a row of the output, and then where the last ends.
    fn first_outputs(&self) -> Vec<usize> {
        let side_by_side = self.finish == Finish::Store;
        let ends = self.operands.iter().scan(0, |end, operand| {
            *end += if side_by_side { 32 * self.pairs(operand) } else { 0 };
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for operand in &self.operands {
            let size = |matrix: &Matrix| {
                matrix.count() * self.order().packed_bytes(matrix.format(), matrix.rows(), matrix.columns())
            };
            let bytes = size(operand.first) + operand.second.map_or(0, size);
            match self.routing.filter(|_| operand.routed) {
                Some(routing) => traffic.routed = (bytes, routing.share_used(1)),
                None => traffic.fixed += bytes,
            }
        }
        traffic
    }
}

/// A kernel's launch with only what is particular to it, and how it divides the work.
pub struct Plan {
    pub launch: Launch,
    pub parts: usize,
    /// For each operand, the C++ type that multiplies it.
    pub kinds: Vec<String>,
}

/// `[token][parts][stride]` f32, with each matrix's results starting at its entry in `columns`.
pub struct Projected {
    pub values: Argument,
    pub stride: usize,
    pub parts: usize,
    pub columns: Vec<usize>,
}

impl Writer<'_> {
    pub(super) fn project(&mut self, label: &'static str, product: Product, output: Region) -> Projected {
        let columns = product.first_outputs();
        let stride = columns[product.operands.len()];
        Projected { parts: self.multiply(label, product, output, stride), values: output.into(), stride, columns }
    }

    /// Returns how many rows of the output each token has.
    pub(super) fn multiply(
        &mut self,
        label: &'static str,
        product: Product,
        output: Region,
        output_stride: usize,
    ) -> usize {
        let Product { finish, ref operands, routing, .. } = product;
        let Plan { launch, parts, kinds } = self.gemm(&product).unwrap_or_else(|| self.matmul(&product));
        let mut distinct = kinds.clone();
        distinct.sort();
        distinct.dedup();

        let (name, value_bytes) = match finish {
            Finish::Store => ("STORE", 4),
            Finish::SwiGlu => ("SWIGLU", 2),
            Finish::Down => ("DOWN", 2),
            Finish::Leave => ("LEAVE", 2),
            Finish::Mix => ("MIX", 2),
        };
        let fan = routing.map_or(parts, |routing| routing.fan);
        let output = self.layout.reserve(output, self.rows() * fan * output_stride * value_bytes);
        let mut launch = (launch.label(label).traffic(product.traffic()))
            .constants([("PARTS", parts), ("FAN", fan), ("EXPERTS", routing.is_some().into())])
            .constants([("SEGMENTS", operands.len()), ("WIDTH", self.model.width)])
            .define("FINISH", name)
            .define("KINDS", distinct.join(", "))
            .array("kind", kinds.iter().map(|kind| distinct.partition_point(|other| other < kind)))
            .array("first_output", product.first_outputs())
            .array("pairs", operands.iter().map(|operand| product.pairs(operand)))
            .array("columns", operands.iter().map(|operand| padded(operand.first.columns())));
        for (side, name) in ["first", "second"].into_iter().enumerate() {
            launch = launch
                .array(name, operands.iter().map(|operand| self.layout.tiles(operand.both()[side], product.order())));
        }
        let matrices = operands.iter().flat_map(Operand::both);
        let launch = launch
            .array("tables", matrices.map(|matrix| self.layout.table(matrix.format())))
            .argument("tokens", self.row_count())
            .argument("input", product.input)
            .argument("input_stride", product.input_stride)
            .argument("output", output)
            .argument("output_stride", output_stride)
            .argument("normed", product.normed)
            .argument("counters", routing.map_or(Argument::NULL, |routing| routing.counters))
            .argument("groups", routing.map_or(Argument::NULL, |routing| routing.groups))
            .argument("members", routing.map_or(Argument::NULL, |routing| routing.members))
            .argument("member_stride", routing.map_or(0, |routing| routing.member_stride));
        self.push(launch);
        fan
    }
}
