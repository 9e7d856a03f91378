// Weights times the activations of up to eight TOKENS. It is matmul.cu with less between a weight's arrival and its
// use: weights go straight to registers, and no warp waits for another until the end.
//
// In a block, K_WARPS share out the columns of each pair of tiles. A warp takes 128 columns a round, and has the loads
// of DEPTH rounds in flight. A missed expert is read from the host and, if FILLS_CACHE, stored in its new slot.
//
// Weights are read once, so they are the first lines that the caches evict.
#define READ_WEIGHTS __ldcs
#include "prefetch.cuh"
#include "accumulate.cuh"
#include "expert_group.cuh"
#include "segments.cuh"
#if COMPUTES_LOW_RANK
#include "low_rank.cuh"
#elif COMPUTES_NORM
#include "add_norm.cuh"
#endif

constexpr int WARPS = THREADS / 32;
constexpr int ROW_WARPS = WARPS / K_WARPS;
// In shared memory an input is [round][token][128 columns].
constexpr int ROUND_BYTES = TOKENS * HALF_INPUT_BYTES;
constexpr int HALF_VECTORS = HALF_INPUT_BYTES / 16;
static_assert(OCTETS == 1);

// Leaves the totals in the first of each pair's warps. Lane 4g + t has the sums of tokens 2t and 2t + 1.
DEVICE void add_across_warps(Sums<1>& sums, u32 warp) {
    constexpr int LANE_TOKENS = TOKENS > 1 ? 2 : 1;
    constexpr int QUAD_LANES = TOKENS / LANE_TOKENS;
    __shared__ float4 shared[K_WARPS > 1 ? WARPS : 1][LANE_TOKENS][8 * QUAD_LANES];
    const u32 own = threadIdx.x % 32 / 4 * QUAD_LANES + threadIdx.x % 4 % QUAD_LANES;
    UNROLL for (int j = 0; K_WARPS > 1 && j < LANE_TOKENS; j++) {
        if (threadIdx.x % 4 < QUAD_LANES) {
            shared[warp][j][own] = {sums[0][0][j], sums[0][0][2 + j], sums[1][0][j], sums[1][0][2 + j]};
        }
    }
    __syncthreads();
    if (warp % K_WARPS > 0) {
        return;
    }
    UNROLL for (int other = 1; other < K_WARPS; other++) {
        UNROLL for (int j = 0; j < LANE_TOKENS; j++) {
            const float4 more = shared[warp + other][j][own];
            sums[0][0][j] += more.x;
            sums[0][0][2 + j] += more.y;
            sums[1][0][j] += more.z;
            sums[1][0][2 + j] += more.w;
        }
    }
}

// The columns that a warp takes of a row, in `halves` of 128. They are one range, unless IN_FIXED_ORDER: then the warps
// take units of UNIT halves in turn, and the sums come out bit for bit as those of matmul.cu.
template <int UNIT>
struct Share {
    u32 first;
    u32 rounds;

    DEVICE Share(u32 halves, u32 part, u32 k_warp) {
        if constexpr (IN_FIXED_ORDER) {
            const u32 first_unit = halves / UNIT * part / PARTS;
            const u32 end_unit = halves / UNIT * (part + 1) / PARTS;
            first = (first_unit + k_warp) * UNIT;
            rounds = (end_unit - first_unit + K_WARPS - 1 - k_warp) / K_WARPS * UNIT;
        } else {
            const u32 index = part * K_WARPS + k_warp;
            first = halves * index / (PARTS * K_WARPS);
            rounds = halves * (index + 1) / (PARTS * K_WARPS) - first;
        }
    }

    DEVICE u32 half(u32 round) const {
        return first + (IN_FIXED_ORDER ? round / UNIT * UNIT * K_WARPS + round % UNIT : round);
    }
};

// A warp starts copying its share of its tokens' activations. Lane i has the `row` of token i.
template <int ROUNDS, int UNIT>
DEVICE void load_input(const Args& args, u8* to, u32 row, int tokens, Share<UNIT> share) {
    const u32 lane = threadIdx.x % 32;
    const u32 vector = lane % HALF_VECTORS;
    UNROLL for (u32 done = 0; done < ROUNDS * TOKENS; done += 32 / HALF_VECTORS) {
        const u32 round = (done + lane / HALF_VECTORS) / TOKENS;
        const int token = (done + lane / HALF_VECTORS) % TOKENS;
        const u32 token_row = TOKENS > 1 ? __shfl_sync(WARP, row, token) : row;
        u8* at = to + round * ROUND_BYTES + token * HALF_INPUT_BYTES + vector_offset(vector, token);
        const u16* from = (const u16*)args.input + (token_row + share.half(round) * 128 + 8 * vector);
        copy_async_if(round < share.rounds && token < tokens, at, from, true);
    }
}

// Stores four columns of a token, in an input that the block works out itself.
DEVICE void put_quad(u8* input, int token, int quad, uint2 values) {
    const u32 index = input_pair(2 * quad);
    const u32 vector = index / 4 % HALF_VECTORS;
    u8* row = input + index / 4 / HALF_VECTORS * ROUND_BYTES + token * HALF_INPUT_BYTES + index % 4 * 4;
    *(u32*)(row + vector_offset(vector, token)) = values.x;
    *(u32*)(row + vector_offset(vector + 1, token)) = values.y;
}

// A warp has at most ROUNDS rounds.
template <class A, class B, bool ROUTED, int ROUNDS, int DEPTH>
struct Kind {
    static_assert(!ROUTED || TOKENS == 1, "an expert has one group of tokens");
    static constexpr bool CAN_GO_BY_RUN = !IN_FIXED_ORDER && SAME<A, B> && HAS_CODES<A>;
    // The router has just run, so even the weights' addresses must wait for it.
    static constexpr bool WAITS_FIRST = !HOPPER || ROUTED && EPILOGUE == SWIGLU;

    static DEVICE void run(const Args& args, int segment, u32 block, u32 (&output_rows)[TOKENS]) {
        // The shuffle tells the compiler that it is the same for the whole warp, which frees registers.
        const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
        const u32 pairs = args.pairs[segment].number();
        const u32 halves = args.columns[segment].number() / 128;
        const u32 row_blocks = (pairs + ROW_WARPS - 1) / ROW_WARPS;
        const u32 row_block = ROUTED ? block % row_blocks : block / PARTS;
        const u32 part = ROUTED ? 0 : block % PARTS;
        const u32 pair = row_block * ROW_WARPS + warp / K_WARPS;
        const Share<A::HEAD || B::HEAD ? 2 : 1> share(pair < pairs ? halves : 0, part, warp % K_WARPS);
        const u8* tables = dynamic_shared();
        u8* input = dynamic_shared() + TABLES_BYTES<A, B>;

        load_tables<A, B>(args, segment);
        if constexpr (WAITS_FIRST) {
            begin(args.stamp);
        }
        Group group = {};
        // The input is copied without waiting to learn how many of the step's rows have tokens.
        int copied_tokens;
        if constexpr (ROUTED) {
            const int index = block / row_blocks;
            group = find_group(args, index, EPILOGUE == SWIGLU && block == 0);
            if (index >= group.count) {
                commit_copies();
                await_copies<0>();
                return WAITS_FIRST ? void() : begin(args.stamp);
            }
            copied_tokens = group.tokens;
        } else {
            group.tokens = min(TOKENS, *(const int*)args.tokens);
            group.output_row = unrouted_output_row(threadIdx.x % TOKENS, part);
            copied_tokens = args.rows.number();
        }
        const u64 base = (u64)group.location.weights;
        const bool is_on_host = group.location.slot;
        const TilePair tiles(args, segment, base, group.expert, pair, halves * HALF_BYTES<A>, halves * HALF_BYTES<B>);

        // If the block works out the input, it has all of it. Otherwise each warp copies its own columns.
        auto input_of = [&](u32 round) {
            return input + (COMPUTES_INPUT ? share.half(round) : warp * ROUNDS + round) * ROUND_BYTES;
        };
        auto copy_input = [&] {
            if constexpr (!COMPUTES_INPUT) {
                load_input<ROUNDS>(args, input_of(0), input_row(args, group.output_row), copied_tokens, share);
            }
            commit_copies();
        };
        // Small loads queue behind large ones, so the input goes first if it is ready.
        if constexpr (WAITS_FIRST) {
            copy_input();
        }
        Runs<A, B> runs[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (i < share.rounds) {
                runs[i].load_global(tiles.first, tiles.second, share.half(i));
            }
        }
        const Prefetch next_kernel = Prefetch::of_step(args);
        if constexpr (!WAITS_FIRST) {
            begin(args.stamp);
            copy_input();
        }
        if (threadIdx.x < TOKENS) {
            output_rows[threadIdx.x] = group.output_row;
        }
#if COMPUTES_LOW_RANK
        auto put = [&](int token, int quad, uint2 values) { put_quad(input, token, quad, values); };
        compute_low_rank<STEP_TOKENS>(args, max(group.tokens, 1), halves * 32, block == 0 && group.tokens > 0, put);
#elif COMPUTES_NORM
        static_assert(TOKENS == 1);
        auto put = [&](int quad, uint2 values) { put_quad(input, 0, quad, values); };
        compute_norm(args, blockIdx.x == 0 && group.tokens > 0, put);
#endif
        await_copies<0>();
        if constexpr (COMPUTES_INPUT || TABLES_BYTES<A, B> > 0) {
            __syncthreads();
        } else {
            __syncwarp();
        }

        // From an expert's weights on the host to the slot that this block helps to fill, or 0.
        const u64 to_slot = FILLS_CACHE && is_on_host ? (u64)group.location.slot - base : 0;
        const bool is_by_run = CAN_GO_BY_RUN && (TOKENS <= MAX_TOKENS_BY_RUN || group.tokens <= MAX_TOKENS_BY_RUN);
        Sums<1> sums = {};
        NO_UNROLL for (u32 done = 0; done < ROUNDS; done += DEPTH) {
            UNROLL for (int i = 0; i < DEPTH; i++) {
                const u32 round = done + i;
                if (round >= share.rounds) {
                    break;
                }
                const u8* activations = input_of(round);
                if (!is_by_run) {
                    accumulate<HALF_INPUT_BYTES>(sums, runs[i], tables, activations, TOKENS);
                } else if constexpr (CAN_GO_BY_RUN) {
                    accumulate_by_run<HALF_INPUT_BYTES>(sums, runs[i], tables, activations);
                }
                if (ROUTED && to_slot) {
                    auto in_slot = [&](const u8* tile) { return (u8*)((u64)tile + to_slot); };
                    runs[i].store(in_slot(tiles.first), in_slot(tiles.second), share.half(round));
                }
                if (DEPTH < ROUNDS && round + DEPTH < share.rounds) {
                    runs[i].load_global(tiles.first, tiles.second, share.half(round + DEPTH));
                }
            }
        }
        next_kernel.request();
        Prefetch::of_next_weights(args).request();
        if (is_by_run) {
            add_runs(sums);
        }
        add_across_warps(sums, warp);
        if (warp % K_WARPS == 0 && pair < pairs) {
#if SCALED
            apply_scales<1>(sums, scales_of(args, segment, group.expert));
#endif
            epilogue<1>(args, sums, segment, pair, output_rows, group.tokens);
        }
    }
};

KERNEL(matvec) {
    __shared__ u32 output_rows[TOKENS];
    run_segment<KINDS>(args, output_rows);
}
