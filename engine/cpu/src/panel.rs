//! The layout of quantised weights for the CPU: panels with a row in each 32-bit lane of a kernel's vector.
//!
//! A panel is the file's blocks in turn. A block is its rows' factors, then their minimums if it has offsets, then its
//! runs of 32 columns. A run is its rows' small scales and offsets, if the format has them, and then the
//! codes. Vector `j` of a run has columns `4j` to `4j + 3`; narrow codes put several vectors in one.
//!
//! Every weight keeps its value. The codebook formats and TQ1_0 grow, since decoding each row would cost more than the bytes.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use pronghorn_gguf::codebooks::{IQ4_LEVELS, MXFP4_LEVELS};
use pronghorn_gguf::{AnyFormat, GROUP, Unpacked};

use crate::isa::Isa;

/// The rows that are packed at a time. A panel is 1, 2 or 4 such parts.
const PART_ROWS: usize = 8;

/// Evaluates `$work` with a constant that is the place of a quantised format in `AnyFormat::ALL`.
macro_rules! by_format {
    ($format:expr, |$place:ident| $work:expr) => {
        by_format!($format, $place, $work,
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4
            Q1_0 Q2_0 TQ1_0 TQ2_0 NVFP4)
    };
    ($format:expr, $place:ident, $work:expr, $($name:ident)*) => {
        match $format {
            $(AnyFormat::$name => {
                const $place: usize = AnyFormat::$name as usize;
                $work
            })*
            other => unreachable!("{other} has no panels"),
        }
    };
}

/// Repeats the body for 0 to 7, so that everything that follows from the index is known.
macro_rules! unrolled {
    (|$index:ident| $body:block) => { unrolled!($index $body 0 1 2 3 4 5 6 7) };
    ($index:ident $body:block $($value:literal)*) => { $({ let $index: usize = $value; $body })* };
}
pub(crate) use {by_format, unrolled};

/// The small scales of a run, which take a byte each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scales {
    None,
    Integers,
    /// E4M3. Every block's factor is then the unit, and is not stored.
    Floats,
}

#[derive(Clone, Copy)]
pub struct Layout {
    /// Of a panel.
    pub rows: usize,
    /// 1, 2, 4, 5, 6 or 8.
    pub bits: usize,
    /// What the codes stand for, if not themselves. Unless `wide`, none is negative with the centre added.
    pub levels: Option<[i8; 16]>,
    /// An integer is its code, or its level, less this.
    pub centre: u8,
    /// Whether the integers fill a signed byte.
    pub wide: bool,
    /// In a block.
    pub runs: usize,
    /// The scales of a run: 1 or 2.
    pub groups: usize,
    pub scales: Scales,
    pub offsets: bool,
    /// Factors are f16 in this unit, or f32 if it is zero.
    pub unit: f32,
}

impl Layout {
    pub const fn fills_byte(format: AnyFormat) -> bool {
        matches!(format, AnyFormat::Q8_0 | AnyFormat::IQ4_NL | AnyFormat::IQ4_XS)
    }

    /// Formats whose panels are alike share their kernels, which are slow to compile.
    pub const fn shared_place(place: usize) -> usize {
        match AnyFormat::ALL[place] {
            AnyFormat::IQ2_S => AnyFormat::IQ2_XS as usize,
            AnyFormat::TQ1_0 => AnyFormat::TQ2_0 as usize,
            _ => place,
        }
    }

    pub const fn of(format: AnyFormat, rows: usize) -> Self {
        use AnyFormat::*;
        const SIGNS: [i8; 16] = [-1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1];
        const IQ1: [i8; 16] = [-9, -7, -1, 1, 7, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9];
        const IQ2: [i8; 16] = [-43, -25, -8, 8, 25, 43, 43, 43, 43, 43, 43, 43, 43, 43, 43, 43];
        const IQ3_COARSE: [i8; 16] = [-62, -52, -44, -36, -28, -20, -12, -4, 4, 12, 20, 28, 36, 44, 52, 62];
        const IQ3_FINE: [i8; 16] = [-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15];
        const MXFP4_IN_ORDER: [i8; 16] = {
            let (mut levels, mut i) = ([12; 16], 0);
            while i < 8 {
                (levels[7 - i], levels[7 + i], i) = (-MXFP4_LEVELS[i], MXFP4_LEVELS[i], i + 1);
            }
            levels
        };
        let (bits, levels, centre, groups, unit) = match format {
            Q4_0 => (4, None, 8, 1, 1.0),
            Q4_1 | Q4_K => (4, None, 0, 1, 1.0),
            Q5_0 => (5, None, 16, 1, 1.0),
            Q5_1 | Q5_K => (5, None, 0, 1, 1.0),
            Q2_K => (2, None, 0, 2, 1.0),
            Q3_K => (4, None, 4, 2, 1.0),
            Q6_K => (6, None, 32, 2, 1.0),
            IQ1_S => (2, None, 0, 1, 0.125),
            IQ1_M => (4, Some(IQ1), 9, 2, 0.125),
            IQ2_XXS => (4, Some(IQ2), 43, 1, 0.125),
            IQ2_XS | IQ2_S => (4, Some(IQ2), 43, 2, 0.125),
            IQ3_XXS => (4, Some(IQ3_COARSE), 62, 1, 0.25),
            IQ3_S => (4, Some(IQ3_FINE), 15, 1, 1.0),
            IQ4_NL | IQ4_XS => (4, Some(IQ4_LEVELS), 0, 1, 1.0),
            MXFP4 => (4, Some(MXFP4_IN_ORDER), 12, 1, 0.0),
            NVFP4 => (4, Some(MXFP4_IN_ORDER), 12, 2, 0.5),
            Q1_0 => (1, Some(SIGNS), 1, 1, 1.0),
            Q2_0 | TQ1_0 | TQ2_0 => (2, None, 1, 1, 1.0),
            Q8_0 => (8, None, 0, 1, 1.0),
            _ => panic!("the format has no panels"),
        };
        let scales = match format {
            Q1_0 | Q2_0 | TQ1_0 | TQ2_0 => Scales::None,
            _ if format.block_weights() == 32 => Scales::None,
            _ if format.has_float_scales() => Scales::Floats,
            _ => Scales::Integers,
        };
        let offsets = format.has_offset() || matches!(format, IQ1_S);
        let (wide, runs) = (Self::fills_byte(format), format.block_weights().div_ceil(32));
        Self { rows, bits, levels, centre, wide, runs, groups, scales, offsets, unit }
    }

    pub const fn factor_bytes(&self) -> usize {
        match self.scales {
            Scales::Floats => 0,
            _ if self.unit == 0.0 => self.rows * size_of::<f32>(),
            _ => self.rows * size_of::<f16>(),
        }
    }

    pub const fn head_bytes(&self) -> usize {
        self.factor_bytes() * (1 + self.offsets as usize)
    }

    /// Of a run's scales and offsets.
    pub const fn small_bytes(&self) -> usize {
        match self.scales {
            Scales::None => 0,
            _ => self.rows * self.groups * (1 + self.offsets as usize),
        }
    }

    pub const fn run_bytes(&self) -> usize {
        self.small_bytes() + self.rows * 4 * self.bits
    }

    pub const fn block_bytes(&self) -> usize {
        self.head_bytes() + self.runs * self.run_bytes()
    }

    /// Rows are padded to a whole panel.
    pub const fn bytes(&self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(self.rows) * (columns / 32 / self.runs) * self.block_bytes()
    }
}

impl Isa {
    /// `stored` is whole rows as the file has them. This is not for [`Isa::Scalar`].
    pub fn pack(self, format: AnyFormat, stored: &[u8], columns: usize, panels: &mut [u8]) {
        by_format!(format, |FORMAT| pack_for::<FORMAT>(self, stored, columns, panels))
    }
}

fn pack_for<const FORMAT: usize>(isa: Isa, stored: &[u8], columns: usize, panels: &mut [u8]) {
    let parts = isa.layout(AnyFormat::ALL[FORMAT]).rows / PART_ROWS;
    // A part is too narrow to gain from wider vectors than the narrowest.
    #[cfg(target_arch = "aarch64")]
    use crate::simd::arm::Neon as Narrowest;
    #[cfg(target_arch = "x86_64")]
    use crate::simd::x86::Avx2 as Narrowest;
    #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
    Narrowest::detect().expect("every instruction set with panels includes it").run(
        #[inline(always)]
        || pack_as::<FORMAT>(stored, columns, panels, parts),
    );
}

#[inline(always)]
fn pack_as<const FORMAT: usize>(stored: &[u8], columns: usize, panels: &mut [u8], parts: usize) {
    let (format, layout) = const { (AnyFormat::ALL[FORMAT], Layout::of(AnyFormat::ALL[FORMAT], PART_ROWS)) };
    let mut rows = <[Unpacked; PART_ROWS]>::default();
    let (row_bytes, panel_rows) = (format.bytes(columns), parts * PART_ROWS);
    for (stored, panel) in
        stored.chunks(panel_rows * row_bytes).zip(panels.chunks_mut(layout.bytes(panel_rows, columns)))
    {
        // The last panel is padded with its first rows.
        let mut stored = stored.chunks(row_bytes).cycle();
        for part in 0..parts {
            for (row, stored) in rows.iter_mut().zip(&mut stored) {
                format.unpack(stored, row);
                to_codes(format, &layout, row);
            }
            let mut out = PartWriter { rest: panel, part, parts };
            for index in 0..columns / format.block_weights() {
                write_block(&layout, &rows, index, &mut out);
            }
        }
    }
}

/// A panel is a series of arrays with an item for each row. This writes one part's share of each in turn.
struct PartWriter<'a> {
    rest: &'a mut [u8],
    part: usize,
    parts: usize,
}

impl PartWriter<'_> {
    #[inline(always)]
    fn write<Item: Pod>(&mut self, items: [Item; PART_ROWS]) {
        let bytes: &[u8] = bytemuck::cast_slice(&items);
        let array;
        (array, self.rest) = std::mem::take(&mut self.rest).split_at_mut(self.parts * bytes.len());
        array[self.part * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[inline(always)]
fn to_codes(format: AnyFormat, layout: &Layout, row: &mut Unpacked) {
    if format == AnyFormat::IQ1_S {
        // An integer is 8 × its code, less 7 or 9 for a whole run.
        for ((integers, scale), offset) in
            row.integers.as_chunks_mut::<GROUP>().0.iter_mut().zip(&mut row.scales).zip(&mut row.offsets)
        {
            (*offset, *scale) = (*scale as u8 * if integers[0] & 2 == 0 { 7 } else { 9 }, 8 * *scale);
            integers.iter_mut().for_each(|integer| *integer = ((*integer as u8).wrapping_add(12) >> 3) as i8);
        }
        row.factors.iter_mut().for_each(|factors| factors[1] = factors[0]);
    } else if let Some(levels) = layout.levels {
        for integer in &mut row.integers {
            let mut code = 0i8;
            unrolled!(|j| {
                code =
                    code.wrapping_add(i8::from(*integer > levels[j])).wrapping_add(i8::from(*integer > levels[j + 8]))
            });
            *integer = code;
        }
    } else {
        row.integers.iter_mut().for_each(|integer| *integer = integer.wrapping_add_unsigned(layout.centre));
    }
}

#[inline(always)]
fn write_block(layout: &Layout, rows: &[Unpacked; PART_ROWS], index: usize, out: &mut PartWriter) {
    for which in 0..1 + usize::from(layout.offsets) {
        let factors: [f32; PART_ROWS] = std::array::from_fn(|row| rows[row].factors[index][which]);
        if layout.unit == 0.0 {
            out.write(factors);
        } else if layout.scales != Scales::Floats {
            let mut halves = [f16::ZERO; PART_ROWS];
            halves.convert_from_f32_slice(&factors.map(|factor| factor / layout.unit));
            out.write(halves);
        }
    }
    for run in index * layout.runs..(index + 1) * layout.runs {
        for at in 0..layout.small_bytes() / PART_ROWS {
            let (group, is_offset) = (2 * run + (at & (layout.groups - 1)), at >= layout.groups);
            let mut small = [0; PART_ROWS];
            unrolled!(|row| {
                small[row] = if is_offset { rows[row].offsets[group] } else { rows[row].scales[group] as u8 }
            });
            out.write(small);
        }
        let mut vectors = [[0u32; PART_ROWS]; 8];
        unrolled!(|row| {
            let quads: [u32; 8] = bytemuck::cast(rows[row].integers.as_chunks::<32>().0[run]);
            unrolled!(|j| { vectors[j][row] = quads[j] });
        });
        match layout.bits {
            1 => write_plane::<1>(&vectors, 0, out),
            2 => write_plane::<2>(&vectors, 0, out),
            8 => write_plane::<8>(&vectors, 0, out),
            _ => write_plane::<4>(&vectors, 0, out),
        }
        match layout.bits {
            5 => write_plane::<1>(&vectors, 4, out),
            6 => write_plane::<2>(&vectors, 4, out),
            _ => {}
        }
    }
}

/// BITS bits of every code, from bit `from`. Vector `j` goes to bit `j × BITS` of the plane's bytes, counted across them.
#[inline(always)]
fn write_plane<const BITS: usize>(vectors: &[[u32; PART_ROWS]; 8], from: u32, out: &mut PartWriter) {
    let (mask, mut plane) = (((1 << BITS) - 1) * 0x0101_0101, [[0u32; PART_ROWS]; BITS]);
    unrolled!(|j| {
        for (word, quad) in plane[j * BITS / 8].iter_mut().zip(vectors[j]) {
            *word |= ((quad >> from) & mask) << (j * BITS % 8);
        }
    });
    for vector in plane {
        out.write(vector);
    }
}
