//! Products in every format by the dot product of four bytes: VNNI, or Arm's.

use super::panels::Kernel;
use super::unpack::{StoredRun, layout};
use crate::panel::unrolled;
use crate::rounded::Run;
use crate::simd::{ByteDot, Floats, Ints, Simd};

/// Flipping this bit of a signed byte gives the unsigned byte that is 128 more.
const SIGN_BITS: i32 = i32::from_ne_bytes([0x80; 4]);

#[derive(Clone, Copy)]
pub struct Dot<D>(pub D);

pub struct Weights<S: Simd> {
    pub bytes: [S::Ints; 8],
    /// These two are for each group of columns.
    factors: [S::Floats; 2],
    offsets: [S::Floats; 2],
}

impl<S: Simd> Weights<S> {
    /// Adds what a token's integer dot products with a group of columns stand for.
    #[inline(always)]
    pub fn add_scaled<const FORMAT: usize>(
        &self,
        simd: S,
        group: usize,
        dots: S::Ints,
        input: &Run,
        sum: &mut S::Floats,
    ) {
        let layout = const { layout::<S, FORMAT>() };
        if layout.offsets || layout.centre != 0 {
            *sum = simd.sub_product(*sum, self.offsets[group], simd.splat(input.group_sum(layout.groups, group)));
        }
        *sum = simd.add_product(*sum, simd.to_floats(dots), simd.mul(self.factors[group], simd.splat(input.scale)));
    }
}

impl<D: ByteDot> Kernel for Dot<D> {
    type Simd = D::Simd;
    type Input = Run;
    type Weights = Weights<D::Simd>;
    /// The instruction takes four or five cycles, so several chains of it must be under way.
    const TOKENS: usize = 4;

    #[inline(always)]
    fn simd(self) -> D::Simd {
        self.0.simd()
    }

    #[inline(always)]
    fn unpack<const FORMAT: usize>(self, run: StoredRun<D::Simd, FORMAT>) -> Self::Weights {
        let (simd, layout, mut bytes) = (self.simd(), const { layout::<D::Simd, FORMAT>() }, run.bytes());
        if const { D::UNSIGNED && self::layout::<D::Simd, FORMAT>().wide } {
            unrolled!(|j| { bytes[j] = simd.xor(bytes[j], simd.splat_i32(SIGN_BITS)) });
        }
        let last = layout.groups - 1;
        Weights {
            bytes,
            factors: [run.scaled_factor(0), run.scaled_factor(last)],
            offsets: [run.offset(0), run.offset(last)],
        }
    }

    #[inline(always)]
    fn add_products<const FORMAT: usize, const TOKENS: usize>(
        self,
        weights: &Self::Weights,
        inputs: &[Run; TOKENS],
        sums: &mut [Floats<D::Simd>; TOKENS],
    ) {
        if const { layout::<D::Simd, FORMAT>().groups == 1 } {
            self.add_group::<FORMAT, TOKENS, 8>(weights, 0, inputs, sums);
        } else {
            self.add_group::<FORMAT, TOKENS, 4>(weights, 0, inputs, sums);
            self.add_group::<FORMAT, TOKENS, 4>(weights, 1, inputs, sums);
        }
    }
}

impl<D: ByteDot> Dot<D> {
    /// A group of columns is VECTORS vectors of weights.
    #[inline(always)]
    fn add_group<const FORMAT: usize, const TOKENS: usize, const VECTORS: usize>(
        self,
        weights: &Weights<D::Simd>,
        group: usize,
        inputs: &[Run; TOKENS],
        sums: &mut [Floats<D::Simd>; TOKENS],
    ) {
        let simd = self.simd();
        let mut dots: [Ints<D::Simd>; TOKENS] = [simd.splat_i32(0); TOKENS];
        if const { D::UNSIGNED && layout::<D::Simd, FORMAT>().wide } {
            for token in 0..TOKENS {
                dots[token] = simd.splat_i32(inputs[token].unsigned_correction);
            }
        }
        for j in 0..VECTORS {
            let j = group * VECTORS + j;
            for token in 0..TOKENS {
                dots[token] = self.0.add_dots(dots[token], weights.bytes[j], &inputs[token].quads, j);
            }
        }
        for token in 0..TOKENS {
            weights.add_scaled::<FORMAT>(simd, group, dots[token], &inputs[token], &mut sums[token]);
        }
    }
}
