//! Random weights in any format, made without quantising: random payloads under scales that give the wanted spread.

use std::sync::LazyLock;

use half::{bf16, f16};

use crate::{AnyFormat, e4m3};

/// SplitMix64. Its stream is part of what a seed means, so it is fixed here rather than taken from a library.
#[derive(Clone)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Self(seed).bits())
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn uniform(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Close to a standard normal: the sum of four uniform draws.
    pub fn normal(&mut self) -> f32 {
        let bits = self.bits();
        let sum: u32 = (0..4).map(|part| u32::from((bits >> (16 * part)) as u16)).sum();
        (sum as f32 / 65536.0 - 2.0) * 3f32.sqrt()
    }
}

/// Each block format's standard deviation when its scale is 1, in the order of `AnyFormat::ALL`.
static UNIT_SPREADS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let measure = |format: AnyFormat| {
        let mut values = vec![0.0; 1 << 15];
        let mut bytes = vec![0; format.bytes(values.len())];
        fill_blocks(format, &mut bytes, 1.0, &mut Random::new(0));
        format.decode(&bytes, &mut values);
        (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
    };
    AnyFormat::ALL.iter().map(|&format| if format.is_float() { 1.0 } else { measure(format) }).collect()
});

impl AnyFormat {
    /// Fills whole blocks with weights of zero mean and about this standard deviation.
    pub fn fill_random(self, bytes: &mut [u8], spread: f32, random: &mut Random) {
        if self.is_float() {
            self.fill_floats(bytes, || random.normal() * spread);
        } else {
            fill_blocks(self, bytes, spread / UNIT_SPREADS[self as usize], random);
        }
    }

    /// Stores successive values in a floating-point format.
    pub fn fill_floats(self, bytes: &mut [u8], mut next: impl FnMut() -> f32) {
        for slot in bytes.chunks_exact_mut(self.block_bytes()) {
            match self {
                Self::F32 => slot.copy_from_slice(&next().to_le_bytes()),
                Self::F16 => slot.copy_from_slice(&f16::from_f32(next()).to_le_bytes()),
                Self::BF16 => slot.copy_from_slice(&bf16::from_f32(next()).to_le_bytes()),
                Self::F8_E4M3 => slot[0] = e4m3::from_f32(next()),
                _ => panic!("{self} is not a floating-point format"),
            }
        }
    }
}

fn fill_blocks(format: AnyFormat, bytes: &mut [u8], scale: f32, random: &mut Random) {
    use AnyFormat::*;
    let (words, rest) = bytes.as_chunks_mut::<8>();
    words.iter_mut().for_each(|word| *word = random.bits().to_le_bytes());
    rest.iter_mut().for_each(|byte| *byte = random.bits() as u8);
    let put = |block: &mut [u8], at: usize, value: f32| {
        block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    };
    for block in bytes.chunks_exact_mut(format.block_bytes()) {
        let d = scale * random.uniform(0.85, 1.15);
        // These formats' levels are lopsided, so a random sign centres them.
        let either_sign = if random.bits() & 1 == 0 { d } else { -d };
        match format {
            Q4_0 | Q5_0 | IQ4_NL | IQ4_XS | Q2_0 => put(block, 0, either_sign),
            TQ2_0 => put(block, 64, either_sign),
            Q3_K => put(block, 108, either_sign),
            Q6_K => put(block, 208, either_sign),
            Q8_0 => {
                // Quantisers never write -128, and other engines rely on that.
                block.iter_mut().for_each(|byte| *byte = if *byte == 0x80 { 0 } else { *byte });
                put(block, 0, d);
            }
            Q4_1 | Q5_1 => {
                put(block, 0, d);
                put(block, 2, d * if format == Q4_1 { -7.5 } else { -15.5 });
            }
            Q2_K => {
                block[..16].iter_mut().for_each(|factors| *factors |= 0x88);
                put(block, 80, d);
                put(block, 82, d * 1.5);
            }
            Q4_K | Q5_K => {
                block[4..12].iter_mut().for_each(|factors| *factors |= 0xa0);
                put(block, 0, d);
                put(block, 2, d * if format == Q4_K { 7.5 } else { 15.5 });
            }
            IQ1_M => {
                let bits = f16::from_f32(d).to_bits();
                (0..4).for_each(|i| block[49 + 2 * i] = block[49 + 2 * i] & 15 | ((bits >> (4 * i)) as u8) << 4);
            }
            MXFP4 => block[0] = (d.log2().round() + 128.0) as u8,
            NVFP4 => block[..4].fill_with(|| e4m3::from_f32(d * random.uniform(0.7, 1.3))),
            TQ1_0 => put(block, 52, d),
            _ => put(block, 0, d),
        }
    }
}
