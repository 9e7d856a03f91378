// Attention over the paged cache. The rows of its matmuls are the (token, head) pairs that share a KV head. A block has
// one tile of those rows and one split of their keys.
//
// For a PROMPT, a tile has 16 × TILES rows for each warp, and every warp meets every key. Otherwise it has 8 or 16
// rows, of ONE_TOKEN or of a token and its drafts, and the warps share out the keys. That form also does sparse
// attention, where it reads only the blocks that select_blocks.cu listed. With FIXED_SPLITS every token has tiles of
// its own, and a block takes one after another.
//
// On Hopper, prompt_attention.cu takes the prompts if it can.
#include "key_stages.cuh"
#if FUSED_ROPE
#include "fused_rope.cuh"
#endif

constexpr int WARPS = THREADS / 32;

// In a step that has prompts, this kernel comes after theirs, which cannot begin until the queries and the cache are
// complete. The two write different rows, so this one takes the multiprocessors that the prompts leave idle.
DEVICE void await_queries(const Args& args) {
    if constexpr (FOLLOWS_PROMPTS) {
        release_next_kernel();
    } else {
        begin(args.stamp);
    }
}

// Waits for the previous kernel, and starts loading the queries and STAGES - 1 rounds of keys. It commits as many
// groups of copies, though all are in the first. The keys before a decode piece were written by earlier steps, so their
// loads need not wait.
#if FUSED_ROPE
static_assert(!QUANTISED, "only rope_cache.cu quantises");

DEVICE void start_loading(const Args& args, const Tile& tile, KeyLoader& loader) {
    const int position = tile.first_token.position;
    const u32 newest_row = cache_row(args.step, tile.first_token, position);
    FusedRope rope(args);
    loader.look_up(args, tile);
    loader.load_first_rounds(args, tile, [&](int key) { return key != position; });
    rope.share_angles(position);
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
DEVICE void start_loading(const Args& args, const Tile& tile, KeyLoader& loader) {
    const Step* step = args.step;
    const int piece_start =
        FIXED_SPLITS ? step->at(step->pieces, tile.first_token.piece).position : tile.first_token.position;
    const int old_keys = PROMPT || tile.sparse ? 0 : piece_start;
    if (!tile.sparse) {
        loader.look_up(args, tile);
    }
    if (old_keys > 0) {
        KeyLoader early = loader;
        early.load_first_rounds(args, tile, [&](int key) { return key < old_keys; });
    }
    if (tile.is_first) {
        await_queries(args);
    }
    if (tile.sparse) {
        loader.look_up(args, tile);
    }
    UNROLL for (u32 done = 0; done < ROWS * VECTORS; done += THREADS) {
        const u32 i = (done + threadIdx.x) % (ROWS * VECTORS);
        const int row = min((int)(i / VECTORS), tile.rows - 1);
        const int head = (tile.token + tile.token_of(row)) * HEADS + tile.head_of(row);
        const u16* from = (const u16*)args.queries + head * HEAD_SIZE + i % VECTORS * 8;
        copy_async(dynamic_shared() + offset_of(i / VECTORS, i % VECTORS), from);
    }
    if (min(tile.start + (STAGES - 1) * STAGE_KEYS, tile.end) > old_keys) {
        loader.load_first_rounds(args, tile, [&](int key) { return key >= old_keys; });
    } else {
        loader.skip_first_rounds();
    }
    UNROLL for (int round = 0; round < STAGES - 1; round++) {
        commit_copies();
    }
}
#endif

#if !PROMPT
// Joins the results of warps that shared out the keys.
DEVICE void merge_warps(const Args& args, const Tile& tile, const OnlineSoftmax& softmax) {
    Partial(*partials)[WARPS] = (Partial(*)[WARPS])dynamic_shared();
    __syncthreads();
    UNROLL for (int r = 0; r < ROW_OCTETS; r++) {
        if (const int row = threadIdx.x % 32 / 4 + 8 * r; row < tile.rows) {
            store_partial(partials[row][threadIdx.x / 32], softmax, r);
        }
    }
    __syncthreads();
    // A thread has every ROW_THREADS-th pair of one row.
    constexpr int ROW_THREADS = THREADS / ROWS;
    constexpr int EACH = HEAD_SIZE / 2 / ROW_THREADS;
    static_assert(EACH * ROW_THREADS == HEAD_SIZE / 2);
    const int row = threadIdx.x / ROW_THREADS;
    auto pair_of = [](int i) { return i * ROW_THREADS + threadIdx.x % ROW_THREADS; };
    if (row >= tile.rows) {
        return;
    }
    float most = NO_SCORE;
    UNROLL for (const Partial& partial : partials[row]) {
        most = fmaxf(most, partial.most_and_total.x);
    }
    float total = 0;
    float2 sums[EACH] = {};
    UNROLL for (const Partial& partial : partials[row]) {
        const float weight = fast_exp2(partial.most_and_total.x - most);
        total = fmaf(weight, partial.most_and_total.y, total);
        UNROLL for (int i = 0; i < EACH; i++) {
            const float2 more = partial.sums[pair_of(i)];
            sums[i] = {fmaf(weight, more.x, sums[i].x), fmaf(weight, more.y, sums[i].y)};
        }
    }
    if (tile.splits > 1) {
        Partial& merged = tile.partial(args, row);
        UNROLL for (int i = 0; i < EACH; i++) {
            merged.sums[pair_of(i)] = sums[i];
        }
        store_if(pair_of(0) == 0, &merged.most_and_total, float2{most, total});
        return;
    }
    // All the gates are read before any result is stored, so that their loads overlap.
    const int token = tile.token + tile.token_of(row);
    const int head = tile.head_of(row);
    const float factor = __fdividef(1, total);
    u32 pairs[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        pairs[i] = attended_pair(args, token, head, 2 * pair_of(i), sums[i].x * factor, sums[i].y * factor);
    }
    UNROLL for (int i = 0; i < EACH; i++) {
        *attended_at(args, token, head, 2 * pair_of(i)) = pairs[i];
    }
}
#endif

DEVICE void attend(const Args& args, const Tile& tile) {
    KeyLoader loader;
    start_loading(args, tile, loader);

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
        loader.load_round(args, tile, [](int) { return true; });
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
            rotate_sums<ROW_OCTETS == 1 ? 2 : 4>(sums);
        }
    }

#if PROMPT
    store_rows(args, tile, softmax, row_of);
#else
    merge_warps(args, tile, softmax);
#endif
}

DEVICE void take_tiles(const Args& args) {
    for (u32 block = blockIdx.x;; block += gridDim.x) {
        const Tile tile(args.step, block);
        if (tile.count == 0) {
            return tile.is_first ? await_queries(args) : void();
        }
        attend(args, tile);
        if constexpr (!FIXED_SPLITS) {
            return;
        }
        __syncthreads();
    }
}

KERNEL(attention) {
    take_tiles(args);
    // The next kernel waits only for this one, so the block that starts last keeps it from ending before the prompts'.
    if (FOLLOWS_PROMPTS && blockIdx.x == gridDim.x - 1) {
        await_previous_kernel();
        stamp_time(args.stamp, threadIdx.x == 0);
    }
}
