//! AVX2 and AVX-512, each with and without VNNI.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned as load};

use super::{ByteDot, F8_MASK, F8_RATIO, F8_SHIFT, PairDot, Simd, operations, proof};

proof!(Avx2, is_x86_feature_detected, "avx2", "fma", "f16c");
proof!(AvxVnni, is_x86_feature_detected, "avx2", "fma", "f16c", "avxvnni");
proof!(Avx512, is_x86_feature_detected, "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl");
proof!(
    Avx512Vnni,
    is_x86_feature_detected,
    "avx2",
    "fma",
    "f16c",
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl",
    "avx512vnni"
);

/// The shuffle of four i16 that takes the first and the third twice each.
const EVEN_TWICE: i32 = 0b10_10_00_00;

impl Simd for Avx2 {
    const LANES: usize = 8;
    type Floats = __m256;
    type Ints = __m256i;

    operations! {
        fn load_f16(stored: &[u8]) -> __m256 { _mm256_cvtph_ps(load(stored)) }
        fn load_bf16(stored: &[u8]) -> __m256 { cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(load(stored)))) }
        fn load_f8(stored: &[u8]) -> __m256 {
            let shifted = _mm_slli_epi16::<F8_SHIFT>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load(stored))));
            let halves = _mm_and_si128(shifted, _mm_set1_epi16(F8_MASK));
            _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(F8_RATIO))
        }
        fn load_i8(stored: &[u8]) -> __m256i { _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load(stored))) }
        fn load_u8(stored: &[u8]) -> __m256i { _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load(stored))) }
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn to_floats(integers: __m256i) -> __m256 { _mm256_cvtepi32_ps(integers) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn add_product(sum: __m256, a: __m256, b: __m256) -> __m256 { _mm256_fmadd_ps(a, b, sum) }
        fn sub_product(sum: __m256, a: __m256, b: __m256) -> __m256 { _mm256_fnmadd_ps(a, b, sum) }
        fn splat_i32(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i { _mm256_sll_epi16(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m256i, bits: usize) -> __m256i { _mm256_srl_epi16(a, _mm_cvtsi32_si128(bits as i32)) }
        fn look_up(table: [u8; 16], codes: __m256i) -> __m256i { _mm256_shuffle_epi8(cast([table; 2]), codes) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

impl PairDot for Avx2 {
    operations! {
        fn dot_bytes(unsigned: __m256i, signed: __m256i) -> __m256i { _mm256_maddubs_epi16(unsigned, signed) }
        fn dot_i16(a: __m256i, b: __m256i) -> __m256i { _mm256_madd_epi16(a, b) }
        fn add_i16(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn add_i32(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn repeat_i16(a: __m256i) -> __m256i {
            _mm256_shufflehi_epi16::<EVEN_TWICE>(_mm256_shufflelo_epi16::<EVEN_TWICE>(a))
        }
    }
}

impl ByteDot for AvxVnni {
    type Simd = Avx2;
    const UNSIGNED: bool = true;

    #[inline(always)]
    fn simd(self) -> Avx2 {
        Avx2(())
    }

    operations! {
        fn add_dots(sums: __m256i, weights: __m256i, quads: &[i32; 8], index: usize) -> __m256i {
            _mm256_dpbusd_avx_epi32(sums, weights, _mm256_set1_epi32(quads[index]))
        }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    type Floats = __m512;
    type Ints = __m512i;

    operations! {
        fn load_f16(stored: &[u8]) -> __m512 { _mm512_cvtph_ps(load(stored)) }
        fn load_bf16(stored: &[u8]) -> __m512 { cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(load(stored)))) }
        fn load_f8(stored: &[u8]) -> __m512 {
            let shifted = _mm256_slli_epi16::<F8_SHIFT>(_mm256_cvtepi8_epi16(load(stored)));
            let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(F8_MASK));
            _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(F8_RATIO))
        }
        fn load_i8(stored: &[u8]) -> __m512i { _mm512_cvtepi8_epi32(load(stored)) }
        fn load_u8(stored: &[u8]) -> __m512i { _mm512_cvtepu8_epi32(load(stored)) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn to_floats(integers: __m512i) -> __m512 { _mm512_cvtepi32_ps(integers) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn add_product(sum: __m512, a: __m512, b: __m512) -> __m512 { _mm512_fmadd_ps(a, b, sum) }
        fn sub_product(sum: __m512, a: __m512, b: __m512) -> __m512 { _mm512_fnmadd_ps(a, b, sum) }
        fn splat_i32(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i { _mm512_sll_epi16(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m512i, bits: usize) -> __m512i { _mm512_srl_epi16(a, _mm_cvtsi32_si128(bits as i32)) }
        fn look_up(table: [u8; 16], codes: __m512i) -> __m512i { _mm512_shuffle_epi8(cast([table; 4]), codes) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

impl PairDot for Avx512 {
    operations! {
        fn dot_bytes(unsigned: __m512i, signed: __m512i) -> __m512i { _mm512_maddubs_epi16(unsigned, signed) }
        fn dot_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_madd_epi16(a, b) }
        fn add_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn add_i32(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn repeat_i16(a: __m512i) -> __m512i {
            _mm512_shufflehi_epi16::<EVEN_TWICE>(_mm512_shufflelo_epi16::<EVEN_TWICE>(a))
        }
    }
}

impl ByteDot for Avx512Vnni {
    type Simd = Avx512;
    const UNSIGNED: bool = true;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        Avx512(())
    }

    operations! {
        fn add_dots(sums: __m512i, weights: __m512i, quads: &[i32; 8], index: usize) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(quads[index]))
        }
    }
}
