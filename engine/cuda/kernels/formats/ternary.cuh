// The formats of one or two bits a weight under a single f16 scale.
#pragma once
#include "formats/bits.cuh"

// The weights are -1, 0, 1 and 2 times the scale.
struct TwoBits {
    using Integers = Planes<2, 0>;
    static constexpr int TABLE = 0;

    static DEVICE void scaled(const u32* body, int eighth, u32 scale, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = mul2(Integers::get<1>(body, 4 * eighth + i), both_low(scale));
        }
    }
};

struct Q2_0 : TwoBits {
    static constexpr int BLOCK_RUNS = 2;
    static constexpr int BLOCK_BYTES = 18;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 9;

    static DEVICE void pack(const u8* block, int run, u32*, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            Integers::put(body, k, block[2 + 8 * run + k / 4] >> (k % 4 * 2) & 3);
        }
        body[2] = read16(block);
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        scaled(body, eighth, body[2], out);
    }
};

template <>
constexpr bool SHARES_SCALE<Q2_0> = true;

struct TQ2_0 : TwoBits {
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 66;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 8;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            Integers::put(body, k, block[run / 4 * 32 + k] >> (run % 4 * 2) & 3);
        }
        head[0] = read16(block + 64);
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        scaled(body, eighth, head[0], out);
    }
};

// Packed as TQ2_0 is, since digits in base 3 are slow to decode.
struct TQ1_0 : TQ2_0 {
    static constexpr int BLOCK_BYTES = 54;

    // A byte is a fraction of 256 whose digits are weights. A span of bytes gives all its first digits first.
    static DEVICE u32 digit(const u8* span, int bytes, int index) {
        constexpr u64 POWERS_OF_THREE = 0x511b090301;
        const u8 shifted = span[index % bytes] * (POWERS_OF_THREE >> 8 * (index / bytes));
        return 3 * shifted >> 8;
    }

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            const int i = 32 * run + k;
            const u32 code = i < 160   ? digit(block, 32, i)
                             : i < 240 ? digit(block + 32, 16, i - 160)
                                       : digit(block + 48, 4, i - 240);
            Integers::put(body, k, code);
        }
        head[0] = read16(block + 52);
    }
};

// A weight is the scale, with its sign flipped where the file has a 0. A pair's two flips sit 16 bits apart.
struct Q1_0 {
    static constexpr int BLOCK_RUNS = 4;
    static constexpr int BLOCK_BYTES = 18;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 5;
    static constexpr int TABLE = 0;

    static DEVICE void pack(const u8* block, int run, u32*, u32* body) {
        const u32 flips = ~read32(block + 2 + 4 * run);
        UNROLL for (int k = 0; k < 32; k++) {
            body[0] |= (flips >> k & 1) << (15 - k / 2 + k % 2 * 16);
        }
        body[1] = read16(block);
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = (body[0] << (4 * eighth + i) & SIGNS) ^ both_low(body[1]);
        }
    }
};

template <>
constexpr bool SHARES_SCALE<Q1_0> = true;
