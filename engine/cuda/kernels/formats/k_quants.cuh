// The formats of 256 evenly spaced integers, with small scales under one f16 scale.
#pragma once
#include "formats/bits.cuh"

// Q4_K and Q5_K. A run's 6-bit scale and minimum are a byte of its body and a nibble of the head's second word.
template <class Integers>
struct Affine {
    static constexpr bool FIFTH = Integers::WORDS == 5;
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 144 + 32 * FIFTH;
    static constexpr int HEAD = 8;
    static constexpr int BODY = 17 + 4 * FIFTH;
    static constexpr int TABLE = 0;
    static constexpr int CODE_SHIFT = 0;

    static DEVICE u32 factors(const u8* block, int run) {
        const u8* s = block + 4;
        if (run < 4) {
            return (s[run] & 63) | (s[run + 4] & 63) << 6;
        }
        return ((s[run + 4] & 15) | s[run - 4] >> 6 << 4) | (s[run + 4] >> 4 | s[run] >> 6 << 4) << 6;
    }

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        const u8* nibbles = block + BLOCK_BYTES - 128 + run / 2 * 32;
        UNROLL for (int k = 0; k < 32; k++) {
            u32 fifth = FIFTH ? block[16 + k] >> run & 1 : 0;
            Integers::put(body, k, (nibbles[k] >> (run % 2 * 4) & 15) | fifth << 4);
        }
        body[Integers::WORDS] = factors(block, run) & 255;
        head[0] = read32(block) ^ 0x80000000;
        UNROLL for (int other = 0; other < 8; other++) {
            head[1] |= factors(block, other) >> 8 << 4 * other;
        }
    }

    static DEVICE u32 scale_and_minimum(const u32* head, const u32* body, int run) {
        u32 twelve = pick_bytes(body[Integers::WORDS], head[1] >> 4 * run, 0x1140) & 0xfff;
        return mul2(sub2(and_or(twelve | twelve << 10, 0x3f003f, BASE), BASE), head[0]);
    }

    static DEVICE void decode(const u32* head, const u32* body, int run, int eighth, const u8*, u32 (&out)[4]) {
        u32 both = scale_and_minimum(head, body, run);
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = fma2(Integers::template get<0>(body, 4 * eighth + i), both_low(both), both_high(both));
        }
    }

    static DEVICE void codes(const u32* body, int eighth, const u8*, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = Integers::merge(body, 4 * eighth + i, 0);
        }
    }

    static DEVICE AffineScaling scaling(const u32* head, const u32* body, int run) {
        const u32 both = scale_and_minimum(head, body, run);
        return {low_half(both), high_half(both)};
    }
};

using Q4_K = Affine<Planes<4, 0>>;
using Q5_K = Affine<FiveBits>;
template <>
constexpr bool HAS_CODES<Q4_K> = true;
template <>
constexpr bool HAS_HIGH_NIBBLES<Q4_K> = true;

struct Q2_K {
    using Integers = Planes<2, 0>;
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int BLOCK_BYTES = 84;
    static constexpr int HEAD = 4;
    static constexpr int BODY = 10;
    static constexpr int TABLE = 0;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            Integers::put(body, k, block[16 + run / 4 * 32 + k] >> (run % 4 * 2) & 3);
        }
        body[2] = read16(block + 2 * run);
        head[0] = read32(block + 80) ^ 0x80000000;
    }

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        u32 byte = body[2] >> (eighth / 2 * 8) & 255;
        u32 both = mul2(to_halves<0>((byte | byte << 12) & 0xf000f), head[0]);
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = fma2(Integers::get<0>(body, 4 * eighth + i), both_low(both), both_high(both));
        }
    }
};

// Q3_K and Q6_K: centred integers, then a byte for each half of the run with its scale plus 128.
template <class Stored>
struct Centred {
    using Integers = Stored;
    static constexpr int BLOCK_RUNS = 8;
    static constexpr int HEAD = 2;
    static constexpr int BODY = 4 * Integers::WORDS + 2;
    static constexpr int TABLE = 0;

    static DEVICE void decode(const u32* head, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        u32 scales = mul2(bytes_to_halves(body[Integers::WORDS], 0), both_low(head[0]));
        UNROLL for (int i = 0; i < 4; i++) {
            u32 q = Integers::template get<1 << (Integers::WORDS - 1)>(body, 4 * eighth + i);
            out[i] = mul2(q, eighth < 2 ? both_low(scales) : both_high(scales));
        }
    }
};

struct Q3_K : Centred<Planes<2, 1>> {
    static constexpr int BLOCK_BYTES = 110;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            Integers::put(body, k, (block[32 + run / 4 * 32 + k] >> (run % 4 * 2) & 3) | (block[k] >> run & 1) << 2);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            int group = 2 * run + i;
            u32 low = block[96 + group % 8] >> (group / 8 * 4) & 15;
            u32 high = block[104 + group % 4] >> (group / 4 * 2) & 3;
            body[3] |= (low | high << 4) + 96 << 8 * i;
        }
        head[0] = read16(block + 108);
    }
};

struct Q6_K : Centred<SixBits> {
    static constexpr int BLOCK_BYTES = 210;

    static DEVICE void pack(const u8* block, int run, u32* head, u32* body) {
        const u8* low = block + run / 4 * 64 + run % 2 * 32;
        const u8* high = block + 128 + run / 4 * 32;
        UNROLL for (int k = 0; k < 32; k++) {
            Integers::put(body, k, (low[k] >> (run % 4 / 2 * 4) & 15) | (high[k] >> (run % 4 * 2) & 3) << 4);
        }
        body[6] = read16(block + 192 + 2 * run) ^ 0x8080;
        head[0] = read16(block + 208);
    }
};
