// With few tokens, kernels/add_norm.cu takes longer to launch than to run, so every block of the router does its work
// instead, for token `blockIdx.y`. They read `args.residual_copy`, which the last add_norm left, so that one of them
// can write the residual.
#pragma once
#include "norm_row.cuh"

// For before the wait, since the weights would otherwise come from memory after it.
DEVICE void prefetch_norm(const Args& args) {
    for (int first = 32 * threadIdx.x; first < WIDTH; first += 32 * THREADS) {
        prefetch_line((const float*)args.norm + first);
    }
}

// Calls `put(quad, halves)` for all of the normalised row. The block that `is_first` also stores it, and the residual.
template <class Put>
DEVICE void compute_norm(const Args& args, bool is_first, Put put) {
    const u32 token = blockIdx.y;
    float4 weights[EACH];
    float4 values[EACH];
    uint2 results[EACH][RESULT_PARTS];
    UNROLL for (int i = 0; i < EACH; i++) {
        weights[i] = ((const float4*)args.norm)[quad_of(i)];
        values[i] = ((const float4*)args.residual_copy)[token * QUADS + quad_of(i)];
        UNROLL for (int part = 0; part < RESULT_PARTS; part++) {
            results[i][part] = ((const uint2*)args.results)[(token * RESULT_PARTS + part) * QUADS + quad_of(i)];
        }
    }
    UNROLL for (int i = 0; i < EACH; i++) {
        float4 sum = {};
        UNROLL for (const uint2 more : results[i]) {
            sum = sum + widened(more);
        }
        values[i] = add_scaled(values[i], sum, F16_HEADROOM);
    }
    const float factor = norm_factor(values, args.epsilon.real());
    ToHalves to_halves{args.saturations};
    UNROLL for (int i = 0; i < EACH; i++) {
        const float4 x = values[i] * factor * weights[i];
        put(quad_of(i), uint2{halves(x.x, x.y), halves(x.z, x.w)});
        if (is_first) {
            ((float4*)args.residual)[token * QUADS + quad_of(i)] = values[i];
            store_input_quad((u32*)args.input + token * WIDTH / 2, quad_of(i), x, to_halves);
        }
    }
}
