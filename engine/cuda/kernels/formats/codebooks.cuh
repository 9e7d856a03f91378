// The formats that look several weights up at once in a table, which src/formats.rs builds.
#pragma once
#include "formats/bits.cuh"

// The f16 scale in `head` times (2 × small + 1) / divisor, in both halves.
DEVICE u32 odd_scale(const u32* head, u32 small, float divisor) {
    float scale = low_half(head[0]) * (1.0f / divisor) * (2 * small + 1);
    return halves(scale, scale);
}

// A word of the table is eight levels plus one, as Planes<4, 0> stores them. All eight move an eighth up or down.
DEVICE void ternary(const u8* table, u32 index, bool down, u32 scale, u32 (&out)[4]) {
    u32 levels = ((const u32*)table)[index], shift = mul2(scale, down ? 0xb000b000 : 0x30003000);
    UNROLL for (int i = 0; i < 4; i++) out[i] = fma2(Planes<4, 0>::get<1>(&levels, i), scale, shift);
}

// The body is four 11-bit indices, each in one piece but the third, then the scale and the direction.
struct IQ1_S {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 50, HEAD = 2, BODY = 6, TABLE = 8192;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        u32 high = read16(block + 34 + 2 * run);
        u64 bits = (u64)(high >> 12) << 44;
        UNROLL for (int i = 0; i < 4; i++) bits |= (u64)(block[2 + 4 * run + i] | (high >> 3 * i & 7) << 8) << 11 * i;
        body[0] = (u32)bits, body[1] = bits >> 32, head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 index = (u32)(((u64)body[1] << 32 | body[0]) >> 11 * eighth) & 2047;
        ternary(table, index, body[1] >> 15, odd_scale(head, body[1] >> 12 & 7, 1), out);
    }
};

struct IQ1_M {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 56, HEAD = 2, BODY = 7, TABLE = 8192;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 4 * run);
        body[1] = read16(block + 32 + 2 * run) | (read16(block + 48 + run / 2 * 2) >> run % 2 * 6 & 63) << 16;
        UNROLL for (int i = 0; i < 4; i++) head[0] |= block[49 + 2 * i] >> 4 << 4 * i;
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 high = body[1] >> 4 * eighth, scale = odd_scale(head, body[1] >> (16 + eighth / 2 * 3) & 7, 1);
        ternary(table, (body[0] >> 8 * eighth & 255) | (high & 7) << 8, high & 8, scale, out);
    }
};

// Seven stored signs, and the eighth that makes their number even.
DEVICE u32 even_signs(u32 bits) { return (bits & 127) | (__popc(bits & 127) & 1) << 7; }

// `magnitudes` are eight bytes: wider entries cost more in bank conflicts than they save. The 1024 that comes with each
// cancels exactly in the fused multiply. Another multiply moves two of the eight `signs` to the tops of the halves.
DEVICE void with_signs(uint2 magnitudes, u32 signs, u32 scale, u32 (&out)[4]) {
    const u32 offset = mul2(scale, BASE | 0x80008000);
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 pair = pick_bytes(i < 2 ? magnitudes.x : magnitudes.y, 0x64, i % 2 ? 0x4342 : 0x4140);
        out[i] = fma2(pair, scale, offset) ^ (signs * (0x40008000u >> 2 * i) & 0x80008000);
    }
}

DEVICE uint2 two_codewords(const u8* table, u32 first, u32 second) {
    return {((const u32*)table)[first], ((const u32*)table)[second]};
}

struct IQ2_XXS {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 66, HEAD = 2, BODY = 8, TABLE = 2048;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run), body[1] = read32(block + 6 + 8 * run), head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        uint2 magnitudes = ((const uint2*)table)[body[0] >> 8 * eighth & 255];
        with_signs(magnitudes, even_signs(body[1] >> 7 * eighth), odd_scale(head, body[1] >> 28, 8), out);
    }
};

struct IQ2_XS {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 74, HEAD = 2, BODY = 9, TABLE = 4096;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run), body[1] = read32(block + 6 + 8 * run), body[2] = block[66 + run];
        head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 code = body[eighth / 2] >> eighth % 2 * 16, scale = odd_scale(head, body[2] >> eighth / 2 * 4 & 15, 8);
        with_signs(((const uint2*)table)[code & 511], even_signs(code >> 9), scale, out);
    }
};

struct IQ2_S {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 82, HEAD = 2, BODY = 10, TABLE = 8192;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 4 * run), body[1] = read32(block + 34 + 4 * run);
        body[2] = block[66 + run] | block[74 + run] << 8, head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 index = (body[0] >> 8 * eighth & 255) | (body[2] >> 2 * eighth & 3) << 8;
        u32 scale = odd_scale(head, body[2] >> (8 + eighth / 2 * 4) & 15, 8);
        with_signs(((const uint2*)table)[index], body[1] >> 8 * eighth & 255, scale, out);
    }
};

struct IQ3_XXS {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 98, HEAD = 2, BODY = 12, TABLE = 1024;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run), body[1] = read32(block + 6 + 8 * run);
        body[2] = read32(block + 66 + 4 * run), head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 indices = body[eighth / 2] >> eighth % 2 * 16;
        uint2 magnitudes = two_codewords(table, indices & 255, indices >> 8 & 255);
        with_signs(magnitudes, even_signs(body[2] >> 7 * eighth), odd_scale(head, body[2] >> 28, 4), out);
    }
};

struct IQ3_S {
    static constexpr int BLOCK_RUNS = 8, BLOCK_BYTES = 110, HEAD = 2, BODY = 14, TABLE = 2048;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        body[0] = read32(block + 2 + 8 * run), body[1] = read32(block + 6 + 8 * run);
        body[2] = read32(block + 74 + 4 * run);
        body[3] = block[66 + run] | (read32(block + 106) >> 4 * run & 15) << 8, head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        u32 low = body[eighth / 2] >> eighth % 2 * 16, high = body[3] >> 2 * eighth;
        uint2 magnitudes = two_codewords(table, (low & 255) | (high & 1) << 8, (low >> 8 & 255) | (high & 2) << 7);
        with_signs(magnitudes, body[2] >> 8 * eighth & 255, odd_scale(head, body[3] >> 8, 1), out);
    }
};
