//! Launches of kernels/grouped_matmul.cu.

use pronghorn_gguf::AnyFormat::{IQ1_S, IQ2_XXS, IQ4_NL, Q4_K, Q5_K, Q6_K};

use super::matvec::MAX_MATVEC_TOKENS;
use super::{Epilogue, Matmul, Operand, PAIR_ROWS, Plan, Routing};
use crate::formats::Tiling;
use crate::launch::Launch;
use crate::program::builder::{Builder, Role};

/// Larger steps have not been measured, and their groups would crowd shared memory.
const MAX_STEP_TOKENS: usize = 128;
/// On a multiprocessor. More would leave too few registers for a warp's activations.
const MAX_WARPS: usize = 24;
/// Up to this many warps share out a job by 128 columns, which finishes it sooner. A wider job has 256 for each warp.
const MAX_HALF_WARPS: usize = 6;
/// In a step of few tokens, the registers of a further team are better left to the next kernels.
const MAX_TEAMS_FOR_FEW_TOKENS: usize = 3;
/// One job loads while another is multiplied. With more in flight, every other load waits longer.
const STAGES: usize = 2;
/// For the barriers, and for routing.
const OTHER_SHARED_BYTES: usize = 10 << 10;
/// The most that a kernel may declare, rather than ask for at its launch.
const MAX_STATIC_SHARED_BYTES: usize = 48 << 10;
/// Of one warp and tile.
const SUMS_BYTES: usize = PAIR_ROWS / 2 * MAX_MATVEC_TOKENS * size_of::<f32>();
/// That of bulk copies, at their fastest.
const RING_ALIGNMENT: usize = 128;
/// The limits of kernels/step_groups.cuh for routing in each block.
const MAX_ROUTED_TOKENS: usize = 16;
const MAX_POSSIBLE_GROUPS: usize = 1024;
/// The routed jobs that one of the shared expert counts as. Its format is usually wider.
const SHARED_JOB_COST: usize = 2;

/// Of the routed jobs, those that are dealt out in advance. A team that claims a job must load its activations again.
const DEALT_PERCENT: usize = 50;
/// Formats with a table keep shared memory busy, which makes that dearer. Their wide jobs are also claimed several at a
/// time: one for every so many tokens of the step, up to the most.
const TABLE_DEALT_PERCENT: usize = 80;
const TOKENS_FOR_CLAIMED_JOB: usize = 16;
const MAX_CLAIM_JOBS: usize = 4;

/// As in kernels/formats/wide_tables.cuh.
fn table_bytes(routed: &Operand) -> usize {
    match routed.first.any_format() {
        IQ2_XXS => 32 << 10,
        IQ4_NL => 64 << 10,
        _ => routed.table_bytes(),
    }
}

/// The kernel has been measured with these formats. It keeps one table, which is the routed experts'.
fn has_known_formats(operand: &Operand) -> bool {
    let [first, second] = operand.both().map(|matrix| matrix.any_format());
    match operand.routed {
        true => first == second && matches!(first, Q4_K | Q5_K | Q6_K | IQ1_S | IQ2_XXS | IQ4_NL),
        false => operand.table_bytes() == 0,
    }
}

/// The constants of the same names in the kernel.
struct Teams {
    teams: usize,
    k_warps: usize,
    warp_halves: usize,
    /// For each operand.
    stages: Vec<usize>,
}

impl Teams {
    fn warps(&self) -> usize {
        self.teams * (self.k_warps + 1)
    }
}

/// The 128 columns that each warp of a team takes of a job.
fn warp_halves(operand: &Operand) -> usize {
    let halves = operand.rounds();
    if halves > MAX_HALF_WARPS && halves.is_multiple_of(2) { 2 } else { 1 }
}

/// A warp leaves its sums where its weights were.
fn has_room_for_sums(operand: &Operand) -> bool {
    operand.both().iter().all(|matrix| warp_halves(operand) * 64 * Tiling::of(matrix.any_format()).body >= SUMS_BYTES)
}

impl<M> Builder<'_, M> {
    /// Of both tiles of a job, as in kernels/held_input.cuh.
    fn stage_bytes(&self, operand: &Operand) -> usize {
        let has_second_sums = self.role().is_some() && warp_halves(operand) == 2;
        let sums = if has_second_sums { operand.rounds() * SUMS_BYTES } else { 0 };
        let tiles = operand.both().map(|matrix| Tiling::of(matrix.any_format()).tile_bytes(matrix.columns()));
        tiles[0] + tiles[1] + sums
    }

    /// None where the kernel cannot take the matmul, or another is the faster.
    fn teams(&self, operands: &[Operand], routing: &Routing) -> Option<Teams> {
        let columns = operands[0].first.columns();
        let suits = |operand: &Operand| {
            operand.first.columns() == columns && has_known_formats(operand) && has_room_for_sums(operand)
        };
        let has_few_tokens = (2..=MAX_STEP_TOKENS).contains(&self.rows) && routing.group_tokens <= MAX_MATVEC_TOKENS;
        if !self.card.hopper || self.role() == Some(Role::Prompt) || !has_few_tokens || !operands.iter().all(suits) {
            return None;
        }
        let warp_halves = warp_halves(&operands[0]);
        let k_warps = operands[0].rounds() / warp_halves;
        let shared_groups = self.rows.div_ceil(routing.group_tokens);
        let groups_bytes = (routing.max_groups + shared_groups) * (2 + routing.group_tokens) * size_of::<u32>();
        let table_bytes = table_bytes(operands.last()?);
        let static_bytes = Some(groups_bytes + OTHER_SHARED_BYTES).filter(|&bytes| bytes <= MAX_STATIC_SHARED_BYTES)?;
        let room = self.card.shared_bytes - table_bytes - static_bytes;
        let with_teams = |teams: usize| {
            let stages = |operand: &Operand| {
                let (least, most) = if operand.routed { (STAGES, STAGES) } else { (1, shared_groups.min(STAGES)) };
                let fitting = (room / teams - RING_ALIGNMENT) / self.stage_bytes(operand);
                (fitting >= least).then_some(fitting.min(most))
            };
            Some(Teams { teams, k_warps, warp_halves, stages: operands.iter().map(stages).collect::<Option<_>>()? })
        };
        let is_brief = self.rows <= MAX_MATVEC_TOKENS && table_bytes == 0;
        let most_teams = (MAX_WARPS / (k_warps + 1)).min(if is_brief { MAX_TEAMS_FOR_FEW_TOKENS } else { usize::MAX });
        (1..=most_teams).rev().find_map(with_teams)
    }

    /// Whether this kernel takes a matmul of these operands, and each of its blocks can route the step's tokens.
    pub fn can_group_tokens(&self, operands: &[Operand], routing: &Routing) -> bool {
        let possible_groups = self.rows.div_ceil(routing.group_tokens) * routing.experts;
        let has_warps = self.teams(operands, routing).is_some_and(|teams| teams.warps() >= self.rows);
        has_warps && self.rows <= MAX_ROUTED_TOKENS && possible_groups <= MAX_POSSIBLE_GROUPS
    }

    pub fn plan_grouped(&mut self, matmul: &Matmul) -> Option<Plan> {
        let (routing, operands) = (matmul.routing?, &matmul.operands);
        let layout = self.teams(operands, &routing)?;
        let Teams { teams, k_warps, warp_halves, ref stages } = layout;
        let table_bytes = table_bytes(operands.last()?);
        let rings = operands.iter().zip(stages).map(|(operand, stages)| stages * self.stage_bytes(operand));
        let ring_bytes = rings.max()?.next_multiple_of(RING_ALIGNMENT);
        let kind = |(operand, &stages): (&Operand, &usize)| operand.kind(&[matmul.pairs(operand), stages]);
        let tokens = routing.group_tokens;
        let dealt_percent = if table_bytes > 0 { TABLE_DEALT_PERCENT } else { DEALT_PERCENT };
        let claims_several = table_bytes > 0 && warp_halves > 1;
        let claim_jobs = if claims_several { (self.rows / TOKENS_FOR_CLAIMED_JOB).clamp(1, MAX_CLAIM_JOBS) } else { 1 };
        let launch = Launch::new("grouped_matmul", [self.card.multiprocessors, 1], 32 * layout.warps())
            .shared(table_bytes + teams * ring_bytes)
            .constants([("TOKENS", tokens), ("TEAMS", teams), ("K_WARPS", k_warps), ("WARP_HALVES", warp_halves)])
            .constants([
                ("MAX_STAGES", *stages.iter().max()?),
                ("RING_BYTES", ring_bytes),
                ("TABLE_BYTES", table_bytes),
            ])
            .constants([("ALL_TEAMS", teams * self.card.multiprocessors), ("DEALT_PERCENT", dealt_percent)])
            .constants([("MAX_GROUPS", routing.max_groups), ("SHARED_GROUPS", self.rows.div_ceil(tokens))])
            .constants([("SHARED_PAIRS", matmul.pairs(&operands[0])), ("SHARED_JOB_COST", SHARED_JOB_COST)])
            .constants([("ROUTED_PAIRS", matmul.pairs(operands.last()?)), ("CLAIM_JOBS", claim_jobs)])
            .switch("IN_FIXED_ORDER", self.role().is_some())
            .argument("claims", self.counters(1));
        let launch = match matmul.epilogue {
            Epilogue::SwiGlu => self.with_prefetches(launch, matmul, matmul.prefetch),
            _ => self.with_weight_prefetch(launch.define("PREFETCH_NEXT", "NOTHING")),
        };
        Some(Plan { launch, parts: 1, kinds: operands.iter().zip(stages).map(kind).collect() })
    }
}
