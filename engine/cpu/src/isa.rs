//! The instruction set that a backend uses, chosen once at its start.

use std::fmt;
use std::str::FromStr;

use pronghorn_model::BackendError;

#[cfg(target_arch = "x86_64")]
use crate::simd::ByteDot;
#[cfg(target_arch = "aarch64")]
use crate::simd::arm::{I8mm, Neon};
#[cfg(target_arch = "x86_64")]
use crate::simd::x86::{Avx2, Avx512, Avx512Vnni, AvxVnni};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain f32, on any processor.
    Scalar,
    /// With FMA and F16C.
    Avx2,
    AvxVnni,
    /// F, BW, DQ and VL.
    Avx512,
    Avx512Vnni,
    /// NEON with the dot-product instructions.
    NeonDotprod,
    NeonI8mm,
}

impl InstructionSet {
    /// Of those that a processor has, the last is the fastest.
    pub const ALL: &[Self] =
        &[Self::Scalar, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Avx512Vnni, Self::NeonDotprod, Self::NeonI8mm];

    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::NeonDotprod => "neon-dotprod",
            Self::NeonI8mm => "neon-i8mm",
        }
    }

    /// The width of its vectors.
    pub fn bits(self) -> usize {
        match self {
            Self::Scalar => 32,
            Self::NeonDotprod | Self::NeonI8mm => 128,
            Self::Avx2 | Self::AvxVnni => 256,
            Self::Avx512 | Self::Avx512Vnni => 512,
        }
    }

    /// Those that this processor has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|&set| Isa::detect(set).is_some())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Scalar)
    }
}

fn names(sets: impl Iterator<Item = InstructionSet>) -> String {
    sets.map(InstructionSet::name).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for InstructionSet {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|set| set.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("{name} is not an instruction set; this CPU has {}", names(Self::available())))
    }
}

/// An instruction set, with proof that the processor has it.
#[derive(Clone, Copy)]
pub enum Isa {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Vnni),
    #[cfg(target_arch = "aarch64")]
    NeonDotprod(Neon),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(I8mm),
}

/// Evaluates `$work` with `$simd` as the instruction set's vectors, in code that is compiled for them.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $work:expr, scalar => $scalar:expr) => {
        match $isa.vectors() {
            None => $scalar,
            #[cfg(target_arch = "x86_64")]
            Some($crate::isa::Vectors::Avx2($simd)) => $simd.run(
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Some($crate::isa::Vectors::Avx512($simd)) => $simd.run(
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "aarch64")]
            Some($crate::isa::Vectors::Neon($simd)) => $simd.run(
                #[inline(always)]
                || $work,
            ),
        }
    };
}

/// Makes methods of [`Isa`] out of plain loops, which the compiler vectorises for each width. All give the same bits.
macro_rules! vectorised {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident $(<$(const $constant:ident: usize),*>)?($($argument:ident: $type:ty),* $(,)?)
        $(-> $result:ty)? $body:block
    )*) => {
        impl $crate::isa::Isa {$(
            $(#[$doc])*
            $visibility fn $name $(<$(const $constant: usize),*>)?(self, $($argument: $type),*) $(-> $result)? {
                #[inline(always)]
                fn plain $(<$(const $constant: usize),*>)?($($argument: $type),*) $(-> $result)? $body
                $crate::isa::with_simd!(
                    self,
                    |simd| plain $(::<$($constant),*>)?($($argument),*),
                    scalar => plain $(::<$($constant),*>)?($($argument),*)
                )
            }
        )*}
    };
}
pub(crate) use {vectorised, with_simd};

/// What is left of an instruction set without its dot products of bytes.
#[derive(Clone, Copy)]
pub enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Isa {
    pub fn new(set: InstructionSet) -> Result<Self, BackendError> {
        let lacks = || format!("this CPU does not have {set}; it has {}", names(InstructionSet::available()));
        Self::detect(set).ok_or_else(|| BackendError::Device(lacks()))
    }

    fn detect(set: InstructionSet) -> Option<Self> {
        match set {
            InstructionSet::Scalar => Some(Self::Scalar),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::AvxVnni => AvxVnni::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni => Avx512Vnni::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonDotprod => Neon::detect().map(Self::NeonDotprod),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonI8mm => I8mm::detect().map(Self::NeonI8mm),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn vectors(self) -> Option<Vectors> {
        match self {
            Self::Scalar => None,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => Some(Vectors::Avx2(avx2)),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(vnni) => Some(Vectors::Avx2(vnni.simd())),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(avx512) => Some(Vectors::Avx512(avx512)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(vnni) => Some(Vectors::Avx512(vnni.simd())),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDotprod(neon) => Some(Vectors::Neon(neon)),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm(i8mm) => Some(Vectors::Neon(i8mm.neon())),
        }
    }

    #[cfg(test)]
    pub fn available() -> impl Iterator<Item = (InstructionSet, Self)> {
        InstructionSet::ALL.iter().filter_map(|&set| Some((set, Self::detect(set)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_that_is_unknown_or_missing_is_refused_with_those_that_the_cpu_has() {
        let best = InstructionSet::best().name();
        assert_eq!(best.to_uppercase().parse(), Ok(InstructionSet::best()));
        let unknown = "mmx".parse::<InstructionSet>().unwrap_err();
        assert!(unknown.starts_with("mmx is not an instruction set; this CPU has scalar") && unknown.ends_with(best));
        let foreign = if cfg!(target_arch = "x86_64") { InstructionSet::NeonI8mm } else { InstructionSet::Avx2 };
        let missing = Isa::new(foreign).err().unwrap().to_string();
        assert!(missing.contains(&format!("this CPU does not have {foreign}; it has")) && missing.ends_with(best));
    }
}
