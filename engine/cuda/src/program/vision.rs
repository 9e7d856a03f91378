//! The vision encoder's one program, which serves every image of up to its number of patches.
//!
//! Its matmuls are the text model's kernels. Each leaves its result without the bias, which the next kernel adds.

use std::mem::offset_of;

use pronghorn_model::{
    BiasedMlp, GROUP_SIDE, LayerNorm, Limits, Linear, Vision, VisionBlocks, VisionLayer, forward_vision,
};

use super::builder::Builder;
use super::matmul::{Activations, Epilogue, Matmul, Operand, Shapes};
use super::{Blueprint, ProgramKind, support};
use crate::descriptor::structs::PatchGrid;
use crate::launch::{Argument, Launch, RESERVED_SHARED_BYTES, Region};
use crate::layout::{ALIGNMENT, Order, padded};
use crate::scratch::{self, Half};
use crate::{Card, Result};

/// Where the pixels follow the [`PatchGrid`] in the descriptor.
pub const PIXELS_OFFSET: usize = ALIGNMENT;
const GROUP_PATCHES: usize = GROUP_SIDE * GROUP_SIDE;
const THREADS: usize = 128;
/// For each multiprocessor, in the kernels whose blocks take one row after another.
const ROW_BLOCKS: usize = 16;
/// Each of attention's warps has this many tiles of 16 queries.
const QUERY_TILES: usize = 2;
const BLOCK_QUERIES: usize = 16 * QUERY_TILES * THREADS / 32;

impl Blueprint {
    /// Its result is in `scratch::PROJECTIONS`: see [`Writer::merge`].
    pub fn of_encoder(vision: &Vision, tokens: usize, card: &Card) -> Result<Self> {
        support::check_encoder(vision, tokens)?;
        let patches = (GROUP_PATCHES * tokens).next_multiple_of(BLOCK_QUERIES);
        let limits = Limits { slots: 1, pages: 0, batch_tokens: patches, batch_outputs: 0, context: patches };
        let mut blueprint = Self { width: vision.width, ..Self::default() };
        blueprint.layout.reserve(Region::Step, PIXELS_OFFSET + patches * vision.patch_values());
        let mut shapes = Shapes::default();
        let mut builder = Builder::new(vision, &limits, card, &mut blueprint, &mut shapes, ProgramKind::Mixed, patches);
        builder.with_rows(patches, offset_of!(PatchGrid, patches), |builder| {
            forward_vision(vision, &mut Writer { builder, pending: None, has_residual: false });
        });
        let program = builder.finish();
        blueprint.programs.push(program);
        Ok(blueprint)
    }
}

/// A matmul's result in `scratch::RESULTS`, and the bias that it lacks.
#[derive(Clone, Copy)]
struct Product {
    stride: usize,
    bias: Argument,
}

impl Builder<'_, Vision> {
    fn over_rows(&self, kernel: &'static str) -> Launch {
        Launch::new(kernel, [self.rows.min(ROW_BLOCKS * self.card.multiprocessors), 1], THREADS)
    }

    /// Adds what kernels/vision.cuh's `biased_pair` needs.
    fn over_product(&self, kernel: &'static str, product: Product, bias: &'static str) -> Launch {
        self.over_rows(kernel)
            .constants([("STRIDE", product.stride)])
            .argument("results", scratch::RESULTS.region())
            .argument(bias, product.bias)
    }

    fn linear(&mut self, label: &'static str, linear: &Linear, epilogue: Epilogue, input: Activations) -> Product {
        let stride = Order::Natural.rows(linear.matrix.rows());
        let matmul = Matmul::new(epilogue, vec![Operand::plain(&linear.matrix)], input);
        self.multiply(label, matmul, scratch::RESULTS, stride);
        Product { stride, bias: self.layout.vector(&linear.bias) }
    }

    /// The input of the MLP's `down`.
    fn activate(&mut self, mlp: &BiasedMlp, input: Activations, is_merger: bool) -> Activations {
        let product = self.linear("up", &mlp.up, Epilogue::BlockOutput, input);
        let columns = mlp.up.matrix.rows();
        let hidden = Activations { address: self.per_row(scratch::HIDDEN, padded(columns)), stride: padded(columns) };
        let launch = self
            .over_product("vision_gelu", product, "bias")
            .constants([("COLUMNS", columns), ("MERGER", is_merger.into())])
            .argument("hidden", hidden.address);
        self.push(launch);
        hidden
    }

    fn attend(&mut self, qkv: Product) -> Activations {
        let (heads, true_size) = (self.model.heads, self.model.head_size());
        let head_size = true_size.next_multiple_of(16);
        // As in kernels/head_rows.cuh.
        let row_bytes = size_of::<Half>() * if head_size.is_power_of_two() { head_size } else { head_size + 8 };
        // The feed-forward's buffer is idle meanwhile, and holds only finite f16.
        let rows = self.per_row(scratch::HIDDEN, 3 * heads * row_bytes / size_of::<Half>());
        let sizes = [("HEADS", heads), ("TRUE_SIZE", true_size), ("HEAD_SIZE", head_size), ("MAX_PATCHES", self.rows)];
        let launch = self
            .over_product("vision_rope", qkv, "bias")
            .constants(sizes)
            .array("frequencies", self.model.frequencies())
            .argument("heads", rows);
        self.push(launch);

        // Two blocks share a multiprocessor where its memory allows.
        let shared_bytes = |keys: usize| (BLOCK_QUERIES + 4 * keys) * row_bytes;
        let keys = if 2 * (shared_bytes(64) + RESERVED_SHARED_BYTES) <= self.card.shared_bytes { 64 } else { 32 };
        let attended = self.activations(scratch::ATTENDED, self.model.width);
        let launch = Launch::new("vision_attention", [self.rows / BLOCK_QUERIES, heads], THREADS)
            .constants(sizes)
            .constants([("TILES", QUERY_TILES), ("WARP_KEYS", keys), ("PLANNED_ROW_BYTES", row_bytes)])
            .shared(shared_bytes(keys))
            .argument("heads", rows)
            .argument("attended", attended.address);
        self.push(launch);
        attended
    }
}

struct Writer<'a, 'b> {
    builder: &'a mut Builder<'b, Vision>,
    /// The last block's result, which the next one adds to the residual.
    pending: Option<Product>,
    has_residual: bool,
}

impl Writer<'_, '_> {
    /// The input of a block, with `joined` patches in each row.
    fn enter(&mut self, norm: &LayerNorm, joined: usize) -> Activations {
        let builder = &mut *self.builder;
        let vision = builder.model;
        let product = self.pending.take().expect("the embedding or a block comes before each block");
        let stride = padded(joined * vision.width);
        let normed = builder.layout.scratch(scratch::NORMED, builder.rows / joined * stride);
        let launch = builder
            .over_product("vision_norm", product, "result_bias")
            .constants([("WIDTH", vision.width), ("JOINED", joined), ("TABLE_SIDE", vision.position_side)])
            .constants([("FIRST", (!self.has_residual).into())])
            .argument("position_table", builder.layout.vector(&vision.position_table))
            .argument("residual", builder.per_row(scratch::RESIDUAL, vision.width))
            .argument("weight", builder.layout.vector(&norm.weight))
            .argument("bias", builder.layout.vector(&norm.bias))
            .argument("epsilon", vision.epsilon)
            .argument("normed", normed);
        builder.push(launch);
        self.has_residual = true;
        Activations { address: normed, stride }
    }
}

impl VisionBlocks for Writer<'_, '_> {
    fn embed(&mut self) {
        let builder = &mut *self.builder;
        let vision = builder.model;
        let patches = builder.activations(scratch::ATTENDED, vision.patch_values());
        let launch = builder
            .over_rows("vision_patches")
            .constants([("SIDE", vision.patch_side)])
            .array("mean", vision.mean)
            .array("deviation", vision.deviation)
            .argument("pixels", builder.descriptor.offset_by(PIXELS_OFFSET))
            .argument("patches", patches.address);
        builder.push(launch);
        self.pending = Some(builder.linear("patches", &vision.patch_embedding, Epilogue::BlockOutput, patches));
    }

    fn attention(&mut self, layer: &VisionLayer) {
        let input = self.enter(&layer.attention_norm, 1);
        let qkv = self.builder.linear("attention in", &layer.qkv, Epilogue::BlockOutput, input);
        let attended = self.builder.attend(qkv);
        self.pending = Some(self.builder.linear("attention out", &layer.output, Epilogue::BlockOutput, attended));
    }

    fn feed_forward(&mut self, layer: &VisionLayer) {
        let input = self.enter(&layer.feed_norm, 1);
        let hidden = self.builder.activate(&layer.feed, input, false);
        self.pending = Some(self.builder.linear("down", &layer.feed.down, Epilogue::Down, hidden));
    }

    /// Leaves `[token][output width]` f32, which are divided by `F16_HEADROOM` and lack their bias.
    fn merge(&mut self) {
        let vision = self.builder.model;
        let input = self.enter(&vision.output_norm, GROUP_PATCHES);
        self.builder.with_rows(self.builder.rows / GROUP_PATCHES, offset_of!(PatchGrid, tokens), |builder| {
            let hidden = builder.activate(&vision.merger, input, true);
            builder.project("merger", Matmul::of(&[&vision.merger.down.matrix], hidden), scratch::PROJECTIONS);
        });
    }
}
