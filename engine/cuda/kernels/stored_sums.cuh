// How the K_WARPS of kernels/matvec.cu that share a pair of tiles add up their sums.
#pragma once
#include "accumulate.cuh"

// A warp's sums as they lie in shared memory. Lane 4g + t has those of tokens 2t and 2t + 1.
struct StoredSums {
    static constexpr int LANE_TOKENS = TOKENS > 1 ? 2 : 1;
    static constexpr int QUAD_LANES = TOKENS / LANE_TOKENS;
    float4 values[LANE_TOKENS][8 * QUAD_LANES];

    static DEVICE u32 own() {
        return threadIdx.x % 32 / 4 * QUAD_LANES + threadIdx.x % 4 % QUAD_LANES;
    }

    DEVICE void store(const Sums<1>& sums) {
        UNROLL for (int j = 0; j < LANE_TOKENS; j++) {
            if (threadIdx.x % 4 < QUAD_LANES) {
                values[j][own()] = {sums[0][0][j], sums[0][0][2 + j], sums[1][0][j], sums[1][0][2 + j]};
            }
        }
    }

    DEVICE void add_to(Sums<1>& sums) const {
        UNROLL for (int j = 0; j < LANE_TOKENS; j++) {
            const float4 more = values[j][own()];
            sums[0][0][j] += more.x;
            sums[0][0][2 + j] += more.y;
            sums[1][0][j] += more.z;
            sums[1][0][2 + j] += more.w;
        }
    }
};

// Leaves the totals in the first of each pair's warps.
DEVICE void add_across_warps(Sums<1>& sums, u32 warp) {
    __shared__ StoredSums shared[K_WARPS > 1 ? THREADS / 32 : 1];
    if (K_WARPS > 1) {
        shared[warp].store(sums);
    }
    __syncthreads();
    if (warp % K_WARPS > 0) {
        return;
    }
    UNROLL for (int other = 1; other < K_WARPS; other++) {
        shared[warp + other].add_to(sums);
    }
}

// Adds up the sums of a pair's `halves`, of which there are at most MOST, bit for bit as matmul.cu does. There
// ORDER_WARPS take units of UNIT halves in turn.
template <int ORDER_WARPS, int UNIT, int MOST>
DEVICE void add_in_fixed_order(Sums<1>& sums, const StoredSums* of_halves, u32 halves) {
    UNROLL for (u32 k_warp = 0; k_warp < ORDER_WARPS; k_warp++) {
        Sums<1> of_warp = {};
        UNROLL for (u32 half = 0; half < MOST; half++) {
            if (half / UNIT % ORDER_WARPS == k_warp && half < halves) {
                of_halves[half].add_to(of_warp);
            }
        }
        add_sums(sums, of_warp);
    }
}
