// The formats that look several weights up at once in a table, which src/formats.rs builds.
#pragma once
#include "formats/bits.cuh"

// The f16 scale in `head` times (2 × small + 1) / divisor, in both halves.
DEVICE u32 odd_scale(const u32* head, u32 small, float divisor) {
    float scale = low_half(head[0]) * (1.0f / divisor) * (2 * small + 1);
    return halves(scale, scale);
}

// The BITS bits of `word` from bit FIRST up, as a float. A conversion would take longer than setting them into the
// mantissa of a power of two.
template <int FIRST, int BITS>
DEVICE float field_as_float(u32 word) {
    constexpr float POWER = 1 << (23 - FIRST);
    return __uint_as_float(and_or(word, (1 << BITS) - 1 << FIRST, __float_as_uint(POWER))) - POWER;
}

DEVICE float odd_multiple(float scale, float small) {
    return fmaf(2 * scale, small, scale);
}

// 128 × (2 × small + 1) in both halves, where `small` is the BITS bits from bit 4 of this `byte` of `word`.
template <int BITS>
DEVICE u32 odd_whole_number(u32 word, int byte) {
    // An f16 of 16,384, in which bit 4 counts 256.
    constexpr u32 LARGE_BASE = 0x74007400;
    const u32 both = pick_bytes(word, 0, byte * 0x1111);
    return sub2(and_or(both, ((1 << BITS) - 1) * 0x100010, LARGE_BASE | 0x80008), LARGE_BASE);
}

// A word of the table is eight levels. Moved to the top of a half, the two bits of one are an f16 of 0, 2 or -2.
// All eight move an eighth up or down. `offset` is the word's, in bytes.
DEVICE void ternary(const u8* table, u32 offset, bool down, u32 half_scale, u32 (&out)[4]) {
    const u32 levels = *(const u32*)(table + offset);
    const u32 shift = mul2(half_scale, down ? 0xb400b400 : 0x34003400);
    UNROLL for (int i = 0; i < 4; i++) {
        out[i] = fma2(levels << 2 * i & 0xc000c000, half_scale, shift);
    }
}

// The body is four 11-bit indices, three bits of the scale, and the direction.
struct IQ1_S {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 50;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 6;
    static constexpr int TABLE = 8192;
    static constexpr int CODE_SHIFT = 2;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        u32 high = read16(block + 34 + 2 * run);
        u64 bits = (u64)(high >> 12) << 44;
        UNROLL for (int i = 0; i < 4; i++) {
            bits |= (u64)(block[2 + 4 * run + i] | (high >> 3 * i & 7) << 8) << 11 * i;
        }
        body[0] = (u32)bits;
        body[1] = bits >> 32;
        head[0] = read16(block);
    }

    static DEVICE u32 table_offset(const u32* body, int eighth) {
        const u64 bits = (u64)body[1] << 32 | body[0];
        const u32 moved = eighth == 0 ? body[0] << 2 : eighth == 3 ? body[1] << 1 : bits >> (11 * eighth - 2);
        return moved & 8188;
    }

    static DEVICE u32 small_scale(const u32* body) {
        return body[1] >> 12 & 7;
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        ternary(table, table_offset(body, eighth), body[1] >> 15, odd_scale(head, small_scale(body), 2), out);
    }

    // The low byte of each half of a table's word has the levels again, plus one.
    static DEVICE void codes(const u32* body, int eighth, const u8* table, u32 (&out)[4]) {
        const u32 levels = *(const u32*)(table + table_offset(body, eighth));
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = levels & 0x30003 << CODE_SHIFT * i;
        }
    }

    static DEVICE Scaling scaling(const u32* head, const u32* body, int) {
        const float offset = fmaf(field_as_float<15, 1>(body[1]), -0.25f, -0.875f);
        return {odd_multiple(low_half(head[0]), field_as_float<12, 3>(body[1])), offset};
    }

    // (2 × small + 1) × (8 × code - 7 or 9) × 2^-20
    static DEVICE void whole_numbers(const u32* body, int eighth, const u8* table, u32 (&out)[4]) {
        const u32 odd = odd_whole_number<3>(body[1], 1);
        auto scale = [&](int pair) { return pair == 0 ? odd : mul2(odd, F16_ONES - CODE_SHIFT * pair * F16_OCTAVES); };
        const u32 offset = mul2(scale(3), SIGNS | (body[1] >> 15 ? 8 * 9 : 8 * 7) * 0x10001);
        codes(body, eighth, table, out);
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = fma2(out[i], scale(i), offset);
        }
    }

    static DEVICE float unit_factor(const u32* head) {
        return low_half(head[0]) * 0x1p17f;
    }
};
template <>
constexpr bool HAS_UNIT_FACTOR<IQ1_S> = true;
template <>
constexpr bool HAS_CODES<IQ1_S> = true;

struct IQ1_M {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 56;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 7;
    static constexpr int TABLE = 8192;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 4 * run);
        body[1] = read16(block + 32 + 2 * run) | (read16(block + 48 + run / 2 * 2) >> run % 2 * 6 & 63) << 16;
        UNROLL for (int i = 0; i < 4; i++) {
            head[0] |= block[49 + 2 * i] >> 4 << 4 * i;
        }
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 high = body[1] >> 4 * eighth;
        u32 scale = odd_scale(head, body[1] >> (16 + eighth / 2 * 3) & 7, 2);
        ternary(table, 4 * ((body[0] >> 8 * eighth & 255) | (high & 7) << 8), high & 8, scale, out);
    }
};

// Seven stored signs, and the eighth that makes their number even.
DEVICE u32 even_signs(u32 bits) {
    return (bits & 127) | (__popc(bits & 127) & 1) << 7;
}

// `magnitudes` are eight bytes: wider rows cost more in bank conflicts than they save. The 1024 that comes with
// each cancels exactly in the fused multiply.
DEVICE u32 scaled_pair(uint2 magnitudes, int i, u32 scale) {
    const u32 pair = pick_bytes(i < 2 ? magnitudes.x : magnitudes.y, 0x64, i % 2 ? 0x4342 : 0x4140);
    return fma2(pair, scale, mul2(scale, BASE | 0x80008000));
}

// A multiply moves two of the eight `signs` to the tops of the halves.
DEVICE void with_signs(uint2 magnitudes, u32 signs, u32 scale, u32 (&out)[4]) {
    UNROLL for (int i = 0; i < 4; i++) {
        out[i] = scaled_pair(magnitudes, i, scale) ^ (signs * (0x40008000u >> 2 * i) & 0x80008000);
    }
}

DEVICE uint2 two_codewords(const u8* table, u32 first, u32 second) {
    return {((const u32*)table)[first], ((const u32*)table)[second]};
}

// A word of the table has a nibble for each of eight weights, which says which of the three magnitudes it has. With the
// weight's sign in its third bit, the nibble picks a byte of POSITIVE and NEGATIVE. Wider rows would conflict more.
//
// The body's second word has all 32 signs, each in its weight's nibble. Each eight have an even number set, so the
// last of them can also carry a bit of the scale: it is flipped if that bit is set.
struct IQ2_XXS {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 66;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 8;
    static constexpr int TABLE = 1024;
    static constexpr int CODE_SHIFT = 0;
    // 8, 25 and 43, and then 128 plus and minus those.
    static constexpr u32 MAGNITUDES = 0x2b1908;
    static constexpr u32 POSITIVE = 0x80808080 + MAGNITUDES;
    static constexpr u32 NEGATIVE = 0x80808080 - MAGNITUDES;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        const u32 stored = read32(block + 6 + 8 * run);
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            const u32 signs = even_signs(stored >> 7 * eighth) ^ (stored >> (28 + eighth) & 1) << 7;
            UNROLL for (int k = 0; k < 8; k++) {
                body[1] |= (signs >> k & 1) << (4 * k + eighth);
            }
        }
        body[0] = read32(block + 2 + 8 * run);
        head[0] = read16(block);
    }

    // In the top nibble.
    static DEVICE u32 small_scale(const u32* body) {
        u32 odd = body[1] ^ body[1] << 16;
        odd ^= odd << 8;
        return odd ^ odd << 4;
    }

    // Weights 0 to 3 or 4 to 7 of the eighth, unscaled, as bytes that are 128 too large.
    static DEVICE u32 four_levels(const u32* body, int eighth, int which, const u8* table) {
        const u32 signs = body[1] ^ (small_scale(body) & 0xf0000000);
        const u32 magnitudes = ((const u32*)table)[pick_bytes(body[0], 0, 0x4440 + eighth)];
        const u32 choices = and_or(eighth < 3 ? signs << (2 - eighth) : signs >> 1, 0x44444444, magnitudes);
        return pick_bytes(POSITIVE, NEGATIVE, choices >> which * 16);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        const u32 scale = odd_scale(head, small_scale(body) >> 28, 8);
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = mul2(bytes_to_halves(four_levels(body, eighth, i / 2, table), i % 2), scale);
        }
    }

    static DEVICE void codes(const u32* body, int eighth, const u8* table, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = pick_bytes(four_levels(body, eighth, i / 2, table), 0, i % 2 ? 0x4342 : 0x4140);
        }
    }

    static DEVICE Scaling scaling(const u32* head, const u32* body, int) {
        return {odd_multiple(low_half(head[0]) / 8, small_scale(body) >> 28), -128};
    }

    // (2 × small + 1) × level × 2^-17
    static DEVICE void whole_numbers(const u32* body, int eighth, const u8* table, u32 (&out)[4]) {
        const u32 scale = odd_whole_number<4>(small_scale(body), 3);
        const u32 offset = mul2(scale, SIGNS | 128 * 0x10001);
        codes(body, eighth, table, out);
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = fma2(out[i], scale, offset);
        }
    }

    static DEVICE float unit_factor(const u32* head) {
        return low_half(head[0]) * 0x1p14f;
    }
};
template <>
constexpr bool HAS_UNIT_FACTOR<IQ2_XXS> = true;
template <>
constexpr bool HAS_CODES<IQ2_XXS> = true;

struct IQ2_XS {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 74;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 9;
    static constexpr int TABLE = 4096;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run);
        body[1] = read32(block + 6 + 8 * run);
        body[2] = block[66 + run];
        head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 code = body[eighth / 2] >> eighth % 2 * 16;
        u32 scale = odd_scale(head, body[2] >> eighth / 2 * 4 & 15, 8);
        with_signs(((const uint2*)table)[code & 511], even_signs(code >> 9), scale, out);
    }
};

struct IQ2_S {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 82;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 10;
    static constexpr int TABLE = 8192;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 4 * run);
        body[1] = read32(block + 34 + 4 * run);
        body[2] = block[66 + run] | block[74 + run] << 8;
        head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 index = (body[0] >> 8 * eighth & 255) | (body[2] >> 2 * eighth & 3) << 8;
        u32 scale = odd_scale(head, body[2] >> (8 + eighth / 2 * 4) & 15, 8);
        with_signs(((const uint2*)table)[index], body[1] >> 8 * eighth & 255, scale, out);
    }
};

struct IQ3_XXS {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 98;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 12;
    static constexpr int TABLE = 1024;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run);
        body[1] = read32(block + 6 + 8 * run);
        body[2] = read32(block + 66 + 4 * run);
        head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 indices = body[eighth / 2] >> eighth % 2 * 16;
        uint2 magnitudes = two_codewords(table, indices & 255, indices >> 8 & 255);
        with_signs(magnitudes, even_signs(body[2] >> 7 * eighth), odd_scale(head, body[2] >> 28, 4), out);
    }
};

struct IQ3_S {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 110;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 14;
    static constexpr int TABLE = 2048;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run);
        body[1] = read32(block + 6 + 8 * run);
        body[2] = read32(block + 74 + 4 * run);
        body[3] = block[66 + run] | (read32(block + 106) >> 4 * run & 15) << 8;
        head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 low = body[eighth / 2] >> eighth % 2 * 16;
        u32 high = body[3] >> 2 * eighth;
        uint2 magnitudes = two_codewords(table, (low & 255) | (high & 1) << 8, (low >> 8 & 255) | (high & 2) << 7);
        with_signs(magnitudes, body[2] >> 8 * eighth & 255, odd_scale(head, body[3] >> 8, 1), out);
    }
};
