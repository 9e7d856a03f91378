// A row of WIDTH values that a block normalises. A thread holds EACH quads of it.
//
// The result has the same bits however many THREADS the block has, so add_norm.cu and add_norm.cuh agree.
#pragma once
#include "input.cuh"

constexpr int QUADS = WIDTH / 4;
constexpr int EACH = divide_up(QUADS, THREADS);

// A thread that would be past the row's end repeats the last quad, which is not its own.
DEVICE int quad_of(int i) {
    return min(i * THREADS + (int)threadIdx.x, QUADS - 1);
}

DEVICE bool is_own(int i) {
    return QUADS % THREADS == 0 || i * THREADS + threadIdx.x < QUADS;
}

DEVICE float4 add_scaled(float4 sum, float4 more, float scale) {
    return multiply_add(more, {scale, scale, scale, scale}, sum);
}

// The reciprocal of the root mean square. The squares are added up first in spans of 32 quads.
DEVICE float norm_factor(const float4 (&values)[EACH], float epsilon) {
    constexpr int SPANS = divide_up(QUADS, 32);
    __shared__ float spans[EACH * THREADS / 32];
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < EACH; i++) {
        const float span = warp_reduce(is_own(i) ? dot(values[i], values[i]) : 0, Sum());
        if (lane == 0) {
            spans[(i * THREADS + threadIdx.x) / 32] = span;
        }
    }
    __syncthreads();
    float squares = 0;
    UNROLL for (int first = 0; first < SPANS; first += 32) {
        squares += first + lane < SPANS ? spans[first + lane] : 0;
    }
    return rsqrtf(warp_reduce(squares, Sum()) / WIDTH + epsilon);
}
