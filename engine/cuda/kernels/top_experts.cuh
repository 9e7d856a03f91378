// Choosing a token's ROUTER_USED experts and their weights, by one warp.
//
// The router's matmul leaves [token][LOGIT_PARTS][LOGIT_STRIDE] f32. The experts' logits come first, and that of the
// shared expert's gate is at GATE_COLUMN.
#pragma once
#include "common.cuh"

// A token's weights: one for each expert that it uses, and then one for the shared expert if there is one.
constexpr int TOKEN_WEIGHTS = ROUTER_USED + ROUTER_SHARED;
// Of every 128 experts, a lane has four neighbours.
constexpr int LANE_QUADS = divide_up(ROUTER_EXPERTS, 128);
constexpr int LANE_EXPERTS = 4 * LANE_QUADS;

// An expert and its logit, as an integer that sorts by the logit, with the earlier expert above among equals.
struct Candidate {
    u64 bits;

    static DEVICE Candidate of(u32 key, u32 expert) {
        return {(u64)key << 32 | ~expert};
    }
    DEVICE u32 expert() const {
        return ~(u32)bits;
    }
    DEVICE float logit() const {
        return unordered(bits >> 32);
    }
};

// Shared memory for one warp.
using Shortlist = Candidate[32];

// A lane's logits as `ordered` gives them. A key of 0 stands for no expert.
using LaneKeys = u32[LANE_EXPERTS];

DEVICE u32 lane_expert(int index) {
    return index / 4 * 128 + threadIdx.x % 32 * 4 + index % 4;
}

DEVICE const float* logits_at(const Args& args, int token, int part) {
    return (const float*)args.logits + (token * LOGIT_PARTS + part) * LOGIT_STRIDE;
}

DEVICE void load_keys(const Args& args, int token, LaneKeys& keys) {
    UNROLL for (int quad = 0; quad < LANE_QUADS; quad++) {
        const u32 first = lane_expert(4 * quad);
        float4 sum = {};
        UNROLL for (int part = 0; part < LOGIT_PARTS; part++) {
            sum = sum + *(const float4*)(logits_at(args, token, part) + (first < ROUTER_EXPERTS ? first : 0));
        }
        const float logits[4] = {sum.x, sum.y, sum.z, sum.w};
        UNROLL for (int i = 0; i < 4; i++) {
            keys[4 * quad + i] = ROUTER_EXPERTS % 128 == 0 || first + i < ROUTER_EXPERTS ? ordered(logits[i]) : 0;
        }
    }
}

DEVICE u32 largest_key(const LaneKeys& keys) {
    u32 largest = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        largest = max(largest, keys[i]);
    }
    return largest;
}

// At least ROUTER_USED keys reach this, and seldom many more: it is the ROUTER_USED-th largest of the lanes' largest.
DEVICE u32 least_shortlisted_key(const LaneKeys& keys) {
    const u32 own = largest_key(keys);
    int larger = 0;
    UNROLL for (int lane = 0; lane < 32; lane++) {
        larger += __shfl_sync(WARP, own, lane) > own;
    }
    return max(1u, __reduce_min_sync(WARP, larger < ROUTER_USED ? own : ~0u));
}

// Sorts the at most 32 keys that reach `least`. This lane's go in the shortlist from `place` on.
DEVICE Candidate sort_shortlist(const LaneKeys& keys, u32 least, u32 place, Shortlist& shortlist) {
    const int lane = threadIdx.x % 32;
    shortlist[lane] = {};
    __syncwarp();
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        if (keys[i] >= least) {
            shortlist[place++] = Candidate::of(keys[i], lane_expert(i));
        }
    }
    __syncwarp();
    const Candidate own = shortlist[lane];
    int rank = 0;
    UNROLL for (int other = 0; other < 32; other++) {
        rank += shortlist[other].bits > own.bits;
    }
    __syncwarp();
    if (own.bits) {
        shortlist[rank] = own;
    }
    __syncwarp();
    return shortlist[lane];
}

// Slower, but takes any number of equal keys.
DEVICE Candidate take_one_by_one(LaneKeys& keys) {
    Candidate own = {};
    NO_UNROLL for (int rank = 0; rank < ROUTER_USED; rank++) {
        const u32 best = __reduce_max_sync(WARP, largest_key(keys));
        u32 expert = ~0u;
        UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
            expert = min(expert, keys[i] == best ? lane_expert(i) : ~0u);
        }
        expert = __reduce_min_sync(WARP, expert);
        UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
            keys[i] = expert == lane_expert(i) ? 0 : keys[i];
        }
        if (threadIdx.x % 32 == rank) {
            own = Candidate::of(best, expert);
        }
    }
    return own;
}

// Lane r below ROUTER_USED gets the r-th best.
DEVICE Candidate top_experts(const Args& args, int token, Shortlist& shortlist) {
    LaneKeys keys;
    load_keys(args, token, keys);
    const u32 least = least_shortlisted_key(keys);
    u32 count = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        count += keys[i] >= least;
    }
    const u32 end = warp_running_sum(count);
    const bool fits = __shfl_sync(WARP, end, 31) <= 32;
    return fits ? sort_shortlist(keys, least, end - count, shortlist) : take_one_by_one(keys);
}

DEVICE float shared_gate_logit(const Args& args, int token) {
    float sum = 0;
    UNROLL for (int part = 0; ROUTER_SHARED && part < LOGIT_PARTS; part++) {
        sum += logits_at(args, token, part)[GATE_COLUMN];
    }
    return sum;
}

// `own` is this lane's of `top_experts`.
DEVICE void store_expert_weights(const Args& args, int token, Candidate own, float gate_logit) {
    const int lane = threadIdx.x % 32;
    const float most = __shfl_sync(WARP, own.logit(), 0);
    const float weight = lane < ROUTER_USED ? __expf(own.logit() - most) : 0;
    const float total = warp_reduce(weight, Sum());
    const float share = lane < ROUTER_USED ? __fdividef(weight, total) : sigmoid(gate_logit);
    store_if(lane < TOKEN_WEIGHTS, (float*)args.expert_weights + token * TOKEN_WEIGHTS + lane, __float_as_uint(share));
}
