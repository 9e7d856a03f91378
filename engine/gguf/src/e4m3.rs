//! Floats of one byte: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. There are no infinities.

use half::f16;

pub const SIGN: u8 = 0x80;
/// With either sign.
pub const NAN: u8 = 0x7f;
/// An f16 with the same exponent and mantissa bits, this far to the left, is smaller by [`F16_RATIO`]. That holds for
/// subnormals too.
const F16_SHIFT: u32 = 7;
const F16_RATIO: f32 = 256.0;
const LARGEST: f32 = 448.0;

/// Takes [`NAN`] for the 480 that its bits spell.
pub fn to_finite(bits: u8) -> f32 {
    let half = u16::from(bits & SIGN) << 8 | u16::from(bits & !SIGN) << F16_SHIFT;
    F16_RATIO * f16::from_bits(half).to_f32_const()
}

pub fn to_f32(bits: u8) -> f32 {
    if bits & !SIGN == NAN { f32::NAN } else { to_finite(bits) }
}

/// The nearest, with ties away from zero.
pub fn from_f32(value: f32) -> u8 {
    let half = f16::from_f32(value.abs().min(LARGEST) / F16_RATIO).to_bits();
    let magnitude = ((half + (1 << (F16_SHIFT - 1))) >> F16_SHIFT) as u8;
    if value < 0.0 { SIGN | magnitude } else { magnitude }
}
