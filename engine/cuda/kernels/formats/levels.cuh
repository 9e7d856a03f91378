// The formats whose nibbles pick one of 16 uneven levels. The levels, plus 128, are the bytes of four constants.
#pragma once
#include "formats/bits.cuh"

template <u32 A, u32 B, u32 C, u32 D>
struct Levels {
    static constexpr int TABLE = 0;

    static DEVICE void put_nibbles(const u8* bytes, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            body[k / 8] |= split_nibble(bytes, k) << k % 8 * 4;
        }
    }

    static DEVICE void scaled(u32 nibbles, u32 scale, u32 (&out)[4]) {
        u32 within = nibbles & 0x77777777;
        u32 which = and_or(nibbles >> 1, 0x44444444, 0x32103210);
        UNROLL for (int half = 0; half < 2; half++) {
            u32 index = within >> 16 * half;
            u32 levels = pick_bytes(pick_bytes(A, B, index), pick_bytes(C, D, index), which >> 16 * half);
            UNROLL for (int i = 0; i < 2; i++) {
                out[2 * half + i] = mul2(bytes_to_halves(levels, i), scale);
            }
        }
    }
};

using NonLinear = Levels<0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5>;

struct IQ4_NL : NonLinear {
    static constexpr int BLOCK_RUNS = 1;
    static constexpr int BLOCK_BYTES = 18;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 18;

    static DEVICE void pack(const u8* block, int, u32*, u32* body) {
        put_nibbles(block + 2, body);
        body[4] = read16(block);
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        scaled(body[eighth], both_low(body[4]), out);
    }
};

struct IQ4_XS : NonLinear {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 136;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 17;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        put_nibbles(block + 8 + 16 * run, body);
        body[4] = (read32(block + 4) >> 4 * run & 15) | (read16(block + 2) >> 2 * run & 3) << 4;
        head[0] = read16(block);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        scaled(body[eighth], both_low(mul2(to_halves<32>(body[4]), head[0])), out);
    }
};

// Doubled, to make them whole.
using E2M1 = Levels<0x83828180, 0x8c888684, 0x7d7e7f80, 0x74787a7c>;

struct MXFP4 : E2M1 {
    static constexpr int BLOCK_RUNS = 1;
    static constexpr int BLOCK_BYTES = 17;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 17;

    static DEVICE void pack(const u8* block, int, u32*, u32* body) {
        put_nibbles(block + 1, body);
        body[4] = block[0];
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        float scale = 0.5f * __uint_as_float(body[4] << 23);
        scaled(body[eighth], halves(scale, scale), out);
    }
};

// Each half of a run has an unsigned E4M3 scale. Its product with a level is exact in f16.
struct NVFP4 : E2M1 {
    static constexpr int BLOCK_RUNS = 2;
    static constexpr int BLOCK_BYTES = 36;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 18;

    static DEVICE void pack(const u8* block, int run, u32*, u32* body) {
        constexpr u32 NOT_A_NUMBER = 127;
        UNROLL for (int k = 0; k < 32; k++) {
            const u32 byte = block[4 + 16 * run + k / 16 * 8 + k % 8];
            body[k / 8] |= (byte >> (k % 16 / 8 * 4) & 15) << k % 8 * 4;
        }
        UNROLL for (int i = 0; i < 2; i++) {
            const u32 scale = block[2 * run + i];
            body[4] |= (scale == NOT_A_NUMBER ? 0 : scale & 127) << 8 * i;
        }
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        constexpr u32 TIMES_128 = 0x58005800;
        const u32 scale = pick_bytes(body[4], 0, eighth < 2 ? 0x4040 : 0x4141) << E4M3_SHIFT;
        scaled(body[eighth], mul2(scale, TIMES_128), out);
    }
};
