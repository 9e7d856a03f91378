// Joins the partial results of a token (x) whose keys were cut. A block has PAIRS pairs of its columns, and the rest of
// its threads share out the parts. Few tokens get narrow blocks, so that all parts are read in one trip to memory.
#include "attended.cuh"
#include "step.cuh"

constexpr int GROUPS = THREADS / PAIRS, AT_ONCE = 4;

// Two sums, their total weight, and the largest score that they go with.
DEVICE float4 join(float4 a, float4 b) {
    const float most = fmaxf(a.w, b.w), p = fast_exp2(a.w - most), q = fast_exp2(b.w - most);
    return {p * a.x + q * b.x, p * a.y + q * b.y, p * a.z + q * b.z, most};
}

KERNEL(combine) {
    __shared__ float4 sums[GROUPS][PAIRS];
    const Step* step = args.step;
    const CutToken cut = step->find(step->cut_tokens, blockIdx.x);
    const int pair = threadIdx.x % PAIRS, at = min(2 * (blockIdx.y * PAIRS + pair), HEADS * HEAD_SIZE - 2u);
    const int head = at / HEAD_SIZE, column = at % HEAD_SIZE;
    begin_brief(args.stamp);
    if (cut.parts == 0) return;

    float4 sum = {0, 0, 0, -1e30f};
    for (int first = threadIdx.x / PAIRS; first < cut.parts; first += AT_ONCE * GROUPS) {
        float2 values[AT_ONCE], factors[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const int part = first + i * GROUPS;
            const float* partial = (const float*)args.partials + ((cut.first_run + part) * HEADS + head) * PARTIAL_SIZE;
            values[i] = part < cut.parts ? *(const float2*)(partial + column) : float2{};
            factors[i] = part < cut.parts ? *(const float2*)(partial + HEAD_SIZE) : float2{-1e30f, 0};
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) sum =
            join(sum, {values[i].x, values[i].y, factors[i].y, factors[i].x});
    }
    if constexpr (GROUPS > 1) {
        sums[threadIdx.x / PAIRS][pair] = sum;
        __syncthreads();
        if (threadIdx.x >= PAIRS) return;
        UNROLL for (int group = 1; group < GROUPS; group++) sum = join(sum, sums[group][pair]);
    }
    store_attended(args, cut.token, head, column, __fdividef(sum.x, sum.z), __fdividef(sum.y, sum.z));
}
