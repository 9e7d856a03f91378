// Reads a mixer's projections, which are [token][STRIDE]. They are f32, or f16 in a large step, whose kernels would
// otherwise spend much of their time moving them.
#pragma once
#include "common.cuh"

#if HALF_PROJECTIONS
using Projection = u16;

DEVICE float value_of(const Projection* at) {
    return from_half(*at);
}
DEVICE float2 pair_of(const Projection* at) {
    const u32 pair = *(const u32*)at;
    return {low_half(pair), high_half(pair)};
}
DEVICE float4 four_of(const Projection* at) {
    return widened(*(const uint2*)at);
}
#else
using Projection = float;

DEVICE float value_of(const Projection* at) {
    return *at;
}
DEVICE float2 pair_of(const Projection* at) {
    return *(const float2*)at;
}
DEVICE float4 four_of(const Projection* at) {
    return *(const float4*)at;
}
#endif

DEVICE const Projection* projections_of(const Args& args, int token) {
    return (const Projection*)args.projections + (u64)token * STRIDE;
}
