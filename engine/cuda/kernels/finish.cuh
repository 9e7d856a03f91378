// What becomes of a product's sums. A warp has two tiles: neighbours, or the same rows of a gate and an up matrix.
//
// Each row of activations has an entry, token × FAN + branch, where a branch is one of the token's experts or one of
// the PARTS into which the columns are cut. Results go to the entry's row, for a later kernel to add up.
#pragma once
#include "input.cuh"

enum Finish {
    STORE,  // f32
    SWIGLU,  // The next product's input: silu(gate) × up, shrunk
    DOWN,  // f16, of an input that was shrunk
    LEAVE,  // f16, shrunk
    MIX,  // The next product's input: the mean over four streams of σ(result) × normed
};

// By tile, by eight tokens, and then as `mma` has them.
template <int OCTETS>
using Sums = float[2][OCTETS][4];

// In elements from the start of the input.
DEVICE u32 input_row(const Args& args, u32 entry) {
    return (FINISH == DOWN && EXPERTS ? entry : entry / FAN) * args.input_stride.number();
}

DEVICE u32 unrouted_entry(u32 token, u32 part) { return token * FAN + (EXPERTS ? FAN - 1 : part); }

// The normalised streams at one place of a token's row.
DEVICE float4 streams_at(const Args& args, u32 token, u32 place) {
    const u16* normed = (const u16*)args.normed + token * padded(4 * WIDTH);
    auto at = [&](int stream) {
        const u32 column = stream * WIDTH + min(input_column(place), WIDTH - 1u);
        return from_half(normed[WIDTH % 128 ? input_place(column) : stream * WIDTH + place]);
    };
    return {at(0), at(1), at(2), at(3)};
}

// The matrices that make an input were packed with their rows in its order.
template <int OCTETS>
DEVICE void finish(const Args& args, const Sums<OCTETS>& sums, int segment, int pair, const u32* entries, int tokens) {
    // A batch's loads are all asked for before its first store.
    constexpr int BATCH = 2 * OCTETS < 8 ? 2 * OCTETS : 8;
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, place = pair * 8 + g;
    const u32 row_bytes = args.output_stride.number() * (FINISH == STORE ? 4 : 2);
    u8* first_row = (u8*)args.output + (FINISH == SWIGLU  ? 4 * place
                                        : FINISH == MIX   ? 2 * place
                                        : FINISH == STORE ? 4 * args.first_output[segment].number() + 128 * pair + 8 * g
                                                          : 64 * pair + 4 * g);
    UNROLL for (int done = 0; done < 2 * OCTETS; done += BATCH) {
        if (done > 0 && 4 * done >= tokens) break;
        auto token_of = [&](int i) { return (int)((done + i) / 2 * 8 + 2 * t + i % 2); };
        u32 rows[BATCH];
        float4 streams[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) rows[i] = entries[token_of(i) % TOKENS];
        UNROLL for (int i = 0; FINISH == MIX && i < BATCH; i++) streams[i] =
            streams_at(args, token_of(i) < tokens ? rows[i] : 0, place);
        UNROLL for (int i = 0; i < BATCH; i++) {
            const bool wanted = token_of(i) < tokens;
            const float *first = sums[0][(done + i) / 2] + i % 2, *second = sums[1][(done + i) / 2] + i % 2;
            const float a = first[0], b = first[2], c = second[0], d = second[2];
            u8* out = first_row + (u64)rows[i] * row_bytes;
            if constexpr (FINISH == SWIGLU) {
                store_if(wanted, out, halves(silu(a) * c / SHRINK, silu(b) * d / SHRINK));
            } else if constexpr (FINISH == MIX) {
                store_if(wanted, out,
                         (u16)halves(dot({sigmoid(a), sigmoid(b), sigmoid(c), sigmoid(d)}, streams[i]) / 4, 0));
            } else if constexpr (FINISH == STORE) {
                store_if(wanted, out, float2{a, b}), store_if(wanted, out + 64, float2{c, d});
            } else {
                constexpr float FACTOR = FINISH == LEAVE ? 1 / SHRINK : 1;
                store_if(wanted, out, halves(a * FACTOR, b * FACTOR)),
                    store_if(wanted, out + 32, halves(c * FACTOR, d * FACTOR));
            }
        }
    }
}
