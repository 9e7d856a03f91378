//! Launches of kernels/grouped_matmul.cu. Its operands are the gate and up matrices, and then the down matrices.

use pronghorn_gguf::AnyFormat::{IQ1_S, IQ2_XXS, IQ4_NL, Q4_K, Q5_K, Q6_K};

use super::matvec::MAX_MATVEC_TOKENS;
use super::{Matmul, Operand, PAIR_ROWS, Plan, Routing};
use crate::formats::Tiling;
use crate::launch::{Argument, Launch};
use crate::layout::{Order, padded};
use crate::program::builder::{Builder, Role};
use crate::scratch::{self, Half};

/// Larger steps have not been measured, and their groups would crowd shared memory.
const MAX_STEP_TOKENS: usize = 128;
/// On a multiprocessor. More would leave too few registers for a warp's activations.
const MAX_WARPS: usize = 24;
/// A team's loader and its adder.
const OTHER_TEAM_WARPS: usize = 2;
/// Up to this many warps share out a pair of tiles by 128 columns. A wider pair has 256 for each warp.
const MAX_HALF_WARPS: usize = 6;
/// One job loads while another is multiplied. With more in flight, every other load waits longer.
const STAGES: usize = 2;
/// Jobs in a format with a table are small, so they get a further stage if there is room.
const TABLE_STAGES: usize = 3;
/// The adder holds the sums of all of a job's pairs in registers.
const MAX_JOB_PAIRS: usize = 4;
/// A job of a down matrix takes further pairs until it has this many bytes.
const MIN_DOWN_JOB_BYTES: usize = 19 << 10;
/// For the barriers, and for routing.
const OTHER_SHARED_BYTES: usize = 1 << 10;
const ROUTING_SHARED_BYTES: usize = 7 << 10;
/// The most that a kernel may declare, rather than ask for at its launch.
const MAX_STATIC_SHARED_BYTES: usize = 48 << 10;
/// Of one warp and tile.
const SUMS_BYTES: usize = PAIR_ROWS / 2 * MAX_MATVEC_TOKENS * size_of::<f32>();
/// That of bulk copies, at their fastest.
const RING_ALIGNMENT: usize = 128;
/// The limits of kernels/step_groups.cuh for routing in each block.
const MAX_ROUTED_TOKENS: usize = 16;
const MAX_POSSIBLE_GROUPS: usize = 1024;
/// As in kernels/formats/wide_tables.cuh: the room for two tables, and where the second starts.
const WIDE_TABLES_BYTES: usize = 64 << 10;
const SECOND_WIDE_TABLE_AT: usize = 128;
const VECTOR_BYTES: usize = 16;

/// A claim has a job for every so many tokens of the step, up to the most.
const TOKENS_FOR_CLAIMED_JOB: usize = 8;
const MAX_CLAIM_JOBS: usize = 2;
/// The same for formats with a table. They keep a multiprocessor so busy that it cannot make up for a change of group.
const TOKENS_FOR_CLAIMED_TABLE_JOB: usize = 2;
const MAX_CLAIM_TABLE_JOBS: usize = 20;
/// The time from the end of a claim until other teams can read its results, as a number of jobs.
const LAG_JOBS: usize = 3;

impl Operand<'_> {
    fn is_down(&self) -> bool {
        self.second.is_none()
    }

    /// The kernel has been measured with these formats. Only the routed experts have tables.
    fn has_known_formats(&self) -> bool {
        let [first, second] = self.both().map(|matrix| matrix.any_format());
        match self.routed {
            true => first == second && matches!(first, Q4_K | Q5_K | Q6_K | IQ1_S | IQ2_XXS | IQ4_NL),
            false => self.table_bytes() == 0,
        }
    }

    /// The 128 columns that a warp takes of a pair of tiles.
    fn warp_halves(&self) -> usize {
        if self.rounds() > MAX_HALF_WARPS && self.rounds().is_multiple_of(2) { 2 } else { 1 }
    }

    fn k_warps(&self) -> usize {
        self.rounds() / self.warp_halves()
    }

    /// Of each tile, the bytes of 128 columns without their heads. A warp leaves its sums there.
    fn half_bytes(&self) -> [usize; 2] {
        self.both().map(|matrix| 64 * Tiling::of(matrix.any_format()).body)
    }

    fn has_room_for_sums(&self) -> bool {
        self.half_bytes().iter().all(|bytes| self.warp_halves() * bytes >= SUMS_BYTES)
    }

    fn pair_bytes(&self) -> usize {
        self.both().iter().map(|matrix| Tiling::of(matrix.any_format()).tile_bytes(matrix.columns())).sum()
    }

    /// The pairs in a job. The team's warps take as many of them at once as they can.
    fn job_pairs(&self, team_warps: usize) -> usize {
        if !self.is_down() {
            return 1;
        }
        let pairs = Order::Natural.rows(self.first.rows()) / PAIR_ROWS;
        let at_once = team_warps / self.k_warps();
        let is_even =
            |&count: &usize| pairs.is_multiple_of(count) && (count < at_once || count.is_multiple_of(at_once));
        let counts = (1..=MAX_JOB_PAIRS).filter(is_even);
        let is_enough = |&count: &usize| count >= at_once && count * self.pair_bytes() >= MIN_DOWN_JOB_BYTES;
        counts.clone().find(is_enough).or(counts.max()).unwrap_or(1)
    }
}

fn has_table(operands: &[Operand]) -> bool {
    operands.iter().any(|operand| operand.table_bytes() > 0)
}

/// How a block is divided. Its dynamic shared memory has the tables, and then each team's ring.
struct Teams {
    teams: usize,
    team_warps: usize,
    stages: usize,
    stage_bytes: usize,
    ring_bytes: usize,
    /// For each operand.
    tables_at: Vec<usize>,
    tables_end: usize,
}

impl Teams {
    fn warps(&self) -> usize {
        self.teams * (self.team_warps + OTHER_TEAM_WARPS)
    }
}

impl<M> Builder<'_, M> {
    /// As `Widened` in kernels/formats/wide_tables.cuh.
    fn has_wide_table(&self, operand: &Operand) -> bool {
        let format = operand.first.any_format();
        operand.routed && (format == IQ4_NL || format == IQ2_XXS && self.role().is_none())
    }

    /// Where each operand's table starts, and where the last ends. The wide ones come last, since an ordinary table's
    /// addresses take one instruction less if it is first.
    fn place_tables(&self, operands: &[Operand]) -> (Vec<usize>, usize) {
        let ordinary_bytes = |operand: &Operand| match self.has_wide_table(operand) {
            true => 0,
            false => operand.table_bytes().next_multiple_of(RING_ALIGNMENT),
        };
        let wide_start = operands.iter().map(ordinary_bytes).sum();
        let place = |(index, operand): (usize, &Operand)| match (self.has_wide_table(operand), operand.is_down()) {
            (false, _) => operands[..index].iter().map(ordinary_bytes).sum(),
            (true, false) => wide_start,
            (true, true) => wide_start + SECOND_WIDE_TABLE_AT,
        };
        let has_wide = operands.iter().any(|operand| self.has_wide_table(operand));
        (operands.iter().enumerate().map(place).collect(), wide_start + if has_wide { WIDE_TABLES_BYTES } else { 0 })
    }

    /// As `JobTiles` in kernels/held_input.cuh.
    fn job_bytes(&self, operand: &Operand, team_warps: usize) -> usize {
        let has_second_sums = self.role().is_some() && operand.warp_halves() == 2;
        let narrow_tiles = operand.half_bytes().iter().filter(|&&bytes| bytes < SUMS_BYTES).count();
        let spare_bytes = if has_second_sums { narrow_tiles * operand.k_warps() * SUMS_BYTES } else { 0 };
        (operand.job_pairs(team_warps) * (operand.pair_bytes() + spare_bytes)).next_multiple_of(RING_ALIGNMENT)
    }

    fn static_shared_bytes(&self, routing: &Routing) -> usize {
        let groups = routing.max_groups + self.rows.div_ceil(routing.group_tokens);
        let for_routing = if self.rows <= MAX_ROUTED_TOKENS { ROUTING_SHARED_BYTES } else { 0 };
        groups * (2 + routing.group_tokens) * size_of::<u16>() + for_routing + OTHER_SHARED_BYTES
    }

    /// None where the kernel cannot take these operands, or another is the faster.
    fn teams(&self, operands: &[Operand], routing: &Routing) -> Option<Teams> {
        let (first, last) = (operands.first()?, operands.last()?);
        let suits = |operand: &Operand| {
            let columns = if operand.is_down() { last } else { first }.first.columns();
            operand.first.columns() == columns && operand.has_known_formats() && operand.has_room_for_sums()
        };
        let is_whole = !first.is_down() && last.is_down();
        let has_few_tokens = (2..=MAX_STEP_TOKENS).contains(&self.rows) && routing.group_tokens <= MAX_MATVEC_TOKENS;
        let is_decoding_on_hopper = self.card.hopper && self.role() != Some(Role::Prompt);
        if !(is_whole && has_few_tokens && is_decoding_on_hopper && operands.iter().all(suits)) {
            return None;
        }
        let team_warps = first.k_warps().max(last.k_warps());
        let (tables_at, tables_end) = self.place_tables(operands);
        let static_bytes = Some(self.static_shared_bytes(routing)).filter(|&bytes| bytes <= MAX_STATIC_SHARED_BYTES)?;
        let room = self.card.shared_bytes - tables_end - static_bytes;
        // The shared expert's format is usually wider, and its jobs may go one at a time.
        let job_bytes = |operand: &Operand| self.job_bytes(operand, team_warps);
        let stage_bytes = operands.iter().filter(|operand| operand.routed).map(job_bytes).max()?;
        let widest_bytes = operands.iter().map(job_bytes).max()?;
        let teams = (MAX_WARPS / (team_warps + OTHER_TEAM_WARPS)).min(room / widest_bytes.max(STAGES * stage_bytes));
        let team_room = room.checked_div(teams)?;
        let stages = if has_table(operands) { TABLE_STAGES.min(team_room / stage_bytes) } else { STAGES };
        let ring_bytes = widest_bytes.max(stages * stage_bytes);
        Some(Teams { teams, team_warps, stages, stage_bytes, ring_bytes, tables_at, tables_end })
    }

    /// Whether this kernel takes a layer's experts, whose matrices these are.
    pub fn takes_whole_experts(&self, operands: &[Operand], routing: &Routing) -> bool {
        self.teams(operands, routing).is_some()
    }

    /// Whether it does, and each of its blocks can route the step's tokens.
    pub fn can_group_tokens(&self, operands: &[Operand], routing: &Routing) -> bool {
        let possible_groups = self.rows.div_ceil(routing.group_tokens) * routing.experts;
        let has_warps = self.teams(operands, routing).is_some_and(|teams| teams.warps() >= self.rows);
        has_warps && self.rows <= MAX_ROUTED_TOKENS && possible_groups <= MAX_POSSIBLE_GROUPS
    }

    fn claim_jobs(&self, operands: &[Operand]) -> usize {
        match has_table(operands) {
            true => (self.rows / TOKENS_FOR_CLAIMED_TABLE_JOB).clamp(1, MAX_CLAIM_TABLE_JOBS),
            false => (self.rows / TOKENS_FOR_CLAIMED_JOB).clamp(1, MAX_CLAIM_JOBS),
        }
    }

    /// An operand's `Kind` in kernels/grouped_jobs.cuh.
    fn grouped_kind(&self, matmul: &Matmul, layout: &Teams, segment: usize) -> String {
        let operand = &matmul.operands[segment];
        operand.kind(&[
            segment,
            matmul.pairs(operand),
            operand.job_pairs(layout.team_warps),
            operand.k_warps(),
            operand.warp_halves(),
            if operand.routed { self.claim_jobs(&matmul.operands) } else { 1 },
            layout.tables_at[segment],
        ])
    }

    /// Room for each token's hidden values, which the last `add_norm` marks as unwritten.
    fn awaited_hidden(&mut self, token_halves: usize) -> Argument {
        let hidden = self.per_row(scratch::AWAITED_HIDDEN, token_halves);
        let vectors = self.rows * token_halves * size_of::<Half>() / VECTOR_BYTES;
        let norm = self.last_launch_of("add_norm");
        let block_vectors = vectors / norm.geometry.blocks[0];
        let clears = norm.clone().switch("CLEARS_HIDDEN", true);
        *norm = clears.constants([("HIDDEN_VECTORS", block_vectors)]).argument("hidden", hidden);
        hidden
    }

    pub fn plan_grouped(&mut self, matmul: &Matmul) -> Option<Plan> {
        let (routing, operands) = (matmul.routing?, &matmul.operands);
        let layout = self.teams(operands, &routing)?;
        let kinds: Vec<_> = (0..operands.len()).map(|segment| self.grouped_kind(matmul, &layout, segment)).collect();
        let Teams { teams, team_warps, stages, stage_bytes, ring_bytes, tables_end, .. } = layout;
        let (gate_and_up, down) = (operands.iter().find(|operand| operand.routed)?, operands.last()?);
        let all_teams = teams * self.card.multiprocessors;
        let claim_jobs = self.claim_jobs(operands);
        let lag = (all_teams * (claim_jobs + LAG_JOBS)).div_ceil(matmul.pairs(gate_and_up));
        let single_groups = (all_teams * claim_jobs).div_ceil(matmul.pairs(down) / down.job_pairs(team_warps));
        let gate = gate_and_up.first;
        let gate_bytes = Order::AsInput.packed_bytes(gate.any_format(), gate.rows(), gate.columns());
        // A format with a table takes longer to decode than to read.
        let early_bytes = if has_table(operands) { 0 } else { self.early_expert_bytes(&routing, gate_bytes) };
        let hidden_stride = padded(gate.rows());
        let tokens = routing.group_tokens;
        let launch = Launch::new("grouped_matmul", [self.card.multiprocessors, 1], 32 * layout.warps())
            .shared(tables_end + teams * ring_bytes)
            .constants([("TOKENS", tokens), ("TEAMS", teams), ("ALL_TEAMS", all_teams)])
            .constants([("STAGES", stages), ("STAGE_BYTES", stage_bytes), ("RING_BYTES", ring_bytes)])
            .constants([("TABLES_END", tables_end), ("LAG", lag), ("SINGLE_GROUPS", single_groups)])
            .constants([("MAX_GROUPS", routing.max_groups), ("SHARED_GROUPS", self.rows.div_ceil(tokens))])
            .constants([("ALL_EXPERTS", routing.experts), ("EARLY_BYTES", early_bytes)])
            .constants([("PREFETCHES_SHARED", (!self.is_on_host).into())])
            .define("SEGMENT_KINDS", kinds.join(", "))
            .define("PREFETCH_NEXT", "NOTHING")
            .switch("IN_FIXED_ORDER", self.role().is_some())
            .argument("claims", self.counters(1))
            .argument("hidden", self.awaited_hidden(routing.experts_per_token * hidden_stride))
            .argument("hidden_stride", hidden_stride);
        Some(Plan { launch: self.with_weight_prefetch(launch), parts: 1, kinds })
    }
}
