// Joins the partial results of tokens whose keys were split. The blocks along x take those tokens in turn. A block has
// PAIRS pairs of a token's columns, and the rest of its threads share out the splits. Few tokens get narrow blocks, so
// that all splits are read in one trip to memory.
#include "attention_output.cuh"
#include "step.cuh"

constexpr int GROUPS = THREADS / PAIRS;
constexpr int AT_ONCE = 5;

// Each is two sums, their total weight, and the largest score that they go with.
DEVICE float4 join(float4 a, float4 b) {
    const float most = fmaxf(a.w, b.w);
    const float p = fast_exp2(a.w - most);
    const float q = fast_exp2(b.w - most);
    return {p * a.x + q * b.x, p * a.y + q * b.y, p * a.z + q * b.z, most};
}

// Joins every GROUPS-th split.
DEVICE float4 join_own_splits(const Args& args, const SplitToken& token, int head, int pair) {
    float4 sum = {0, 0, 0, NO_SCORE};
    for (int first = threadIdx.x / PAIRS; first < token.splits; first += AT_ONCE * GROUPS) {
        float2 values[AT_ONCE];
        float2 factors[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const int split = first + i * GROUPS;
            const Partial& partial = partial_at(args, token.first_partial + split, head);
            values[i] = split < token.splits ? partial.sums[pair] : float2{};
            factors[i] = split < token.splits ? partial.most_and_total : float2{NO_SCORE, 0};
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            sum = join(sum, {values[i].x, values[i].y, factors[i].y, factors[i].x});
        }
    }
    return sum;
}

KERNEL(merge_splits) {
    __shared__ float4 sums[GROUPS][PAIRS];
    const Step* step = args.step;
    const int own_pair = threadIdx.x % PAIRS;
    const int pair_in_token = min(blockIdx.y * PAIRS + own_pair, HEADS * HEAD_SIZE / 2 - 1u);
    const int head = pair_in_token / (HEAD_SIZE / 2);
    const int pair = pair_in_token % (HEAD_SIZE / 2);
    SplitToken token = step->find(step->split_tokens, blockIdx.x);
    begin_brief(args.stamp);

    for (int next = blockIdx.x + gridDim.x; token.splits > 0; next += gridDim.x) {
        float4 sum = join_own_splits(args, token, head, pair);
        if constexpr (GROUPS > 1) {
            sums[threadIdx.x / PAIRS][own_pair] = sum;
            __syncthreads();
        }
        if (threadIdx.x < PAIRS) {
            UNROLL for (int group = 1; group < GROUPS; group++) {
                sum = join(sum, sums[group][own_pair]);
            }
            store_attended(args, token.token, head, 2 * pair, __fdividef(sum.x, sum.z), __fdividef(sum.y, sum.z));
        }
        token = step->find(step->split_tokens, next);
        if (GROUPS > 1 && token.splits > 0) {
            __syncthreads();
        }
    }
}
