//! How a matmul is divided among blocks and warps.
//!
//! A matmul of few tokens takes microseconds, so what matters is that its blocks cover the multiprocessors evenly and
//! are all resident at once. Every division is tried against a rough model of the time. The choice depends only on
//! the sizes and the card, never on a measurement, so the same input always gives the same output.

use super::sum_order::SumOrder;
use super::{Matmul, Operand, ROUND_COLUMNS};
use crate::Card;
use crate::formats::{Tiling, as_packed};
use crate::launch::RESERVED_SHARED_BYTES;

pub const MAX_STAGES: usize = 7;
/// A block's shared memory beside its stages, and what the driver keeps for it.
const OTHER_SHARED_BYTES: usize = 3072;
/// With this many warps for each multiprocessor the waves overlap, which the model ignores, and a plain division wins.
const PLENTY_OF_WARPS: usize = 48;

// The model's constants, in cycles of one multiprocessor.
const WEIGHT_BYTES_A_CYCLE: f64 = 12.5;
const ACTIVATION_BYTES_A_CYCLE: f64 = 32.0;
const WAVE_OVERHEAD: f64 = 6000.0;
const MEMORY_LATENCY: f64 = 1500.0;
// A warp's instructions for a unit: to decode each column, to multiply it by each token, and for the loop.
const COLUMN_INSTRUCTIONS: f64 = 2.2;
const COLUMN_TOKEN_INSTRUCTIONS: f64 = 0.09;
const UNIT_INSTRUCTIONS: f64 = 100.0;
const WARP_SCHEDULERS: f64 = 4.0;
/// The cycles between two instructions of a warp that has a scheduler to itself.
const SINGLE_WARP_ISSUE_CYCLES: f64 = 2.2;
// Adding up each further part, and each further warp's sums: a fixed cost, and one for each token.
const PART_CYCLES: usize = 60;
const PART_TOKEN_CYCLES: usize = 8;
const K_WARP_CYCLES: usize = 20;
const K_WARP_TOKEN_CYCLES: usize = 4;
/// The model's time is multiplied by this for a division that has measured best.
const KNOWN_BEST_FACTOR: f64 = 0.3;
/// The largest matrix that is prefetched whole into the L2 cache.
const MAX_PREFETCH_BYTES: usize = 3 << 20;
/// An operand is wide if its format takes this many times the bytes of the main operand's.
const WIDE_FORMAT_RATIO: f64 = 1.4;
/// With more tokens a matmul is long enough to hide a wide operand.
const MAX_SPREAD_TOKENS: usize = 4;
/// Experts in a codebook format take up to this many tokens in a group of their own size. They measure fastest with
/// two column warps, and a group of eight leaves no room for that beside their table.
pub const CODEBOOK_GROUP_TOKENS: usize = 4;
/// With this many warps for each multiprocessor, experts stream best with as many blocks at once as fit.
const STREAMING_WARPS: usize = 8;
/// Of a block that takes one pair of tiles. It has one warp more if each then has one unit.
const NARROW_K_WARPS: usize = 2;
const NARROW_RESIDENT_BLOCKS: usize = 2;

/// The constants of the same names in kernels/matmul.cu.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub tokens: usize,
    pub row_warps: usize,
    pub k_warps: usize,
    pub parts: usize,
    /// The blocks that share a multiprocessor.
    pub resident: usize,
    /// The shared memory that this leaves for a block's tables and stages.
    budget: usize,
    /// A wide operand has this many times the column warps, and so many times fewer row warps.
    spread: usize,
}

/// What the choice of a shape depends on, for one operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Work {
    pairs: usize,
    /// Groups of tokens, as many as are likely.
    groups: usize,
    units: usize,
    unit_columns: usize,
    /// Of a pair of tiles.
    unit_bytes: usize,
    table_bytes: usize,
    is_wide: bool,
}

impl Work {
    fn column_bytes(&self) -> f64 {
        self.unit_bytes as f64 / self.unit_columns as f64
    }
}

/// The rows of activations that a block takes, if there are `rows` for each matrix.
pub fn block_tokens(rows: usize) -> usize {
    if rows <= 2 { 2 } else { rows.next_power_of_two().clamp(8, 64) }
}

/// The warps on a multiprocessor, as the registers that the kernel needs allow.
pub fn max_warps(tokens: usize) -> usize {
    match tokens {
        ..=8 => 24,
        16 => 16,
        32 => 12,
        _ => 8,
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Problem {
    pub works: Vec<Work>,
    tokens: usize,
    most_parts: usize,
    routed: bool,
}

impl Problem {
    /// A block takes `tokens` of the rows.
    pub fn new(matmul: &Matmul, rows: usize, tokens: usize) -> Self {
        let work = |operand: &Operand| {
            let formats = operand.both().map(|matrix| as_packed(matrix.any_format()));
            let [a, b] = formats.map(Tiling::of);
            let unit_columns = a.unit_columns().max(b.unit_columns());
            let groups = matmul.routing.filter(|_| operand.routed).map_or(rows.div_ceil(tokens), |routing| {
                ((routing.share_used(rows) * routing.experts as f64).round() as usize).max(rows * routing.used / tokens)
            });
            Work {
                pairs: matmul.pairs(operand),
                groups,
                units: operand.first.columns().div_ceil(unit_columns),
                unit_columns,
                unit_bytes: a.tile_bytes(unit_columns) + b.tile_bytes(unit_columns),
                table_bytes: operand.table_bytes(),
                is_wide: false,
            }
        };
        let mut problem = Self {
            works: matmul.operands.iter().map(work).collect(),
            tokens,
            most_parts: matmul.most_parts,
            routed: matmul.routing.is_some(),
        };
        let wide_bytes = WIDE_FORMAT_RATIO * problem.main().column_bytes();
        problem.works.iter_mut().for_each(|work| work.is_wide = work.column_bytes() >= wide_bytes);
        problem
    }

    pub fn solve(&self, card: &Card) -> Shape {
        // Wide formats with many tokens may leave a small card no room to load one stage during another.
        let best = self.best_shape(card, 2).or_else(|| self.best_shape(card, 1));
        self.spread(best.expect("two warps with one stage fit every supported card"), card)
    }

    /// The shared expert, and other small matrices of wide formats, get few stages. They would keep the whole launch
    /// waiting through their rounds, so they take more blocks with fewer rounds each, unless that adds a wave.
    fn spread(&self, shape: Shape, card: &Card) -> Shape {
        let waves = |shape: &Shape| self.blocks(shape).div_ceil(shape.resident * card.multiprocessors);
        let fits = |wider: &Shape| {
            let adds_a_wave = waves(&shape) == 1 && waves(wider) > 1;
            self.tokens <= MAX_SPREAD_TOKENS && !adds_a_wave && wider.shared_bytes(&self.works) <= shape.budget
        };
        let divisors = (2..=shape.row_warps).rev().filter(|&spread| shape.row_warps.is_multiple_of(spread));
        divisors.map(|spread| Shape { spread, ..shape }).find(fits).unwrap_or(shape)
    }

    /// As many as are likely to have work.
    fn blocks(&self, shape: &Shape) -> usize {
        self.works.iter().map(|work| work.pairs.div_ceil(shape.of(work).row_warps) * work.groups * shape.parts).sum()
    }

    pub fn launched_warps(&self, shape: &Shape) -> usize {
        self.blocks(shape) * shape.row_warps * shape.k_warps
    }

    /// The fastest shape that sums in this order, and its cycles. None if no such shape fits.
    pub fn solve_in_order(&self, SumOrder { k_warps, parts }: SumOrder, card: &Card) -> Option<(f64, Shape)> {
        let layouts = (1..=8).flat_map(|row_warps| (1..=8).map(move |resident| (row_warps, resident)));
        let shapes = layouts.filter_map(|(row_warps, resident)| self.shape(row_warps, k_warps, parts, resident, card));
        let main = self.main();
        let (overlapped, in_turns): (Vec<_>, Vec<_>) = shapes.partition(|shape| shape.stages(main) > 1);
        let shapes = if overlapped.is_empty() { in_turns } else { overlapped };
        let known = self.known_best(self.warps(), main, card);
        let cost = |shape: &Shape| self.cost(shape, known, card);
        let best = shapes.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b)))?;
        Some((self.cycles(&best, main, card), best))
    }

    /// That the launch would have with one column warp and one part.
    fn warps(&self) -> usize {
        self.works.iter().map(|work| work.pairs * work.groups).sum()
    }

    /// Ranks shapes by the model's cycles, except that those with the `known` best row and column warps come first.
    fn cost(&self, shape: &Shape, known: Option<(usize, usize)>, card: &Card) -> f64 {
        match known == Some((shape.row_warps, shape.k_warps)) {
            true if self.is_streaming(card) => 1.0 / shape.resident as f64,
            is_known => self.cycles(shape, self.main(), card) * if is_known { KNOWN_BEST_FACTOR } else { 1.0 },
        }
    }

    /// The operand with the most work.
    fn main(&self) -> &Work {
        self.works.iter().max_by_key(|work| work.pairs * work.groups).unwrap_or(&self.works[0])
    }

    fn most_parts(&self) -> usize {
        self.main().units.min(self.most_parts)
    }

    /// None if the card has too few registers or too little shared memory for it.
    fn shape(&self, row_warps: usize, k_warps: usize, parts: usize, resident: usize, card: &Card) -> Option<Shape> {
        let budget = ((card.shared_bytes + RESERVED_SHARED_BYTES) / resident).saturating_sub(OTHER_SHARED_BYTES);
        let shape = Shape { tokens: self.tokens, row_warps, k_warps, parts, resident, budget, spread: 1 };
        let fits = resident * row_warps * k_warps <= max_warps(self.tokens)
            && 32 * row_warps * k_warps >= self.tokens
            && shape.shared_bytes(&self.works) <= budget;
        fits.then_some(shape)
    }

    fn best_shape(&self, card: &Card, fewest_stages: usize) -> Option<Shape> {
        let warps = self.warps();
        let main = self.main();
        let plentiful = warps >= PLENTY_OF_WARPS * card.multiprocessors;
        let max_parts = if plentiful { 1 } else { self.most_parts() };
        let known = self.known_best(warps, main, card);
        if let Some(shape) = self.narrow_shape(card).filter(|shape| shape.stages(main) >= fewest_stages) {
            return Some(shape);
        }
        let mut best: Option<(f64, Shape)> = None;
        for (row_warps, k_warps) in (1..=8).flat_map(|rows| (1..=16 / rows).map(move |k| (rows, k))) {
            for (parts, resident) in (1..=max_parts).flat_map(|parts| (1..=8).map(move |resident| (parts, resident))) {
                let Some(shape) = self.shape(row_warps, k_warps, parts, resident, card) else { continue };
                if k_warps <= main.units.div_ceil(parts) && shape.stages(main) >= fewest_stages {
                    let cost = self.cost(&shape, known, card);
                    best = best.filter(|best| best.0 <= cost).or(Some((cost, shape)));
                }
            }
        }
        best.map(|(_, shape)| shape)
    }

    fn has_small_groups(&self) -> bool {
        self.routed && self.tokens <= 8
    }

    fn is_streaming(&self, card: &Card) -> bool {
        self.has_small_groups() && self.warps() >= STREAMING_WARPS * card.multiprocessors
    }

    /// Without Hopper's early start, nothing hides a launch's last blocks. Experts that are quick to decode therefore
    /// stream best in short blocks of one pair of tiles.
    fn narrow_shape(&self, card: &Card) -> Option<Shape> {
        let main = self.main();
        let suits =
            !card.hopper && self.is_streaming(card) && main.table_bytes == 0 && main.unit_columns > ROUND_COLUMNS;
        let k_warps = if main.units == NARROW_K_WARPS + 1 { main.units } else { NARROW_K_WARPS.min(main.units) };
        self.shape(1, k_warps, 1, NARROW_RESIDENT_BLOCKS, card).filter(|_| suits)
    }

    /// The row and column warps, where measurements overrule the model.
    fn known_best(&self, warps: usize, main: &Work, card: &Card) -> Option<(usize, usize)> {
        match (self.has_small_groups(), warps / card.multiprocessors) {
            // Half the card's warps, so that the down matmul can load its weights beside the one before it.
            (true, ..5) => {
                let rounds = main.units.div_ceil(max_warps(self.tokens) / 2 * card.multiprocessors / warps);
                let k_warps = main.units.div_ceil(rounds).min(8);
                Some((if k_warps >= 4 { 1 } else { 2 }, k_warps))
            }
            (true, STREAMING_WARPS..) if self.tokens == CODEBOOK_GROUP_TOKENS && main.table_bytes > 0 => Some((2, 2)),
            (true, STREAMING_WARPS..) => Some((4, 1)),
            (_, PLENTY_OF_WARPS..) => Some((if self.tokens <= 8 { 4 } else { 8 }, 1)),
            _ => None,
        }
    }

    fn cycles(&self, shape: &Shape, main: &Work, card: &Card) -> f64 {
        let blocks = self.blocks(shape);
        let warps = (shape.row_warps * shape.k_warps) as f64;
        let waiting = |work: &Work| match shape.loads_at_once(work) {
            true => 0.0,
            false => MEMORY_LATENCY / (shape.stages(work) as f64 - 0.5),
        };
        let wave = |blocks: usize| {
            let together = blocks.div_ceil(card.multiprocessors) as f64;
            let spread = blocks as f64 / card.multiprocessors as f64;
            let time = |work: &Work| {
                let for_a_column = COLUMN_INSTRUCTIONS + COLUMN_TOKEN_INSTRUCTIONS * self.tokens.max(8) as f64;
                let instructions = work.unit_columns as f64 * for_a_column + UNIT_INSTRUCTIONS;
                let computing =
                    instructions * SINGLE_WARP_ISSUE_CYCLES.hypot((together * warps / WARP_SCHEDULERS).ceil());
                let activations =
                    together * (2 * self.tokens * shape.k_warps * work.unit_columns) as f64 / ACTIVATION_BYTES_A_CYCLE;
                shape.rounds(work) as f64 * (computing + activations).hypot(waiting(work))
            };
            let weights =
                spread * (shape.row_warps * main.units * main.unit_bytes / shape.parts) as f64 / WEIGHT_BYTES_A_CYCLE;
            if blocks == 0 {
                0.0
            } else {
                WAVE_OVERHEAD + self.works.iter().map(time).fold(0.0, f64::max).hypot(weights)
            }
        };
        let at_once = shape.resident * card.multiprocessors;
        // Parts are written and read again, and warps that share columns must add up their sums.
        let adding = (PART_CYCLES + PART_TOKEN_CYCLES * self.tokens) * (shape.parts - 1)
            + (K_WARP_CYCLES + K_WARP_TOKEN_CYCLES * self.tokens) * (shape.k_warps - 1);
        (blocks / at_once) as f64 * wave(at_once) + wave(blocks % at_once) + adding as f64
    }
}

impl Shape {
    pub fn spread_of(&self, work: &Work) -> usize {
        if work.is_wide { self.spread } else { 1 }
    }

    /// As one operand's blocks have it.
    pub fn of(&self, work: &Work) -> Self {
        let spread = self.spread_of(work);
        Self { row_warps: self.row_warps / spread, k_warps: self.k_warps * spread, spread: 1, ..*self }
    }

    fn rounds(&self, work: &Work) -> usize {
        work.units.div_ceil(self.parts).div_ceil(self.k_warps)
    }

    fn stage_bytes(&self, work: &Work) -> usize {
        (self.k_warps * (self.row_warps * work.unit_bytes + 2 * self.tokens * work.unit_columns)).next_multiple_of(128)
    }

    /// One more than the rounds means that all are loaded at the start, and the last stage is never used.
    pub fn stages(&self, work: &Work) -> usize {
        let room = (self.budget.saturating_sub(work.table_bytes) / self.stage_bytes(work)).clamp(1, MAX_STAGES - 1);
        if self.rounds(work) <= room { self.rounds(work) + 1 } else { room }
    }

    /// Whether every round has a stage of its own.
    pub fn loads_at_once(&self, work: &Work) -> bool {
        self.stages(work) > self.rounds(work)
    }

    /// A minor matrix of a wider format gets few stages, and would keep the whole launch waiting on memory.
    pub fn prefetches(&self, work: &Work) -> bool {
        work.groups == 1 && !self.loads_at_once(work) && work.pairs * work.units * work.unit_bytes < MAX_PREFETCH_BYTES
    }

    pub fn shared_bytes(&self, works: &[Work]) -> usize {
        let bytes = |work| {
            let shape = self.of(work);
            let stages = shape.stages(work).min(shape.rounds(work)) * shape.stage_bytes(work);
            let sums = 1024 * self.tokens.div_ceil(8) * self.row_warps * self.k_warps;
            (work.table_bytes + stages).max(if shape.k_warps > 1 { sums } else { 0 })
        };
        works.iter().map(bytes).max().unwrap_or(0)
    }
}
