// The inner loops of the matmuls that use `mma`: one warp multiplies 128 columns of two tiles by activations that are
// in shared memory.
#pragma once
#include "epilogue.cuh"
#include "tile.cuh"

constexpr int OCTETS = divide_up(TOKENS, 8);
// Of 128 columns of one token.
constexpr int HALF_INPUT_BYTES = 128 * sizeof(u16);

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// A block's dynamic shared memory starts with its formats' tables.
template <class A, class B>
constexpr int SECOND_TABLE_AT = SAME<A, B> ? 0 : A::TABLE;
template <class A, class B>
constexpr int TABLES_BYTES = SECOND_TABLE_AT<A, B> + B::TABLE;

// Starts copying them.
template <class A, class B>
DEVICE void load_tables(const Args& args, int segment) {
    constexpr int SECOND_AT = SECOND_TABLE_AT<A, B>;
    copy_together<SECOND_AT, THREADS>(dynamic_shared(), args.tables[2 * segment], threadIdx.x);
    copy_together<B::TABLE, THREADS>(dynamic_shared() + SECOND_AT, args.tables[2 * segment + 1], threadIdx.x);
}

// Where the 16-byte `vector` of a token's activations lies in its row of a stage. Vectors move only within their 128
// bytes, which keeps the copies whole, and so that the same vector of eight tokens is in different banks.
DEVICE u32 vector_offset(u32 vector, u32 token) {
    return 16 * (vector ^ token % 8);
}

// Where this lane points `load_matrices`, to get eight columns of each of four runs.
DEVICE u32 eighth_offset(int eighth, u32 token) {
    return eighth / 2 * 128 + vector_offset(eighth % 2 * 4 + threadIdx.x % 32 / 8, token);
}

// Multiplies eight decoded weights of each run by eight tokens. `x` is what `load_matrices` gave for them.
template <int OCTETS>
DEVICE void multiply_octet(Sums<OCTETS>& sums, int octet, const u32 (&w)[2][2][4], uint4 x) {
    UNROLL for (int t = 0; t < 2; t++) {
        mma(sums[t][octet], w[t][0][0], w[t][1][0], w[t][0][1], w[t][1][1], x.x, x.y);
    }
    UNROLL for (int t = 0; t < 2; t++) {
        mma(sums[t][octet], w[t][0][2], w[t][1][2], w[t][0][3], w[t][1][3], x.z, x.w);
    }
}

// Completes the sums of a tile that was decoded WITHIN_UNIT. The compiler may not fuse these products with what
// follows, which differs from kernel to kernel.
template <class F>
DEVICE void apply_unit_factors(float (&sums)[4], const Run<F> (&rows)[2]) {
    if constexpr (HAS_UNIT_FACTOR<F>) {
        UNROLL for (int i = 0; i < 4; i++) {
            sums[i] = __fmul_rn(sums[i], F::unit_factor(rows[i / 2].head));
        }
    }
}

// `activations` points at the same 128 columns in the block's first token.
template <int ROW_BYTES, bool WITHIN_UNIT = false, class A, class B>
DEVICE void accumulate(Sums<OCTETS>& sums, const Runs<A, B>& runs, const u8* tables, const u8* activations,
                       int tokens) {
    const u32 token = threadIdx.x % 8 % TOKENS;
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
        const u8* row = activations + token * ROW_BYTES + eighth_offset(eighth, token);
        u32 w[2][2][4];
        runs.template decode<WITHIN_UNIT>(eighth, tables, tables + SECOND_TABLE_AT<A, B>, w);
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            // Checked seldom, since every branch keeps the compiler from overlapping loads and `mma`s.
            if (octet > 0 && octet % 4 == 0 && 8 * octet >= tokens) {
                break;
            }
            multiply_octet<OCTETS>(sums, octet, w, load_matrices<false>(row + octet * 8 * ROW_BYTES));
        }
    }
}

// Under IN_FIXED_ORDER every 128 columns are summed from zero, and only then added to the rest. Any warp can then
// multiply them, so long as the additions keep their order.
template <int ROW_BYTES, class A, class B>
DEVICE void sum_half(Sums<OCTETS>& sums, const Runs<A, B>& runs, const u8* tables, const u8* activations, int tokens) {
    accumulate<ROW_BYTES, true>(sums, runs, tables, activations, tokens);
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        apply_unit_factors(sums[0][octet], runs.first);
        apply_unit_factors(sums[1][octet], runs.second);
    }
}

DEVICE void add_sums(Sums<OCTETS>& sums, const Sums<OCTETS>& more) {
    UNROLL for (int i = 0; i < 8 * OCTETS; i++) {
        sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] += more[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
    }
}

// With one or two tokens, most of the tensor cores' eight columns are idle, and decoding is what takes the time. So
// here each token takes four columns, one for each run, and is zero in the other runs. Every run's sum then comes out
// apart, in the lane that has the run's scale. The weights can go in as bare codes, and are scaled as sums.
constexpr int MAX_TOKENS_BY_RUN = 2;

// Column 2t + j of the result is run t of token j. `x` is that token's, as `load_matrices` gives it. The activations
// also make up for how much too large the codes of each pair are.
template <class F>
DEVICE uint4 in_own_run(uint4 x) {
    const u32 lane = threadIdx.x % 32;
    const bool is_own_run = lane % 4 == lane / 4 / MAX_TOKENS_BY_RUN;
    auto factor = [&](int pair) { return is_own_run ? F16_ONES - F::CODE_SHIFT * pair * F16_OCTAVES : 0; };
    return {mul2(x.x, factor(0)), mul2(x.y, factor(1)), mul2(x.z, factor(2)), mul2(x.w, factor(3))};
}

// Adds the activations times codes of 1.
template <class F>
DEVICE void add_ones(float (&sums)[4], uint4 x) {
    auto one = [](int pair) { return 0x10001u << F::CODE_SHIFT * pair; };
    mma(sums, one(0), one(0), one(1), one(1), x.x, x.y);
    mma(sums, one(2), one(2), one(3), one(3), x.z, x.w);
}

// Of the activations times the codes of a lane's two runs in a tile.
template <class F>
struct RunSums {
    float of_codes[4] = {};
    float of_high_nibbles[4] = {};

    // Each `mma` takes two pairs of a row: neighbours, or else the low nibbles and then the high ones.
    DEVICE void add(const Run<F> (&rows)[2], int eighth, const u8* table, uint4 x) {
        u32 w[2][4];
        UNROLL for (int r = 0; r < 2; r++) {
            F::codes(rows[r].body, eighth, table, w[r]);
        }
        if constexpr (HAS_HIGH_NIBBLES<F>) {
            mma(of_codes, w[0][0], w[1][0], w[0][2], w[1][2], x.x, x.z);
            mma(of_high_nibbles, w[0][1], w[1][1], w[0][3], w[1][3], x.y, x.w);
        } else {
            mma(of_codes, w[0][0], w[1][0], w[0][1], w[1][1], x.x, x.y);
            mma(of_codes, w[0][2], w[1][2], w[0][3], w[1][3], x.z, x.w);
        }
    }

    // `of_ones` is what `add_ones` gave for each token.
    DEVICE void scale_into(float (&sums)[4], const Run<F> (&rows)[2], const float* of_ones) const {
        UNROLL for (int r = 0; r < 2; r++) {
            const auto scaling = F::scaling(rows[r].head, rows[r].body, rows[r].index);
            UNROLL for (int j = 0; j < MAX_TOKENS_BY_RUN && j < TOKENS; j++) {
                const int at = 2 * r + j;
                const float codes =
                    HAS_HIGH_NIBBLES<F> ? fmaf(of_high_nibbles[at], 1.0f / 16, of_codes[at]) : of_codes[at];
                sums[at] = scaling.add_run(sums[at], codes, of_ones[j]);
            }
        }
    }
};

// `sums` holds only this lane's runs, until `add_runs`.
template <int ROW_BYTES, class F>
DEVICE void accumulate_by_run(Sums<OCTETS>& sums, const Runs<F, F>& runs, const u8* table, const u8* activations) {
    const u32 token = threadIdx.x % MAX_TOKENS_BY_RUN % TOKENS;
    RunSums<F> of_tiles[2];
    float of_ones[4] = {};
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
        const u8* row = activations + token * ROW_BYTES + eighth_offset(eighth, token);
        const uint4 x = in_own_run<F>(load_matrices<false>(row));
        of_tiles[0].add(runs.first, eighth, table, x);
        of_tiles[1].add(runs.second, eighth, table, x);
        add_ones<F>(of_ones, x);
    }
    of_tiles[0].scale_into(sums[0][0], runs.first, of_ones);
    of_tiles[1].scale_into(sums[1][0], runs.second, of_ones);
}

// Leaves the sums as `accumulate` would have.
DEVICE void add_runs(Sums<OCTETS>& sums) {
    UNROLL for (int i = 0; i < 8; i += TOKENS > 1 ? 1 : 2) {
        sums[i / 4][0][i % 4] = warp_reduce<4>(sums[i / 4][0][i % 4], Sum()) * (1 / F16_SMALLEST);
    }
}
