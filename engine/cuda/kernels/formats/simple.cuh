// The formats of 32 evenly spaced integers with one scale.
#pragma once
#include "formats/bits.cuh"

template <bool MINIMUM, class Integers>
struct Simple {
    static constexpr bool FIFTH = Integers::WORDS == 5;
    static constexpr int BLOCK_RUNS = 1;
    static constexpr int BLOCK_BYTES = 18 + 2 * MINIMUM + 4 * FIFTH;
    static constexpr int HEAD = 0;
    static constexpr int BODY = BLOCK_BYTES;
    static constexpr int TABLE = 0;

    static DEVICE void pack(const u8* block, int, u32*, u32* body) {
        u32 fifth = FIFTH ? read32(block + BLOCK_BYTES - 20) : 0;
        UNROLL for (int k = 0; k < 32; k++) {
            Integers::put(body, k, split_nibble(block + BLOCK_BYTES - 16, k) | (fifth >> k & 1) << 4);
        }
        body[Integers::WORDS] = MINIMUM ? read32(block) : read16(block);
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        u32 factors = body[Integers::WORDS];
        UNROLL for (int i = 0; i < 4; i++) {
            u32 q = Integers::template get<MINIMUM ? 0 : 8 << FIFTH>(body, 4 * eighth + i);
            out[i] = MINIMUM ? fma2(q, both_low(factors), both_high(factors)) : mul2(q, both_low(factors));
        }
    }
};

using Q4_0 = Simple<false, Planes<4, 0>>;
using Q4_1 = Simple<true, Planes<4, 0>>;
using Q5_0 = Simple<false, FiveBits>;
using Q5_1 = Simple<true, FiveBits>;

struct Q8_0 {
    static constexpr int BLOCK_RUNS = 1;
    static constexpr int BLOCK_BYTES = 34;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 34;
    static constexpr int TABLE = 0;

    static DEVICE void pack(const u8* block, int, u32*, u32* body) {
        UNROLL for (int word = 0; word < 8; word++) {
            body[word] = read32(block + 2 + 4 * word) ^ 0x80808080;
        }
        body[8] = read16(block);
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = mul2(bytes_to_halves(body[2 * eighth + i / 2], i % 2), both_low(body[8]));
        }
    }
};
