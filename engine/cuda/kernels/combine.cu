// Joins the partial results of a token whose keys were cut. A block is 32 columns of one head. Groups of 16 threads
// share out the parts, so that all are read in one trip to memory.
#include "attended.cuh"
#include "step.cuh"

constexpr int GROUPS = THREADS / 16, EACH = MOST_PARTS / GROUPS;

KERNEL(combine) {
    __shared__ float4 sums[GROUPS][16];
    const Step* step = args.step;
    const CutToken cut = step->find(step->cut_tokens, blockIdx.x);
    const int head = blockIdx.y / (HEAD_SIZE / 32), column = blockIdx.y % (HEAD_SIZE / 32) * 32 + threadIdx.x % 16 * 2;
    begin_brief(args.stamp);
    if (cut.parts == 0) return;

    float2 values[EACH], factors[EACH];
    float most = -1e30f;
    UNROLL for (int i = 0; i < EACH; i++) {
        const int part = i * GROUPS + threadIdx.x / 16;
        const float* partial = (const float*)args.partials + ((cut.first_run + part) * HEADS + head) * PARTIAL_SIZE;
        values[i] = part < cut.parts ? *(const float2*)(partial + column) : float2{};
        factors[i] = part < cut.parts ? *(const float2*)(partial + HEAD_SIZE) : float2{-1e30f, 0};
        most = fmaxf(most, factors[i].x);
    }
    float4 sum = {0, 0, 0, most};
    UNROLL for (int i = 0; i < EACH; i++) {
        const float weight = exp2f(factors[i].x - most);
        sum.x += weight * values[i].x, sum.y += weight * values[i].y, sum.z += weight * factors[i].y;
    }
    sums[threadIdx.x / 16][threadIdx.x % 16] = sum;
    __syncthreads();
    if (threadIdx.x >= 16) return;

    UNROLL for (int group = 0; group < GROUPS; group++) most = fmaxf(most, sums[group][threadIdx.x].w);
    sum = {};
    UNROLL for (int group = 0; group < GROUPS; group++) {
        const float4 more = sums[group][threadIdx.x];
        const float weight = exp2f(more.w - most);
        sum.x += weight * more.x, sum.y += weight * more.y, sum.z += weight * more.z;
    }
    store_attended(args, cut.token, head, column, sum.x / sum.z, sum.y / sum.z);
}
