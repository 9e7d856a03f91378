// Floating-point weights. None is kept wider than f16, the precision at which every weight meets the tensor cores.
#pragma once
#include "formats/bits.cuh"

template <int BYTES, bool BRAIN>
struct Floats {
    static constexpr int BLOCK_RUNS = 1;
    static constexpr int BLOCK_BYTES = 32 * BYTES;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 64;
    static constexpr int TABLE = 0;

    static DEVICE void pack(const u8* block, int, u32*, u32* body) {
        auto value = [&](int k) {
            if (BYTES == 4) {
                return __uint_as_float(read32(block + 4 * k));
            }
            return BRAIN ? __uint_as_float(read16(block + 2 * k) << 16) : low_half(read16(block + 2 * k));
        };
        UNROLL for (int pair = 0; pair < 16; pair++) {
            body[pair] = halves(value(2 * pair), value(2 * pair + 1));
        }
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = body[4 * eighth + i];
        }
    }
};

using F32 = Floats<4, false>;
using F16 = Floats<2, false>;
using BF16 = Floats<2, true>;

// A word is two pairs. The first has its bits where an f16 wants them, and the second has those that are left.
// The code of NaN is read as the 480 that its bits spell.
struct F8_E4M3 {
    static constexpr int BLOCK_RUNS = 1;
    static constexpr int BLOCK_BYTES = 32;
    static constexpr int HEAD = 0;
    static constexpr int BODY = 32;
    static constexpr int TABLE = 0;

    static DEVICE void pack(const u8* block, int, u32*, u32* body) {
        UNROLL for (int k = 0; k < 32; k++) {
            const u32 sign = block[k] >> 7;
            const u32 magnitude = block[k] & 127;
            const u32 bits = k % 4 < 2 ? sign << 15 | magnitude << E4M3_SHIFT : sign << 14 | magnitude;
            body[k / 4] |= bits << k % 2 * 16;
        }
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8*, u32 (&out)[4]) {
        constexpr u32 TIMES_256 = 0x5c005c00;
        UNROLL for (int i = 0; i < 2; i++) {
            const u32 word = body[2 * eighth + i];
            out[2 * i] = mul2(word & (SIGNS | E4M3_BITS), TIMES_256);
            out[2 * i + 1] = mul2(and_or(word << E4M3_SHIFT, E4M3_BITS, word << 1 & SIGNS), TIMES_256);
        }
    }
};
