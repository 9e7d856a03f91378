//! Two vectors that act as one. A token's value is then loaded once for both, and their chains of sums overlap.

use super::{ByteDot, Ints, Simd};

#[derive(Clone, Copy)]
pub struct Twice<S>(pub S);

/// Operations whose arguments are all vectors.
macro_rules! on_both {
    ($($name:ident($($argument:ident),*): $type:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::$type),*) -> Self::$type {
            [self.0.$name($($argument[0]),*), self.0.$name($($argument[1]),*)]
        }
    )*};
}

macro_rules! loads {
    ($($name:ident: $type:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, stored: &[u8]) -> Self::$type {
            let (first, second) = stored.split_at(stored.len() / 2);
            [self.0.$name(first), self.0.$name(second)]
        }
    )*};
}

impl<S: Simd> Simd for Twice<S> {
    const LANES: usize = 2 * S::LANES;
    type Floats = [S::Floats; 2];
    type Ints = [S::Ints; 2];

    loads! {
        load_f16: Floats;
        load_bf16: Floats;
        load_f8: Floats;
        load_i8: Ints;
        load_u8: Ints;
    }

    on_both! {
        mul(a, b): Floats;
        add_product(sum, a, b): Floats;
        sub_product(sum, a, b): Floats;
        and(a, b): Ints;
        xor(a, b): Ints;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [self.0.splat(value); 2]
    }

    #[inline(always)]
    fn to_floats(self, [first, second]: Self::Ints) -> Self::Floats {
        [self.0.to_floats(first), self.0.to_floats(second)]
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Ints {
        [self.0.splat_i32(value); 2]
    }

    #[inline(always)]
    fn shift_left(self, [first, second]: Self::Ints, bits: usize) -> Self::Ints {
        [self.0.shift_left(first, bits), self.0.shift_left(second, bits)]
    }

    #[inline(always)]
    fn shift_right(self, [first, second]: Self::Ints, bits: usize) -> Self::Ints {
        [self.0.shift_right(first, bits), self.0.shift_right(second, bits)]
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], [first, second]: Self::Ints) -> Self::Ints {
        [self.0.look_up(table, first), self.0.look_up(table, second)]
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}

impl<D: ByteDot> ByteDot for Twice<D> {
    type Simd = Twice<D::Simd>;
    const UNSIGNED: bool = D::UNSIGNED;

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        Twice(self.0.simd())
    }

    #[inline(always)]
    fn add_dots(
        self,
        sums: Ints<Self::Simd>,
        weights: Ints<Self::Simd>,
        quads: &[i32; 8],
        index: usize,
    ) -> Ints<Self::Simd> {
        [self.0.add_dots(sums[0], weights[0], quads, index), self.0.add_dots(sums[1], weights[1], quads, index)]
    }
}

#[cfg(target_arch = "x86_64")]
impl<S: super::PairDot> super::PairDot for Twice<S> {
    on_both! {
        dot_bytes(unsigned, signed): Ints;
        dot_i16(a, b): Ints;
        add_i16(a, b): Ints;
        add_i32(a, b): Ints;
        repeat_i16(a): Ints;
    }
}
