// Chooses each token's experts, and groups the tokens by expert. A block has TOKENS tokens, and a warp chooses for
// each.
//
// A token joins an expert's members through an integer counter, and whoever starts a group of GROUP_TOKENS lists it.
// The order of members varies from run to run, but no token's result depends on its index.
#include "step.cuh"

constexpr int EACH = divide_up(EXPERTS, 32);
constexpr int ROWS_PER_TOKEN = USED + SHARED;
constexpr int LOGITS = EXPERTS + SHARED;

// `counters` are the number of groups, and then of each expert's tokens.
DEVICE void choose_experts(const Args& args, int token, const float* logits, int* counters) {
    const int lane = threadIdx.x % 32;
    // Lane r ends with the r-th best. The earliest wins among equals, and a key of 0 is taken or absent.
    u32 mine[EACH];
    u32 key = 0;
    u32 expert = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
        mine[i] = i * 32 + lane < EXPERTS ? ordered(logits[i * 32 + lane]) : 0;
    }
    NO_UNROLL for (int rank = 0; rank < USED; rank++) {
        u32 best = 0;
        u32 where = ~0u;
        UNROLL for (int i = 0; i < EACH; i++) {
            best = max(best, mine[i]);
        }
        best = __reduce_max_sync(WARP, best);
        UNROLL for (int i = 0; i < EACH; i++) {
            where = min(where, mine[i] == best ? i * 32u + lane : ~0u);
        }
        where = __reduce_min_sync(WARP, where);
        UNROLL for (int i = 0; i < EACH; i++) {
            mine[i] = where == i * 32 + lane ? 0 : mine[i];
        }
        if (lane == rank) {
            key = best;
            expert = where;
        }
    }
    const float most = unordered(__shfl_sync(WARP, key, 0));
    const float weight = lane < USED ? __expf(unordered(key) - most) : 0;
    const float total = warp_reduce(weight, Sum());
    const float share = lane < USED ? __fdividef(weight, total) : sigmoid(logits[LOGITS - 1]);
    store_if(lane < ROWS_PER_TOKEN, (float*)args.weights + token * ROWS_PER_TOKEN + lane, __float_as_uint(share));
    if (lane >= USED) {
        return;
    }

    const int index = atomicAdd(counters + 1 + expert, 1);
    ((int*)args.members)[expert * args.member_stride.number() + index] = token * ROWS_PER_TOKEN + lane;
    if (index % GROUP_TOKENS == 0) {
        ((int2*)args.groups)[atomicAdd(counters, 1)] = {(int)expert, index};
    }
}

KERNEL(route) {
    __shared__ float logits[TOKENS][LOGITS];
    // A block that is ALONE counts in shared memory, which spares two trips to the L2 cache.
    __shared__ int counters[1 + EXPERTS];
    const int first = blockIdx.x * TOKENS;
    const int tokens = min(TOKENS, ((const Step*)args.step)->tokens.count - first);
    for (int i = threadIdx.x; ALONE && i <= EXPERTS; i += THREADS) {
        counters[i] = 0;
    }
    begin(args.stamp);
    UNROLL for (int done = 0; done < TOKENS * LOGITS; done += THREADS) {
        const int token = (done + threadIdx.x) / LOGITS;
        const int index = (done + threadIdx.x) % LOGITS;
        const float* parts =
            (const float*)args.logits + (first + token) * PARTS * STRIDE + (index < EXPERTS ? index : GATE_COLUMN);
        float sum = 0;
        UNROLL for (int part = 0; part < PARTS; part++) {
            sum += token < tokens ? parts[part * STRIDE] : 0;
        }
        if (token < TOKENS) {
            logits[token][index] = sum;
        }
    }
    __syncthreads();
    if (const int warp = threadIdx.x / 32; warp < tokens) {
        choose_experts(args, first + warp, logits[warp], ALONE ? counters : (int*)args.counters);
    }
    __syncthreads();
    for (int i = threadIdx.x; ALONE && i <= EXPERTS; i += THREADS) {
        ((int*)args.counters)[i] = counters[i];
    }
}
