// How a tile's keys and values reach shared memory: a round of STAGE_KEYS at a time, into a ring of STAGES. The ring
// follows the tile's queries. A stage is keys, then their values, and then any scales.
#pragma once
#include "attention_tile.cuh"
#include "quantised_rows.cuh"

constexpr int STAGE_VALUES_AT = STAGE_KEYS * KEY_BYTES;
constexpr int STAGE_SCALES_AT = STAGE_VALUES_AT + STAGE_KEYS * VALUE_BYTES;
constexpr int STAGE_BYTES = STAGE_SCALES_AT + STAGE_KEYS * SCALE_BYTES;

DEVICE u8* stage_of(u32 round) {
    return dynamic_shared() + ROWS * ROW_BYTES + round % STAGES * STAGE_BYTES;
}

// The keys or the values of a stage, as the softmax takes them.
template <int BITS, template <int> class Quantised>
DEVICE auto stage_rows(const u8* rows, const u8* scales) {
    if constexpr (BITS == 16) {
        return rows;
    } else {
        return Quantised<BITS>{{rows, (const u16*)scales}};
    }
}

template <int BITS>
DEVICE u32 stage_offset(u32 key, u32 vector) {
    return BITS == 16 ? offset_of(key, vector) : QuantisedRows<BITS>::offset(key, vector);
}

// Loads a tile's rounds in turn. Looking up where their keys lie queues behind the copies that are under way, so it is
// done ahead of need.
class KeyLoader {
  public:
    // A sparse tile's list of keys may be read only after the wait for the previous kernel.
    DEVICE void look_up(const Args& args, const Tile& tile) {
        const int lane = threadIdx.x % 32;
        if (!tile.sparse) {
            const Step* step = args.step;
            places[0] = step->page(tile.first_token, min(first_key(tile) + lane * STAGE_KEYS, tile.end - 1));
            return;
        }
        const u32* selected = (const u32*)args.selected + tile.token * (BUDGET + 1);
        UNROLL for (int i = 0; i < LANE_KEYS; i++) {
            places[i] = selected[min(first_key(tile) + 32 * i + lane, tile.end - 1) / BLOCK_TOKENS];
        }
    }

    // Starts copying those keys of the next round, and their values, for which wanted(key) holds. Keys past the end
    // become zeros.
    template <class Wanted>
    DEVICE void load_round(const Args& args, const Tile& tile, Wanted wanted) {
        if (first_key(tile) >= tile.end) {
            return;
        }
        if (tile.sparse) {
            load_arrays<true>(args, tile, wanted);
        } else {
            load_arrays<false>(args, tile, wanted);
        }
        round++;
        if (tile.sparse || round % 32 == 0) {
            look_up(args, tile);
        }
    }

    // The same for all the rounds that are in flight at the start.
    template <class Wanted>
    DEVICE void load_first_rounds(const Args& args, const Tile& tile, Wanted wanted) {
        NO_UNROLL for (int done = 0; done < STAGES - 1; done++) {
            load_round(args, tile, wanted);
        }
    }

    // Of a dense tile.
    DEVICE void skip_first_rounds() {
        round = STAGES - 1;
    }

  private:
    static constexpr int LANE_KEYS = STAGE_KEYS / 32;
    u32 round = 0;
    // A dense round lies within one page, and lane l has that of the l-th of 32 rounds. Under sparse attention it has
    // the first rows of the blocks that hold the next round's keys l, l + 32 and so on.
    u32 places[LANE_KEYS] = {};

    DEVICE int first_key(const Tile& tile) const {
        return tile.start + round * STAGE_KEYS;
    }

    template <bool SPARSE, class Wanted>
    DEVICE void load_arrays(const Args& args, const Tile& tile, Wanted wanted) const {
        u8* stage = stage_of(round);
        load_array<SPARSE, KEY_BYTES>(
            tile, wanted, [&](u32 row) { return key_at(args.cache, row, tile.kv_head); },
            [&](u32 key, u32 vector) { return stage + stage_offset<KEY_BITS>(key, vector); });
        load_array<SPARSE, VALUE_BYTES>(
            tile, wanted, [&](u32 row) { return value_at(args.cache, row, tile.kv_head); },
            [&](u32 key, u32 vector) { return stage + STAGE_VALUES_AT + stage_offset<VALUE_BITS>(key, vector); });
        if constexpr (QUANTISED) {
            load_array<SPARSE, SCALE_BYTES>(
                tile, wanted, [&](u32 row) { return scales_at(args.cache, row, tile.kv_head); },
                [&](u32 key, u32 vector) { return stage + STAGE_SCALES_AT + key * SCALE_BYTES + 16 * vector; });
        }
    }

    // One of the cache's arrays, which has BYTES for each key. `from(row)` is where they lie in the cache, and
    // `to(key, vector)` where they go.
    template <bool SPARSE, int BYTES, class Wanted, class From, class To>
    DEVICE void load_array(const Tile& tile, Wanted wanted, From from, To to) const {
        constexpr u32 EACH_KEY = BYTES / 16;
        constexpr u32 KEYS_AT_ONCE = THREADS / EACH_KEY;
        const u32 vector = threadIdx.x % EACH_KEY;
        const u32 own_key = threadIdx.x / EACH_KEY % KEYS_AT_ONCE;
        const u32 first = first_key(tile);
        const u32 page = __shfl_sync(WARP, places[0], round % 32);
        const u16* dense = from(page * PAGE_TOKENS + first % PAGE_TOKENS) + 8 * threadIdx.x;
        UNROLL for (u32 done = 0; done < STAGE_KEYS; done += KEYS_AT_ONCE) {
            const u32 key = done + own_key;
            const u16* source = SPARSE ? from(sparse_row(first, key)) + 8 * vector : dense + done * (BYTES / 2);
            const int number = first + key;
            copy_async_if(key < STAGE_KEYS && wanted(number), to(key, vector), source, number < tile.end);
        }
    }

    // `key` counts from the round's `first`. The whole warp must call this.
    DEVICE u32 sparse_row(u32 first, u32 key) const {
        u32 block_row = 0;
        UNROLL for (int i = 0; i < LANE_KEYS; i++) {
            const u32 held = __shfl_sync(WARP, places[i], key % 32);
            block_row = i == 0 || key / 32 == i ? held : block_row;
        }
        return block_row + (first + key) % BLOCK_TOKENS;
    }
};
