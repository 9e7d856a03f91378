// How a block of a matmul finds its expert and its tokens.
//
// Usually kernels/route.cu has listed the groups. A step of one token has a group for each of its experts, so if it
// CHOOSES_EXPERTS, every block takes the top of the router's logits itself, which is quicker than a launch between.
// If its experts are cached, they come BY_RANK from kernels/cache_experts.cu, so that one trip to memory finds them.
#pragma once
#include "expert_cache.cuh"

struct Group {
    // In the whole step. A block beyond them has no work, and the other fields mean nothing to it.
    int count;
    u32 expert;
    // The index of its first token among the expert's.
    u32 first;
    int tokens;
    // Of token `threadIdx.x % TOKENS`.
    u32 output_row;
    // Null unless the experts are CACHED.
    Location location;
};

#if CHOOSES_EXPERTS
#include "top_experts.cuh"

// All of the block's threads must call this. One block also `stores_weights` for whoever adds up the experts.
DEVICE Group find_group(const Args& args, int group, bool stores_weights) {
    __shared__ Shortlist shortlist;
    __shared__ u32 expert;
    const int tokens = *(const int*)args.tokens;
    if (threadIdx.x < 32) {
        const float gate_logit = stores_weights ? shared_gate_logit(args, 0) : 0;
        const Candidate own = top_experts(args, 0, shortlist);
        if (threadIdx.x == group) {
            expert = own.expert();
        }
        if (stores_weights) {
            store_expert_weights(args, 0, own, gate_logit);
        }
    }
    __syncthreads();
    return {tokens * ROUTER_USED, expert, 0, 1, (u32)group};
}
#elif BY_RANK
DEVICE Group find_group(const Args& args, int group, bool) {
    const int count = *(const int*)args.tokens * ROWS_PER_TOKEN;
    const u32 expert = ((const int2*)args.groups)[group].x;
    return {count, expert, 0, 1, (u32)group, ((const Location*)args.locations)[group]};
}
#else
DEVICE Group find_group(const Args& args, int group, bool) {
    // counters[0] is the number of groups, and counters[1 + e] the number of expert e's tokens.
    const int* counters = args.counters;
    const int2 listed = ((const int2*)args.groups)[group];
    const int count = counters[0];
    if (group >= count) {
        return {count};
    }
    const u32 expert = listed.x;
    const u32 first = listed.y;
    const u32* members = (const u32*)args.members + expert * args.member_stride.number() + first;
    const int tokens = min(TOKENS, counters[1 + expert] - (int)first);
    const Location location = CACHED ? ((const Location*)args.locations)[expert] : Location{};
    return {count, expert, first, tokens, members[threadIdx.x % TOKENS], location};
}
#endif
