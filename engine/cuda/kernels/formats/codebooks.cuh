// The formats that look several weights up at once in a table, which src/formats.rs builds.
#pragma once
#include "formats/bits.cuh"

// The f16 scale in `head` times (2 × small + 1) / divisor, in both halves.
DEVICE u32 odd_scale(const u32* head, u32 small, float divisor) {
    float scale = low_half(head[0]) * (1.0f / divisor) * (2 * small + 1);
    return halves(scale, scale);
}

DEVICE float odd_multiple(float scale, u32 small) {
    return fmaf(2 * scale, small, scale);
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

// The body is two bits of the scale, four 11-bit indices, the scale's third bit and the direction.
struct IQ1_S {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 50;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 6;
    static constexpr int TABLE = 8192;
    static constexpr int CODE_SHIFT = 2;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        u32 high = read16(block + 34 + 2 * run);
        u64 bits = (high >> 12 & 3) | (u64)(high >> 14) << 46;
        UNROLL for (int i = 0; i < 4; i++) {
            bits |= (u64)(block[2 + 4 * run + i] | (high >> 3 * i & 7) << 8) << (11 * i + 2);
        }
        body[0] = (u32)bits;
        body[1] = bits >> 32;
        head[0] = read16(block);
    }

    static DEVICE u32 table_offset(const u32* body, int eighth) {
        return (u32)(((u64)body[1] << 32 | body[0]) >> 11 * eighth) & 8188;
    }

    static DEVICE u32 small_scale(const u32* body) {
        return (body[0] & 3) | (body[1] >> 12 & 4);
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
        return {odd_multiple(low_half(head[0]), small_scale(body)), body[1] >> 15 ? -1.125f : -0.875f};
    }
};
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
    // 128 plus and minus 8, 25 and 43.
    static constexpr u32 POSITIVE = 0x80808080 + 0x2b1908;
    static constexpr u32 NEGATIVE = 0x80808080 - 0x2b1908;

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
};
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
