//! The matmul kernels, and which of them each instruction set uses.
//!
//! A run of a panel is unpacked once, and then meets a tile of tokens. A token's arithmetic is the same however many
//! others there are.

mod dot;
mod floats;
#[cfg(target_arch = "aarch64")]
mod i8mm;
#[cfg(target_arch = "x86_64")]
mod narrow;
mod panels;
pub mod tiles;
mod unpack;
#[cfg(target_arch = "x86_64")]
mod wide;

use pronghorn_gguf::AnyFormat;

use crate::isa::{Isa, with_simd};
use crate::panel::{Layout, by_format};
use crate::rounded::Tile;
use crate::simd::Twice;
use dot::Dot;
use panels::Kernel;
use tiles::Row;
pub use unpack::{CACHE_LINE, PREFETCH_BYTES};

/// Evaluates `$work` with the kernel that an instruction set has for weights that fill a byte, or for the others.
/// `$features` is the proof to run it under. A kernel on two vectors needs 32 registers, or keeps its weights in memory.
macro_rules! with_kernel {
    ($isa:expr, $fills_byte:expr, |$features:ident, $kernel:ident| $work:expr) => {
        match $isa {
            Isa::Scalar => unreachable!("the scalar code has no panels"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($features) => with_kernel!(no_vnni: $fills_byte, |$features, $kernel| $work),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($features) => with_kernel!(no_vnni: $fills_byte, |$features, $kernel| $work),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni($features) => with_kernel!($kernel = Dot($features) => $work),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni($features) => with_kernel!($kernel = Dot(Twice($features)) => $work),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDotprod($features) => with_kernel!($kernel = Dot(Twice($features)) => $work),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonI8mm($features) => with_kernel!($kernel = i8mm::Matrices($features) => $work),
        }
    };
    (no_vnni: $fills_byte:expr, |$features:ident, $kernel:ident| $work:expr) => {
        if $fills_byte {
            with_kernel!($kernel = wide::Wide(Twice($features)) => $work)
        } else {
            with_kernel!($kernel = narrow::Narrow($features) => $work)
        }
    };
    ($kernel:ident = $chosen:expr => $work:expr) => {{
        let $kernel = $chosen;
        $work
    }};
}

/// These are not for [`Isa::Scalar`].
impl Isa {
    /// The panels that this instruction set multiplies.
    pub fn layout(self, format: AnyFormat) -> Layout {
        with_kernel!(self, Layout::fills_byte(format), |_features, kernel| kernel.layout(format))
    }

    /// Whether a format's kernel takes a tile's activations as 16 bits.
    pub fn takes_wide_runs(self, format: AnyFormat) -> bool {
        Layout::fills_byte(format) && with_kernel!(self, true, |_features, kernel| kernel.takes_wide_runs())
    }

    /// Each of `out` is one token's results for these panels' rows.
    pub fn multiply_panels(self, format: AnyFormat, panels: &[u8], tile: &Tile, out: &mut [&mut [f32]]) {
        match self {
            // A lone token would leave half of each matrix instruction idle. The panels and the sums are the same.
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm(i8mm) if out.len() == 1 => {
                Self::NeonDotprod(i8mm.neon()).multiply_panels(format, panels, tile, out)
            }
            _ => by_format!(format, |FORMAT| multiply::<{ Layout::shared_place(FORMAT) }>(self, panels, tile, out)),
        }
    }

    /// For rows of floats as the file has them, and `[tokens][columns]` of input.
    pub fn multiply_floats(self, format: AnyFormat, rows: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
        with_simd!(self, |simd| floats::multiply(simd, format, rows, input, out), scalar => unreachable!())
    }
}

impl Isa {
    /// See [`tiles::add_products_plainly`].
    pub fn add_tile_products(self, sums: &mut [Row], factors: &[Row], tile: &[Row]) {
        with_simd!(
            self,
            |simd| tiles::add_products(Twice(simd), sums, factors, tile),
            scalar => tiles::add_products_plainly(sums, factors, tile)
        )
    }
}

fn multiply<const FORMAT: usize>(isa: Isa, panels: &[u8], tile: &Tile, out: &mut [&mut [f32]]) {
    with_kernel!(isa, const { Layout::fills_byte(AnyFormat::ALL[FORMAT]) }, |features, kernel| {
        features.run(
            #[inline(always)]
            || panels::multiply::<_, FORMAT>(kernel, panels, tile, out),
        )
    })
}
