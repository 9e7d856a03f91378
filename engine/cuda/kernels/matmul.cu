// Weights times activations on the tensor cores, with the weights as the 16-row operand, decoded in registers.
//
// In a block, K_WARPS share out the columns of each pair of tiles, for up to TOKENS rows of activations. K_WARPS is
// MAIN_K_WARPS times the segment's SPREAD. Weights and activations both pass through stages in shared memory.
//
// If the experts are CACHED, a missed one may be read straight from the host's memory while other blocks multiply the
// hits. If FILLS_CACHE, each warp then stores what it has read in the expert's new slot.
#include "prefetch.cuh"
#include "accumulate.cuh"
#include "expert_group.cuh"
#include "segments.cuh"
#include "tile_pair.cuh"

// With few tokens, one copy of the inner loop's body measures faster than two.
constexpr int LOOP_COPIES = TOKENS <= 16 ? 1 : 2;

// Leaves the totals in the warps with `k_warp` 0.
template <int K_WARPS>
DEVICE void add_across_warps(Sums<OCTETS>& sums, int k_warp) {
    if constexpr (K_WARPS > 1) {
        float4* shared = (float4*)dynamic_shared() + threadIdx.x;
        __syncthreads();
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            const float* s = sums[i % 2][i / 2];
            if (k_warp > 0) {
                shared[i * THREADS] = {s[0], s[1], s[2], s[3]};
            }
        }
        __syncthreads();
        if (k_warp > 0) {
            return;
        }
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            UNROLL for (int other = 1; other < K_WARPS; other++) {
                const float4 more = shared[i * THREADS + other * 32];
                float* s = sums[i % 2][i / 2];
                s[0] += more.x;
                s[1] += more.y;
                s[2] += more.z;
                s[3] += more.w;
            }
        }
    }
}

// What a block keeps beside its stages.
struct Common {
    u64 barriers[THREADS / 32][MAX_STAGES];
    u32 output_rows[TOKENS];
    u32 input_rows[TOKENS];  // In elements from the start of the input.
#if SCALED
    float2 scales;
#endif
};

// STAGES - 1 rounds of loads are in flight while one is multiplied; with one stage they take turns.
// If PREFETCH, the rounds after those are asked into the L2 cache at the start.
template <class A, class B, bool ROUTED, int SPREAD, int STAGES, bool PREFETCH>
DEVICE void multiply(const Args& args, int segment, u32 block, Common& common) {
    constexpr int K_WARPS = MAIN_K_WARPS * SPREAD;
    constexpr int ROW_WARPS = THREADS / 32 / K_WARPS;
    constexpr int COLUMNS = A::HEAD || B::HEAD ? 256 : 128;
    constexpr int A_BYTES = TILE_BYTES<A, COLUMNS>;
    constexpr int B_BYTES = TILE_BYTES<B, COLUMNS>;
    constexpr int WEIGHT_BYTES = THREADS / 32 * (A_BYTES + B_BYTES);
    // A stage is the activations, and then each warp's weights.
    constexpr int ROW_VECTORS = K_WARPS * COLUMNS / 8;
    constexpr int ROW_BYTES = 16 * ROW_VECTORS;
    constexpr int WEIGHTS_AT = TOKENS * ROW_BYTES;
    constexpr int STAGE_BYTES = divide_up(WEIGHTS_AT + WEIGHT_BYTES, 128) * 128;
    constexpr int IN_FLIGHT = STAGES > 1 ? STAGES - 1 : 1;
    // In this kernel, `accumulate_by_run` is worth its registers only for a codebook.
    constexpr bool CAN_GO_BY_RUN = MAY_GO_BY_RUN && SAME<A, B> && HAS_CODES<A> && A::TABLE > 0;
    // The router has just run, so even the weights' addresses must wait for it.
    constexpr bool WAITS_FIRST = ROUTED && EPILOGUE == SWIGLU;

    const u32 lane = threadIdx.x % 32;
    // The shuffle tells the compiler that it is the same for the whole warp, which frees registers.
    const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    const u32 k_warp = warp % K_WARPS;
    const u32 pairs = args.pairs[segment].number();
    const u32 row_blocks = (pairs + ROW_WARPS - 1) / ROW_WARPS;
    const u32 columns = args.columns[segment].number();
    const u32 units = (columns + COLUMNS - 1) / COLUMNS;
    u8* tables = dynamic_shared();
    u8* stages = tables + TABLES_BYTES<A, B>;
#if HOPPER
    if (lane < STAGES) {
        prepare_barrier(&common.barriers[warp][lane], 1);
        publish_to_async();
    }
    __syncwarp();
#endif

    const u32 row_block = ROUTED ? block % row_blocks : block / args.token_groups.number() / PARTS;
    const u32 part = ROUTED ? 0 : block / args.token_groups.number() % PARTS;
    const u32 pair = row_block * ROW_WARPS + warp / K_WARPS;
    const u32 first_unit = units * part / PARTS;
    const u32 end_unit = units * (part + 1) / PARTS;
    const u32 rounds = (end_unit - first_unit + K_WARPS - 1) / K_WARPS;
    const u32 own_rounds = pair < pairs ? (end_unit - first_unit + K_WARPS - 1 - k_warp) / K_WARPS : 0;
    auto stage_of = [&](u32 round) { return stages + round % STAGES * STAGE_BYTES; };

#if RELEASES_AT_ONCE
    // Attention can then start on the old keys while the kernels before this one still run.
    release_next_kernel();
#endif
    // Without an early start, this lookup would keep the first weights waiting, so it comes after they are asked for.
    Prefetch next_kernel = HOPPER ? Prefetch::of_step(args) : Prefetch();
    bool is_on_host = false;
    u32 first = 0;
    int tokens = 0;
    const u8* first_tile = nullptr;
    const u8* second_tile = nullptr;
    // From an expert's weights on the host to the cache slot that this block helps to fill, or 0.
    u64 to_slot = 0;
    auto load_weights = [&](u32 round) {
        if (round >= own_rounds) {
            return;
        }
        u8* to = stage_of(round) + WEIGHTS_AT + warp * (A_BYTES + B_BYTES);
        const u8* a = first_tile + round * (K_WARPS * A_BYTES);
        const u8* b = second_tile + round * (K_WARPS * B_BYTES);
#if HOPPER
        if (u64* barrier = &common.barriers[warp][round % STAGES]; lane == 0) {
            expect_bytes(barrier, A_BYTES + B_BYTES);
            copy_bulk<ONCE>(to, a, A_BYTES, barrier);
            copy_bulk<ONCE>(to + A_BYTES, b, B_BYTES, barrier);
        }
#else
        copy_together<A_BYTES, 32>(to, a, lane);
        copy_together<B_BYTES, 32>(to + A_BYTES, b, lane);
#endif
    };
    // Small loads queue behind a thread's own large ones, unless those are bulk copies.
    constexpr int EARLY = HOPPER ? IN_FLIGHT : 1;
    // With many tokens some blocks have no group, and most start long after the router has ended.
    constexpr bool TABLES_FIRST = !ROUTED || TOKENS <= 8;
    // Finds the block's tokens, if it has any, and starts loading its weights.
    auto start = [&] {
        u32 expert = 0;
        u32 output_row;
        u64 base = 0;  // As `TilePair` takes it.
        if constexpr (ROUTED) {
            const int index = block / row_blocks;
            const Group group = find_group(args, index, EPILOGUE == SWIGLU && block == 0);
            if (index >= group.count) {
                return;
            }
            expert = group.expert;
            first = group.first;
            tokens = group.tokens;
            output_row = group.output_row;
            base = (u64)group.location.weights;
            is_on_host = group.location.slot;
            to_slot = FILLS_CACHE && is_on_host && first == 0 ? (u64)group.location.slot - base : 0;
            if (!is_on_host) {
                next_kernel = Prefetch::of_expert(args, base, CACHED ? 0 : expert, group.count, row_block, row_blocks);
            }
        } else {
            first = block % args.token_groups.number() * TOKENS;
            output_row = unrouted_output_row(first + threadIdx.x, part);
            tokens = min(TOKENS, *(const int*)args.tokens - (int)first);
            // Few blocks of a small step lack tokens, so without an early start it pays not to wait for the count.
            if ((HOPPER || !ONCE) && tokens <= 0) {
                return;
            }
        }
        const TilePair tiles(args, segment, base, expert, pair, units * A_BYTES, units * B_BYTES);
        first_tile = tiles.first + (first_unit + k_warp) * A_BYTES;
        second_tile = tiles.second + (first_unit + k_warp) * B_BYTES;
        if constexpr (!TABLES_FIRST) {
            load_tables<A, B>(args, segment);
        }
        NO_UNROLL for (int round = 0; round < EARLY; round++) {
            load_weights(round);
        }
#if HOPPER
        for (u32 round = IN_FLIGHT + lane; PREFETCH && round < own_rounds; round += 32) {
            prefetch_bulk(first_tile + round * (K_WARPS * A_BYTES), A_BYTES);
            prefetch_bulk(second_tile + round * (K_WARPS * B_BYTES), B_BYTES);
        }
#endif
        static_assert(TOKENS <= THREADS);
        if (threadIdx.x < TOKENS) {
            common.output_rows[threadIdx.x] = output_row;
            common.input_rows[threadIdx.x] = input_row(args, output_row);
        }
#if SCALED
        if (threadIdx.x == 0) {
            common.scales = scales_of(args, segment, expert);
        }
#endif
        __syncthreads();
    };
    if constexpr (TABLES_FIRST) {
        load_tables<A, B>(args, segment);
    }
    if constexpr (!WAITS_FIRST) {
        start();
    }

    // Every thread copies the same 16 bytes of each TOKEN_STEP-th token.
    constexpr int TOKEN_STEP = THREADS / ROW_VECTORS;
    constexpr int EACH = divide_up(TOKENS, TOKEN_STEP);
    const u32 vector = threadIdx.x % ROW_VECTORS;
    const u32 first_token = threadIdx.x / ROW_VECTORS;
    auto load_activations = [&](u32 round) {
        const u32 column = (first_unit + round * K_WARPS) * COLUMNS + 8 * vector;
        const u16* from = (const u16*)args.input + (column < columns ? column : 0);
        u32 rows[EACH];
        UNROLL for (int i = 0; i < EACH; i++) {
            const u32 token = first_token + i * TOKEN_STEP;
            rows[i] =
                ROUTED ? common.input_rows[token % TOKENS] : input_row(args, unrouted_output_row(first + token, 0));
        }
        UNROLL for (int i = 0; i < EACH; i++) {
            const int token = first_token + i * TOKEN_STEP;
            u8* to = stage_of(round) + token * ROW_BYTES + vector_offset(vector, token);
            copy_async_if(round < rounds && token < tokens, to, from + rows[i], column < columns);
        }
        commit_copies();
    };

    begin(args.stamp);
    if constexpr (WAITS_FIRST) {
        start();
    }
    if (tokens <= 0) {
        commit_copies();
        await_copies<0>();
        return;
    }
    NO_UNROLL for (int round = 0; round < IN_FLIGHT; round++) {
        if (EARLY < IN_FLIGHT && round >= EARLY) {
            load_weights(round);
        }
        load_activations(round);
    }
    const EarlyStreams<OCTETS> streams(args, min(pair, pairs - 1), first, tokens);
    if constexpr (!HOPPER && !ROUTED) {
        next_kernel = Prefetch::of_step(args);
    }
    if (is_on_host) {
        Prefetch::during_miss(args, row_block, row_blocks).request();
    }
    // Chance decides which tokens are in an expert's later groups, so those must sum as its first does.
    const bool is_by_run = CAN_GO_BY_RUN && (TOKENS <= MAX_TOKENS_BY_RUN || tokens <= MAX_TOKENS_BY_RUN && first == 0);
    Sums<OCTETS> sums = {};
    NO_UNROLL for (u32 round = 0; round < rounds; round++) {
        await_copies<IN_FLIGHT - 1>();
        __syncthreads();
        if (round + 1 == rounds) {
            next_kernel.request();
            Prefetch::of_next_weights(args).request();
        } else if (STAGES > 1) {
            load_weights(round + IN_FLIGHT);
            load_activations(round + IN_FLIGHT);
        }
        if (round < own_rounds) {
#if HOPPER
            await_barrier(&common.barriers[warp][round % STAGES], round / STAGES % 2);
#endif
            const u8* stage = stage_of(round);
            const u8* activations = stage + k_warp * COLUMNS * 2;
            const u8* tiles = stage + WEIGHTS_AT + warp * (A_BYTES + B_BYTES);
            if (ROUTED && FILLS_CACHE && to_slot) {
                store_tile<A_BYTES>((u8*)((u64)first_tile + to_slot) + round * (K_WARPS * A_BYTES), tiles);
                store_tile<B_BYTES>((u8*)((u64)second_tile + to_slot) + round * (K_WARPS * B_BYTES), tiles + A_BYTES);
            }
            Runs<A, B> runs;
            if (!is_by_run) {
#pragma unroll LOOP_COPIES
                for (int half = 0; half < COLUMNS / 128; half++) {
                    runs.load(tiles, tiles + A_BYTES, half);
                    const u8* input = activations + half * HALF_INPUT_BYTES;
                    if constexpr (IN_FIXED_ORDER) {
                        Sums<OCTETS> of_half = {};
                        sum_half<ROW_BYTES>(of_half, runs, tables, input, tokens);
                        add_sums(sums, of_half);
                    } else {
                        accumulate<ROW_BYTES>(sums, runs, tables, input, tokens);
                    }
                }
            } else if constexpr (CAN_GO_BY_RUN) {
                UNROLL for (int half = 0; half < COLUMNS / 128; half++) {
                    runs.load(tiles, tiles + A_BYTES, half);
                    accumulate_by_run<ROW_BYTES>(sums, runs, tables, activations + half * HALF_INPUT_BYTES);
                }
            }
        }
        if constexpr (STAGES == 1) {
            __syncthreads();
            load_weights(round + 1);
            load_activations(round + 1);
        }
    }
    if (is_by_run) {
        add_runs(sums);
    }
    add_across_warps<K_WARPS>(sums, k_warp);
    if (k_warp == 0 && pair < pairs) {
#if SCALED
        apply_scales<OCTETS>(sums, common.scales);
#endif
        epilogue<OCTETS>(args, sums, segment, pair, common.output_rows, tokens, streams.or_null());
    }
}

template <class A, class B, bool ROUTED, int SPREAD, int STAGES, bool PREFETCH>
struct Kind {
    static DEVICE void run(const Args& args, int segment, int block, Common& common) {
        multiply<A, B, ROUTED, SPREAD, STAGES, PREFETCH>(args, segment, block, common);
    }
};

KERNEL(matmul) {
    __shared__ Common common;
    run_segment<KINDS>(args, common);
}
