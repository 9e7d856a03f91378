// The work of prepare.cu inside a block of attend.cu, which spares decoding a stage. It serves heads that turn whole.
// Eight lanes have a head: one of the group's queries, then the key, then the value.
#pragma once
#include "rotation.cuh"

struct FreshHead {
    static constexpr int GROUP = HEADS / KV_HEADS, QUADS = HEAD_SIZE / 32;
    const int row = min((int)threadIdx.x / 8, GROUP + 1);
    float4 weights[QUADS];
    float2 turns[2 * QUADS];
    bool has_norm;

    static DEVICE int quad(int i) { return 8 * i + threadIdx.x % 8; }

    // Reads nothing that the step writes.
    DEVICE FreshHead(const Args& args, int position) {
        const float4* norm = row < GROUP ? args.query_norm : args.key_norm;
        has_norm = norm && row <= GROUP;
        UNROLL for (int i = 0; i < QUADS; i++) weights[i] = has_norm ? norm[quad(i)] : float4{1, 1, 1, 1};
        UNROLL for (int i = 0; i < 2 * QUADS; i++) {
            const int pair = NEIGHBOURS ? 2 * quad(i / 2) + i % 2 : 4 * quad(i / 4) + i % 4;
            turns[i] = row > GROUP ? float2{1, 0} : turn_of(position, ((const float*)args.frequencies)[pair]);
        }
    }

    // Calls store(quad, its four f16).
    template <class Store>
    DEVICE void make(const Args& args, int token, int kv_head, Store store) const {
        const int column = row < GROUP ? (kv_head * GROUP + row) * HEAD_SIZE * (1 + GATED)
                                       : (row == GROUP ? KEY_COLUMN : VALUE_COLUMN) + kv_head * HEAD_SIZE;
        const float4* from = (const float4*)((const float*)args.projections + (u64)token * STRIDE + column);
        float4 x[QUADS];
        float squares = 0;
        UNROLL for (int i = 0; i < QUADS; i++) x[i] = from[quad(i)], squares += dot(x[i], x[i]);
        const float factor = rsqrtf(warp_reduce<8>(squares, Sum()) / HEAD_SIZE + args.epsilon.real());
        UNROLL for (int i = 0; i < QUADS; i++) x[i] = x[i] * (has_norm ? factor : 1) * weights[i];
        UNROLL for (int i = 0; i < (NEIGHBOURS ? QUADS : QUADS / 2); i++) {
            float4 &a = x[i], &b = x[(i + QUADS / 2) % QUADS];
            if constexpr (NEIGHBOURS) {
                rotate(a.x, a.y, turns[2 * i]), rotate(a.z, a.w, turns[2 * i + 1]);
            } else {
                rotate(a.x, b.x, turns[4 * i]), rotate(a.y, b.y, turns[4 * i + 1]);
                rotate(a.z, b.z, turns[4 * i + 2]), rotate(a.w, b.w, turns[4 * i + 3]);
            }
        }
        if (threadIdx.x / 8 > GROUP + 1) return;
        UNROLL for (int i = 0; i < QUADS; i++) store(quad(i), uint2{halves(x[i].x, x[i].y), halves(x[i].z, x[i].w)});
    }
};
