//! Matmuls of weights and activations, whichever kernel works them out.

mod absorb;
mod grouped;
mod jobs;
mod matvec;
mod mma;
mod portable_gemm;
mod prefetch;
mod shape;
mod sum_order;
mod wgmma;

use pronghorn_model::Matrix;

pub use absorb::Absorbed;
pub use jobs::MIN_JOB_TOKENS;
pub use prefetch::Prefetch;
pub use shape::{CODEBOOK_GROUP_TOKENS, block_tokens};
pub use sum_order::{MAX_GROUP_TOKENS, Shapes};

use super::builder::{Builder, Role};
use super::experts::{CachedExperts, copy_weights};
use crate::formats::{Tiling, as_packed};
use crate::launch::{Argument, Launch, Region, Traffic};
use crate::layout::{Order, padded};
use crate::scratch::{self, Buffer, Half};

/// With more rows than a block of kernels/matmul.cu takes, a matrix is read more than once.
const MAX_ROWS_READING_ONCE: usize = 64;
/// From this many tokens, a mixer's projections would crowd the L2 cache as f32.
const MIN_ROWS_FOR_HALVES: usize = 512;
/// Among which a matmul's columns are split.
const MAX_PARTS: usize = 16;

/// The columns that a lane's runs span, which most kernels take in one round.
const ROUND_COLUMNS: usize = 128;
/// The rows of both tiles of a pair together.
const PAIR_ROWS: usize = 32;

/// As in kernels/epilogue.cuh.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Epilogue {
    Store,
    StoreHalves,
    SwiGlu,
    Down,
    BlockOutput,
    Mix,
}

/// A matmul's input: f16 in the order of kernels/input.cuh.
#[derive(Clone, Copy)]
pub struct Activations {
    pub address: Argument,
    /// In elements.
    pub stride: usize,
}

/// A segment of a matmul.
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

    /// The C++ type that multiplies it, with any further arguments that its kernel's template takes.
    fn kind(&self, more: &[usize]) -> String {
        let [a, b] = self.both().map(|matrix| as_packed(matrix.any_format()));
        let more: String = more.iter().map(|argument| format!(", {argument}")).collect();
        format!("Kind<{a}, {b}, {}{more}>", self.routed)
    }

    fn rounds(&self) -> usize {
        self.first.columns().div_ceil(ROUND_COLUMNS)
    }

    /// As in kernels/accumulate.cuh.
    fn table_bytes(&self) -> usize {
        let [a, b] = self.both().map(|matrix| as_packed(matrix.any_format()));
        Tiling::of(a).table + if a == b { 0 } else { Tiling::of(b).table }
    }
}

/// What kernels/route.cu leaves.
#[derive(Clone, Copy)]
pub struct Routing {
    pub experts: usize,
    pub used: usize,
    /// The experts used, and the shared one if there is one.
    pub experts_per_token: usize,
    pub group_tokens: usize,
    pub max_groups: usize,
    pub counters: Argument,
    pub groups: Argument,
    pub members: Argument,
    pub member_stride: usize,
    /// Whether tokens that have no output may be left out.
    pub only_wanted: bool,
    /// None if the experts are all on the card.
    pub cached: Option<CachedExperts>,
}

impl Routing {
    /// The share of the experts that `tokens` are likely to use.
    pub fn share_used(&self, tokens: usize) -> f64 {
        1.0 - (1.0 - self.used as f64 / self.experts as f64).powi(tokens as i32)
    }
}

pub struct Matmul<'a> {
    pub epilogue: Epilogue,
    /// Those of kernels/grouped_matmul.cu are the gate and up matrices, and then the down matrices.
    pub operands: Vec<Operand<'a>>,
    pub input: Activations,
    /// The normalised streams, for `Mix`.
    pub normed: Argument,
    pub routing: Option<Routing>,
    pub prefetch: Option<Prefetch>,
    /// The most parts that the reader of the results can add up.
    pub most_parts: usize,
    pub absorbs: Option<Absorbed<'a>>,
}

impl<'a> Matmul<'a> {
    pub fn new(epilogue: Epilogue, operands: Vec<Operand<'a>>, input: Activations) -> Self {
        let normed = Argument::NULL;
        Self { epilogue, operands, input, normed, routing: None, prefetch: None, most_parts: 1, absorbs: None }
    }

    /// One input by several matrices, with the results side by side.
    pub fn of(matrices: &[&'a Matrix], input: Activations) -> Self {
        let operands = matrices.iter().map(|matrix| Operand::plain(matrix)).collect();
        Self::new(Epilogue::Store, operands, input)
    }

    /// Lets the columns be split among blocks, each of which leaves a part of the sum.
    pub fn split_k(self) -> Self {
        Self { most_parts: MAX_PARTS, ..self }
    }

    fn order(&self, operand: &Operand) -> Order {
        match self.epilogue {
            _ if operand.second.is_some() => Order::AsInput,
            Epilogue::Mix => Order::ByStreams,
            _ => Order::Natural,
        }
    }

    /// The pairs of tiles in one of an operand's matrices.
    pub fn pairs(&self, operand: &Operand) -> usize {
        self.order(operand).rows(operand.first.rows())
            / if operand.second.is_some() { PAIR_ROWS / 2 } else { PAIR_ROWS }
    }

    /// Where each operand's blocks start, and then where the last's end: see kernels/segments.cuh. A block takes
    /// `block_pairs(index)` pairs of the operand with that index. If it is not routed, `sharers` blocks take the same ones.
    fn first_blocks(&self, block_pairs: impl Fn(usize) -> usize, sharers: usize) -> Vec<usize> {
        let ends = self.operands.iter().enumerate().scan(0, |end, (index, operand)| {
            let groups = self.routing.filter(|_| operand.routed).map_or(sharers, |routing| routing.max_groups);
            *end += groups * self.pairs(operand).div_ceil(block_pairs(index));
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    /// Where each operand's results start in a row of the output, and then where the last ends.
    fn first_outputs(&self) -> Vec<usize> {
        let side_by_side = matches!(self.epilogue, Epilogue::Store | Epilogue::StoreHalves);
        let ends = self.operands.iter().scan(0, |end, operand| {
            *end += if side_by_side { 32 * self.pairs(operand) } else { 0 };
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for operand in &self.operands {
            let size = |matrix| self.order(operand).total_bytes(matrix);
            let bytes = size(operand.first) + operand.second.map_or(0, size);
            match self.routing.filter(|_| operand.routed) {
                Some(routing) => traffic.routed = (traffic.routed.0 + bytes, routing.share_used(1)),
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

/// `[token][parts][stride]`, with each matrix's results starting at its index in `columns`.
pub struct Projected {
    pub values: Argument,
    pub stride: usize,
    pub parts: usize,
    pub columns: Vec<usize>,
    /// Otherwise they are f32.
    pub are_halves: bool,
}

impl<M> Builder<'_, M> {
    pub fn project<T>(&mut self, label: &'static str, matmul: Matmul, output: Buffer<T>) -> Projected {
        let are_halves = matmul.epilogue == Epilogue::StoreHalves;
        let columns = matmul.first_outputs();
        let stride = columns[matmul.operands.len()];
        Projected {
            parts: self.multiply(label, matmul, output, stride),
            values: output.region().into(),
            stride,
            columns,
            are_halves,
        }
    }

    /// For the kernels that read kernels/projections.cuh.
    pub fn project_for_mixer(&mut self, label: &'static str, matmul: Matmul) -> Projected {
        if self.role().map_or(self.rows >= MIN_ROWS_FOR_HALVES, |role| role == Role::Prompt) {
            let matmul = Matmul { epilogue: Epilogue::StoreHalves, ..matmul };
            self.project(label, matmul, scratch::PROJECTIONS.of_halves())
        } else {
            self.project(label, matmul, scratch::PROJECTIONS)
        }
    }

    /// For a matmul whose epilogue writes the next matmul's input.
    pub fn multiply_into_input(
        &mut self,
        label: &'static str,
        matmul: Matmul,
        output: Buffer<Half>,
        stride: usize,
    ) -> Activations {
        self.multiply(label, matmul, output, stride);
        Activations { address: output.region().into(), stride }
    }

    /// Where the kernel finds each operand's first and second matrix.
    fn locate_weights(&mut self, matmul: &Matmul) -> Vec<[Argument; 2]> {
        let mut staged_bytes = 0;
        let mut addresses = Vec::new();
        for operand in &matmul.operands {
            let cached = matmul.routing.and_then(|routing| routing.cached).filter(|_| operand.routed);
            addresses.push(match (cached.map(|cached| cached.offsets), operand.second) {
                (Some([gate, up, _]), Some(_)) => [gate.into(), up.into()],
                (Some([_, _, down]), None) => [down.into(); 2],
                (None, second) => {
                    let mut locate = |matrix| self.locate_matrix(matrix, matmul.order(operand), &mut staged_bytes);
                    let first = locate(operand.first);
                    [first, second.map_or(first, locate)]
                }
            });
        }
        if staged_bytes > 0 {
            // Matmuls read their weights before they wait.
            self.finish_earlier_launches();
        }
        addresses
    }

    /// A matrix on the host that would cross the link several times is first copied to the card.
    fn locate_matrix(&mut self, matrix: &Matrix, order: Order, staged_bytes: &mut usize) -> Argument {
        let tiles = self.layout.tiles(matrix, order, self.is_on_host);
        if !matches!(tiles, Argument::Address(Region::HostWeights, _)) || self.rows <= MAX_ROWS_READING_ONCE {
            return tiles;
        }
        let bytes = order.total_bytes(matrix);
        let staged = self.layout.scratch(scratch::STAGED_WEIGHTS, *staged_bytes + bytes).offset_by(*staged_bytes);
        *staged_bytes += bytes;
        let copy = copy_weights("MATRIX", self.card.multiprocessors);
        self.push(copy.argument("from", tiles).argument("to", staged).argument("bytes", bytes));
        staged
    }

    /// With the fastest kernel for this card and this many tokens.
    fn plan(&mut self, matmul: &Matmul) -> Plan {
        self.plan_grouped(matmul)
            .or_else(|| self.plan_wgmma(matmul))
            .or_else(|| self.plan_portable_gemm(matmul))
            .or_else(|| self.plan_matvec(matmul))
            .unwrap_or_else(|| self.plan_mma(matmul))
    }

    /// Returns how many rows of the output each token has.
    pub fn multiply<T>(
        &mut self,
        label: &'static str,
        matmul: Matmul,
        output: Buffer<T>,
        output_stride: usize,
    ) -> usize {
        let Matmul { epilogue, ref operands, routing, .. } = matmul;
        let Plan { launch, parts, kinds } = self.plan(&matmul);
        let mut distinct = kinds.clone();
        distinct.sort();
        distinct.dedup();

        let name = match epilogue {
            Epilogue::Store => "STORE",
            Epilogue::StoreHalves => "STORE_HALVES",
            Epilogue::SwiGlu => "SWIGLU",
            Epilogue::Down => "DOWN",
            Epilogue::BlockOutput => "BLOCK_OUTPUT",
            Epilogue::Mix => "MIX",
        };
        let rows_per_token = routing.map_or(parts, |routing| routing.experts_per_token);
        let output = self.per_row(output, rows_per_token * output_stride);
        let weights = self.locate_weights(&matmul);
        let cached = routing.and_then(|routing| routing.cached);
        let launch = launch
            .label(label)
            .traffic(matmul.traffic())
            .constants([("PARTS", parts), ("ROWS_PER_TOKEN", rows_per_token), ("EXPERTS", routing.is_some().into())])
            .constants([("SEGMENTS", operands.len()), ("WIDTH", self.width)])
            .constants([("CACHED", cached.is_some().into())])
            .constants([("FILLS_CACHE", cached.is_some_and(|cached| cached.fills_cache).into())])
            .switch("BY_RANK", cached.is_some_and(|cached| cached.by_rank))
            .define("EPILOGUE", name)
            .define("KINDS", distinct.join(", "))
            .array("kind", kinds.iter().map(|kind| distinct.partition_point(|other| other < kind)))
            .array("first_output", matmul.first_outputs())
            .array("pairs", operands.iter().map(|operand| matmul.pairs(operand)))
            .array("columns", operands.iter().map(|operand| padded(operand.first.columns())))
            .array("first", weights.iter().map(|[first, _]| *first))
            .array("second", weights.iter().map(|[_, second]| *second));
        let matrices = operands.iter().flat_map(Operand::both);
        let launch = launch
            .array("tables", matrices.map(|matrix| self.layout.table(matrix.any_format())))
            .argument("tokens", self.row_count())
            .argument("input", matmul.input.address)
            .argument("input_stride", matmul.input.stride)
            .argument("output", output)
            .argument("output_stride", output_stride)
            .argument("normed", matmul.normed)
            .argument("locations", cached.map_or(Argument::NULL, |cached| cached.locations))
            .argument("counters", routing.map_or(Argument::NULL, |routing| routing.counters))
            .argument("groups", routing.map_or(Argument::NULL, |routing| routing.groups))
            .argument("members", routing.map_or(Argument::NULL, |routing| routing.members))
            .argument("member_stride", routing.map_or(0, |routing| routing.member_stride));
        let launch = self.with_scales(launch, operands);
        let launch = self.with_absorbed(launch, &matmul);
        self.link_prefetches(&launch, &matmul, weights[0][0]);
        self.push(launch);
        rows_per_token
    }

    /// Only a launch that has a matrix with scales gets the code that applies them.
    fn with_scales(&mut self, launch: Launch, operands: &[Operand]) -> Launch {
        let scales = operands.iter().flat_map(Operand::both).map(Matrix::scales);
        if scales.clone().all(|scales| scales.is_none()) {
            return launch;
        }
        let addresses = scales.map(|scales| scales.map_or(Argument::NULL, |scales| self.layout.vector(scales)));
        launch.switch("SCALED", true).array("scales", addresses)
    }
}
