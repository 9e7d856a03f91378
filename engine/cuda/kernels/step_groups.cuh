// A block of grouped_matmul.cu keeps all the step's groups of tokens in shared memory, because a lookup in global
// memory would wait behind the weights that are under way.
//
// Usually kernels/route.cu has listed the groups. If a block CHOOSES_EXPERTS, it routes the STEP_TOKENS itself, which
// is quicker than a launch between. All blocks must then find the same groups in the same order.
#pragma once
#include "epilogue.cuh"
#if CHOOSES_EXPERTS
#include "top_experts.cuh"
#endif

// Its fields are narrow, since the weights need the room.
struct Group {
    u16 expert;
    u8 tokens;
    // Among the expert's groups.
    bool is_first;
    u16 output_rows[TOKENS];
};

// All of the block's threads must call `clear`, then meet at a barrier, and then call `find`.
class Groups {
  public:
    u32 routed_count;
    u32 shared_count;
    Group routed[MAX_GROUPS];
    Group shared[SHARED_GROUPS];

    DEVICE void find(const Args& args) {
        const int tokens = *(const int*)args.tokens;
        const u32 count = find_routed(args, tokens);
        if (const int token = THREADS - 1 - threadIdx.x; SEGMENTS > 2 && token < SHARED_GROUPS * TOKENS) {
            Group& group = shared[token / TOKENS];
            group.expert = 0;
            group.tokens = min(TOKENS, tokens - token / TOKENS * TOKENS);
            group.output_rows[token % TOKENS] = unrouted_output_row(token, 0);
        }
        if (threadIdx.x == 0) {
            shared_count = divide_up(tokens, TOKENS);
            routed_count = count;
        }
        __syncthreads();
    }

#if CHOOSES_EXPERTS
    DEVICE void clear() {
        for (int expert = threadIdx.x; expert < ROUTER_EXPERTS; expert += THREADS) {
            tokens_of[expert] = 0;
        }
        if (threadIdx.x < 32) {
            is_group[threadIdx.x] = 0;
        }
    }

  private:
    static_assert(STEP_TOKENS <= THREADS / 32 && divide_up(STEP_TOKENS, TOKENS) * ROUTER_EXPERTS <= 32 * 32);
    // A bit for each token that chose the expert.
    u32 tokens_of[ROUTER_EXPERTS];
    // Bit k × ROUTER_EXPERTS + e is set if expert e has a k-th group. The groups are in the order of these bits.
    u32 is_group[32];
    Shortlist shortlists[STEP_TOKENS];

    // A warp has one token, and each of its first lanes one of that token's experts.
    DEVICE u32 find_routed(const Args& args, int tokens) {
        const int token = threadIdx.x / 32;
        const u32 lane = threadIdx.x % 32;
        const bool has_expert = token < tokens && lane < ROUTER_USED;
        u32 expert = 0;
        if (token < STEP_TOKENS) {
            const bool stores_weights = blockIdx.x == 0;
            const float gate_logit = stores_weights ? shared_gate_logit(args, token) : 0;
            const Candidate own = top_experts(args, token, shortlists[token]);
            expert = has_expert ? own.expert() : 0;
            if (stores_weights && token < tokens) {
                store_expert_weights(args, token, own, gate_logit);
            }
        }
        if (has_expert) {
            atomicOr(&tokens_of[expert], 1u << token);
            atomicOr(&is_group[expert / 32], 1u << expert % 32);
        }
        __syncthreads();

        const u32 place = __popc(tokens_of[expert] & (1u << token) - 1);
        const u32 bit = place / TOKENS * ROUTER_EXPERTS + expert;
        if constexpr (STEP_TOKENS > TOKENS) {
            if (has_expert && place >= TOKENS) {
                atomicOr(&is_group[bit / 32], 1u << bit % 32);
            }
            __syncthreads();
        }
        const u32 through_word = warp_running_sum(__popc(is_group[lane]));
        const u32 index = __shfl_sync(WARP, through_word, bit / 32) - __popc(is_group[bit / 32 % 32] >> bit % 32);
        if (has_expert) {
            Group& group = routed[index];
            group.output_rows[place % TOKENS] = token * TOKEN_WEIGHTS + lane;
            group.expert = expert;
            group.tokens = min(TOKENS, __popc(tokens_of[expert]) - (int)(place / TOKENS * TOKENS));
            group.is_first = place < TOKENS;
        }
        return __shfl_sync(WARP, through_word, 31);
    }
#else
    DEVICE void clear() {}

  private:
    // counters[0] is the number of groups, and counters[1 + e] the number of expert e's tokens.
    DEVICE u32 find_routed(const Args& args, int) {
        const int* counters = args.counters;
        const int count = counters[0];
        UNROLL for (int done = 0; done < MAX_GROUPS; done += THREADS) {
            const int index = done + threadIdx.x;
            const auto [expert, first] = ((const int2*)args.groups)[min(index, MAX_GROUPS - 1)];
            if (index >= count) {
                continue;
            }
            const u32* members = (const u32*)args.members + expert * args.member_stride.number() + first;
            Group group = {(u16)expert, (u8)min(TOKENS, counters[1 + expert] - first), first == 0};
            UNROLL for (int token = 0; token < TOKENS; token++) {
                group.output_rows[token] = members[token];
            }
            routed[index] = group;
        }
        return count;
    }
#endif
};
