// Chooses each token's experts, and groups the tokens by expert. A warp has one token.
//
// A token joins an expert's members through an integer counter, and whoever starts a group of GROUP_TOKENS lists it.
// The order of members varies from run to run, but no token's result depends on its index.
#pragma once
#include "top_experts.cuh"

// The number of groups, and then of each expert's tokens.
using Counters = int[1 + ROUTER_EXPERTS];

DEVICE void route_token(const Args& args, int token, int* counters) {
    __shared__ Shortlist shortlists[THREADS / 32];
    const int lane = threadIdx.x % 32;
    const float gate_logit = shared_gate_logit(args, token);
    const Candidate own = top_experts(args, token, shortlists[threadIdx.x / 32]);
    store_expert_weights(args, token, own, gate_logit);
    if (lane >= ROUTER_USED) {
        return;
    }

    const int expert = own.expert();
    const int index = atomicAdd(counters + 1 + expert, 1);
    ((int*)args.members)[expert * args.member_stride.number() + index] = token * TOKEN_WEIGHTS + lane;
    if (index % GROUP_TOKENS == 0) {
        ((int2*)args.groups)[atomicAdd(counters, 1)] = {expert, index};
    }
}

// A block that routes all of a step's tokens counts in shared memory, which spares two trips to the L2 cache.
DEVICE void clear_counters(Counters& counters) {
    for (int i = threadIdx.x; i <= ROUTER_EXPERTS; i += THREADS) {
        counters[i] = 0;
    }
    __syncthreads();
}

DEVICE void route_all_tokens(const Args& args, int tokens, Counters& counters) {
    if (const int token = threadIdx.x / 32; token < tokens) {
        route_token(args, token, counters);
    }
    __syncthreads();
    for (int i = threadIdx.x; i <= ROUTER_EXPERTS; i += THREADS) {
        ((int*)args.counters)[i] = counters[i];
    }
}

// For at most one token, whose r-th best expert is group r. `ranks` gets the r of each of its experts.
DEVICE void route_by_rank(const Args& args, int tokens, Counters& counters, u8* ranks) {
    __shared__ Shortlist shortlist;
    if (threadIdx.x < 32 && tokens > 0) {
        const float gate_logit = shared_gate_logit(args, 0);
        const Candidate own = top_experts(args, 0, shortlist);
        store_expert_weights(args, 0, own, gate_logit);
        if (threadIdx.x < ROUTER_USED) {
            counters[1 + own.expert()] = 1;
            ranks[own.expert()] = threadIdx.x;
            ((int2*)args.groups)[threadIdx.x] = {(int)own.expert(), 0};
        }
    }
    __syncthreads();
}
