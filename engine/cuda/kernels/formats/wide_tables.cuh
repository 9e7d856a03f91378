// Formats that decode faster through a large table, in which lanes have copies of their own and so never conflict in
// shared memory's banks. Only a persistent block earns back the time that it takes to fill one.
//
// A wide format reads the tiles of the format that it extends, and `fill_table` makes its table from that format's.
// A table has 256 rows of 128 bytes. They are WIDE_ROW_STRIDE apart, so that one instruction makes an address, and a
// second table fits between them.
#pragma once
#include "formats/codebooks.cuh"
#include "formats/levels.cuh"

constexpr int WIDE_ROW_STRIDE = 256;
constexpr int WIDE_ROW_VECTORS = 8;

DEVICE uint4& wide_table_vector(u8* table, u32 index) {
    return ((uint4*)(table + index / WIDE_ROW_VECTORS * WIDE_ROW_STRIDE))[index % WIDE_ROW_VECTORS];
}

// The format by which to read F's tiles, if a large table is ALLOWED.
template <class F, bool ALLOWED>
struct Widened {
    using Format = F;
};

// Whether pair i of a format's eight decoded weights is weights i and i + 4, rather than two neighbours.
template <class F>
constexpr bool PAIRS_APART = false;

// A row of the table is eight copies of a codeword's magnitudes, as subnormal f16. The signs of weights i and i + 4 are
// 16 bits apart, so one shift puts both in place.
struct WideIQ2_XXS : IQ2_XXS {
    static DEVICE void fill_table(u8* table, const u8* nibbles) {
        for (u32 index = threadIdx.x; index < 256 * WIDE_ROW_VECTORS; index += THREADS) {
            const u32 codeword = ((const u32*)nibbles)[index / WIDE_ROW_VECTORS];
            auto pair = [&](int i) { return pick_bytes(MAGNITUDES, 0, spread_nibbles(codeword >> 4 * i)); };
            wide_table_vector(table, index) = {pair(0), pair(1), pair(2), pair(3)};
        }
    }

    static DEVICE void codes(const u32* body, int eighth, const u8* table, u32 (&out)[4]) {
        const u32 offset = pick_bytes(body[0], threadIdx.x % WIDE_ROW_VECTORS * sizeof(uint4), 0x5504 | eighth << 4);
        const uint4 row = *(const uint4*)(table + offset);
        const u32 magnitudes[4] = {row.x, row.y, row.z, row.w};
        const u32 signs = body[1] ^ (small_scale(body) & 0xf0000000);
        UNROLL for (int i = 0; i < 4; i++) {
            out[i] = and_or(signs << (15 - 4 * i - eighth), SIGNS, magnitudes[i]);
        }
    }

    static DEVICE PlainScaling scaling(const u32* head, const u32* body, int run) {
        return {IQ2_XXS::scaling(head, body, run).scale};
    }

    static DEVICE void whole_numbers(const u32* body, int eighth, const u8* table, u32 (&out)[4]) {
        const u32 scale = odd_whole_number<4>(small_scale(body), 3);
        codes(body, eighth, table, out);
        UNROLL for (u32& pair : out) {
            pair = mul2(pair, scale);
        }
    }

  private:
    // Makes a selector of the lowest nibble of each half, each followed by a zero byte.
    static DEVICE u32 spread_nibbles(u32 word) {
        return (word & 15) | (word >> 16 & 15) << 8 | 0x4040;
    }
};

// A row of the table has the two levels of a byte, once for each lane.
struct WideIQ4_NL : IQ4_NL {
    static DEVICE void fill_table(u8* table, const u8*) {
        for (u32 index = threadIdx.x; index < 256 * WIDE_ROW_VECTORS; index += THREADS) {
            u32 levels[4];
            scaled(index / WIDE_ROW_VECTORS, F16_ONES, levels);
            wide_table_vector(table, index) = {levels[0], levels[0], levels[0], levels[0]};
        }
    }

    static DEVICE void decode(const u32*, const u32* body, int, int eighth, const u8* table, u32 (&out)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 offset = pick_bytes(body[eighth], threadIdx.x % 32 * sizeof(u32), 0x5504 | i << 4);
            out[i] = mul2(*(const u32*)(table + offset), both_low(body[4]));
        }
    }
};

// It puts other weights together in an `mma` than the other kernels do, which changes the rounding.
#if !IN_FIXED_ORDER
template <>
struct Widened<IQ2_XXS, true> {
    using Format = WideIQ2_XXS;
};
#endif
template <>
struct Widened<IQ4_NL, true> {
    using Format = WideIQ4_NL;
};
template <>
constexpr bool PAIRS_APART<WideIQ2_XXS> = true;
template <>
constexpr bool HAS_CODES<WideIQ2_XXS> = true;
template <>
constexpr bool HAS_UNIT_FACTOR<WideIQ2_XXS> = true;
