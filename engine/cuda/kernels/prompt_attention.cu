// Attention for prompts on Hopper, by wgmma, over an f16 cache. attention.cu is its portable twin.
//
// Persistent blocks take the tiles in turn. One warpgroup fills a ring of SLOTS, each with the keys or the values of a
// round, and runs ahead into the next tile. Two others have 64 of the tile's rows each. As in FlashAttention-3, they
// start a round's scores together with the last round's sums, so that the tensor cores have work during every softmax.
// The ring's order is therefore keys 0, keys 1, values 0, keys 2, values 1 and so on.
#include "attention_tile.cuh"

constexpr int WARPGROUP = 128;
constexpr int GROUP_ROWS = 64;
constexpr int MULTIPLYING_WARPS = 8;
// Queries, keys and values all lie in panels of 64 columns, as wgmma reads them.
constexpr int PANEL_ROW_BYTES = 128;
constexpr int QUERY_PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
constexpr int KEY_PANEL_BYTES = STAGE_KEYS * PANEL_ROW_BYTES;
constexpr int SLOT_BYTES = STAGE_KEYS * ROW_BYTES;
static_assert(ROWS == 2 * GROUP_ROWS && !QUANTISED && STAGE_KEYS % PAGE_TOKENS == 0);

struct Barriers {
    u64 filled[SLOTS];
    u64 emptied[SLOTS];
    u64 queries_filled;
    u64 queries_emptied;
};

struct Slot {
    u32 index = 0;
    u32 parity = 0;

    // Moves on, and returns where it was.
    DEVICE Slot take() {
        const Slot taken = *this;
        if (++index == SLOTS) {
            index = 0;
            parity ^= 1;
        }
        return taken;
    }
};

// The list runs from the longest tile to the shortest, so the blocks go through it forwards and backwards in turn.
DEVICE Tile nth_tile(const Step* step, u32 number) {
    return Tile(step, number * gridDim.x + (number % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x));
}

// A split may have no keys. It then takes a round in which all are masked.
DEVICE int rounds_of(const Tile& tile) {
    return max(tile.rounds(), 1);
}

// A thread copies the same 16 bytes of every ROWS_AT_ONCE-th row.
struct Loader {
    static constexpr int ROWS_AT_ONCE = WARPGROUP / VECTORS;

    const Args& args;
    Barriers& barriers;
    u8* queries;
    Slot next_slot;
    const u32 vector = threadIdx.x % VECTORS;
    const u32 own_row = threadIdx.x / VECTORS;

    DEVICE u32 offset(u32 row, u32 panel_bytes) const {
        return vector / 8 * panel_bytes + row * PANEL_ROW_BYTES + 16 * (vector % 8 ^ row % 8);
    }

    DEVICE void load_queries(const Tile& tile, u32 number) {
        await_barrier(&barriers.queries_emptied, number % 2 ^ 1);
#pragma unroll 4
        for (int row = own_row; row < ROWS; row += ROWS_AT_ONCE) {
            const int present = min(row, tile.rows - 1);
            const int head = (tile.token + tile.token_of(present)) * HEADS + tile.head_of(present);
            const u16* from = (const u16*)args.queries + head * HEAD_SIZE + 8 * vector;
            copy_async(queries + offset(row, QUERY_PANEL_BYTES), from);
        }
        arrive_after_copies(&barriers.queries_filled);
    }

    // `within_page` is 0 for keys and KEYS_SIZE for values. Those past the end become zeros.
    DEVICE void load_round(const Tile& tile, int round, int within_page) {
        constexpr int PAGES = STAGE_KEYS / PAGE_TOKENS;
        const int first = tile.start + round * STAGE_KEYS;
        const u16* pages[PAGES];
        UNROLL for (int i = 0; i < PAGES; i++) {
            const u32 page =
                ((const Step*)args.step)->page(tile.first_token, min(first + i * PAGE_TOKENS, tile.end - 1));
            pages[i] = key_at(args.cache, page * PAGE_TOKENS, tile.kv_head) + within_page + 8 * threadIdx.x;
        }
        const Slot slot = next_slot.take();
        u8* to = queries + ROWS * ROW_BYTES + slot.index * SLOT_BYTES;
        const int present = tile.end - first - own_row;
        await_barrier(&barriers.emptied[slot.index], slot.parity ^ 1);
        UNROLL for (int key = 0; key < STAGE_KEYS; key += ROWS_AT_ONCE) {
            const u32 at = key / 8 * 8 * PANEL_ROW_BYTES + offset(own_row + key % 8, KEY_PANEL_BYTES);
            copy_async(to + at, pages[key / PAGE_TOKENS] + key % PAGE_TOKENS * HEAD_SIZE, key < present);
        }
        arrive_after_copies(&barriers.filled[slot.index]);
    }

    DEVICE void run() {
        for (u32 number = 0;; number++) {
            const Tile tile = nth_tile(args.step, number);
            if (tile.count == 0) {
                commit_copies();
                await_copies<0>();
                return;
            }
            const int rounds = rounds_of(tile);
            load_round(tile, 0, 0);
            load_queries(tile, number);
            NO_UNROLL for (int round = 1; round < rounds; round++) {
                load_round(tile, round, 0);
                load_round(tile, round - 1, KEYS_SIZE);
            }
            load_round(tile, rounds - 1, KEYS_SIZE);
        }
    }
};

template <int COUNT>
DEVICE void settle_all(float (&values)[COUNT][4]) {
    UNROLL for (int i = 0; i < 4 * COUNT; i++) {
        settle(values[i / 4][i % 4]);
    }
}

// A warpgroup's work on one tile.
struct Multiplier {
    const Tile& tile;
    Barriers& barriers;
    const u8* queries;
    Slot& next_slot;
    u32 group;
    OnlineSoftmax softmax;
    Scores scores;
    uint4 weights[STAGE_KEYS / 16];

    DEVICE int row_of(int r) const {
        return group * GROUP_ROWS + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
    }

    DEVICE Slot await_slot() {
        const Slot slot = next_slot.take();
        await_barrier(&barriers.filled[slot.index], slot.parity);
        return slot;
    }

    DEVICE Panels panels_of(Slot slot) const {
        return panels_at(queries + ROWS * ROW_BYTES, KEY_PANEL_BYTES) + slot.index * SLOT_BYTES;
    }

    DEVICE void release(u64* barrier, bool wanted = true) {
        if (wanted && threadIdx.x % 32 == 0) {
            arrive(barrier);
        }
    }

    DEVICE void start_scores(Slot slot) {
        constexpr int STEPS_IN_PANEL = 4;
        const Panels own_queries = panels_at(queries, QUERY_PANEL_BYTES) + group * GROUP_ROWS * PANEL_ROW_BYTES;
        const Panels keys = panels_of(slot);
        wgmma_fence();
        UNROLL for (int step = 0; step < HEAD_SIZE / 16; step++) {
            const u32 panel = step / STEPS_IN_PANEL;
            const u32 within = step % STEPS_IN_PANEL * 32;
            wgmma_rows<STAGE_KEYS / 8>(scores[0], own_queries + (panel * QUERY_PANEL_BYTES + within),
                                       keys + (panel * KEY_PANEL_BYTES + within), step == 0);
        }
        wgmma_commit();
    }

    DEVICE void start_sums(Slot slot) {
        constexpr int COLUMNS = HEAD_SIZE < 128 ? HEAD_SIZE : 128;
        const Panels values = panels_of(slot);
        settle_all(softmax.sums[0]);
        wgmma_fence();
        UNROLL for (int n = 0; n < STAGE_KEYS / 16; n++) {
            UNROLL for (int column = 0; column < HEAD_SIZE; column += COLUMNS) {
                const u32 at = column / 64 * KEY_PANEL_BYTES + n * 16 * PANEL_ROW_BYTES;
                wgmma_columns<COLUMNS / 8>(softmax.sums[0] + column / 8, weights[n], values + at);
            }
        }
        wgmma_commit();
    }

    // Once the scores have ended.
    DEVICE void weigh(Slot keys, int round, bool masked) {
        settle_all(scores[0]);
        release(&barriers.emptied[keys.index]);
        release(&barriers.queries_emptied, round + 1 == rounds_of(tile));
        const int first_key = tile.start + round * STAGE_KEYS;
        softmax.weigh(scores, masked, [&](int r) { return tile.end_for(row_of(r)) - first_key; });
        settle_all(scores[0]);
    }

    DEVICE void finish_sums(Slot values) {
        wgmma_wait<0>();
        settle_all(softmax.sums[0]);
        release(&barriers.emptied[values.index]);
    }

    DEVICE void round_weights() {
        UNROLL for (int n = 0; n < STAGE_KEYS / 16; n++) {
            weights[n] = weight_operands(scores, 0, n);
            settle(weights[n].x);
            settle(weights[n].y);
            settle(weights[n].z);
            settle(weights[n].w);
        }
    }

    DEVICE void first_round() {
        const Slot keys = await_slot();
        publish_to_async();
        start_scores(keys);
        wgmma_wait<0>();
        weigh(keys, 0, true);
        round_weights();
    }

    DEVICE void later_round(int round, bool masked) {
        const Slot keys = await_slot();
        const Slot values = await_slot();
        publish_to_async();
        start_scores(keys);
        start_sums(values);
        wgmma_wait<1>();
        weigh(keys, round, masked);
        finish_sums(values);
        round_weights();
        softmax.fade_sums();
    }

    DEVICE void run(const Args& args) {
        const int rounds = rounds_of(tile);
        const int unmasked_rounds = (tile.end_for(0) - tile.start) / STAGE_KEYS;
        first_round();
        int round = 1;
        NO_UNROLL for (; round < unmasked_rounds; round++) {
            later_round(round, false);
        }
        NO_UNROLL for (; round < rounds; round++) {
            later_round(round, true);
        }
        const Slot values = await_slot();
        publish_to_async();
        start_sums(values);
        finish_sums(values);
        softmax.gather_totals();
        store_rows(args, tile, softmax, [&](int r) { return row_of(r); });
    }
};

DEVICE void multiply(const Args& args, Barriers& barriers, const u8* queries) {
    // The shuffle tells the compiler that it is the same for the whole warp.
    const u32 group = __shfl_sync(WARP, threadIdx.x / WARPGROUP - 1, 0);
    Slot next_slot;
    for (u32 number = 0;; number++) {
        const Tile tile = nth_tile(args.step, number);
        if (tile.count == 0) {
            return;
        }
        await_barrier(&barriers.queries_filled, number % 2);
        Multiplier{tile, barriers, queries, next_slot, group}.run(args);
    }
}

KERNEL(prompt_attention) {
    __shared__ Barriers barriers;
    u8* queries = dynamic_shared() + (-shared_address(dynamic_shared()) & 1023);
    if (threadIdx.x < SLOTS) {
        prepare_barrier(&barriers.filled[threadIdx.x], WARPGROUP);
        prepare_barrier(&barriers.emptied[threadIdx.x], MULTIPLYING_WARPS);
    }
    if (threadIdx.x == 0) {
        prepare_barrier(&barriers.queries_filled, WARPGROUP);
        prepare_barrier(&barriers.queries_emptied, MULTIPLYING_WARPS);
    }
    __syncthreads();
    begin(args.stamp);
    if (threadIdx.x < WARPGROUP) {
        keep_registers<56>();
        Loader{args, barriers, queries}.run();
    } else {
        keep_registers<224>();
        multiply(args, barriers, queries);
    }
}
