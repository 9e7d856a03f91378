// Attention over the paged cache. The rows of its matmuls are the (token, head) pairs that share a KV head. A block has
// one tile of those rows and one split of their keys.
//
// For a PROMPT, a tile has 16 × TILES rows for each warp, and every warp meets every key. Otherwise it has 16 rows, of
// ONE_TOKEN or of a token and its drafts, and the warps share out the keys. That form also does sparse attention,
// where it reads only the blocks that select_blocks.cu listed. With FIXED_SPLITS every token has tiles of its own, and
// a block takes one after another.
//
// On Hopper, prompt_attention.cu takes the prompts if it can.
#include "attention_tile.cuh"
#include "quantised_rows.cuh"
#if FUSED_ROPE
#include "fused_rope.cuh"
#endif

constexpr int WARPS = THREADS / 32;
// A stage is keys, then their values, and then any scales.
constexpr int STAGE_VALUES_AT = STAGE_KEYS * KEY_BYTES;
constexpr int STAGE_SCALES_AT = STAGE_VALUES_AT + STAGE_KEYS * VALUE_BYTES;
constexpr int STAGE_BYTES = STAGE_SCALES_AT + STAGE_KEYS * SCALE_BYTES;

DEVICE u8* stage_of(int round) {
    return dynamic_shared() + ROWS * ROW_BYTES + round % STAGES * STAGE_BYTES;
}

// The cache rows of every APART-th key of the stage that starts at key `first`, from its `own_key` on.
template <int APART, int COUNT>
DEVICE void find_rows(const Args& args, const Tile& tile, int first, int own_key, u32 (&rows)[COUNT]) {
    // A dense stage lies within one page.
    const u32 first_row = tile.sparse ? 0 : cache_row(args.step, tile.first_token, first);
    const u32* selected = (const u32*)args.selected + tile.token * (BUDGET + 1);
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int key = min(first + own_key + i * APART, tile.end - 1);
        rows[i] = tile.sparse ? selected[key / BLOCK_TOKENS] + key % BLOCK_TOKENS : first_row + key - first;
    }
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

// Starts copying one of a quantised cache's arrays, which has BYTES for each key. `from(row)` is where they lie in the
// cache, and `to(key, vector)` where they go.
template <int BYTES, class Wanted, class From, class To>
DEVICE void load_array(const Args& args, const Tile& tile, int first, Wanted wanted, From from, To to) {
    constexpr int EACH_KEY = BYTES / 16;
    constexpr int KEYS_AT_ONCE = THREADS / EACH_KEY;
    constexpr int EACH = divide_up(STAGE_KEYS, KEYS_AT_ONCE);
    const int vector = threadIdx.x % EACH_KEY;
    const int own_key = threadIdx.x / EACH_KEY;
    u32 rows[EACH];
    find_rows<KEYS_AT_ONCE>(args, tile, first, own_key, rows);
    UNROLL for (int i = 0; i < EACH; i++) {
        const int key = own_key + i * KEYS_AT_ONCE;
        if (key < STAGE_KEYS && wanted(first + key)) {
            copy_async(to(key, vector), from(rows[i]) + vector * 8, first + key < tile.end);
        }
    }
}

template <class Wanted>
DEVICE void load_quantised(const Args& args, const Tile& tile, int round, int first, Wanted wanted) {
    u8* stage = stage_of(round);
    load_array<KEY_BYTES>(
        args, tile, first, wanted, [&](u32 row) { return key_at(args.cache, row, tile.kv_head); },
        [&](int key, int vector) { return stage + stage_offset<KEY_BITS>(key, vector); });
    load_array<VALUE_BYTES>(
        args, tile, first, wanted, [&](u32 row) { return value_at(args.cache, row, tile.kv_head); },
        [&](int key, int vector) { return stage + STAGE_VALUES_AT + stage_offset<VALUE_BITS>(key, vector); });
    load_array<SCALE_BYTES>(
        args, tile, first, wanted, [&](u32 row) { return scales_at(args.cache, row, tile.kv_head); },
        [&](int key, int vector) { return stage + STAGE_SCALES_AT + key * SCALE_BYTES + 16 * vector; });
}

// Starts copying those keys of a round, and their values, for which wanted(key) holds. Keys past the end become zeros.
template <class Wanted>
DEVICE void load_keys(const Args& args, const Tile& tile, int round, Wanted wanted) {
    constexpr int KEYS_AT_ONCE = THREADS / VECTORS;
    constexpr int EACH = STAGE_KEYS / KEYS_AT_ONCE;
    if (round >= tile.rounds()) {
        return;
    }
    const int first = tile.start + round * STAGE_KEYS;
    if constexpr (QUANTISED) {
        return load_quantised(args, tile, round, first, wanted);
    }
    const int vector = threadIdx.x % VECTORS;
    const int own_key = threadIdx.x / VECTORS;
    u32 rows[EACH];
    find_rows<KEYS_AT_ONCE>(args, tile, first, own_key, rows);
    UNROLL for (int i = 0; i < EACH; i++) {
        const int key = own_key + i * KEYS_AT_ONCE;
        if (!wanted(first + key)) {
            continue;
        }
        u8* to = stage_of(round) + offset_of(key, vector);
        const u16* from = key_at(args.cache, rows[i], tile.kv_head) + vector * 8;
        copy_async(to, from, first + key < tile.end);
        copy_async(to + STAGE_KEYS * ROW_BYTES, from + KEYS_SIZE, first + key < tile.end);
    }
}

// Waits for the previous kernel, and starts loading the queries and STAGES - 1 rounds of keys, each a group of copies.
// The keys before a decode piece were written by earlier steps, so their loads need not wait.
#if FUSED_ROPE
static_assert(!QUANTISED, "only rope_cache.cu quantises");

DEVICE void start_loading(const Args& args, const Tile& tile) {
    const int position = tile.first_token.position;
    const u32 newest_row = cache_row(args.step, tile.first_token, position);
    NO_UNROLL for (int round = 0; round < STAGES - 1; round++) {
        load_keys(args, tile, round, [&](int key) { return key != position; });
    }
    const FusedRope rope(args, position);
    begin(args.stamp);
    rope.apply(args, tile.token, tile.kv_head, [&](int quad, uint2 four) {
        const u32 within_vector = quad % 2 * 8;
        if (rope.row < GROUP) {
            *(uint2*)(dynamic_shared() + offset_of(rope.row, quad / 2) + within_vector) = four;
        } else if (tile.start <= position && position < tile.end) {
            const u32 is_value = rope.row - GROUP;
            const u32 key = position - tile.start;
            ((uint2*)(key_at(args.cache, newest_row, tile.kv_head) + is_value * KEYS_SIZE))[quad] = four;
            if (key < (STAGES - 1) * STAGE_KEYS) {
                const u32 offset = offset_of(is_value * STAGE_KEYS + key % STAGE_KEYS, quad / 2);
                *(uint2*)(stage_of(key / STAGE_KEYS) + offset + within_vector) = four;
            }
        }
    });
    UNROLL for (int round = 0; round < STAGES - 1; round++) {
        commit_copies();
    }
}
#else
DEVICE void start_loading(const Args& args, const Tile& tile) {
    const Step* step = args.step;
    const int piece_start =
        FIXED_SPLITS ? step->at(step->pieces, tile.first_token.piece).position : tile.first_token.position;
    const int old_keys = PROMPT || tile.sparse ? 0 : piece_start;
    NO_UNROLL for (int round = 0; old_keys > 0 && round < STAGES - 1; round++) {
        load_keys(args, tile, round, [&](int key) { return key < old_keys; });
    }
    if (tile.is_first) {
        begin(args.stamp);
    }
    for (int i = threadIdx.x; i < ROWS * VECTORS; i += THREADS) {
        const int row = min(i / VECTORS, tile.rows - 1);
        const int head = (tile.token + tile.token_of(row)) * HEADS + tile.head_of(row);
        const u16* from = (const u16*)args.queries + head * HEAD_SIZE + i % VECTORS * 8;
        copy_async(dynamic_shared() + offset_of(i / VECTORS, i % VECTORS), from);
    }
    NO_UNROLL for (int round = 0; round < STAGES - 1; round++) {
        if (tile.start + (round + 1) * STAGE_KEYS > old_keys) {
            load_keys(args, tile, round, [&](int key) { return key >= old_keys; });
        }
        commit_copies();
    }
}
#endif

// Joins the results of warps that shared out the keys.
DEVICE void merge_warps(const Args& args, const Tile& tile, const OnlineSoftmax& softmax) {
    Partial(*partials)[WARPS] = (Partial(*)[WARPS])dynamic_shared();
    __syncthreads();
    UNROLL for (int r = 0; r < 2; r++) {
        if (const int row = threadIdx.x % 32 / 4 + 8 * r; row < tile.rows) {
            store_partial(partials[row][threadIdx.x / 32], softmax, r);
        }
    }
    __syncthreads();
#pragma unroll 2
    for (int i = threadIdx.x; i < tile.rows * HEAD_SIZE / 2; i += THREADS) {
        const int row = i / (HEAD_SIZE / 2);
        const int pair = i % (HEAD_SIZE / 2);
        float most = NO_SCORE;
        UNROLL for (const Partial& partial : partials[row]) {
            most = fmaxf(most, partial.most_and_total.x);
        }
        float total = 0;
        float2 sums = {};
        UNROLL for (const Partial& partial : partials[row]) {
            const float weight = fast_exp2(partial.most_and_total.x - most);
            sums.x += weight * partial.sums[pair].x;
            sums.y += weight * partial.sums[pair].y;
            total += weight * partial.most_and_total.y;
        }
        if (tile.splits == 1) {
            store_attended(args, tile.token + tile.token_of(row), tile.head_of(row), 2 * pair,
                           __fdividef(sums.x, total), __fdividef(sums.y, total));
        } else {
            Partial& merged = tile.partial(args, row);
            merged.sums[pair] = sums;
            if (pair == 0) {
                merged.most_and_total = {most, total};
            }
        }
    }
}

DEVICE void attend(const Args& args, const Tile& tile) {
    start_loading(args, tile);

    OnlineSoftmax softmax;
    const int warp = threadIdx.x / 32;
    const int warp_row = PROMPT ? 16 * TILES * warp : 0;
    const int warp_key = PROMPT ? 0 : warp * WARP_KEYS;
    auto row_of = [&](int r) { return warp_row + (int)threadIdx.x % 32 / 4 + 8 * r; };
    const int rounds = tile.rounds();
    const int seen_by_all = tile.end_for(0);
    for (int round = 0; round < rounds; round++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        load_keys(args, tile, round + STAGES - 1, [](int) { return true; });
        commit_copies();
        const int first_key = tile.start + round * STAGE_KEYS + warp_key;
        auto visible = [&](int r) { return tile.end_for(row_of(r)) - first_key; };
        const u8* keys = stage_of(round) + warp_key * KEY_BYTES;
        const u8* values = keys + (STAGE_VALUES_AT + warp_key * (VALUE_BYTES - KEY_BYTES));
        const u8* scales = stage_of(round) + STAGE_SCALES_AT + warp_key * SCALE_BYTES;
        softmax.absorb(dynamic_shared() + warp_row * ROW_BYTES, stage_rows<KEY_BITS, QuantisedKeys>(keys, scales),
                       stage_rows<VALUE_BITS, QuantisedValues>(values, scales + 2 * VALUE_SCALES_AT),
                       first_key + WARP_KEYS > seen_by_all, visible);
    }
    await_copies<0>();
    softmax.gather_totals();
    if constexpr (VALUE_BITS < 16) {
        UNROLL for (auto& sums : softmax.sums) {
            rotate_sums(sums);
        }
    }

    if constexpr (PROMPT) {
        store_rows(args, tile, softmax, row_of);
    } else {
        merge_warps(args, tile, softmax);
    }
}

KERNEL(attention) {
    for (u32 block = blockIdx.x;; block += gridDim.x) {
        const Tile tile(args.step, block);
        if (tile.count == 0) {
            return tile.is_first ? begin(args.stamp) : void();
        }
        attend(args, tile);
        if constexpr (!FIXED_SPLITS) {
            return;
        }
        __syncthreads();
    }
}
