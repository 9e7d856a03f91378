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

    DEVICE void store(u8* unit, int row) {
        transfer<true>(unit, row);
    }

    DEVICE void decode(int eighth, const u8* table, u32 (&out)[4]) const {
        F::decode(head, body, index, eighth, table, out);
    }

  private:
    template <bool STORE, int BYTES>
    static DEVICE void access(u8* at, u32* words, int shift = 0) {
        if constexpr (BYTES == 16 && STORE) {
            *(uint4*)at = {words[0], words[1], words[2], words[3]};
        } else if constexpr (BYTES == 16) {
            uint4 four = *(uint4*)at;
            words[0] = four.x;
            words[1] = four.y;
            words[2] = four.z;
            words[3] = four.w;
        } else if constexpr (BYTES == 8 && STORE) {
            *(uint2*)at = {words[0], words[1]};
        } else if constexpr (BYTES == 8) {
            uint2 two = *(uint2*)at;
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
        } else {
            *words |= BYTES == 4 ? *(u32*)at : BYTES == 2 ? *(u16*)at : *at << shift;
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
