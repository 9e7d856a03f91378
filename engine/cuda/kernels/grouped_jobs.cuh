// How the jobs of grouped_matmul.cu are shared out among its blocks. The last segment is the routed one.
#pragma once
#include "common.cuh"

// Of one segment's jobs, which run through each group's pairs in turn.
struct JobRange {
    u32 first;
    u32 end;
};

// The segments' jobs lie end to end, each as long as its segment's `job_cost`, and every block has an equal stretch.
class JobShares {
  public:
    DEVICE JobShares(const Args& args) : args(args) {
        UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
            total += cost_of(segment);
        }
    }

    // This block's.
    DEVICE JobRange range(int segment) const {
        return {first_job(blockIdx.x, segment), first_job(blockIdx.x + 1, segment)};
    }

  private:
    const Args& args;
    u32 total = 0;

    DEVICE int cost_of(int segment) const {
        const int routed_groups = *(const int*)args.counters;
        const int groups = segment == SEGMENTS - 1 ? routed_groups : divide_up(*(const int*)args.tokens, TOKENS);
        return groups * args.pairs[segment].number() * args.job_cost[segment].number();
    }

    DEVICE u32 first_job(u32 block, int segment) const {
        static_assert(SEGMENTS <= 2);
        const int start = total / gridDim.x * block + total % gridDim.x * block / gridDim.x;
        const int within = segment == 0 ? min(start, cost_of(0)) : max(start - cost_of(0), 0);
        return divide_up(within, args.job_cost[segment].number());
    }
};
