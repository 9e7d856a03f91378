//! Scalar decoders. Every block format unpacks to small integers, with a small scale and offset for each 16.

use half::{bf16, f16};

use crate::codebooks::{self, IQ4_LEVELS, MXFP4_LEVELS};
use crate::{AnyFormat, e4m3};

/// The run of weights that shares a scale and an offset in [`Unpacked`].
pub const GROUP: usize = 16;

/// Weight `i` is `factor × scales[i / GROUP] × integers[i] − minimum × offsets[i / GROUP]`.
#[derive(Default)]
pub struct Unpacked {
    pub integers: Vec<i8>,
    /// In some formats these are [the bits of floats](AnyFormat::has_float_scales).
    pub scales: Vec<i8>,
    pub offsets: Vec<u8>,
    /// The factor and the minimum of each block. The minimum is zero unless the format [has offsets](AnyFormat::has_offset).
    pub factors: Vec<[f32; 2]>,
}

/// One block's share of an [`Unpacked`]. Scales and offsets start as 1.
struct Block<'a> {
    q: &'a mut [i8],
    scales: &'a mut [i8],
    offsets: &'a mut [u8],
}

impl AnyFormat {
    /// Unpacks whole blocks of a format that is not floating point.
    #[inline(always)] // So that a caller built for wider vectors gets its own copy.
    pub fn unpack(self, bytes: &[u8], out: &mut Unpacked) {
        let weights = bytes.len() / self.block_bytes() * self.block_weights();
        out.integers.resize(weights, 0);
        out.scales.clear();
        out.scales.resize(weights / GROUP, 1);
        out.offsets.clear();
        out.offsets.resize(weights / GROUP, 1);
        out.factors.clear();
        macro_rules! each_block {
            ($($format:ident => $decoder:expr,)*) => {
                match self {
                    $(Self::$format => {
                        const WEIGHTS: usize = AnyFormat::$format.block_weights();
                        let scales = out.scales.chunks_exact_mut(WEIGHTS / GROUP);
                        let factors = scales.zip(out.offsets.chunks_exact_mut(WEIGHTS / GROUP));
                        let blocks = bytes.chunks_exact(AnyFormat::$format.block_bytes()).zip(factors);
                        for (q, (block, (scales, offsets))) in out.integers.chunks_exact_mut(WEIGHTS).zip(blocks) {
                            out.factors.push($decoder(block, Block { q, scales, offsets }));
                        }
                    })*
                    Self::F32 | Self::F16 | Self::BF16 | Self::F8_E4M3 => panic!("{self} has no integers to unpack"),
                }
            };
        }
        each_block! {
            Q4_0 => simple::<false, false>,
            Q4_1 => simple::<true, false>,
            Q5_0 => simple::<false, true>,
            Q5_1 => simple::<true, true>,
            Q8_0 => q8_0,
            Q2_K => q2_k,
            Q3_K => q3_k,
            Q4_K => affine_k::<false>,
            Q5_K => affine_k::<true>,
            Q6_K => q6_k,
            IQ1_S => iq1_s,
            IQ1_M => iq1_m,
            IQ2_XXS => iq2_xxs,
            IQ2_XS => iq2_xs,
            IQ2_S => iq2_s,
            IQ3_XXS => iq3_xxs,
            IQ3_S => iq3_s,
            IQ4_NL => iq4_nl,
            IQ4_XS => iq4_xs,
            MXFP4 => mxfp4,
            Q1_0 => q1_0,
            Q2_0 => q2_0,
            TQ1_0 => tq1_0,
            TQ2_0 => tq2_0,
            NVFP4 => nvfp4,
        }
    }

    /// Decodes whole blocks into `out`, which has room for exactly their weights.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(out.len()));
        let values = out.iter_mut().enumerate();
        match self {
            Self::F32 => values.for_each(|(i, value)| *value = f32::from_bits(word(bytes, 4 * i))),
            Self::F16 => values.for_each(|(i, value)| *value = half(bytes, 2 * i)),
            Self::BF16 => values.for_each(|(i, value)| *value = bf16::from_bits(short(bytes, 2 * i)).to_f32()),
            Self::F8_E4M3 => values.for_each(|(i, value)| *value = e4m3::to_f32(bytes[i])),
            _ => {
                let mut parts = Unpacked::default();
                self.unpack(bytes, &mut parts);
                for (i, value) in values {
                    let [factor, minimum] = parts.factors[i / self.block_weights()];
                    let (scale, offset) = (parts.scales[i / GROUP], f32::from(parts.offsets[i / GROUP]));
                    let scale = if self.has_float_scales() { e4m3::to_finite(scale as u8) } else { scale.into() };
                    *value = factor * scale * f32::from(parts.integers[i]) - minimum * offset;
                }
            }
        }
    }
}

#[inline(always)]
fn short(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(short(bytes, at)).to_f32_const()
}

#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    (bytes[index / 2] >> (index % 2 * 4)) & 15
}

/// 32 weights in 16 bytes: all the low nibbles, then all the high ones.
#[inline(always)]
fn split_nibbles(bytes: &[u8], out: &mut [i8], level: impl Fn(u8) -> i8) {
    for i in 0..16 {
        out[i] = level(bytes[i] & 15);
        out[i + 16] = level(bytes[i] >> 4);
    }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps 32 fifth bits, then nibbles.
#[inline(always)]
fn simple<const MINIMUM: bool, const FIFTH: bool>(b: &[u8], out: Block) -> [f32; 2] {
    let centre = if MINIMUM { 0 } else { 8 << u8::from(FIFTH) };
    split_nibbles(&b[b.len() - 16..], out.q, |nibble| nibble as i8 - centre);
    if FIFTH {
        let fifth = word(b, b.len() - 20);
        out.q.iter_mut().enumerate().for_each(|(i, q)| *q += ((fifth >> i) & 1) as i8 * 16);
    }
    [half(b, 0), if MINIMUM { -half(b, 2) } else { 0.0 }]
}

#[inline(always)]
fn q8_0(b: &[u8], out: Block) -> [f32; 2] {
    out.q.iter_mut().zip(&b[2..]).for_each(|(q, &byte)| *q = byte as i8);
    [half(b, 0), 0.0]
}

#[inline(always)]
fn q2_k(b: &[u8], out: Block) -> [f32; 2] {
    for (group, &factors) in b[..16].iter().enumerate() {
        out.scales[group] = (factors & 15) as i8;
        out.offsets[group] = factors >> 4;
    }
    for (run, q) in out.q.chunks_exact_mut(32).enumerate() {
        for (q, low) in q.iter_mut().zip(&b[16 + run / 4 * 32..]) {
            *q = ((low >> (run % 4 * 2)) & 3) as i8;
        }
    }
    [half(b, 80), half(b, 82)]
}

#[inline(always)]
fn q3_k(b: &[u8], out: Block) -> [f32; 2] {
    for group in 0..16 {
        let low = (b[96 + group % 8] >> (group / 8 * 4)) & 15;
        let high = (b[104 + group % 4] >> (group / 4 * 2)) & 3;
        out.scales[group] = (low | high << 4) as i8 - 32;
    }
    for (run, q) in out.q.chunks_exact_mut(32).enumerate() {
        for ((q, low), high) in q.iter_mut().zip(&b[32 + run / 4 * 32..]).zip(b) {
            *q = ((low >> (run % 4 * 2)) & 3 | ((high >> run) & 1) << 2) as i8 - 4;
        }
    }
    [half(b, 108), 0.0]
}

/// Q4_K and Q5_K: two halves, eight 6-bit scales and minimums in 12 bytes, perhaps fifth bits, then nibbles.
#[inline(always)]
fn affine_k<const FIFTH: bool>(b: &[u8], out: Block) -> [f32; 2] {
    let s = &b[4..16];
    let nibbles = &b[if FIFTH { 48 } else { 16 }..];
    for (run, q) in out.q.chunks_exact_mut(32).enumerate() {
        let (scale, offset) = match run {
            ..4 => (s[run] & 63, s[run + 4] & 63),
            _ => (s[run + 4] & 15 | s[run - 4] >> 6 << 4, s[run + 4] >> 4 | s[run] >> 6 << 4),
        };
        out.scales[2 * run..][..2].fill(scale as i8);
        out.offsets[2 * run..][..2].fill(offset);
        for ((q, low), high) in q.iter_mut().zip(&nibbles[run / 2 * 32..][..32]).zip(&b[16..48]) {
            *q = ((low >> (run % 2 * 4)) & 15 | if FIFTH { ((high >> run) & 1) << 4 } else { 0 }) as i8;
        }
    }
    [half(b, 0), half(b, 2)]
}

#[inline(always)]
fn q6_k(b: &[u8], out: Block) -> [f32; 2] {
    out.scales.iter_mut().zip(&b[192..]).for_each(|(scale, &byte)| *scale = byte as i8);
    for (run, q) in out.q.chunks_exact_mut(32).enumerate() {
        let (low, high) = (&b[run / 4 * 64 + run % 2 * 32..][..32], &b[128 + run / 4 * 32..][..32]);
        for ((q, low), high) in q.iter_mut().zip(low).zip(high) {
            *q = ((low >> (run % 4 / 2 * 4)) & 15 | ((high >> (run % 4 * 2)) & 3) << 4) as i8 - 32;
        }
    }
    [half(b, 208), 0.0]
}

/// A ternary codeword shifted by an eighth, counted in eighths.
#[inline(always)]
fn ternary(out: &mut [i8], index: usize, shifted_down: bool) {
    let shift = if shifted_down { -1 } else { 1 };
    out[..8].iter_mut().zip(codebooks::IQ1[index]).for_each(|(q, level)| *q = 8 * level + shift);
}

#[inline(always)]
fn iq1_s(b: &[u8], out: Block) -> [f32; 2] {
    for run in 0..8 {
        let high = usize::from(short(b, 34 + 2 * run));
        out.scales[2 * run..][..2].fill(2 * ((high >> 12) & 7) as i8 + 1);
        for i in 0..4 {
            let index = usize::from(b[2 + 4 * run + i]) | ((high >> (3 * i)) & 7) << 8;
            ternary(&mut out.q[32 * run + 8 * i..], index, high >> 15 == 1);
        }
    }
    [half(b, 0) / 8.0, 0.0]
}

#[inline(always)]
fn iq1_m(b: &[u8], out: Block) -> [f32; 2] {
    // The block's f16 scale is spread over the top nibbles of the four words of 3-bit scales.
    let d = f16::from_bits((0..4).map(|i| short(b, 48 + 2 * i) >> 12 << (4 * i)).sum()).to_f32_const();
    for group in 0..16 {
        let scale = (short(b, 48 + group / 4 * 2) >> (group % 4 * 3)) & 7;
        out.scales[group] = 2 * scale as i8 + 1;
    }
    for (i, &low) in b[..32].iter().enumerate() {
        let high = usize::from(nibble(&b[32..], i));
        ternary(&mut out.q[8 * i..], usize::from(low) | (high & 7) << 8, high >= 8);
    }
    [d / 8.0, 0.0]
}

#[inline(always)]
fn signed<const N: usize>(out: &mut [i8], magnitudes: [i8; N], signs: u8) {
    // All at once: no magnitude is zero, so negating one carries nothing into the next.
    const ONES: u64 = u64::MAX / 255;
    let negative = ((((u64::from(signs) * ONES) & 0x8040_2010_0804_0201) + 127 * ONES) >> 7) & ONES;
    let word = u64::from_le_bytes(std::array::from_fn(|i| magnitudes.get(i).map_or(1, |&magnitude| magnitude as u8)));
    let bytes = ((word ^ (255 * negative)) + negative).to_le_bytes();
    out[..N].iter_mut().zip(bytes).for_each(|(q, byte)| *q = byte as i8);
}

/// Seven stored signs, and the eighth that makes their number even.
#[inline(always)]
fn even_signs(bits: u32) -> u8 {
    let seven = (bits & 127) as u8;
    seven | (seven.count_ones() as u8 & 1) << 7
}

#[inline(always)]
fn iq2_xxs(b: &[u8], out: Block) -> [f32; 2] {
    for run in 0..8 {
        let rest = word(b, 6 + 8 * run);
        out.scales[2 * run..][..2].fill(2 * (rest >> 28) as i8 + 1);
        for i in 0..4 {
            let codeword = codebooks::IQ2_XXS[usize::from(b[2 + 8 * run + i])];
            signed(&mut out.q[32 * run + 8 * i..], codeword, even_signs(rest >> (7 * i)));
        }
    }
    [half(b, 0) / 8.0, 0.0]
}

#[inline(always)]
fn iq2_scales(nibbles: &[u8], scales: &mut [i8]) {
    for (group, scale) in scales.iter_mut().enumerate() {
        *scale = 2 * nibble(nibbles, group) as i8 + 1;
    }
}

#[inline(always)]
fn iq2_xs(b: &[u8], out: Block) -> [f32; 2] {
    iq2_scales(&b[66..], out.scales);
    for i in 0..32 {
        let code = short(b, 2 + 2 * i);
        signed(&mut out.q[8 * i..], codebooks::IQ2_XS[usize::from(code & 511)], even_signs(u32::from(code >> 9)));
    }
    [half(b, 0) / 8.0, 0.0]
}

#[inline(always)]
fn iq2_s(b: &[u8], out: Block) -> [f32; 2] {
    iq2_scales(&b[74..], out.scales);
    for i in 0..32 {
        let index = usize::from(b[2 + i]) | usize::from((b[66 + i / 4] >> (i % 4 * 2)) & 3) << 8;
        signed(&mut out.q[8 * i..], codebooks::IQ2_S[index], b[34 + i]);
    }
    [half(b, 0) / 8.0, 0.0]
}

#[inline(always)]
fn iq3_xxs(b: &[u8], out: Block) -> [f32; 2] {
    for run in 0..8 {
        let rest = word(b, 66 + 4 * run);
        out.scales[2 * run..][..2].fill(2 * (rest >> 28) as i8 + 1);
        for i in 0..8 {
            let signs = even_signs(rest >> (i / 2 * 7)) >> (i % 2 * 4);
            signed(&mut out.q[32 * run + 4 * i..], codebooks::IQ3_XXS[usize::from(b[2 + 8 * run + i])], signs);
        }
    }
    [half(b, 0) / 4.0, 0.0]
}

#[inline(always)]
fn iq3_s(b: &[u8], out: Block) -> [f32; 2] {
    for (group, scale) in out.scales.iter_mut().enumerate() {
        *scale = 2 * nibble(&b[106..], group / 2) as i8 + 1;
    }
    for i in 0..64 {
        let index = usize::from(b[2 + i]) | usize::from((b[66 + i / 8] >> (i % 8)) & 1) << 8;
        signed(&mut out.q[4 * i..], codebooks::IQ3_S[index], nibble(&b[74..], i));
    }
    [half(b, 0), 0.0]
}

#[inline(always)]
fn iq4_nl(b: &[u8], out: Block) -> [f32; 2] {
    split_nibbles(&b[2..], out.q, |nibble| IQ4_LEVELS[usize::from(nibble)]);
    [half(b, 0), 0.0]
}

#[inline(always)]
fn iq4_xs(b: &[u8], out: Block) -> [f32; 2] {
    for (run, q) in out.q.chunks_exact_mut(32).enumerate() {
        let scale = nibble(&b[4..], run) | ((short(b, 2) >> (2 * run)) as u8 & 3) << 4;
        out.scales[2 * run..][..2].fill(scale as i8 - 32);
        split_nibbles(&b[8 + 16 * run..], q, |nibble| IQ4_LEVELS[usize::from(nibble)]);
    }
    [half(b, 0), 0.0]
}

#[inline(always)]
fn mxfp4(b: &[u8], out: Block) -> [f32; 2] {
    // 2^(exponent − 128): half the stated power, since the levels are doubled to make them whole.
    let exponent = u32::from(b[0]);
    let factor = f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 });
    split_nibbles(&b[1..], out.q, |nibble| MXFP4_LEVELS[usize::from(nibble)]);
    [factor, 0.0]
}

#[inline(always)]
fn nvfp4(b: &[u8], out: Block) -> [f32; 2] {
    for (group, q) in out.q.chunks_exact_mut(GROUP).enumerate() {
        out.scales[group] = if b[group] == e4m3::NAN { 0 } else { (b[group] & !e4m3::SIGN) as i8 };
        for (i, byte) in b[4 + 8 * group..][..8].iter().enumerate() {
            q[i] = MXFP4_LEVELS[usize::from(byte & 15)];
            q[i + 8] = MXFP4_LEVELS[usize::from(byte >> 4)];
        }
    }
    // The levels are doubled, as MXFP4's are.
    [0.5, 0.0]
}

#[inline(always)]
fn q1_0(b: &[u8], out: Block) -> [f32; 2] {
    for (q, &bits) in out.q.chunks_exact_mut(8).zip(&b[2..]) {
        signed(q, [1; 8], !bits);
    }
    [half(b, 0), 0.0]
}

#[inline(always)]
fn q2_0(b: &[u8], out: Block) -> [f32; 2] {
    for (quad, codes) in out.q.as_chunks_mut::<4>().0.iter_mut().zip(&b[2..]) {
        *quad = [0, 2, 4, 6].map(|shift| ((codes >> shift) & 3) as i8 - 1);
    }
    [half(b, 0), 0.0]
}

/// A byte is a fraction of 256 whose digits in base 3 are weights. A span of bytes gives all its first digits first.
#[inline(always)]
fn tq1_0(b: &[u8], out: Block) -> [f32; 2] {
    for (bytes, weights) in [(0..32, 0..160), (32..48, 160..240), (48..52, 240..256)] {
        for (q, power) in out.q[weights].chunks_exact_mut(bytes.len()).zip([1, 3, 9, 27, 81]) {
            for (q, byte) in q.iter_mut().zip(&b[bytes.clone()]) {
                *q = ((3 * u16::from(byte.wrapping_mul(power))) >> 8) as i8 - 1;
            }
        }
    }
    [half(b, 52), 0.0]
}

#[inline(always)]
fn tq2_0(b: &[u8], out: Block) -> [f32; 2] {
    for (run, q) in out.q.chunks_exact_mut(32).enumerate() {
        for (q, codes) in q.iter_mut().zip(&b[run / 4 * 32..]) {
            *q = ((codes >> (run % 4 * 2)) & 3) as i8 - 1;
        }
    }
    [half(b, 64), 0.0]
}
