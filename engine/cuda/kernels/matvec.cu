// Weights times the activations of up to eight TOKENS. It is matmul.cu with less between a weight's arrival and its
// use: weights go straight to registers, and no warp waits for another until the end.
//
// In a block, K_WARPS share out the columns of each pair of tiles. A warp takes 128 columns a round, and has the loads
// of DEPTH rounds in flight. If FILLS_CACHE, it first copies its tiles of a missed expert from the host to the card.
//
// Weights are read once, so they are the first lines that the caches evict.
#define READ_WEIGHTS __ldcs
#include "prefetch.cuh"
#include "accumulate.cuh"
#include "expert_group.cuh"
#include "segments.cuh"
#include "stored_sums.cuh"
#include "tile_pair.cuh"
#if COMPUTES_LOW_RANK
#include "low_rank.cuh"
#elif COMPUTES_NORM
#include "add_norm.cuh"
#endif

// Whether each token has blocks of its own, along y.
#if COMPUTES_NORM
constexpr bool TOKEN_BLOCKS = true;
#else
constexpr bool TOKEN_BLOCKS = false;
#endif

constexpr int WARPS = THREADS / 32;
constexpr int ROW_WARPS = WARPS / K_WARPS;
// In shared memory an input is [round][token][128 columns].
constexpr int ROUND_BYTES = TOKENS * HALF_INPUT_BYTES;
constexpr int HALF_VECTORS = HALF_INPUT_BYTES / 16;
static_assert(OCTETS == 1);

// The range of a row's `halves` of 128 columns that a warp takes. IN_FIXED_ORDER, the parts end between units of UNIT
// halves, as in matmul.cu.
struct Share {
    u32 part_start;
    u32 part_halves;
    u32 first;
    u32 rounds;

    DEVICE Share(u32 halves, u32 unit, u32 part, u32 k_warp) {
        part_start = halves / unit * part / PARTS * unit;
        part_halves = halves / unit * (part + 1) / PARTS * unit - part_start;
        first = part_start + part_halves * k_warp / K_WARPS;
        rounds = part_start + part_halves * (k_warp + 1) / K_WARPS - first;
    }

    DEVICE u32 half(u32 round) const {
        return first + round;
    }
};

// A pair's warps copy one of its tiles from the host. The link carries whole lines far better than the pieces in which
// a warp loads its weights.
DEVICE void fetch_tile(u8* to, const u8* from, u32 bytes) {
    constexpr u32 PAIR_THREADS = 32 * K_WARPS;
    constexpr int AT_ONCE = 4;
    const u32 vectors = bytes / 16;
    NO_UNROLL for (u32 first = threadIdx.x % PAIR_THREADS; first < vectors; first += AT_ONCE * PAIR_THREADS) {
        uint4 loaded[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (const u32 vector = first + i * PAIR_THREADS; vector < vectors) {
                loaded[i] = __ldcg((const uint4*)from + vector);
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (const u32 vector = first + i * PAIR_THREADS; vector < vectors) {
                ((uint4*)to)[vector] = loaded[i];
            }
        }
    }
}

// A warp starts copying its share of its tokens' activations. Lane i has the `row` of token i.
template <int ROUNDS>
DEVICE void load_input(const Args& args, u8* to, u32 row, int tokens, const Share& share) {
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
    static constexpr int UNIT = A::HEAD || B::HEAD ? 2 : 1;
    // For more tokens the kernel needs both ways of multiplying, which is worth the registers only for a codebook.
    static constexpr bool CAN_GO_BY_RUN =
        !IN_FIXED_ORDER && SAME<A, B> && HAS_CODES<A> && (TOKENS <= MAX_TOKENS_BY_RUN || A::TABLE > 0);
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
        const Share share(pair < pairs ? halves : 0, IN_FIXED_ORDER ? UNIT : 1, part, warp % K_WARPS);
        const u8* tables = dynamic_shared();
        u8* input = dynamic_shared() + TABLES_BYTES<A, B>;

#if RELEASES_AT_ONCE
        // Attention can then start on the old keys while the kernels before this one still run.
        release_next_kernel();
#endif
        load_tables<A, B>(args, segment);
        // On Hopper only the experts' gate and up matmul prefetches, since the memory is idle while it awaits the
        // router.
        if constexpr (HOPPER) {
            Prefetch::of_step(args).request();
        }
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
            const int first_token = TOKEN_BLOCKS ? blockIdx.y : 0;
            group.tokens = max(0, min(TOKENS, *(const int*)args.tokens - first_token));
            group.output_row = unrouted_output_row(first_token + threadIdx.x % TOKENS, part);
            copied_tokens = args.rows.number();
        }
        auto tiles_from = [&](const u8* base) {
            return TilePair(args, segment, (u64)base, group.expert, pair, halves * HALF_BYTES<A>,
                            halves * HALF_BYTES<B>);
        };
        const bool is_missed = ROUTED && FILLS_CACHE && group.location.slot;
        const u8* base = is_missed ? group.location.slot : group.location.weights;
        const TilePair tiles = tiles_from(base);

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
        if (is_missed) {
            Prefetch::during_miss(args, row_block, row_blocks).request();
            const TilePair on_host = tiles_from(group.location.weights);
            fetch_tile((u8*)tiles.first, on_host.first, pair < pairs ? halves * HALF_BYTES<A> : 0);
            fetch_tile((u8*)tiles.second, on_host.second, pair < pairs ? halves * HALF_BYTES<B> : 0);
            __syncthreads();
        }
        Runs<A, B> runs[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (i < share.rounds) {
                runs[i].load_global(tiles.first, tiles.second, share.half(i));
            }
        }
        Prefetch next_kernel = HOPPER ? Prefetch() : Prefetch::of_step(args);
        if (ROUTED && !is_missed) {
            next_kernel =
                Prefetch::of_expert(args, (u64)base, CACHED ? 0 : group.expert, group.count, row_block, row_blocks);
        }
        if constexpr (!WAITS_FIRST) {
#if COMPUTES_NORM
            prefetch_norm(args);
#endif
            begin(args.stamp);
            copy_input();
        }
        if (threadIdx.x < TOKENS) {
            output_rows[threadIdx.x] = group.output_row;
        }
        const EarlyStreams<1> streams(args, min(pair, pairs - 1), 0, group.tokens);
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

        const bool is_by_run = CAN_GO_BY_RUN && (TOKENS <= MAX_TOKENS_BY_RUN || group.tokens <= MAX_TOKENS_BY_RUN);
        // IN_FIXED_ORDER, the sums of each pair's halves follow the input.
        u8* after_input = input + (COMPUTES_INPUT ? halves : WARPS * ROUNDS) * ROUND_BYTES;
        StoredSums* of_halves = (StoredSums*)after_input + warp / K_WARPS * K_WARPS * ROUNDS;
        Sums<1> sums = {};
        NO_UNROLL for (u32 done = 0; done < ROUNDS; done += DEPTH) {
            UNROLL for (int i = 0; i < DEPTH; i++) {
                const u32 round = done + i;
                if (round >= share.rounds) {
                    break;
                }
                const u8* activations = input_of(round);
                if constexpr (IN_FIXED_ORDER) {
                    Sums<1> of_half = {};
                    sum_half<HALF_INPUT_BYTES>(of_half, runs[i], tables, activations, TOKENS);
                    of_halves[share.half(round) - share.part_start].store(of_half);
                } else if (!is_by_run) {
                    accumulate<HALF_INPUT_BYTES>(sums, runs[i], tables, activations, TOKENS);
                } else if constexpr (CAN_GO_BY_RUN) {
                    accumulate_by_run<HALF_INPUT_BYTES>(sums, runs[i], tables, activations);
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
        if constexpr (IN_FIXED_ORDER) {
            __syncthreads();
            if (warp % K_WARPS == 0) {
                add_in_fixed_order<ORDER_K_WARPS, UNIT, K_WARPS * ROUNDS>(sums, of_halves, share.part_halves);
            }
        } else {
            add_across_warps(sums, warp);
        }
        if (warp % K_WARPS == 0 && pair < pairs) {
#if SCALED
            apply_scales<1>(sums, scales_of(args, segment, group.expert));
#endif
            epilogue<1>(args, sums, segment, pair, output_rows, group.tokens, streams.or_null());
        }
    }
};

KERNEL(matvec) {
    __shared__ u32 output_rows[TOKENS];
    run_segment<KINDS>(args, output_rows);
}
