//! The walk over panels, runs and tokens that all the kernels for quantised weights share.

use bytemuck::Zeroable;
use pronghorn_gguf::AnyFormat;

use super::unpack::{StoredRun, layout};
use crate::panel::Layout;
use crate::rounded::{Rounded, TILE_TOKENS, Tile};
use crate::simd::{Floats, Simd};

/// A way to multiply a run of 32 columns of a panel by tokens. The panel has a row for each lane of `Simd`.
pub trait Kernel: Copy {
    type Simd: Simd;
    /// A token's run.
    type Input: Rounded;
    /// A panel's run, ready to multiply.
    type Weights;
    /// The most tokens whose sums fit in registers together: 1, 2 or 4.
    const TOKENS: usize;

    fn simd(self) -> Self::Simd;

    fn unpack<const FORMAT: usize>(self, run: StoredRun<Self::Simd, FORMAT>) -> Self::Weights;

    fn add_products<const FORMAT: usize, const TOKENS: usize>(
        self,
        weights: &Self::Weights,
        inputs: &[Self::Input; TOKENS],
        sums: &mut [Floats<Self::Simd>; TOKENS],
    );

    /// For a tile of one token, whose weights may be used as soon as they are unpacked.
    #[inline(always)]
    fn add_lone_product<const FORMAT: usize>(
        self,
        run: StoredRun<Self::Simd, FORMAT>,
        input: &Self::Input,
        sum: &mut Floats<Self::Simd>,
    ) {
        self.add_products::<FORMAT, 1>(&self.unpack(run), std::array::from_ref(input), std::array::from_mut(sum));
    }

    fn layout(self, format: AnyFormat) -> Layout {
        Layout::of(format, Self::Simd::LANES)
    }

    fn takes_wide_runs(self) -> bool {
        Self::Input::IS_WIDE
    }
}

#[inline(always)]
pub fn multiply<K: Kernel, const FORMAT: usize>(kernel: K, panels: &[u8], tile: &Tile, out: &mut [&mut [f32]]) {
    let (layout, tile) = (const { layout::<K::Simd, FORMAT>() }, K::Input::of(tile));
    let panels = panels.chunks_exact(layout.bytes(layout.rows, 32 * tile.len() / out.len()));
    if let [out] = out {
        for (panel, out) in panels.zip(out.chunks_mut(layout.rows)) {
            store(multiply_token::<K, FORMAT>(kernel, panel, tile), out);
        }
        return;
    }
    let sums = &mut [Floats::<K::Simd>::zeroed(); TILE_TOKENS][..out.len()];
    for (index, panel) in panels.enumerate() {
        multiply_tile::<K, FORMAT>(kernel, panel, tile, sums);
        for (out, sum) in out.iter_mut().zip(&mut *sums) {
            store(std::mem::replace(sum, Zeroable::zeroed()), &mut out[index * layout.rows..]);
        }
    }
}

#[inline(always)]
fn multiply_token<K: Kernel, const FORMAT: usize>(kernel: K, panel: &[u8], token: &[K::Input]) -> Floats<K::Simd> {
    let (layout, mut sum) = (const { layout::<K::Simd, FORMAT>() }, Zeroable::zeroed());
    for (block, inputs) in panel.chunks_exact(layout.block_bytes()).zip(token.chunks_exact(layout.runs)) {
        let factors = StoredRun::<_, FORMAT>::factors(kernel.simd(), block);
        for (index, input) in inputs.iter().enumerate() {
            kernel.add_lone_product::<FORMAT>(StoredRun::new(kernel.simd(), block, factors, index), input, &mut sum);
        }
    }
    sum
}

/// `tile` is `[runs][tokens]`, and `sums` has one vector for each token.
#[inline(always)]
fn multiply_tile<K: Kernel, const FORMAT: usize>(
    kernel: K,
    panel: &[u8],
    mut tile: &[K::Input],
    sums: &mut [Floats<K::Simd>],
) {
    let layout = const { layout::<K::Simd, FORMAT>() };
    for block in panel.chunks_exact(layout.block_bytes()) {
        let factors = StoredRun::<_, FORMAT>::factors(kernel.simd(), block);
        for index in 0..layout.runs {
            let weights = kernel.unpack::<FORMAT>(StoredRun::new(kernel.simd(), block, factors, index));
            let inputs;
            (inputs, tile) = tile.split_at(sums.len());
            let mut left = (inputs, &mut *sums);
            if const { K::TOKENS >= 4 } {
                left = add_groups::<K, FORMAT, 4>(kernel, &weights, left);
            }
            if const { K::TOKENS >= 2 } {
                left = add_groups::<K, FORMAT, 2>(kernel, &weights, left);
            }
            add_groups::<K, FORMAT, 1>(kernel, &weights, left);
        }
    }
}

/// Each token's run, and its sums.
type Tokens<'a, K> = (&'a [<K as Kernel>::Input], &'a mut [Floats<<K as Kernel>::Simd>]);

/// Multiplies whole groups of TOKENS, and returns the tokens that are left.
#[inline(always)]
fn add_groups<'a, K: Kernel, const FORMAT: usize, const TOKENS: usize>(
    kernel: K,
    weights: &K::Weights,
    (inputs, sums): Tokens<'a, K>,
) -> Tokens<'a, K> {
    let ((inputs, inputs_left), (sums, sums_left)) = (inputs.as_chunks(), sums.as_chunks_mut());
    for (inputs, sums) in inputs.iter().zip(sums) {
        kernel.add_products::<FORMAT, TOKENS>(weights, inputs, sums);
    }
    (inputs_left, sums_left)
}

/// Writes a panel's sums, less those of the rows that pad it.
#[inline(always)]
fn store<Vector: bytemuck::Pod>(sums: Vector, out: &mut [f32]) {
    match out.get_mut(..size_of::<Vector>() / size_of::<f32>()) {
        Some(out) => out.copy_from_slice(bytemuck::cast_slice(&[sums])),
        None => store_first(bytemuck::cast_slice(&[sums]), out),
    }
}

/// Out of line, so that the usual copy keeps its known length.
#[cold]
#[inline(never)]
fn store_first(sums: &[f32], out: &mut [f32]) {
    out.copy_from_slice(&sums[..out.len()]);
}
