//! The few vector operations that the kernels are written over, and each instruction set's version of them.
//!
//! A value of a type such as `Avx2` is proof that the CPU has that type's features, so its methods are safe. They are
//! fast only when inlined into its `run`. Kernels are therefore `#[inline(always)]` throughout, and use loops rather than
//! closures, which the compiler may leave out of line.

#[cfg(target_arch = "aarch64")]
pub mod arm;
mod twice;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use bytemuck::Pod;

pub use twice::Twice;

/// An E4M3 float becomes an f16 that is smaller by the ratio, if it is extended by its sign, shifted and masked.
const F8_SHIFT: i32 = 7;
const F8_MASK: i16 = 0xbf80_u16 as i16;
const F8_RATIO: f32 = 256.0;

/// Vectors of `LANES` 32-bit lanes. Loads take exactly one value for each lane, at any alignment.
pub trait Simd: Copy {
    const LANES: usize;
    type Floats: Pod;
    /// An i32, two i16 or four bytes in each lane.
    type Ints: Pod;

    fn load_f16(self, stored: &[u8]) -> Self::Floats;
    fn load_bf16(self, stored: &[u8]) -> Self::Floats;
    /// E4M3, whose NaN is read as the 480 that its bits spell.
    fn load_f8(self, stored: &[u8]) -> Self::Floats;
    fn load_i8(self, stored: &[u8]) -> Self::Ints;
    fn load_u8(self, stored: &[u8]) -> Self::Ints;

    fn splat(self, value: f32) -> Self::Floats;
    fn to_floats(self, integers: Self::Ints) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `sum + a × b`, rounded once.
    fn add_product(self, sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `sum − a × b`, rounded once.
    fn sub_product(self, sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;

    fn splat_i32(self, value: i32) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Of each 16 bits, filling with zeros.
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Replaces each byte, which is under 16, by that entry of the table.
    fn look_up(self, table: [u8; 16], codes: Self::Ints) -> Self::Ints;

    /// Asks for a cache line. The address need not be valid.
    fn prefetch(self, address: *const u8);

    /// The first `LANES` of the values.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..Self::LANES]))
    }

    #[inline(always)]
    fn store(self, vector: Self::Floats, out: &mut [f32]) {
        bytemuck::cast_slice_mut(&mut out[..Self::LANES]).copy_from_slice(bytemuck::bytes_of(&vector));
    }
}

/// One instruction that adds four products of bytes to each lane: VNNI, or Arm's dot product.
pub trait ByteDot: Copy {
    type Simd: Simd;
    /// Whether the weights are unsigned bytes. The activations are always signed.
    const UNSIGNED: bool;

    fn simd(self) -> Self::Simd;
    /// Every lane of `weights` meets the four bytes of `quads[index]`.
    fn add_dots(
        self,
        sums: Ints<Self::Simd>,
        weights: Ints<Self::Simd>,
        quads: &[i32; 8],
        index: usize,
    ) -> Ints<Self::Simd>;
}

/// The multiplies that x86 has without VNNI, which add up neighbouring products in pairs.
#[cfg(target_arch = "x86_64")]
pub trait PairDot: Simd {
    /// Unsigned bytes times signed bytes, as i16. It saturates.
    fn dot_bytes(self, unsigned: Self::Ints, signed: Self::Ints) -> Self::Ints;
    /// i16 times i16, as i32.
    fn dot_i16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add_i16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add_i32(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Copies each lane's low i16 over its high one.
    fn repeat_i16(self, a: Self::Ints) -> Self::Ints;
}

pub type Floats<S> = <S as Simd>::Floats;
pub type Ints<S> = <S as Simd>::Ints;

/// Defines a type whose values are proof of some features.
macro_rules! proof {
    ($(#[$doc:meta])* $name:ident, $detected:ident, $($feature:tt),*) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&*).then_some(Self(()))
            }

            /// Compiles `work`, which must be `#[inline(always)]`, for these features.
            #[inline(always)]
            pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])*
                fn with_features<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` shows that the CPU has the features.
                unsafe { with_features(work) }
            }
        }
    };
}

/// Makes methods of a proof type out of functions that call its intrinsics. None of them may follow a pointer.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` shows that the CPU has the features, which is all that these intrinsics need.
            unsafe { $body }
        }
    )*};
}
use {operations, proof};
