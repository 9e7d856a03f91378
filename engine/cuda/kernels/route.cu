// Chooses each token's experts, and groups the tokens by expert. A block is a token.
//
// A token joins an expert's members through an integer counter, and whoever starts a group of GROUP_TOKENS lists it.
// The order of members varies from run to run, but no token's result depends on its place.
#include "step.cuh"

KERNEL(route) {
    __shared__ u32 keys[EXPERTS];
    __shared__ float shared_gate;
    constexpr int EACH = divide_up(EXPERTS, 32), FAN = USED + SHARED;
    const int token = blockIdx.x, lane = threadIdx.x, tokens = ((const Step*)args.step)->tokens.count;
    begin(args.stamp);
    if (token >= tokens) return;

    for (int expert = threadIdx.x; expert < EXPERTS + SHARED; expert += THREADS) {
        const float* logits =
            (const float*)args.logits + token * PARTS * STRIDE + (expert < EXPERTS ? expert : GATE_COLUMN);
        float sum = 0;
        UNROLL for (int part = 0; part < PARTS; part++) sum += logits[part * STRIDE];
        if (expert < EXPERTS) keys[expert] = ordered(sum);
        else shared_gate = sum;
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;

    // Lane r ends with the r-th best. The earliest wins among equals, and a key of 0 is taken or absent.
    u32 mine[EACH], key = 0, expert = 0;
    UNROLL for (int i = 0; i < EACH; i++) mine[i] = i * 32 + lane < EXPERTS ? keys[i * 32 + lane] : 0;
    UNROLL for (int rank = 0; rank < USED; rank++) {
        u32 best = 0, where = ~0u;
        UNROLL for (int i = 0; i < EACH; i++) best = max(best, mine[i]);
        best = __reduce_max_sync(WARP, best);
        UNROLL for (int i = 0; i < EACH; i++) where = min(where, mine[i] == best ? i * 32u + lane : ~0u);
        where = __reduce_min_sync(WARP, where);
        UNROLL for (int i = 0; i < EACH; i++) mine[i] = where == i * 32 + lane ? 0 : mine[i];
        if (lane == rank) key = best, expert = where;
    }
    const float most = unordered(__shfl_sync(WARP, key, 0)), weight = lane < USED ? __expf(unordered(key) - most) : 0;
    const float total = warp_reduce(weight, Sum());
    if (lane < FAN) ((float*)args.weights)[token * FAN + lane] = lane < USED ? weight / total : sigmoid(shared_gate);
    if (lane >= USED) return;

    int* counters = args.counters;
    int place = 0, group = lane;
    if (gridDim.x == 1) {
        counters[1 + expert] = 1;
        if (lane == 0) counters[0] = USED;
    } else {
        place = atomicAdd(counters + 1 + expert, 1);
        if (place % GROUP_TOKENS == 0) group = atomicAdd(counters, 1);
    }
    ((int*)args.members)[expert * args.member_stride.number() + place] = token * FAN + lane;
    if (place % GROUP_TOKENS == 0) ((int2*)args.groups)[group] = {(int)expert, place};
}
