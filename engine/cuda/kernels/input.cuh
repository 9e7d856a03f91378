// The layout of a matmul's input: f16, in rows that are padded to 128 columns.
//
// A lane decodes a run of 32 weights (tile.cuh), and the tensor cores want each lane's pair next to its neighbours'.
// So in every 128 columns, the pairs of the four runs are interleaved. Padding may hold any finite value.
#pragma once
#include "common.cuh"

// Hidden values and a block's results are stored divided by this, so that outliers fit f16.
constexpr float F16_HEADROOM = 16;

// A pair that no rounding gives, since each half is a NaN of another pattern than the usual one.
constexpr u32 UNWRITTEN = ~0u;

DEVICE constexpr int padded(int columns) {
    return divide_up(columns, 128) * 128;
}

// Where columns 2 × pair and 2 × pair + 1 lie, in pairs.
DEVICE u32 input_pair(u32 pair) {
    return (pair & ~63) | pair % 16 * 4 | pair % 64 / 16;
}
// The hidden values of grouped_matmul.cu go straight to registers, so a lane's four pairs of an eighth are neighbours.
DEVICE u32 awaited_pair(u32 input_pair) {
    return (input_pair & ~15) | input_pair % 4 * 4 | input_pair % 16 / 4;
}
DEVICE u32 input_index(u32 column) {
    return 2 * input_pair(column / 2) + column % 2;
}
DEVICE u32 input_column(u32 index) {
    return (index & ~127) | index % 8 / 2 * 32 | index % 128 / 8 * 2 | index % 2;
}

DEVICE void store_input_quad(u32* row, u32 quad, float4 values, ToHalves& to_halves) {
    u32* first = row + input_pair(2 * quad);
    first[0] = to_halves(values.x, values.y);
    first[4] = to_halves(values.z, values.w);
}
