//! The vision encoder. Activations are `[patches][values]`.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::sync::Arc;

use pronghorn_model::{
    BackendError, BiasedMlp, Encoder, GROUP_SIDE, LayerNorm, Linear, MemoryPlan, PAGE_TOKENS, PatchGrid, Pixels,
    Saturations, Vision, VisionBlocks, VisionLayer, forward_vision,
};

use crate::CpuOptions;
use crate::heads::{Head, attend_group};
use crate::isa::{Isa, vectorised};
use crate::kernels::tiles::SIDE;
use crate::math::{Rope, add_scaled, dot, exp, sigmoid};
use crate::matmul::Multiplier;
use crate::paged::Paged;
use crate::state::Cache;

/// The patches that go through a matmul together, which bounds the memory for its results.
const CHUNK_PATCHES: usize = 1024;
/// The queries that share one reading of a head's keys and values.
const TILE_QUERIES: usize = 48;

pub struct CpuEncoder {
    vision: Arc<Vision>,
    multiplier: Multiplier,
    saturations: Saturations,
}

impl CpuEncoder {
    /// It has threads of its own, which sleep between images.
    pub fn new(vision: Arc<Vision>, options: CpuOptions) -> Result<Self, BackendError> {
        let mut multiplier = options.multiplier()?;
        multiplier.repack(&vision.matrices(), usize::MAX, true);
        Ok(Self { vision, multiplier, saturations: Saturations::default() })
    }

    /// For images of up to this many tokens. The scratch memory is taken only while one is encoded.
    pub fn plan(vision: &Vision, tokens: usize) -> MemoryPlan {
        // The residual, the queries, attention's result, and the keys and values in f16.
        const ROWS_FOR_A_PATCH: usize = 4;
        let widest = vision.matrices().into_iter().map(|matrix| matrix.rows()).max().unwrap_or(0);
        let values = ROWS_FOR_A_PATCH * GROUP_SIDE.pow(2) * tokens * vision.width + 2 * CHUNK_PATCHES * widest;
        MemoryPlan {
            weights: vision.matrices().into_iter().map(|matrix| matrix.total_bytes()).sum(),
            scratch: size_of::<f32>() * values,
            ..MemoryPlan::default()
        }
    }
}

impl Encoder for CpuEncoder {
    fn encode(&mut self, pixels: &Pixels) -> Result<Vec<f32>, BackendError> {
        let Self { vision, multiplier, saturations } = self;
        let grid = vision.grid(pixels)?;
        let (pages, page) = (grid.patches().div_ceil(PAGE_TOKENS), (PAGE_TOKENS, vision.width));
        let cache =
            Cache { keys: Paged::new(pages, page, SIDE), values: Paged::new(pages, page, 1), ..Cache::default() };
        let frequencies = vision.frequencies();
        let ropes = (0..grid.patches()).map(|patch| Rope::of_patch(&frequencies, grid.place(patch))).collect();
        let pages = (0..pages as u32).collect();
        let mut pass = VisionPass { vision, multiplier, pixels, grid, ropes, cache, pages, residual: Vec::new() };
        forward_vision(vision, &mut pass);
        saturations.add(pass.cache.take_saturations());
        Ok(pass.residual)
    }
}

struct VisionPass<'a> {
    vision: &'a Vision,
    multiplier: &'a Multiplier,
    pixels: &'a Pixels,
    grid: PatchGrid,
    ropes: Vec<Rope>,
    /// One layer's keys and values, in the pages listed.
    cache: Cache,
    pages: Vec<u32>,
    /// At the end, the tokens.
    residual: Vec<f32>,
}

impl VisionPass<'_> {
    fn chunk_values(&self) -> usize {
        CHUNK_PATCHES * self.vision.width
    }

    fn normalised(&self, norm: &LayerNorm, rows: &[f32]) -> Vec<f32> {
        let width = self.vision.width;
        self.multiplier.pool.make_rows(rows.len() / width, width, |row, out| {
            out.copy_from_slice(&rows[row * width..][..width]);
            self.multiplier.isa.layer_norm(out, norm, self.vision.epsilon);
        })
    }

    /// Calls `finish` on each row of the result.
    fn linear(&self, linear: &Linear, input: &[f32], finish: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let mut result = self.multiplier.one(&linear.matrix, input);
        self.multiplier.pool.for_rows(&mut result, linear.bias.len(), |index, row| {
            add_scaled(row, 1.0, &linear.bias);
            finish(index, row);
        });
        result
    }

    fn mlp(&self, mlp: &BiasedMlp, activation: fn(Isa, &mut [f32]), input: &[f32]) -> Vec<f32> {
        let hidden = self.linear(&mlp.up, input, |_, row| activation(self.multiplier.isa, row));
        self.linear(&mlp.down, &hidden, |_, _| {})
    }

    /// Adds the position table's bilinear sample. The image's corners meet the table's.
    fn add_position(&self, patch: usize, out: &mut [f32]) {
        let Vision { width, position_side: side, ref position_table, .. } = *self.vision;
        let neighbours = |index: usize, count: usize| {
            let at = (index * (side - 1)) as f32 / (count - 1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        };
        let [row, column] = self.grid.place(patch);
        for (y, row_weight) in neighbours(row, self.grid.rows) {
            for (x, column_weight) in neighbours(column, self.grid.columns) {
                add_scaled(out, row_weight * column_weight, &position_table[(y * side + x) * width..][..width]);
            }
        }
    }

    /// Stores every patch's keys and values, and returns the queries.
    fn fill_cache(&mut self, layer: &VisionLayer) -> Vec<f32> {
        let (width, size) = (self.vision.width, self.vision.head_size());
        let mut queries = Vec::with_capacity(self.residual.len());
        for (first, rows) in (0..).step_by(CHUNK_PATCHES).zip(self.residual.chunks(self.chunk_values())) {
            let rotate = |row: usize, qkv: &mut [f32]| {
                qkv[..2 * width].chunks_mut(size).for_each(|head| self.ropes[first + row].apply(head));
            };
            let projected = self.linear(&layer.qkv, &self.normalised(&layer.attention_norm, rows), rotate);
            for (patch, qkv) in (first..).zip(projected.chunks(3 * width)) {
                queries.extend_from_slice(&qkv[..width]);
                self.cache.keys.write(&self.pages, patch, &qkv[width..2 * width]);
                self.cache.values.write(&self.pages, patch, &qkv[2 * width..]);
            }
        }
        queries
    }

    /// Every patch sees every other.
    fn attend(&self, queries: &[f32]) -> Vec<f32> {
        let (heads, size, keys) = (self.vision.heads, self.vision.head_size(), self.grid.patches());
        let mut attended = self.multiplier.pool.make_rows(keys, self.vision.width, |_, _| {});
        let mut by_head: Vec<Vec<Head>> = (0..heads).map(|_| Vec::new()).collect();
        for (index, (query, result)) in queries.chunks(size).zip(attended.chunks_mut(size)).enumerate() {
            by_head[index % heads].push(Head { query, gate: &[], keys, result });
        }
        let tasks = by_head.iter_mut().enumerate();
        let tasks = tasks.flat_map(|(head, queries)| queries.chunks_mut(TILE_QUERIES).map(move |tile| (head, tile)));
        let all = 0..keys;
        self.multiplier.pool.map(tasks, |(head, tile)| {
            attend_group(self.multiplier.isa, &self.cache, &self.pages, std::slice::from_ref(&all), head, tile);
        });
        attended
    }
}

impl VisionBlocks for VisionPass<'_> {
    fn embed(&mut self) {
        let patches = self.multiplier.pool.make_rows(self.grid.patches(), self.vision.patch_values(), |patch, out| {
            self.vision.read_patch(self.pixels, self.grid.place(patch), out);
        });
        self.residual = self.linear(&self.vision.patch_embedding, &patches, |patch, row| self.add_position(patch, row));
    }

    fn attention(&mut self, layer: &VisionLayer) {
        let queries = self.fill_cache(layer);
        let attended = self.attend(&queries);
        let chunk = self.chunk_values();
        for (start, attended) in (0..).step_by(chunk).zip(attended.chunks(chunk)) {
            let result = self.linear(&layer.output, attended, |_, _| {});
            add_scaled(&mut self.residual[start..], 1.0, &result);
        }
    }

    fn feed_forward(&mut self, layer: &VisionLayer) {
        let mut residual = std::mem::take(&mut self.residual);
        for rows in residual.chunks_mut(self.chunk_values()) {
            let result = self.mlp(&layer.feed, Isa::tanh_gelu, &self.normalised(&layer.feed_norm, rows));
            add_scaled(rows, 1.0, &result);
        }
        self.residual = residual;
    }

    /// A group's patches are neighbours, so they are joined already.
    fn merge(&mut self) {
        let Vision { output_norm, merger, .. } = self.vision;
        let chunks = self.residual.chunks(self.chunk_values());
        self.residual =
            chunks.flat_map(|rows| self.mlp(merger, Isa::gelu, &self.normalised(output_norm, rows))).collect();
    }
}

vectorised! {
    fn layer_norm(row: &mut [f32], norm: &LayerNorm, epsilon: f32) {
        let mean = row.iter().sum::<f32>() / row.len() as f32;
        row.iter_mut().for_each(|value| *value -= mean);
        let factor = 1.0 / (dot(row, row) / row.len() as f32 + epsilon).sqrt();
        for ((value, weight), bias) in row.iter_mut().zip(&norm.weight).zip(&norm.bias) {
            *value = *value * factor * weight + bias;
        }
    }

    /// ½(1 + tanh u) is the sigmoid of 2u.
    fn tanh_gelu(values: &mut [f32]) {
        const CUBIC: f32 = 0.044_715;
        for x in values {
            *x *= sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (*x + CUBIC * *x * *x * *x));
        }
    }

    /// By formula 7.1.26 of Abramowitz and Stegun for the error function, which is within 1.5 parts in 10⁷.
    fn gelu(values: &mut [f32]) {
        const RATE: f32 = 0.327_591_1;
        const COEFFICIENTS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
        for x in values {
            let z = x.abs() * FRAC_1_SQRT_2;
            let t = 1.0 / (1.0 + RATE * z);
            let tail = 0.5 * COEFFICIENTS.iter().fold(0.0, |sum, coefficient| (sum + coefficient) * t) * exp(-z * z);
            *x *= if *x < 0.0 { tail } else { 1.0 - tail };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// They are under 5 parts in 10⁴ apart, which no fixture can show.
    #[test]
    fn the_two_gelus_have_their_own_values() {
        let (mut exact, mut approximate) = ([-2.7, 1.0], [-2.7, 1.0]);
        Isa::Scalar.gelu(&mut exact);
        Isa::Scalar.tanh_gelu(&mut approximate);
        let expected = [-0.009_360_83, 0.841_344_7, -0.008_887_59, 0.841_192];
        for (got, expected) in exact.into_iter().chain(approximate).zip(expected) {
            assert!((got - expected).abs() < 2e-6, "{got} is not {expected}");
        }
    }
}
