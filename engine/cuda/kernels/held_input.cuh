// The inner loops of grouped_matmul.cu. A warp multiplies the same WARP_HALVES × 128 columns of one tile after another,
// so it holds its activations in registers.
#pragma once
#include "accumulate.cuh"
#include "expert_cache.cuh"
#include "grouped_jobs.cuh"

// A warp's 128 columns of a group's tokens, as `load_matrices` would give them from shared memory.
struct HeldInput {
    uint4 eighths[4];
    // By run: the sums of this lane's run, for each token.
    float of_ones[MAX_TOKENS_BY_RUN];

    // `row` is that of the token in this lane's column of the `mma`. If it is AWAITED, other blocks may be writing it.
    template <class F, bool AWAITED>
    DEVICE void load(const u16* row) {
        if constexpr (AWAITED) {
            await_hidden(row);
        } else {
            UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                const u32* at = (const u32*)row + 16 * eighth + threadIdx.x % 4;
                eighths[eighth] = {at[0], at[4], at[8], at[12]};
            }
        }
        if constexpr (PAIRS_APART<F>) {
            UNROLL for (uint4& x : eighths) {
                x = {pick_bytes(x.x, x.z, 0x5410), pick_bytes(x.x, x.z, 0x7632), pick_bytes(x.y, x.w, 0x5410),
                     pick_bytes(x.y, x.w, 0x7632)};
            }
        }
    }

    // Reads until none of the warp's pairs is UNWRITTEN. They lie as `awaited_pair` says.
    DEVICE void await_hidden(const u16* row) {
        NO_UNROLL while (true) {
            u32 largest = 0;
            UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                const uint4 x = load_awaited((const uint4*)row + 4 * eighth + threadIdx.x % 4);
                largest = max(max(largest, max(x.x, x.y)), max(x.z, x.w));
                eighths[eighth] = x;
            }
            if (__reduce_max_sync(WARP, largest) != UNWRITTEN) {
                return;
            }
            pause();
        }
    }

    // Makes the activations what accumulate.cuh describes for multiplying by run.
    template <class F>
    DEVICE void separate_runs() {
        float sums[4] = {};
        UNROLL for (uint4& x : eighths) {
            x = in_own_run<F>(x);
            add_ones<F>(sums, x);
        }
        of_ones[0] = sums[0];
        of_ones[1] = sums[1];
    }
};

template <class K>
constexpr bool CAN_GO_BY_RUN = K::ROUTED && HAS_CODES<typename K::A> && !IN_FIXED_ORDER;

// Chance decides which tokens are in an expert's later groups, so those must sum as its first does.
template <class K>
DEVICE bool is_by_run(const Group& group) {
    return CAN_GO_BY_RUN<K> && (TOKENS <= MAX_TOKENS_BY_RUN || group.tokens <= MAX_TOKENS_BY_RUN && group.is_first);
}

// Otherwise lane 4g + t has the sums of tokens 2t and 2t + 1.
template <class K>
DEVICE bool has_sums(const Group& group) {
    return is_by_run<K>(group) || threadIdx.x % 4 * 2 < group.tokens;
}

template <class K>
DEVICE Location location_of(const Args& args, const Group& group) {
    return K::ROUTED && CACHED ? ((const Location*)args.locations)[group.expert] : Location{};
}

// IN_FIXED_ORDER, a warp keeps the sums of its halves apart.
template <class K>
constexpr bool HAS_SECOND_SUMS = IN_FIXED_ORDER && K::WARP_HALVES == 2;
// Of one warp and tile.
constexpr int SUMS_BYTES = 32 * sizeof(float4);

// A warp's columns of a tile in shared memory. Its sums then take the place of their weights. In a narrow format, a
// half has no room for them, so any second sums go to `spare`.
template <class K, class F>
struct WarpTile {
    static constexpr int WARP_HALVES = K::WARP_HALVES;
    static constexpr int UNIT_HALVES = UNIT_COLUMNS<F> / 128;
    static constexpr int BYTES = K::K_WARPS * WARP_HALVES * HALF_BYTES<F>;
    static constexpr int SPARE_BYTES = HAS_SECOND_SUMS<K> && 64 * F::BODY < SUMS_BYTES ? K::K_WARPS * SUMS_BYTES : 0;
    static_assert(WARP_HALVES * 64 * F::BODY >= SUMS_BYTES && WARP_HALVES <= 2);
    using HeldInputs = HeldInput[WARP_HALVES];

    u8* tile;
    u8* spare;
    u32 k_warp;

    static DEVICE const u8* table() {
        return dynamic_shared() + K::TABLE_AT;
    }

    DEVICE u32 unit_at(int half) const {
        return (k_warp * WARP_HALVES + half) / UNIT_HALVES * TILE_BYTES<F>;
    }

    DEVICE u32 within_unit(int half) const {
        return (k_warp * WARP_HALVES + half) % UNIT_HALVES;
    }

    DEVICE u32 bodies_at(int half) const {
        return unit_at(half) + 16 * F::HEAD + within_unit(half) * 64 * F::BODY;
    }

    DEVICE float4& sums(int half) const {
        u8* start = half > 0 && SPARE_BYTES > 0 ? spare + k_warp * SUMS_BYTES : tile + bodies_at(half);
        return ((float4*)start)[threadIdx.x % 32];
    }

    DEVICE void load(Run<F> (&rows)[2], int half) const {
        const u32 lane = threadIdx.x % 32;
        UNROLL for (int r = 0; r < 2; r++) {
            rows[r].load_parts(tile + unit_at(half), tile + bodies_at(half), lane / 4 * 2 + r,
                               4 * within_unit(half) + lane % 4);
        }
    }

    // To the same place in the tile at `to`.
    DEVICE void copy_to(u8* to) const {
        if (within_unit(0) == 0) {
            store_tile<16 * F::HEAD>(to + unit_at(0), tile + unit_at(0));
        }
        store_tile<WARP_HALVES * 64 * F::BODY>(to + bodies_at(0), tile + bodies_at(0));
    }

    // Multiplies COUNT halves from `first` on. Returns the sums as `mma` has them.
    template <int COUNT>
    DEVICE float4 times(const HeldInputs& inputs, int first) const {
        float sums[4] = {};
        Run<F> rows[2];
        UNROLL for (int half = first; half < first + COUNT; half++) {
            load(rows, half);
            UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                u32 w[2][4];
                UNROLL for (int r = 0; r < 2; r++) {
                    rows[r].template decode<true>(eighth, table(), w[r]);
                }
                const uint4 x = inputs[half].eighths[eighth];
                mma(sums, w[0][0], w[1][0], w[0][1], w[1][1], x.x, x.y);
                mma(sums, w[0][2], w[1][2], w[0][3], w[1][3], x.z, x.w);
            }
        }
        apply_unit_factors(sums, rows);
        return {sums[0], sums[1], sums[2], sums[3]};
    }

    // Returns the sums of this lane's runs, for `add_runs`.
    DEVICE float4 times_by_run(const HeldInputs& inputs) const {
        float sums[4] = {};
        UNROLL for (int half = 0; half < WARP_HALVES; half++) {
            Run<F> rows[2];
            load(rows, half);
            RunSums<F> of_runs;
            UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                of_runs.add(rows, eighth, table(), inputs[half].eighths[eighth]);
            }
            of_runs.scale_into(sums, rows, inputs[half].of_ones);
        }
        return {sums[0], sums[1], sums[2], sums[3]};
    }
};

// A job in shared memory: its pairs of tiles, and then their spare room.
template <class K>
struct JobTiles {
    using First = WarpTile<K, typename K::A>;
    using Second = WarpTile<K, typename K::B>;
    static constexpr u32 FIRST_BYTES = First::BYTES;
    static constexpr u32 SECOND_BYTES = Second::BYTES;
    static constexpr u32 PAIR_BYTES = FIRST_BYTES + SECOND_BYTES;
    static constexpr u32 SPARE_BYTES = First::SPARE_BYTES + Second::SPARE_BYTES;
    static constexpr u32 BYTES = K::JOB_PAIRS * (PAIR_BYTES + SPARE_BYTES);
    // A job that is too wide for a stage takes the whole ring.
    static constexpr bool IS_WIDE = BYTES > STAGE_BYTES;
    static_assert(BYTES <= RING_BYTES);

    u8* start;

    DEVICE JobTiles(Team team, u32 turn) : start(team.ring + (IS_WIDE ? 0 : turn % STAGES * STAGE_BYTES)) {}

    struct Sources {
        const u8* first;
        const u8* second;
    };

    // Where a pair lies in global memory. For cached experts, `args.first` and `args.second` are offsets from `base`.
    static DEVICE Sources in_matrix(const Args& args, const u8* base, u32 expert, u32 pair) {
        const u64 index = expert * K::PAIRS + pair;
        const u64 first = (u64)base + args.first[K::SEGMENT].bits + index * (K::IS_DOWN ? PAIR_BYTES : FIRST_BYTES);
        const u64 up = (u64)base + args.second[K::SEGMENT].bits + index * SECOND_BYTES;
        return {(const u8*)first, (const u8*)(K::IS_DOWN ? first + FIRST_BYTES : up)};
    }

    DEVICE u8* spare(u32 pair) const {
        return start + K::JOB_PAIRS * PAIR_BYTES + pair * SPARE_BYTES;
    }

    DEVICE First first(u32 pair, u32 k_warp) const {
        return {start + pair * PAIR_BYTES, spare(pair), k_warp};
    }

    DEVICE Second second(u32 pair, u32 k_warp) const {
        return {start + pair * PAIR_BYTES + FIRST_BYTES, spare(pair) + First::SPARE_BYTES, k_warp};
    }
};

// Adds up the sums that all the warps have left in a tile, in the order of their columns. They are zero unless
// `wanted`.
template <class K, class F>
DEVICE void add_up_warps(float (&sums)[4], WarpTile<K, F> tile, bool wanted) {
    float4 total = {};
    if (wanted) {
        UNROLL for (u32 k_warp = 0; k_warp < K::K_WARPS; k_warp++) {
            tile.k_warp = k_warp;
            total = total + tile.sums(0);
            if constexpr (HAS_SECOND_SUMS<K>) {
                total = total + tile.sums(1);
            }
        }
    }
    sums[0] = total.x;
    sums[1] = total.y;
    sums[2] = total.z;
    sums[3] = total.w;
}
