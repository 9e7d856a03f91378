// Normalises and rotates queries and keys, and appends to the cache. A warp has WARP_HEADS heads of one token.
#include "cache.cuh"
#include "images.cuh"
#include "projections.cuh"
#include "quantised_cache.cuh"
#include "rope.cuh"

constexpr int LARGEST = HEAD_SIZE > INDEX_SIZE ? HEAD_SIZE : INDEX_SIZE;

// The cosine and sine of each rotated pair that a lane has.
struct Angles {
    float2 of_pairs[PAIRS > 0 ? divide_up(PAIRS, 32) : 1];

    DEVICE Angles(const Args& args, Position position) {
        UNROLL for (int i = 0; 32 * i < PAIRS; i++) {
            const int pair = min(32 * i + (int)threadIdx.x % 32, PAIRS - 1);
            of_pairs[i] = rope_angle(position.of_pair(pair), ((const float*)args.frequencies)[pair]);
        }
    }
};

// `read(i)` gives the head's elements. `norm` is null if it has none.
template <int SIZE, class Read>
DEVICE void normalise_and_rotate(const Args& args, Read read, const float* norm, const Angles& angles, u16* out) {
    __shared__ float staged[THREADS / 32][LARGEST];
    float* head = staged[threadIdx.x / 32];
    float squares = 0;
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = lane; i < SIZE; i += 32) {
        const float value = read(i);
        squares += value * value;
        head[i] = norm ? value * norm[i] : value;
    }
    const float factor = norm ? rsqrtf(warp_reduce(squares, Sum()) / SIZE + args.epsilon.real()) : 1;
    __syncwarp();
    ToHalves to_halves{args.saturations};
    UNROLL for (int i = 0; 32 * i < SIZE / 2; i++) {
        const int pair = 32 * i + lane;
        if (pair >= SIZE / 2) {
            break;
        }
        const bool apart = !NEIGHBOURS && pair < PAIRS;
        const int a = apart ? pair : 2 * pair;
        const int b = apart ? pair + PAIRS : 2 * pair + 1;
        float first = factor * head[a];
        float second = factor * head[b];
        if (32 * i < PAIRS && pair < PAIRS) {
            rotate(first, second, angles.of_pairs[i]);
        }
        const u32 rotated = to_halves(first, second);
        out[a] = (u16)rotated;
        out[b] = rotated >> 16;
    }
}

// The same for a query or a key that then takes the Hadamard rotation of a quantised cache. Here every SIZE is a power
// of two, so the rotation spans the whole head.
template <int SIZE, class Read>
DEVICE RotatedHead<SIZE, SIZE> for_quantised_keys(const Args& args, Read read, const float* norm,
                                                  const Angles& angles) {
    __shared__ u16 staged[THREADS / 32][SIZE];
    u16* head = staged[threadIdx.x / 32];
    normalise_and_rotate<SIZE>(args, read, norm, angles, head);
    __syncwarp();
    return RotatedHead<SIZE, SIZE>([&](int i) { return from_half(head[i]); });
}

// For keys that are cached with BITS each.
template <int SIZE, int BITS, class Read>
DEVICE void store_query(const Args& args, Read read, const float* norm, const Angles& angles, u16* out) {
    if constexpr (BITS < 16) {
        for_quantised_keys<SIZE>(args, read, norm, angles).store_halves(args, out);
    } else {
        normalise_and_rotate<SIZE>(args, read, norm, angles, out);
    }
}

template <int SIZE, int BITS, class Read>
DEVICE void store_key(const Args& args, Read read, const float* norm, const Angles& angles, u16* out, u16* scales) {
    if constexpr (BITS < 16) {
        for_quantised_keys<SIZE>(args, read, norm, angles).template store_quantised<BITS>(args, out, scales);
    } else {
        normalise_and_rotate<SIZE>(args, read, norm, angles, out);
    }
}

#if INDEXED
// The slot keeps the raw keys of blocks that are unfinished, or may become so again, in a ring of INDEX_RING. Only one
// warp of a piece touches the ring: that of the first token to finish a block, or else of the last token.
DEVICE void pool_index_key(const Args& args, const Token& token, int row) {
    const Step* step = args.step;
    const Piece piece = step->at(step->pieces, token.piece);
    float* ring = (float*)((u8*)args.state + piece.slot * args.slot_bytes.bits);
    const int start = token.position / BLOCK_TOKENS * BLOCK_TOKENS;
    const int end = piece.position + piece.count;
    auto kept = [&](int position, int i) -> float& { return ring[position % INDEX_RING * INDEX_SIZE + i]; };
    auto fresh = [&](int position, int i) {
        return value_of(projections_of(args, row + position - token.position) + INDEX_KEY_COLUMN + i);
    };
    const bool finishes = token.position == start + BLOCK_TOKENS - 1;
    if (finishes) {
        auto mean = [&](int i) {
            float sum = 0;
            for (int position = start; position < start + BLOCK_TOKENS; position++) {
                sum += position < piece.position ? kept(position, i) : fresh(position, i);
            }
            return sum / BLOCK_TOKENS;
        };
        const u32 first_row = cache_row(step, token, start);
        const Angles angles(args, position_at(step, token, start));
        store_key<INDEX_SIZE, INDEX_BITS>(args, mean, args.index_key_norm, angles, index_key_at(args.cache, first_row),
                                          index_scales_at(args.cache, first_row));
    }
    if (start <= piece.position && (finishes || token.position == end - 1)) {
        const int first_open = (end - piece.provisional) / BLOCK_TOKENS * BLOCK_TOKENS;
        for (int position = max(first_open, piece.position); position < end; position++) {
            UNROLL for (int i = threadIdx.x % 32; i < INDEX_SIZE; i += 32) {
                kept(position, i) = fresh(position, i);
            }
        }
    }
}
#endif

// Heads are numbered through the queries, the keys, the values, and then any index queries and the index key.
DEVICE void store_head(const Args& args, const Token& token, int row, u32 row_in_cache, int head,
                       const Angles& angles) {
    const Projection* projections = projections_of(args, row);
    auto from = [&](int column) { return [=](int i) { return value_of(projections + column + i); }; };
    if (head < HEADS) {
        u16* out = (u16*)args.queries + (row * HEADS + head) * HEAD_SIZE;
        store_query<HEAD_SIZE, KEY_BITS>(args, from(head * HEAD_SIZE * (1 + GATED)), args.query_norm, angles, out);
    } else if (const int key = head - HEADS; key < KV_HEADS) {
        u16* out = key_at(args.cache, row_in_cache, key);
        u16* scales = scales_at(args.cache, row_in_cache, key);
        store_key<HEAD_SIZE, KEY_BITS>(args, from(KEY_COLUMN + key * HEAD_SIZE), args.key_norm, angles, out, scales);
    } else if (const int value = key - KV_HEADS; value < KV_HEADS && VALUE_BITS < 16) {
        const RotatedHead<HEAD_SIZE, VALUE_ROTATION> rotated(from(VALUE_COLUMN + value * HEAD_SIZE));
        u16* scales = scales_at(args.cache, row_in_cache, value) + VALUE_SCALES_AT;
        rotated.store_quantised<VALUE_BITS>(args, value_at(args.cache, row_in_cache, value), scales);
    } else if (value < KV_HEADS) {
        const Projection* values = projections + VALUE_COLUMN + value * HEAD_SIZE;
        u32* out = (u32*)value_at(args.cache, row_in_cache, value);
        ToHalves to_halves{args.saturations};
        UNROLL for (int i = threadIdx.x % 32; i < HEAD_SIZE / 2; i += 32) {
            const float2 pair = pair_of(values + 2 * i);
            out[i] = to_halves(pair.x, pair.y);
        }
#if INDEXED
    } else if (const int index = value - KV_HEADS; index < INDEX_HEADS) {
        u16* out = (u16*)args.index_queries + (row * INDEX_HEADS + index) * INDEX_SIZE;
        const auto read = from(INDEX_QUERY_COLUMN + index * INDEX_SIZE);
        store_query<INDEX_SIZE, INDEX_BITS>(args, read, args.index_query_norm, angles, out);
    } else if (index == INDEX_HEADS) {
        pool_index_key(args, token, row);
#endif
    }
}

KERNEL(rope_cache) {
    const Step* step = args.step;
    const int row = blockIdx.x;
    const int first_head = (blockIdx.y * (THREADS / 32) + threadIdx.x / 32) * WARP_HEADS;
    if (row >= step->tokens.count) {
        return begin_brief(args.stamp);
    }
    const Token token = step->at(step->tokens, row);
    const u32 row_in_cache = cache_row(step, token, token.position);
    const Angles angles(args, position_at(step, token, token.position));
    // The norms' weights would otherwise come from memory while the step waits.
    if (const int first = 32 * threadIdx.x; row == 0 && first < HEAD_SIZE && args.query_norm.bits) {
        prefetch_line((const float*)args.query_norm + first);
        prefetch_line((const float*)args.key_norm + first);
    }
    begin_brief(args.stamp);

    NO_UNROLL for (int head = first_head; head < first_head + WARP_HEADS; head++) {
        store_head(args, token, row, row_in_cache, head, angles);
        // The next head is staged in the same memory.
        __syncwarp();
    }
}
