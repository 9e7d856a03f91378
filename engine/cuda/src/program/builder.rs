//! Writes one program as the forward pass calls for its blocks.

use std::convert::Infallible;

use pronghorn_model::{Attention, Blocks, CacheTypes, DeltaNet, Entry, Experts, Limits, Matrix, Mlp, Model, Ngram};

use super::experts::CacheLaunch;
use super::matmul::{Activations, Shapes};
use super::residual::PendingResult;
use super::{Background, Blueprint, HostGather, Program, ProgramKind};
use crate::Card;
use crate::descriptor::{AttentionShape, OUTPUT_COUNT, TOKEN_COUNT};
use crate::formats::as_packed;
use crate::launch::{Argument, Launch, Region};
use crate::layout::{Layout, Order, padded};
use crate::scratch::{self, Buffer, Half};

/// On a deterministic backend, all programs of one role do the same arithmetic for a token, whatever their size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Prompt,
    Decode,
}

/// `M` is the text model, or the vision encoder.
pub struct Builder<'a, M = Model> {
    pub model: &'a M,
    /// Of its residual.
    pub width: usize,
    pub limits: &'a Limits,
    pub card: &'a Card,
    pub attention: AttentionShape,
    pub layout: &'a mut Layout,
    /// The matmuls' shapes that have been worked out, for all programs.
    pub shapes: &'a mut Shapes,
    pub kind: ProgramKind,
    /// Tokens, or for the head outputs.
    pub rows: usize,
    /// The last block's result, while it has not been added to the residual.
    pub pending: Option<PendingResult>,
    /// The trunk's, or the draft block's.
    pub residual: Buffer<f32>,
    /// The header that the next launches read.
    pub descriptor: Argument,
    pub background: Vec<Background>,
    pub gathers: Vec<HostGather>,
    pub cache_launches: Vec<CacheLaunch>,
    /// For each layer of experts so far, the number of launches at its end.
    pub expert_layer_ends: Vec<usize>,
    /// Whether the matrices of the block that is being written stay on the host.
    pub is_on_host: bool,
    pub takes_images: bool,
    /// If so, it reads the last layer's result for every token.
    pub has_draft_block: bool,
    pub cache_types: CacheTypes,
    /// The index of the last matmul's launch, if it can prefetch the next one's weights.
    pub prefetcher: Option<usize>,
    host_layers: usize,
    host_embedding: bool,
    /// Where the header has the true number of rows, in bytes.
    count_offset: usize,
    next_starts_early: bool,
    draft_tokens: usize,
    launches: Vec<Launch>,
    first_stamp: usize,
    /// How many have been handed out.
    counters: usize,
}

impl<'a, M> Builder<'a, M> {
    pub fn new(
        model: &'a M,
        limits: &'a Limits,
        card: &'a Card,
        blueprint: &'a mut Blueprint,
        shapes: &'a mut Shapes,
        kind: ProgramKind,
        rows: usize,
    ) -> Self {
        // A program's stamps follow those of all that may run before it in a step.
        let earlier = blueprint.programs.iter().filter(|program| program.kind.phase() < kind.phase());
        let first_stamp = earlier.map(|program| program.first_stamp + program.launches.len()).max().unwrap_or(0);
        Self {
            model,
            width: blueprint.width,
            limits,
            card,
            attention: blueprint.attention,
            layout: &mut blueprint.layout,
            shapes,
            kind,
            rows,
            pending: None,
            residual: scratch::RESIDUAL,
            descriptor: Region::Step.into(),
            background: Vec::new(),
            gathers: Vec::new(),
            cache_launches: Vec::new(),
            expert_layer_ends: Vec::new(),
            is_on_host: false,
            takes_images: blueprint.takes_images,
            has_draft_block: blueprint.proposals > 0,
            cache_types: blueprint.cache_types,
            prefetcher: None,
            host_layers: blueprint.host_layers,
            host_embedding: blueprint.host_embedding,
            count_offset: if kind == ProgramKind::Head { OUTPUT_COUNT } else { TOKEN_COUNT },
            next_starts_early: false,
            draft_tokens: blueprint.draft_tokens,
            launches: Vec::new(),
            first_stamp,
            counters: 0,
        }
    }

    /// None unless the backend is deterministic.
    pub fn role(&self) -> Option<Role> {
        let role = if self.kind == ProgramKind::Mixed { Role::Prompt } else { Role::Decode };
        self.attention.fixed.map(|_| role)
    }

    pub fn pieces(&self) -> usize {
        self.rows.min(self.limits.slots)
    }

    /// The most tokens in a decode piece of this program.
    pub fn piece_tokens(&self) -> usize {
        match self.kind {
            ProgramKind::Decode | ProgramKind::Draft { .. } => 1,
            _ => self.rows.min(self.draft_tokens + 1),
        }
    }

    /// The most tokens that a slot may have to take back: drafts, or the one that an overlapped step adds.
    pub fn max_provisional(&self) -> usize {
        self.draft_tokens.max(1)
    }

    pub fn is_head(&self) -> bool {
        self.kind == ProgramKind::Head
    }

    /// Where the descriptor has the true number of rows.
    pub fn row_count(&self) -> Argument {
        self.descriptor.offset_by(self.count_offset)
    }

    /// Writes launches for another number of rows, whose true count is at `count_offset` in the header.
    pub fn with_rows(&mut self, rows: usize, count_offset: usize, write: impl FnOnce(&mut Self)) {
        let rows = std::mem::replace(&mut self.rows, rows);
        let count_offset = std::mem::replace(&mut self.count_offset, count_offset);
        write(self);
        self.rows = rows;
        self.count_offset = count_offset;
    }

    pub fn launch_count(&self) -> usize {
        self.launches.len()
    }

    pub fn launch_mut(&mut self, index: usize) -> &mut Launch {
        &mut self.launches[index]
    }

    pub fn last_launch_of(&mut self, kernel: &str) -> &mut Launch {
        let found = self.launches.iter_mut().rfind(|launch| launch.variant.kernel == kernel);
        found.expect("the caller has written such a launch")
    }

    /// Lets the next launch start before the one before the last has ended. The last must be a matmul.
    pub fn release_at_once(&mut self) {
        let last = self.launches.last_mut().expect("the caller has written a matmul");
        *last = last.clone().switch("RELEASES_AT_ONCE", true);
    }

    /// Keeps the next launch from starting before the last has ended.
    pub fn finish_earlier_launches(&mut self) {
        self.next_starts_early = false;
    }

    /// Adds what kernels/embedding.cuh needs.
    pub fn with_embedding(&mut self, launch: Launch, embedding: &Matrix) -> Launch {
        launch
            .define("Format", as_packed(embedding.any_format()).name())
            .argument("tiles", self.layout.tiles(embedding, Order::Natural, self.host_embedding))
            .argument("table", self.layout.table(embedding.any_format()))
    }

    /// Scratch memory with this many elements for each row.
    pub fn per_row<T>(&mut self, buffer: Buffer<T>, elements: usize) -> Argument {
        self.layout.scratch(buffer, self.rows * elements)
    }

    /// Scratch memory for a matmul's input.
    pub fn activations(&mut self, buffer: Buffer<Half>, columns: usize) -> Activations {
        let stride = padded(columns);
        let region = if stride == columns { buffer.region() } else { Region::Padded(buffer.0, columns) };
        Activations { address: self.layout.reserve(region, self.rows * stride * size_of::<Half>()), stride }
    }

    /// Integers that are zero at the start of every step.
    pub fn counters(&mut self, count: usize) -> Argument {
        let first = self.counters;
        self.counters += count;
        self.layout.scratch(scratch::COUNTERS, self.counters).offset_by(first * size_of::<i32>())
    }

    /// Adds a launch, with the arguments that every kernel has.
    pub fn push(&mut self, launch: Launch) {
        let stamp = self.first_stamp + self.launches.len();
        let stamps = self.layout.scratch(scratch::STAMPS, stamp + 2);
        let launch = launch
            .argument("step", self.descriptor)
            .argument("stamp", stamps.offset_by(stamp * size_of::<u64>()))
            .argument("saturations", self.layout.scratch(scratch::SATURATIONS, 1));
        self.launches.push(Launch { starts_early: self.next_starts_early, ..launch });
        self.next_starts_early = true;
    }

    pub fn finish(mut self) -> Program {
        if !self.is_head() {
            let counters = self.layout.scratch(scratch::COUNTERS, 0);
            let first = &mut self.launches[0];
            *first = first.clone().argument("counters", counters).argument("counter_count", self.counters);
        }
        Program {
            kind: self.kind,
            rows: self.rows,
            launches: self.launches,
            background: self.background,
            gathers: self.gathers,
            cache_launches: self.cache_launches,
            reserved: std::mem::take(&mut self.layout.reserved),
            pending_parts: self.pending.map_or(0, |pending| pending.parts),
            first_stamp: self.first_stamp,
        }
    }
}

type Written = Result<(), Infallible>;

impl Builder<'_> {
    /// Writes launches whose matrices belong to this layer.
    fn write_in_layer(&mut self, layer: usize, write: impl FnOnce(&mut Self)) -> Written {
        self.is_on_host = layer < self.host_layers;
        write(self);
        self.is_on_host = false;
        Ok(())
    }

    /// Writes a block of a layer, given its input.
    fn write_block(&mut self, layer: usize, entry: &Entry, write: impl FnOnce(&mut Self, Activations)) -> Written {
        self.write_in_layer(layer, |builder| {
            let input = builder.block_input(entry);
            write(builder, input);
        })
    }
}

impl Blocks for Builder<'_> {
    type Error = Infallible;

    fn embed(&mut self, embedding: &Matrix) -> Written {
        let launch = Launch::new("embed", [self.rows, 1], 128)
            .constants([("WIDTH", self.model.width), ("STREAMS", self.model.streams)])
            .argument("sampled_tokens", self.layout.scratch(scratch::SAMPLED_TOKENS, 0))
            .switch("IMAGES", self.takes_images)
            .argument("residual", self.residual());
        let launch = match self.takes_images {
            true => launch.argument("image_rows", self.per_row(scratch::IMAGE_ROWS, self.model.width)),
            false => launch,
        };
        let launch = self.with_embedding(launch, embedding);
        self.push(launch);
        Ok(())
    }

    fn ngram(&mut self, ngram: &Ngram) -> Written {
        self.add_ngram(ngram);
        Ok(())
    }

    fn attention(&mut self, layer: usize, entry: &Entry, attention: &Attention) -> Written {
        self.write_block(layer, entry, |builder, input| builder.add_attention(layer, attention, input))
    }

    fn delta_net(&mut self, layer: usize, entry: &Entry, net: &DeltaNet) -> Written {
        self.write_block(layer, entry, |builder, input| builder.add_delta_net(layer, net, input))
    }

    fn dense(&mut self, layer: usize, entry: &Entry, mlp: &Mlp) -> Written {
        self.write_block(layer, entry, |builder, input| builder.add_mlps(&[mlp], None, None, None, input))
    }

    fn experts(&mut self, layer: usize, entry: &Entry, experts: &Experts) -> Written {
        self.write_in_layer(layer, |builder| builder.add_experts(layer, entry, experts))
    }

    /// The head is a program of its own.
    fn head(&mut self, _: &Entry, _: &Matrix) -> Written {
        Ok(())
    }
}
