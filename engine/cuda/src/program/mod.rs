//! Programs: the launches of a step, written with no device at hand. Each becomes a CUDA graph.
//!
//! A program serves every step of up to its number of tokens, since kernels take the true counts from the step
//! descriptor. The head is a program of its own, as a step's outputs are unrelated in number to its tokens.

mod attention;
mod borrowed_slots;
mod builder;
mod delta_net;
mod draft;
mod experts;
mod feed_forward;
mod head;
mod matmul;
mod ngram;
mod residual;
mod route;
mod support;
mod vision;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use pronghorn_model::{CacheTypes, Limits, MAX_DRAFT_DEPTH, Model, forward};

use crate::descriptor::structs::Sampled;
use crate::descriptor::{self, AttentionShape};
use crate::launch::{Argument, Launch, Region, Variant};
use crate::layout::{Layout, Unpinned};
use crate::snapshots::spare_slots;
use crate::{Card, CudaOptions, Result, STEPS_IN_FLIGHT, upload};
use builder::Builder;
use experts::CacheLaunch;
pub use head::head_input;
use matmul::{MIN_JOB_TOKENS, Shapes};
pub use vision::PIXELS_OFFSET;

/// Each draft token lengthens every ring and log in a slot, and takes shared memory in kernels/delta_decode.cu.
const MAX_RECURRENT_DRAFT_TOKENS: usize = 15;
const MAX_DRAFT_TOKENS: usize = 63;
/// With more streams than this, a draft costs about as much as the step that it might save.
const MAX_PROPOSALS: usize = 64;
/// The smallest program for prompts, and two sizes whose kernels are not worth compiling.
const SMALLEST_MIXED: usize = 16;
const SKIPPED_MIXED: [usize; 2] = [32, 128];
/// Here a matmul is only a wave or two of jobs, so the best size of job changes between one doubling and the next.
const FURTHER_MIXED: [usize; 2] = [768, 1536];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramKind {
    /// Every piece has one token.
    Decode,
    /// Every piece is a token and its drafts.
    Verify,
    /// Any pieces.
    Mixed,
    Head,
    /// Accepts the drafts that were verified, and passes this often through the draft block. A row is a proposal.
    Draft {
        depth: usize,
    },
}

impl ProgramKind {
    /// A step replays at most one program of each phase, in this order.
    fn phase(self) -> usize {
        match self {
            Self::Decode | Self::Verify | Self::Mixed => 0,
            Self::Head => 1,
            Self::Draft { .. } => 2,
        }
    }
}

/// A launch that runs beside the program's others, and after the background launch before it.
pub struct Background {
    pub launch: Launch,
    /// It starts when this many of the program's launches have ended.
    pub after: usize,
    /// The launch with this index waits for it.
    pub before: usize,
}

#[derive(Clone, Copy)]
pub enum GatherSource {
    /// Of a layer.
    Experts(usize),
    NgramTable,
}

/// A pause in which the host copies items that the card has requested into pinned memory.
pub struct HostGather {
    pub source: GatherSource,
    pub item_bytes: usize,
    pub requests: Range<usize>,
    /// The launch with this index waits for it.
    pub before: usize,
}

pub struct Program {
    pub kind: ProgramKind,
    /// Tokens, or for the head outputs.
    pub rows: usize,
    pub launches: Vec<Launch>,
    pub background: Vec<Background>,
    pub gathers: Vec<HostGather>,
    cache_launches: Vec<CacheLaunch>,
    /// The bytes that it uses of each region, from the start.
    reserved: BTreeMap<Region, usize>,
    /// Of the last block's result.
    pub pending_parts: usize,
    /// The index of its first launch's time stamp.
    pub first_stamp: usize,
}

/// Everything about how a model, or a vision encoder, runs on a card.
#[derive(Default)]
pub struct Blueprint {
    /// For each kind, the smallest first.
    pub programs: Vec<Program>,
    pub layout: Layout,
    pub attention: AttentionShape,
    /// The most in a piece.
    pub draft_tokens: usize,
    /// Both are 0 if there is no draft block.
    pub draft_depth: usize,
    pub proposals: usize,
    pub takes_images: bool,
    pub cache_types: CacheTypes,
    /// Of the residual.
    width: usize,
    host_layers: usize,
    host_embedding: bool,
}

/// `first` and its doubles while they are below `last`, and then `last`.
fn doubling(first: usize, last: usize) -> impl Iterator<Item = usize> {
    (0..).map(move |power| first << power).take_while(move |&rows| rows < last).chain([last])
}

fn program_sizes(limits: &Limits, draft_tokens: usize) -> Vec<(ProgramKind, usize)> {
    let mut sizes = Vec::new();
    sizes.extend(doubling(1, limits.slots.min(limits.batch_tokens)).map(|rows| (ProgramKind::Decode, rows)));
    let verified = (limits.slots * (draft_tokens + 1)).min(limits.batch_outputs).min(limits.batch_tokens);
    if draft_tokens > 0 && verified > 1 {
        sizes.extend(doubling(2, verified).map(|rows| (ProgramKind::Verify, rows)));
    }
    let mixed: BTreeSet<usize> = doubling(SMALLEST_MIXED, limits.batch_tokens)
        .filter(|rows| *rows == limits.batch_tokens || !SKIPPED_MIXED.contains(rows))
        .chain(FURTHER_MIXED.into_iter().filter(|&rows| rows < limits.batch_tokens))
        .collect();
    sizes.extend(mixed.into_iter().map(|rows| (ProgramKind::Mixed, rows)));
    sizes.extend(doubling(1, limits.batch_outputs.max(1)).map(|rows| (ProgramKind::Head, rows)));
    sizes
}

impl Blueprint {
    /// The options' sizes are lowered to what the kernels can do for the model.
    pub fn new(model: &Model, limits: &Limits, card: &Card, options: &CudaOptions) -> Result<Self> {
        Self::with_unpinned(model, limits, card, options, &Unpinned::default())
    }

    pub fn with_unpinned(
        model: &Model,
        limits: &Limits,
        card: &Card,
        options: &CudaOptions,
        unpinned: &Unpinned,
    ) -> Result<Self> {
        let block = options.draft_block.as_deref();
        support::check(model, limits)?;
        block.map(|block| support::check_draft_block(block, model, limits)).transpose()?;
        let most = if model.is_recurrent() { MAX_RECURRENT_DRAFT_TOKENS } else { MAX_DRAFT_TOKENS };
        let draft_depth = block.map_or(0, |_| options.draft_depth.min(MAX_DRAFT_DEPTH));
        let draft_tokens = options.draft_tokens.max(draft_depth).min(most);
        let proposals = block.map_or(0, |_| limits.slots.min(limits.batch_tokens).min(MAX_PROPOSALS));
        let mut attention = AttentionShape::new(model, card, options.cache_types);
        let mut sizes = program_sizes(limits, draft_tokens);
        if options.deterministic {
            let verified = sizes.iter().filter(|(kind, _)| *kind == ProgramKind::Verify).map(|&(_, rows)| rows).max();
            attention.fix_splits(limits.context, verified.unwrap_or(0));
            // Every prompt must be able to take the same kernels.
            let mixed = sizes.iter_mut().filter(|(kind, _)| *kind == ProgramKind::Mixed);
            mixed.for_each(|(_, rows)| *rows = MIN_JOB_TOKENS.max(*rows));
            sizes.dedup();
        }
        let mut blueprint = Self {
            programs: Vec::new(),
            layout: Layout::new(model, options, unpinned),
            attention,
            draft_tokens,
            draft_depth,
            proposals,
            takes_images: options.takes_images,
            cache_types: options.cache_types,
            width: model.width,
            host_layers: options.host_layers.min(model.layers.len()),
            // The head reads all of a tied embedding at every step.
            host_embedding: options.host_embedding && model.embedding.name() != model.output.name(),
        };
        let mut shapes = Shapes::default();
        let drafts = (1..=draft_depth)
            .flat_map(|depth| doubling(1, proposals).map(move |rows| (ProgramKind::Draft { depth }, rows)));
        for (kind, rows) in sizes.into_iter().chain(drafts) {
            let mut builder = Builder::new(model, limits, card, &mut blueprint, &mut shapes, kind, rows);
            match kind {
                ProgramKind::Head => builder.add_head(),
                ProgramKind::Draft { depth } => block.into_iter().for_each(|block| builder.add_drafting(block, depth)),
                _ => {
                    let Ok(()) = forward(model, &mut builder);
                    block.into_iter().for_each(|block| builder.add_fill(block));
                }
            }
            let program = builder.finish();
            blueprint.programs.push(program);
        }

        blueprint.lend_idle_memory(model.layers.len());

        let samples = blueprint.samples_per_step(limits);
        let layout = &mut blueprint.layout;
        layout.reserve(Region::Samples, STEPS_IN_FLIGHT * samples * size_of::<Sampled>());
        layout.reserve(
            Region::State,
            (limits.slots + spare_slots(limits, options, layout.slot_bytes)) * layout.slot_bytes,
        );
        let step_bytes = descriptor::max_bytes(&attention, limits, draft_tokens + 1, model.vocabulary);
        let image_bytes = if options.takes_images { descriptor::max_image_bytes(limits) } else { 0 };
        layout.reserve(Region::Step, step_bytes + image_bytes);
        // Only now is the size of a slot known.
        for launch in blueprint.programs.iter_mut().flat_map(|program| &mut program.launches) {
            if launch.arguments.iter().any(|argument| matches!(argument, Argument::Address(Region::State, _))) {
                *launch = launch.clone().argument("slot_bytes", layout.slot_bytes);
            }
        }
        Ok(blueprint)
    }

    /// Of the outputs and of the drafts.
    pub fn samples_per_step(&self, limits: &Limits) -> usize {
        limits.batch_outputs + self.draft_depth * self.proposals
    }

    /// Every kernel that it needs, the slow ones to compile first.
    pub fn variants(&self) -> Vec<Variant> {
        let packers = self
            .layout
            .matrices()
            .map(|(matrix, order)| upload::pack(matrix.any_format(), [matrix.columns(), 0, 0], order, 0, 0).variant);
        let background = self.programs.iter().flat_map(|program| &program.background).map(|work| &work.launch);
        let launches = self.programs.iter().flat_map(|program| &program.launches).chain(background);
        let distinct: HashSet<&Variant> = launches.map(|launch| &launch.variant).collect();
        let mut variants: Vec<_> = distinct.into_iter().cloned().chain(packers.collect::<HashSet<_>>()).collect();
        variants.sort_by_key(|variant| (!variant.kernel.ends_with("gemm"), !variant.kernel.starts_with("mat")));
        variants
    }
}
