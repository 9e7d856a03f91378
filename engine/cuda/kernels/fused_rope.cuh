// The work of rope_cache.cu inside a block of attention.cu, which spares decoding a launch. It serves heads whose
// every dimension is rotated. Eight lanes have a head: one of the group's queries, then the key, then the value.
#pragma once
#include "projections.cuh"
#include "rope.cuh"

struct FusedRope {
    static constexpr int GROUP = HEADS / KV_HEADS;
    static constexpr int QUADS = HEAD_SIZE / 32;
    const int row = min((int)threadIdx.x / 8, GROUP + 1);
    float4 weights[QUADS];
    float frequency;
    const float2* angles;
    bool has_norm;

    static DEVICE int quad(int i) {
        return 8 * i + threadIdx.x % 8;
    }

    // Reads nothing that the step writes.
    DEVICE explicit FusedRope(const Args& args) {
        frequency = ((const float*)args.frequencies)[threadIdx.x % PAIRS];
        const float4* norm = row < GROUP ? args.query_norm : args.key_norm;
        has_norm = norm && row <= GROUP;
        UNROLL for (int i = 0; i < QUADS; i++) {
            weights[i] = has_norm ? norm[quad(i)] : float4{1, 1, 1, 1};
        }
    }

    // All of the block's threads must call this before `apply`.
    DEVICE void share_angles(int position) {
        // The value takes the second row, which turns nothing.
        __shared__ float2 shared_angles[2][PAIRS];
        static_assert(THREADS >= PAIRS);
        if (const int pair = threadIdx.x; pair < PAIRS) {
            shared_angles[0][pair] = rope_angle(position, frequency);
            shared_angles[1][pair] = {1, 0};
        }
        angles = shared_angles[row > GROUP];
        __syncthreads();
    }

    // Calls store(quad, its four f16).
    template <class Store>
    DEVICE void apply(const Args& args, int token, int kv_head, Store store) const {
        const int column = row < GROUP ? (kv_head * GROUP + row) * HEAD_SIZE * (1 + GATED)
                                       : (row == GROUP ? KEY_COLUMN : VALUE_COLUMN) + kv_head * HEAD_SIZE;
        const Projection* from = projections_of(args, token) + column;
        float4 x[QUADS];
        float squares = 0;
        UNROLL for (int i = 0; i < QUADS; i++) {
            x[i] = four_of(from + 4 * quad(i));
            squares += dot(x[i], x[i]);
        }
        const float factor = rsqrtf(warp_reduce<8>(squares, Sum()) / HEAD_SIZE + args.epsilon.real());
        UNROLL for (int i = 0; i < QUADS; i++) {
            x[i] = x[i] * (has_norm ? factor : 1) * weights[i];
        }
        UNROLL for (int i = 0; i < (NEIGHBOURS ? QUADS : QUADS / 2); i++) {
            float4& a = x[i];
            float4& b = x[(i + QUADS / 2) % QUADS];
            if constexpr (NEIGHBOURS) {
                rotate(a.x, a.y, angles[2 * quad(i)]);
                rotate(a.z, a.w, angles[2 * quad(i) + 1]);
            } else {
                rotate(a.x, b.x, angles[4 * quad(i)]);
                rotate(a.y, b.y, angles[4 * quad(i) + 1]);
                rotate(a.z, b.z, angles[4 * quad(i) + 2]);
                rotate(a.w, b.w, angles[4 * quad(i) + 3]);
            }
        }
        if (threadIdx.x / 8 > GROUP + 1) {
            return;
        }
        ToHalves to_halves{args.saturations};
        UNROLL for (int i = 0; i < QUADS; i++) {
            store(quad(i), uint2{to_halves(x[i].x, x[i].y), to_halves(x[i].z, x[i].w)});
        }
    }
};
