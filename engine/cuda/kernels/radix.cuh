// Finding a threshold without sorting.
#pragma once
#include "common.cuh"

struct Threshold {
    u32 key;
    u32 wanted_at_key;  // What is still wanted once everything above the key is taken.
};

// The largest key at which the weights of that key and all above it reach `wanted`, or 0 if they never do.
// `visit(add)` calls add(key, weight) for this thread's items. The whole block calls this, and `wanted` is at least 1.
template <class Visit>
DEVICE Threshold find_threshold(u32 wanted, Visit visit) {
    __shared__ u32 bins[256];
    __shared__ Threshold found;
    Threshold known = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int i = threadIdx.x; i < 256; i += blockDim.x) {
            bins[i] = 0;
        }
        __syncthreads();
        // Most keys share their first byte, so a thread adds up each run in one bin before it touches the bins.
        u32 run_bin = 0;
        u32 run_weight = 0;
        visit([&](u32 key, u32 weight) {
            if (weight == 0 || (key ^ known.key) >> shift >= 256) {
                return;
            }
            const u32 bin = 255 - (key >> shift & 255);
            if (bin != run_bin && run_weight > 0) {
                atomicAdd(bins + run_bin, run_weight);
                run_weight = 0;
            }
            run_bin = bin;
            run_weight += weight;
        });
        if (run_weight > 0) {
            atomicAdd(bins + run_bin, run_weight);
        }
        __syncthreads();
        if (threadIdx.x < 32) {
            const u32* mine = bins + 8 * threadIdx.x;
            u32 sum = 0;
            UNROLL for (int i = 0; i < 8; i++) {
                sum += mine[i];
            }
            if (threadIdx.x == 0) {
                found = known;
            }
            u32 above = warp_running_sum(sum) - sum;
            __syncwarp();
            UNROLL for (int i = 0; i < 8; i++) {
                if (above < known.wanted_at_key && above + mine[i] >= known.wanted_at_key) {
                    found = {known.key | (255 - 8 * threadIdx.x - i) << shift, known.wanted_at_key - above};
                }
                above += mine[i];
            }
        }
        __syncthreads();
        known = found;
    }
    return known;
}
