//! The storage formats of tensors.
//!
//! [`AnyFormat`] has them all. [`Format`] has the first 23, and cannot grow, since programs may match on it exhaustively.

use std::fmt;
use std::str::FromStr;

use crate::{Random, Unpacked};

macro_rules! formats {
    (fixed { $($name:ident = $code:literal, $weights:literal in $bytes:literal;)* } later { $($later:tt)* }) => {
        formats!($($name = $code, $weights in $bytes;)* $($later)*);

        /// The formats that [`Gguf::open`](crate::Gguf::open) reads. Each is also an [`AnyFormat`], whose methods these are.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $($name,)*
        }

        impl Format {
            pub const ALL: &[Format] = &[$(Format::$name,)*];

            pub const fn any(self) -> AnyFormat {
                match self { $(Format::$name => AnyFormat::$name,)* }
            }
        }
    };
    ($($name:ident = $code:literal, $weights:literal in $bytes:literal;)*) => {
        /// How a tensor's values are stored. A row is a whole number of blocks.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum AnyFormat {
            $($name,)*
        }

        impl AnyFormat {
            pub const ALL: &[AnyFormat] = &[$(AnyFormat::$name,)*];

            pub const fn name(self) -> &'static str {
                match self { $(AnyFormat::$name => stringify!($name),)* }
            }

            pub(crate) const fn code(self) -> u32 {
                match self { $(AnyFormat::$name => $code,)* }
            }

            pub const fn block_weights(self) -> usize {
                match self { $(AnyFormat::$name => $weights,)* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(AnyFormat::$name => $bytes,)* }
            }
        }
    };
}

formats! {
    fixed {
        F32 = 0, 1 in 4;
        F16 = 1, 1 in 2;
        BF16 = 30, 1 in 2;
        Q4_0 = 2, 32 in 18;
        Q4_1 = 3, 32 in 20;
        Q5_0 = 6, 32 in 22;
        Q5_1 = 7, 32 in 24;
        Q8_0 = 8, 32 in 34;
        Q2_K = 10, 256 in 84;
        Q3_K = 11, 256 in 110;
        Q4_K = 12, 256 in 144;
        Q5_K = 13, 256 in 176;
        Q6_K = 14, 256 in 210;
        IQ1_S = 19, 256 in 50;
        IQ1_M = 29, 256 in 56;
        IQ2_XXS = 16, 256 in 66;
        IQ2_XS = 17, 256 in 74;
        IQ2_S = 22, 256 in 82;
        IQ3_XXS = 18, 256 in 98;
        IQ3_S = 21, 256 in 110;
        IQ4_NL = 20, 32 in 18;
        IQ4_XS = 23, 256 in 136;
        MXFP4 = 39, 32 in 17;
    }
    later {
        Q1_0 = 41, 128 in 18;
        Q2_0 = 42, 64 in 18;
        TQ1_0 = 34, 256 in 54;
        TQ2_0 = 35, 256 in 66;
        NVFP4 = 40, 64 in 36;
        F8_E4M3 = 43, 1 in 1;
    }
}

impl AnyFormat {
    pub(crate) fn from_code(code: u32) -> Result<Self, String> {
        let name = match code {
            9 => "Q8_1",
            15 => "Q8_K",
            24..=27 => "an integer type",
            28 => "F64",
            _ => "unknown",
        };
        let known = Self::ALL.iter().find(|format| format.code() == code);
        known.copied().ok_or_else(|| format!("format {code} ({name}), which is not supported"))
    }

    /// The same format, if [`Format`] has it.
    pub fn fixed(self) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.any() == self)
    }

    pub const fn is_float(self) -> bool {
        self.block_weights() == 1
    }

    /// Whether a weight is `scale × integer − offset` rather than `scale × integer`.
    pub const fn has_offset(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q2_K | Self::Q4_K | Self::Q5_K)
    }

    /// Whether the scales in [`Unpacked`] are the bits of E4M3 floats rather than integers.
    pub const fn has_float_scales(self) -> bool {
        matches!(self, Self::NVFP4)
    }

    /// The bytes that hold `weights` values, which must be a whole number of blocks.
    pub const fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.block_bytes()
    }
}

impl Format {
    pub const fn name(self) -> &'static str {
        self.any().name()
    }

    pub const fn block_weights(self) -> usize {
        self.any().block_weights()
    }

    pub const fn block_bytes(self) -> usize {
        self.any().block_bytes()
    }

    pub const fn is_float(self) -> bool {
        self.any().is_float()
    }

    pub const fn has_offset(self) -> bool {
        self.any().has_offset()
    }

    pub const fn bytes(self, weights: usize) -> usize {
        self.any().bytes(weights)
    }

    #[inline(always)]
    pub fn unpack(self, bytes: &[u8], out: &mut Unpacked) {
        self.any().unpack(bytes, out);
    }

    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        self.any().decode(bytes, out);
    }

    pub fn fill_random(self, bytes: &mut [u8], spread: f32, random: &mut Random) {
        self.any().fill_random(bytes, spread, random);
    }

    pub fn fill_floats(self, bytes: &mut [u8], next: impl FnMut() -> f32) {
        self.any().fill_floats(bytes, next);
    }
}

impl fmt::Display for AnyFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for AnyFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        find(Self::ALL, name)
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        find(Self::ALL, name)
    }
}

fn find<F: Copy + fmt::Display>(formats: &[F], name: &str) -> Result<F, String> {
    formats.iter().copied().find(|format| format.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names: Vec<_> = formats.iter().map(F::to_string).collect();
        format!("{name} is not a format; choose from {}", names.join(", "))
    })
}
