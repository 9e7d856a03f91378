//! Products with integers that fill a byte, on x86 without VNNI. They would saturate the multiply of bytes, so they go
//! as 16 bits.

use bytemuck::Zeroable;

use super::panels::Kernel;
use super::unpack::StoredRun;
use crate::panel::unrolled;
use crate::rounded::WideRun;
use crate::simd::PairDot;

/// The high byte of each i16.
const ODD_BYTES: i32 = 0xff00_ff00_u32 as i32;

#[derive(Clone, Copy)]
pub struct Wide<S>(pub S);

pub struct Weights<S: PairDot> {
    /// Times 256, and in the order of a [`WideRun`].
    integers: [S::Ints; 16],
    factor: S::Floats,
}

impl<S: PairDot> Kernel for Wide<S> {
    type Simd = S;
    type Input = WideRun;
    type Weights = Weights<S>;
    /// The weights stay in memory, so each load of them serves several tokens.
    const TOKENS: usize = 4;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn unpack<const FORMAT: usize>(self, run: StoredRun<S, FORMAT>) -> Weights<S> {
        let mut integers = [S::Ints::zeroed(); 16];
        unrolled!(|j| { [integers[2 * j], integers[2 * j + 1]] = self.widen(run.vector(j)) });
        Weights { integers, factor: self.factor(run) }
    }

    #[inline(always)]
    fn add_products<const FORMAT: usize, const TOKENS: usize>(
        self,
        weights: &Weights<S>,
        inputs: &[WideRun; TOKENS],
        sums: &mut [S::Floats; TOKENS],
    ) {
        let mut dots = [S::Ints::zeroed(); TOKENS];
        // An unknown count keeps this a loop. Unrolled, the compiler reorders the sums and runs out of registers.
        for quad in 0..std::hint::black_box(8).min(8) {
            for j in [2 * quad, 2 * quad + 1] {
                for token in 0..TOKENS {
                    dots[token] = self.add_dots(dots[token], weights.integers[j], inputs[token].pairs[j]);
                }
            }
        }
        for token in 0..TOKENS {
            self.add_scaled(weights.factor, dots[token], &inputs[token], &mut sums[token]);
        }
    }

    #[inline(always)]
    fn add_lone_product<const FORMAT: usize>(self, run: StoredRun<S, FORMAT>, input: &WideRun, sum: &mut S::Floats) {
        let mut dots = S::Ints::zeroed();
        unrolled!(|j| {
            let [even, odd] = self.widen(run.vector(j));
            dots = self.add_dots(dots, even, input.pairs[2 * j]);
            dots = self.add_dots(dots, odd, input.pairs[2 * j + 1]);
        });
        self.add_scaled(self.factor(run), dots, input, sum);
    }
}

impl<S: PairDot> Wide<S> {
    /// The even bytes and the odd, as i16 times 256.
    #[inline(always)]
    fn widen(self, bytes: S::Ints) -> [S::Ints; 2] {
        [self.0.shift_left(bytes, 8), self.0.and(bytes, self.0.splat_i32(ODD_BYTES))]
    }

    #[inline(always)]
    fn factor<const FORMAT: usize>(self, run: StoredRun<S, FORMAT>) -> S::Floats {
        self.0.mul(run.scaled_factor(0), self.0.splat(1.0 / 256.0))
    }

    #[inline(always)]
    fn add_dots(self, dots: S::Ints, integers: S::Ints, pair: i32) -> S::Ints {
        self.0.add_i32(dots, self.0.dot_i16(integers, self.0.splat_i32(pair)))
    }

    #[inline(always)]
    fn add_scaled(self, factor: S::Floats, dots: S::Ints, input: &WideRun, sum: &mut S::Floats) {
        let simd = self.0;
        *sum = simd.add_product(*sum, simd.to_floats(dots), simd.mul(factor, simd.splat(input.scale)));
    }
}
