// Floating-point weights. All are kept as f16, the precision at which every weight meets the tensor cores.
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
