// The middle of the gated residual. A token's projections are RANK values, and then, if it has SHARES, one for each of
// the four streams that gives its share of the block's result. They are [token][PROJECTION_PARTS][PROJECTION_STRIDE].
#pragma once
#include "input.cuh"

constexpr int RANK_QUADS = RANK / 4;
constexpr int PROJECTION_QUADS = RANK_QUADS + SHARES;

// Divided by the number of streams.
DEVICE float4 projection_quad(const Args& args, int token, int quad) {
    float4 sum = {};
    UNROLL for (int part = 0; part < PROJECTION_PARTS; part++) {
        const float* row = (const float*)args.projections + (token * PROJECTION_PARTS + part) * PROJECTION_STRIDE;
        sum = sum + ((const float4*)row)[quad];
    }
    return sum * 0.25f;
}

DEVICE float4 activated(float4 x) {
    return {silu(x.x), silu(x.y), silu(x.z), silu(x.w)};
}

DEVICE void store_shares(const Args& args, int token, float4 x) {
    ((float4*)args.shares)[token] = float4{sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)} * 2;
}

// With very few tokens, kernels/low_rank.cu takes longer to launch than to run, so every block of the next matmul does
// its work instead. This calls `put(token, quad, halves)` for up to MOST_TOKENS tokens and for every quad below
// `end_quad`, with zeros in the padding. One block `is_first`, which also stores the shares and counts what saturates.
template <int MOST_TOKENS, class Put>
DEVICE void compute_low_rank(const Args& args, int tokens, int end_quad, bool is_first, Put put) {
    constexpr int EACH = divide_up(MOST_TOKENS * PROJECTION_QUADS, THREADS);
    auto token_of = [](int i) { return (i * THREADS + (int)threadIdx.x) / PROJECTION_QUADS; };
    auto quad_of = [](int i) { return (i * THREADS + (int)threadIdx.x) % PROJECTION_QUADS; };
    float4 projections[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        projections[i] = projection_quad(args, min(token_of(i), tokens - 1), quad_of(i));
    }
    ToHalves to_halves{args.saturations};
    UNROLL for (int i = 0; i < EACH; i++) {
        if (token_of(i) < tokens && quad_of(i) < RANK_QUADS) {
            const float4 x = activated(projections[i]);
            put(token_of(i), quad_of(i), uint2{to_halves(x.x, x.y, is_first), to_halves(x.z, x.w, is_first)});
        } else if (token_of(i) < tokens && is_first) {
            store_shares(args, token_of(i), projections[i]);
        }
    }
    for (int quad = RANK_QUADS + threadIdx.x; quad < end_quad; quad += THREADS) {
        UNROLL for (int token = 0; token < MOST_TOKENS; token++) {
            put(token, quad, uint2{});
        }
    }
}
