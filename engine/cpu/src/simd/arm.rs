//! NEON, with the dot-product and `i8mm` instructions. Rust has no stable intrinsics for those, so they are assembly.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{cast, pod_read_unaligned as load};

use super::{ByteDot, F8_MASK, F8_RATIO, F8_SHIFT, Simd, operations, proof};

proof!(Neon, is_aarch64_feature_detected, "neon", "dotprod");
proof!(I8mm, is_aarch64_feature_detected, "neon", "dotprod", "i8mm");

impl Simd for Neon {
    const LANES: usize = 4;
    type Floats = float32x4_t;
    type Ints = int32x4_t;

    operations! {
        fn load_f16(stored: &[u8]) -> float32x4_t { fcvtl(load(stored)) }
        fn load_bf16(stored: &[u8]) -> float32x4_t { cast(vshll_n_u16::<16>(load(stored))) }
        fn load_f8(stored: &[u8]) -> float32x4_t {
            let shifted = vget_low_s16(vshll_n_s8::<F8_SHIFT>(cast(vdup_n_u32(load(stored)))));
            vmulq_n_f32(fcvtl(cast(vand_s16(shifted, vdup_n_s16(F8_MASK)))), F8_RATIO)
        }
        fn load_i8(stored: &[u8]) -> int32x4_t { vmovl_s16(vget_low_s16(vmovl_s8(cast(vdup_n_u32(load(stored)))))) }
        fn load_u8(stored: &[u8]) -> int32x4_t {
            cast(vmovl_u16(vget_low_u16(vmovl_u8(cast(vdup_n_u32(load(stored)))))))
        }
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn to_floats(integers: int32x4_t) -> float32x4_t { vcvtq_f32_s32(integers) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn add_product(sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t { vfmaq_f32(sum, a, b) }
        fn sub_product(sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t { vfmsq_f32(sum, a, b) }
        fn splat_i32(value: i32) -> int32x4_t { vdupq_n_s32(value) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn shift_left(a: int32x4_t, bits: usize) -> int32x4_t { cast(vshlq_u16(cast(a), vdupq_n_s16(bits as i16))) }
        fn shift_right(a: int32x4_t, bits: usize) -> int32x4_t { cast(vshlq_u16(cast(a), vdupq_n_s16(-(bits as i16)))) }
        fn look_up(table: [u8; 16], codes: int32x4_t) -> int32x4_t { cast(vqtbl1q_u8(cast(table), cast(codes))) }
        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}

impl ByteDot for Neon {
    type Simd = Self;
    const UNSIGNED: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    operations! {
        fn add_dots(sums: int32x4_t, weights: int32x4_t, quads: &[i32; 8], index: usize) -> int32x4_t {
            let four = cast(quads.as_chunks::<4>().0[index / 4]);
            match index % 4 {
                0 => sdot::<0>(sums, weights, four),
                1 => sdot::<1>(sums, weights, four),
                2 => sdot::<2>(sums, weights, four),
                _ => sdot::<3>(sums, weights, four),
            }
        }
    }
}

/// The matrix multiply of signed bytes, and the shuffles that feed it.
pub trait ByteMatrix: Copy {
    /// Each of `a` and `b` is two rows of eight bytes. Adds `[a0·b0, a0·b1, a1·b0, a1·b1]`.
    fn add_products(self, sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t;
    /// `[a0, b0, a1, b1]` and `[a2, b2, a3, b3]`.
    fn zip_lanes(self, a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2];
    /// `[a0, a1, b0, b1]` and `[a2, a3, b2, b3]`.
    fn zip_halves(self, a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2];
}

impl I8mm {
    #[inline(always)]
    pub fn neon(self) -> Neon {
        Neon(())
    }
}

impl ByteMatrix for I8mm {
    operations! {
        fn add_products(sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t { smmla(sums, a, b) }
        fn zip_lanes(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] { [vzip1q_s32(a, b), vzip2q_s32(a, b)] }
        fn zip_halves(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
            cast([vzip1q_s64(cast(a), cast(b)), vzip2q_s64(cast(a), cast(b))])
        }
    }
}

#[target_feature(enable = "neon")]
#[inline]
fn fcvtl(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot<const LANE: usize>(mut sums: int32x4_t, weights: int32x4_t, quads: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) weights, in(vreg) quads, const LANE,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[target_feature(enable = "neon,i8mm")]
#[inline]
fn smmla(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}
