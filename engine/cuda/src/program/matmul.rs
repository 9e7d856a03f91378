//! Launches of kernels/matmul.cu.

use pronghorn_model::Matrix;

use super::Writer;
use super::shape::{MOST_STAGES, Problem, most_warps};
use crate::formats::as_packed;
use crate::launch::{Argument, Launch, Region, Traffic};
use crate::layout::packed_bytes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Store,
    SwiGlu,
    Down,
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

    /// The pairs of tiles in one of its matrices.
    pub fn pairs(&self) -> usize {
        self.first.rows().div_ceil(if self.second.is_some() { 16 } else { 32 })
    }

    fn bytes(&self) -> usize {
        let matrices = [self.first].into_iter().chain(self.second);
        matrices.map(|matrix| matrix.count() * packed_bytes(matrix.format(), matrix.rows(), matrix.columns())).sum()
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
    pub weights: Argument,
}

impl Routing {
    /// The share of the experts that `tokens` are likely to use.
    pub fn share_used(&self, tokens: usize) -> f64 {
        1.0 - (1.0 - self.used as f64 / self.experts as f64).powi(tokens as i32)
    }
}

pub struct Product<'a> {
    pub finish: Finish,
    pub operands: Vec<Operand<'a>>,
    pub input: Argument,
    pub input_stride: usize,
    /// The entries' weights for `Down`, or the normalised streams for `Mix`.
    pub factors: Argument,
    pub routing: Option<Routing>,
    /// Whether the reader of the results can add up parts.
    pub may_cut: bool,
}

impl<'a> Product<'a> {
    pub fn new(finish: Finish, operands: Vec<Operand<'a>>, input: Argument, input_stride: usize) -> Self {
        Self { finish, operands, input, input_stride, factors: Argument::NULL, routing: None, may_cut: false }
    }

    /// Where each operand's results start in a row of the output, and then where the last ends.
    fn first_outputs(&self) -> Vec<usize> {
        let side_by_side = self.finish == Finish::Store;
        let ends = self.operands.iter().scan(0, |end, operand| {
            *end += if side_by_side { 32 * operand.pairs() } else { 0 };
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }
}

/// `[token][parts][stride]` f32, with each matrix's results starting at its entry in `columns`.
pub struct Projected {
    pub values: Argument,
    pub stride: usize,
    pub parts: usize,
    pub columns: Vec<usize>,
}

impl Writer<'_> {
    /// Multiplies one input by several matrices.
    pub(super) fn project(
        &mut self,
        label: &'static str,
        matrices: &[&Matrix],
        input: Argument,
        output: Region,
        may_cut: bool,
    ) -> Projected {
        let operands = matrices.iter().map(|matrix| Operand::plain(matrix)).collect();
        let product = Product { may_cut, ..Product::new(Finish::Store, operands, input, matrices[0].columns()) };
        let columns = product.first_outputs();
        let stride = columns[matrices.len()];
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
        let problem = Problem::new(&product, self.rows());
        let shape = *self.shapes.entry(problem.clone()).or_insert_with(|| problem.solve(self.card));
        let fan = routing.map_or(shape.parts, |routing| routing.fan);
        let token_groups = self.rows().div_ceil(shape.tokens);

        let (mut kinds, mut kind_of, mut first_blocks) = (Vec::new(), Vec::new(), vec![0]);
        let mut traffic = Traffic::default();
        for (operand, work) in operands.iter().zip(&problem.works) {
            let [a, b] = operand.both().map(|matrix| as_packed(matrix.format()));
            let kind =
                format!("Kind<{a}, {b}, {}, {}, {}>", operand.routed, shape.stages(work), shape.prefetches(work));
            kind_of.push(kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
                kinds.push(kind);
                kinds.len() - 1
            }));
            let routing = routing.filter(|_| operand.routed);
            let groups = routing.map_or(token_groups * shape.parts, |routing| routing.most_groups);
            first_blocks
                .push(first_blocks[first_blocks.len() - 1] + groups * operand.pairs().div_ceil(shape.row_warps));
            match routing {
                Some(routing) => traffic.routed = (operand.bytes(), routing.share_used(1)),
                None => traffic.fixed += operand.bytes(),
            }
        }

        let (name, value_bytes) = match finish {
            Finish::Store => ("STORE", 4),
            Finish::SwiGlu => ("SWIGLU", 2),
            Finish::Down => ("DOWN", 4),
            Finish::Mix => ("MIX", 2),
        };
        let output = self.layout.reserve(output, self.rows() * fan * output_stride * value_bytes);
        let mut launch = Launch::new("matmul", [first_blocks[operands.len()], 1], 32 * shape.row_warps * shape.k_warps)
            .label(label)
            .resident(most_warps(shape.tokens) / (shape.row_warps * shape.k_warps))
            .traffic(traffic)
            .shared(shape.shared_bytes(&problem.works))
            .constants([
                ("TOKENS", shape.tokens),
                ("ROW_WARPS", shape.row_warps),
                ("K_WARPS", shape.k_warps),
                ("PARTS", shape.parts),
            ])
            .constants([("FAN", fan), ("EXPERTS", routing.is_some().into()), ("SEGMENTS", operands.len())])
            .constants([
                ("MOST_STAGES", MOST_STAGES),
                ("ONCE", (self.rows() <= shape.tokens || shape.tokens <= 16).into()),
            ])
            .define("FINISH", name)
            .define("KINDS", kinds.join(", "))
            .array("kind", kind_of)
            .array("first_block", first_blocks)
            .array("first_output", product.first_outputs())
            .array("pairs", operands.iter().map(Operand::pairs))
            .array("columns", operands.iter().map(|operand| operand.first.columns()));
        for (side, (tiles, table)) in [("first", "first_table"), ("second", "second_table")].into_iter().enumerate() {
            let matrices = || operands.iter().map(|operand| operand.both()[side]);
            launch = launch.array(tiles, matrices().map(|matrix| self.layout.tiles(matrix, finish == Finish::Mix)));
            launch = launch.array(table, matrices().map(|matrix| self.layout.table(matrix.format())));
        }
        let launch = launch
            .argument("tokens", self.row_count())
            .argument("token_groups", token_groups)
            .argument("input", product.input)
            .argument("input_stride", product.input_stride)
            .argument("output", output)
            .argument("output_stride", output_stride)
            .argument("factors", product.factors)
            .argument("counters", routing.map_or(Argument::NULL, |routing| routing.counters))
            .argument("groups", routing.map_or(Argument::NULL, |routing| routing.groups))
            .argument("members", routing.map_or(Argument::NULL, |routing| routing.members))
            .argument("member_stride", routing.map_or(0, |routing| routing.member_stride));
        self.push(launch);
        fan
    }
}
