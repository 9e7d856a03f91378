// The layout of weights on the card.
//
// A matrix is tiles of 16 rows, and a tile is units of 128 or 256 columns, each contiguous. Lane 4g + t of a warp owns
// rows 2g and 2g + 1, and in every 128 columns the t-th run of 32, so it decodes a scale once for 32 weights. The
// tensor cores do not mind in which order the columns come, so long as the activations do (input.cuh).
//
// A unit is the HEAD bytes of each of its rows, then for each 128 columns and each row of a lane, the lanes' BODY
// bytes. Those are divided into vectors of 16, 8, 4, 2 and 1 bytes, each stored for all lanes together.
//
// A format gives those two sizes; BLOCK_RUNS and BLOCK_BYTES, its block in the file; the bytes of its TABLE; and
//   pack(block, run, head, body)                 from the file's block, into zeroed words
//   decode(head, body, run, eighth, table, out)  eight weights of the run, as f16
#pragma once
#include "formats/codebooks.cuh"
#include "formats/floats.cuh"
#include "formats/k_quants.cuh"
#include "formats/levels.cuh"
#include "formats/simple.cuh"
#include "formats/ternary.cuh"

template <class F>
constexpr int UNIT_COLUMNS = F::HEAD ? 256 : 128;

// Of a tile's COLUMNS, which are a unit, or several if they have no heads.
template <class F, int COLUMNS = UNIT_COLUMNS<F>>
constexpr int TILE_BYTES = 16 * F::HEAD + COLUMNS / 2 * F::BODY;

// Of a tile's 128 columns, on average: a unit's head counts half in each of its halves.
template <class F>
constexpr int HALF_BYTES = TILE_BYTES<F, 256> / 2;

// A kernel that reads its weights straight from global memory names the load that it wants, such as `__ldg`.
#ifndef READ_WEIGHTS
#define READ_WEIGHTS(pointer) *(pointer)
#endif

// 32 weights of one row.
template <class F>
struct Run {
    u32 head[2] = {};
    u32 body[(F::BODY + 3) / 4] = {};
    int index;  // Within the unit.

    // Run `run` of a row as the file stores it.
    static DEVICE Run from_file(const u8* row, int run) {
        Run made;
        made.index = run % F::BLOCK_RUNS;
        F::pack(row + run / F::BLOCK_RUNS * F::BLOCK_BYTES, made.index, made.head, made.body);
        return made;
    }

    static DEVICE Run load(const u8* unit, int row, int index) {
        Run made;
        made.index = index;
        made.template transfer<false>((u8*)unit, row);
        return made;
    }

    // Moves on to this lane's run of 128 columns, laid out as a unit's first half. A second half keeps the head.
    DEVICE void load_half(const u8* unit, int row, int half) {
        index = 4 * half + threadIdx.x % 4;
        if constexpr (F::HEAD > 0) {
            if (half == 0) {
                head[0] = 0;
                access<false, F::HEAD>((u8*)unit + row * F::HEAD, head);
            }
        }
        UNROLL for (u32& word : body) {
            word = 0;
        }
        access_body<false>((u8*)unit + 16 * F::HEAD + row % 2 * 32 * F::BODY, threadIdx.x % 32);
    }

    // The parts of a run that lie apart. `half` points at the bodies of 128 columns.
    DEVICE void load_parts(const u8* unit, const u8* half, int row, int run) {
        *this = {};
        index = run;
        if constexpr (F::HEAD > 0) {
            access<false, F::HEAD>((u8*)unit + row * F::HEAD, head);
        }
        access_body<false>((u8*)half + row % 2 * 32 * F::BODY, threadIdx.x % 32);
    }

    DEVICE void store(u8* unit, int row) {
        transfer<true>(unit, row);
    }

    // For sums that stay WITHIN_UNIT, a format that HAS_UNIT_FACTOR leaves that factor out.
    template <bool WITHIN_UNIT = false>
    DEVICE void decode(int eighth, const u8* table, u32 (&out)[4]) const {
        if constexpr (WITHIN_UNIT && HAS_UNIT_FACTOR<F>) {
            F::whole_numbers(body, eighth, table, out);
        } else {
            F::decode(head, body, index, eighth, table, out);
        }
    }

  private:
    template <bool STORE, int BYTES>
    static DEVICE void access(u8* at, u32* words, int shift = 0) {
        if constexpr (BYTES == 16 && STORE) {
            *(uint4*)at = {words[0], words[1], words[2], words[3]};
        } else if constexpr (BYTES == 16) {
            uint4 four = READ_WEIGHTS((uint4*)at);
            words[0] = four.x;
            words[1] = four.y;
            words[2] = four.z;
            words[3] = four.w;
        } else if constexpr (BYTES == 8 && STORE) {
            *(uint2*)at = {words[0], words[1]};
        } else if constexpr (BYTES == 8) {
            uint2 two = READ_WEIGHTS((uint2*)at);
            words[0] = two.x;
            words[1] = two.y;
        } else if constexpr (STORE) {
            if (BYTES == 4) {
                *(u32*)at = *words;
            }
            if (BYTES == 2) {
                *(u16*)at = *words;
            }
            if (BYTES == 1) {
                *at = *words >> shift;
            }
        } else if constexpr (BYTES == 4) {
            *words = READ_WEIGHTS((u32*)at);
        } else {
            *words |= BYTES == 2 ? READ_WEIGHTS((u16*)at) : READ_WEIGHTS(at) << shift;
        }
    }

    template <bool STORE, int DONE = 0>
    DEVICE void access_body(u8* lanes, int lane) {
        constexpr int LEFT = F::BODY - DONE;
        if constexpr (LEFT == 1 && SHARES_SCALE<F> && STORE) {
            access<true, 1>(lanes + 32 * DONE + lane, body + DONE / 4, lane % 2 * 8);
        } else if constexpr (LEFT == 1 && SHARES_SCALE<F>) {
            access<false, 2>(lanes + 32 * DONE + lane / 2 * 2, body + DONE / 4);
        } else if constexpr (LEFT > 0) {
            constexpr int BYTES = LEFT >= 16 ? 16 : LEFT >= 8 ? 8 : LEFT >= 4 ? 4 : LEFT >= 2 ? 2 : 1;
            access<STORE, BYTES>(lanes + 32 * DONE + lane * BYTES, body + DONE / 4, DONE % 4 * 8);
            access_body<STORE, DONE + BYTES>(lanes, lane);
        }
    }

    template <bool STORE>
    DEVICE void transfer(u8* unit, int row) {
        if constexpr (F::HEAD > 0) {
            if (!STORE || index == 0) {
                access<STORE, F::HEAD>(unit + row * F::HEAD, head);
            }
        }
        access_body<STORE>(unit + 16 * F::HEAD + (index / 4 * 2 + row % 2) * 32 * F::BODY, row / 2 * 4 + index % 4);
    }
};

// A lane's weights in 128 columns of a pair of tiles: a run in each of its two rows of each. `half` counts such columns
// from the start of a unit.
template <class A, class B>
struct Runs {
    Run<A> first[2];
    Run<B> second[2];

    DEVICE void load(const u8* first_tile, const u8* second_tile, u32 half) {
        UNROLL for (int r = 0; r < 2; r++) {
            first[r] = Run<A>::load(first_tile + unit_at<A>(half), row_of(r), run_of<A>(half));
            second[r] = Run<B>::load(second_tile + unit_at<B>(half), row_of(r), run_of<B>(half));
        }
    }

    // The same from global memory, where addresses are dear: each load is then a constant away from one of a few.
    DEVICE void load_global(const u8* first_tile, const u8* second_tile, u32 half) {
        load_rows(first, first_tile, half);
        load_rows(second, second_tile, half);
    }

    // By tile, by row, and then four pairs of f16.
    template <bool WITHIN_UNIT = false>
    DEVICE void decode(int eighth, const u8* first_table, const u8* second_table, u32 (&out)[2][2][4]) const {
        UNROLL for (int r = 0; r < 2; r++) {
            first[r].template decode<WITHIN_UNIT>(eighth, first_table, out[0][r]);
            second[r].template decode<WITHIN_UNIT>(eighth, second_table, out[1][r]);
        }
    }

  private:
    template <class F>
    static DEVICE void load_rows(Run<F> (&rows)[2], const u8* tile, u32 half) {
        const u8* unit = opaque(tile + unit_at<F>(half));
        const u8* bodies = F::HEAD ? opaque(unit + half % 2 * 64 * F::BODY) + 16 * F::HEAD : unit;
        UNROLL for (int r = 0; r < 2; r++) {
            rows[r].load_parts(unit, bodies, row_of(r), run_of<F>(half));
        }
    }
    static DEVICE int row_of(int r) {
        return threadIdx.x % 32 / 4 * 2 + r;
    }
    template <class F>
    static DEVICE u32 unit_at(u32 half) {
        return (F::HEAD ? half & ~1 : half) * HALF_BYTES<F>;
    }
    template <class F>
    static DEVICE int run_of(u32 half) {
        return (F::HEAD ? half % 2 * 4 : 0) + threadIdx.x % 4;
    }
};
