//! Products with integers of under 7 bits on x86 without VNNI, by the multiply of unsigned with signed bytes.

use super::panels::Kernel;
use super::unpack::{StoredRun, layout};
use crate::panel::{Layout, Scales};
use crate::rounded::Run;
use crate::simd::PairDot;

#[derive(Clone, Copy)]
pub struct Narrow<S>(pub S);

pub struct Weights<S: PairDot> {
    bytes: [S::Ints; 8],
    /// These are for each group of columns. Scales are pairs of i16, for the multiply that widens the sums. A format's
    /// scales that are floats go in the factors instead, which are otherwise equal.
    factors: [S::Floats; 2],
    scales: [S::Ints; 2],
    offsets: [S::Floats; 2],
}

impl<S: PairDot> Kernel for Narrow<S> {
    type Simd = S;
    type Input = Run;
    type Weights = Weights<S>;
    const TOKENS: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn unpack<const FORMAT: usize>(self, run: StoredRun<S, FORMAT>) -> Weights<S> {
        let last = const { layout::<S, FORMAT>().groups - 1 };
        let has_float_scales = const { matches!(layout::<S, FORMAT>().scales, Scales::Floats) };
        Weights {
            bytes: run.bytes(),
            factors: if has_float_scales { [run.scaled_factor(0), run.scaled_factor(last)] } else { [run.factor; 2] },
            scales: [self.0.repeat_i16(run.scales(0)), self.0.repeat_i16(run.scales(last))],
            offsets: [run.offset(0), run.offset(last)],
        }
    }

    #[inline(always)]
    fn add_products<const FORMAT: usize, const TOKENS: usize>(
        self,
        weights: &Weights<S>,
        inputs: &[Run; TOKENS],
        sums: &mut [S::Floats; TOKENS],
    ) {
        let (simd, groups) = (self.0, const { layout::<S, FORMAT>().groups });
        let together = const { vectors_in_16_bits(layout::<S, FORMAT>()) };
        for (input, sum) in inputs.iter().zip(sums) {
            let (mut dots, mut short) = (simd.splat_i32(0), simd.splat_i32(0));
            for j in 0..8 {
                short = simd.add_i16(short, simd.dot_bytes(weights.bytes[j], simd.splat_i32(input.quads[j])));
                if (j + 1) % together == 0 {
                    dots = simd.add_i32(dots, simd.dot_i16(short, weights.scales[j * groups / 8]));
                    short = simd.splat_i32(0);
                }
                if const { matches!(layout::<S, FORMAT>().scales, Scales::Floats) } && j + 1 == 8 / groups {
                    let factor = simd.mul(weights.factors[0], simd.splat(input.scale));
                    *sum = simd.add_product(*sum, simd.to_floats(dots), factor);
                    dots = simd.splat_i32(0);
                }
            }
            for group in 0..groups {
                *sum = simd.sub_product(*sum, weights.offsets[group], simd.splat(input.group_sum(groups, group)));
            }
            *sum = simd.add_product(*sum, simd.to_floats(dots), simd.mul(weights.factors[1], simd.splat(input.scale)));
        }
    }
}

/// How many vectors' products can be added up with no overflow.
const fn vectors_in_16_bits(layout: Layout) -> usize {
    let largest = match layout.levels {
        _ if layout.wide => 1,
        Some(_) => 2 * layout.centre as usize,
        None => (1 << layout.bits) - 1,
    };
    let (fitting, in_a_group) = (1 << (i16::MAX as usize / (2 * 127 * largest)).ilog2(), 8 / layout.groups);
    if fitting < in_a_group { fitting } else { in_a_group }
}
