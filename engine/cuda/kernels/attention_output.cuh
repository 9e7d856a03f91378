// Where attention's results go.
#pragma once
#include "input.cuh"
#include "projections.cuh"

// What one key split gives for one head of one token.
struct Partial {
    float2 sums[HEAD_SIZE / 2];
    // The largest score, in base 2, and the total weight that goes with it.
    float2 most_and_total;
};

// The buffer is [token and split][HEADS].
DEVICE Partial& partial_at(const Args& args, int index, int head) {
    return ((Partial*)args.partials)[index * HEADS + head];
}

// Elements `column` and `column + 1` of a head's final result. As means of values in f16, they fit f16.
DEVICE u32 attended_pair(const Args& args, int token, int head, int column, float a, float b) {
    if constexpr (GATED) {
        const Projection* query = projections_of(args, token) + 2 * head * HEAD_SIZE;
        const float2 gate = pair_of(query + HEAD_SIZE + column);
        a *= sigmoid(gate.x);
        b *= sigmoid(gate.y);
    }
    return halves(a, b);
}

DEVICE u32* attended_at(const Args& args, int token, int head, int column) {
    return (u32*)args.attended + token * (padded(HEADS * HEAD_SIZE) / 2) + input_pair((head * HEAD_SIZE + column) / 2);
}

DEVICE void store_attended(const Args& args, int token, int head, int column, float a, float b) {
    *attended_at(args, token, head, column) = attended_pair(args, token, head, column, a, b);
}
