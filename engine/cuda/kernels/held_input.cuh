// The inner loops of grouped_matmul.cu. A warp multiplies the same WARP_HALVES × 128 columns of one tile after another,
// so it holds its activations in registers.
#pragma once
#include "accumulate.cuh"
#include "expert_cache.cuh"
#include "formats/wide_tables.cuh"

// A warp's 128 columns of a group's tokens, as `load_matrices` would give them from shared memory.
struct HeldInput {
    uint4 eighths[4];
    // By run: the sums of this lane's run, for each token.
    float of_ones[MAX_TOKENS_BY_RUN];

    // `row` is that of the token in this lane's column of the `mma`.
    template <class F>
    DEVICE void load(const u16* row) {
        const u32* pairs = (const u32*)row + threadIdx.x % 4;
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            const u32* at = pairs + 16 * eighth;
            const uint4 x = {at[0], at[4], at[8], at[12]};
            const uint4 apart = {pick_bytes(x.x, x.z, 0x5410), pick_bytes(x.x, x.z, 0x7632),
                                 pick_bytes(x.y, x.w, 0x5410), pick_bytes(x.y, x.w, 0x7632)};
            eighths[eighth] = PAIRS_APART<F> ? apart : x;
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

using HeldInputs = HeldInput[WARP_HALVES];

// IN_FIXED_ORDER, a warp keeps the sums of its halves apart, and those of its second half follow the tile.
constexpr bool HAS_SECOND_SUMS = IN_FIXED_ORDER && WARP_HALVES == 2;
template <class F>
constexpr int WEIGHT_BYTES = K_WARPS * WARP_HALVES * HALF_BYTES<F>;
template <class F>
constexpr int STAGED_BYTES = WEIGHT_BYTES<F> + (HAS_SECOND_SUMS ? K_WARPS * 32 * sizeof(float4) : 0);

// A warp's columns of a tile in shared memory. Its sums then take the place of their first weights.
template <class F>
struct WarpTile {
    static_assert(WARP_HALVES * 64 * F::BODY >= 32 * sizeof(float4) && WARP_HALVES <= 2);
    static constexpr int UNIT_HALVES = UNIT_COLUMNS<F> / 128;

    u8* tile;
    u32 k_warp;

    DEVICE u32 unit_at(int half) const {
        return (k_warp * WARP_HALVES + half) / UNIT_HALVES * TILE_BYTES<F>;
    }

    DEVICE u32 within_unit(int half) const {
        return (k_warp * WARP_HALVES + half) % UNIT_HALVES;
    }

    DEVICE u32 bodies_at(int half) const {
        return unit_at(half) + 16 * F::HEAD + within_unit(half) * 64 * F::BODY;
    }

    DEVICE float4& sums() const {
        return ((float4*)(tile + bodies_at(0)))[threadIdx.x % 32];
    }

    DEVICE float4& second_sums() const {
        return ((float4*)(tile + WEIGHT_BYTES<F>))[k_warp * 32 + threadIdx.x % 32];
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
                    rows[r].template decode<true>(eighth, dynamic_shared(), w[r]);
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
                of_runs.add(rows, eighth, dynamic_shared(), inputs[half].eighths[eighth]);
            }
            of_runs.scale_into(sums, rows, inputs[half].of_ones);
        }
        return {sums[0], sums[1], sums[2], sums[3]};
    }
};

// Adds up the sums that all the warps have left in a tile, in the order of their columns.
template <class F>
DEVICE void add_up_warps(float (&sums)[4], u8* tile) {
    float4 total = {};
    UNROLL for (u32 k_warp = 0; k_warp < K_WARPS; k_warp++) {
        const WarpTile<F> of_warp = {tile, k_warp};
        total = total + of_warp.sums();
        if constexpr (HAS_SECOND_SUMS) {
            total = total + of_warp.second_sums();
        }
    }
    sums[0] = total.x;
    sums[1] = total.y;
    sums[2] = total.z;
    sums[3] = total.w;
}
