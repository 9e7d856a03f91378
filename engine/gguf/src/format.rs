//! The storage formats of tensors.

use std::fmt;
use std::str::FromStr;

macro_rules! formats {
    ($($name:ident = $code:literal, $weights:literal in $bytes:literal;)*) => {
        /// How a tensor's values are stored. A row is a whole number of blocks.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $($name,)*
        }

        impl Format {
            pub const ALL: &[Format] = &[$(Format::$name,)*];

            pub const fn name(self) -> &'static str {
                match self { $(Format::$name => stringify!($name),)* }
            }

            pub(crate) const fn code(self) -> u32 {
                match self { $(Format::$name => $code,)* }
            }

            pub const fn block_weights(self) -> usize {
                match self { $(Format::$name => $weights,)* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$name => $bytes,)* }
            }
        }
    };
}

formats! {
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

impl Format {
    pub(crate) fn from_code(code: u32) -> Result<Self, String> {
        let name = match code {
            9 => "Q8_1",
            15 => "Q8_K",
            24..=27 => "an integer type",
            28 => "F64",
            34 => "TQ1_0",
            35 => "TQ2_0",
            40 => "NVFP4",
            41 => "Q1_0",
            42 => "Q2_0",
            43 => "F8_E4M3",
            _ => "unknown",
        };
        let known = Self::ALL.iter().find(|format| format.code() == code);
        known.copied().ok_or_else(|| format!("format {code} ({name}), which is not supported"))
    }

    pub const fn is_float(self) -> bool {
        self.block_weights() == 1
    }

    /// Whether a weight is `scale × integer − offset` rather than `scale × integer`.
    pub const fn has_offset(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q2_K | Self::Q4_K | Self::Q5_K)
    }

    /// The bytes that hold `weights` values, which must be a whole number of blocks.
    pub const fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.block_bytes()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|format| format.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
            format!("{name} is not a format; choose from {}", names.join(", "))
        })
    }
}
