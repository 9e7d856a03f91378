// Normalises and rotates queries and keys, and appends to the cache. A warp is one head of one token.
#include "cache.cuh"
#include "rotation.cuh"

constexpr int LARGEST = HEAD_SIZE > INDEX_SIZE ? HEAD_SIZE : INDEX_SIZE;

// `read(i)` gives the head's elements. `norm` is null if it has none.
template <int SIZE, class Read>
DEVICE void normalise_and_rotate(const Args& args, Read read, const float* norm, int position, u16* out) {
    __shared__ float staged[THREADS / 32][LARGEST];
    float *head = staged[threadIdx.x / 32], squares = 0;
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = lane; i < SIZE; i += 32) {
        const float value = read(i);
        squares += value * value;
        head[i] = norm ? value * norm[i] : value;
    }
    const float factor = norm ? rsqrtf(warp_reduce(squares, Sum()) / SIZE + args.epsilon.real()) : 1;
    __syncwarp();
    UNROLL for (int pair = lane; pair < SIZE / 2; pair += 32) {
        const bool apart = !NEIGHBOURS && pair < PAIRS;
        const int a = apart ? pair : 2 * pair, b = apart ? pair + PAIRS : 2 * pair + 1;
        float first = factor * head[a], second = factor * head[b];
        if (pair < PAIRS) rotate(first, second, turn_of(position, ((const float*)args.frequencies)[pair]));
        const u32 turned = halves(first, second);
        out[a] = (u16)turned, out[b] = turned >> 16;
    }
}

#if INDEXED
// The slot keeps the sum of the raw keys of the unfinished block. Only one warp of a sequence touches it: that of the
// first token to finish a block, or else of the last token.
DEVICE void pool_index_key(const Args& args, const Token& token, int row) {
    const Step* step = args.step;
    const Sequence sequence = step->at(step->sequences, token.sequence);
    float* kept = (float*)((u8*)args.state + sequence.slot * args.slot_bytes.bits);
    const int start = token.position / BLOCK_TOKENS * BLOCK_TOKENS, end = sequence.position + sequence.count;
    const bool finishes = token.position == start + BLOCK_TOKENS - 1, keeper = start <= sequence.position;
    auto sum = [&](int from, int to, int i) {
        const float* raw = (const float*)args.projections + INDEX_KEY_COLUMN + i;
        float total = from < sequence.position ? kept[i] : 0;
        for (int p = max(from, sequence.position); p < to; p++) total += raw[(u64)(row + p - token.position) * STRIDE];
        return total;
    };
    if (finishes) {
        auto mean = [&](int i) { return sum(start, start + BLOCK_TOKENS, i) / BLOCK_TOKENS; };
        u16* out = index_key_at(args.cache, place_of(step, token, start));
        normalise_and_rotate<INDEX_SIZE>(args, mean, args.index_key_norm, start, out);
    }
    if (keeper && (finishes || token.position == end - 1)) {
        for (int i = threadIdx.x % 32; i < INDEX_SIZE; i += 32)
            kept[i] = sum(end / BLOCK_TOKENS * BLOCK_TOKENS, end, i);
    }
}
#endif

KERNEL(prepare) {
    const Step* step = args.step;
    const int row = blockIdx.x, head = blockIdx.y * (THREADS / 32) + threadIdx.x / 32;
    const bool exists = row < step->tokens.count;
    const Token token = step->find(step->tokens, row);
    const u32 place = exists ? place_of(step, token, token.position) : 0;
    begin_brief(args.stamp);
    if (!exists) return;

    const float* projections = (const float*)args.projections + (u64)row * STRIDE;
    auto from = [&](int column) { return [=](int i) { return projections[column + i]; }; };
    if (head < HEADS) {
        u16* out = (u16*)args.queries + (row * HEADS + head) * HEAD_SIZE;
        normalise_and_rotate<HEAD_SIZE>(args, from(head * HEAD_SIZE * (1 + GATED)), args.query_norm, token.position,
                                        out);
    } else if (const int key = head - HEADS; key < KV_HEADS) {
        u16* out = key_at(args.cache, place, key);
        normalise_and_rotate<HEAD_SIZE>(args, from(KEY_COLUMN + key * HEAD_SIZE), args.key_norm, token.position, out);
    } else if (const int value = key - KV_HEADS; value < KV_HEADS) {
        const float2* pairs = (const float2*)(projections + VALUE_COLUMN + value * HEAD_SIZE);
        u32* out = (u32*)(key_at(args.cache, place, value) + KEYS_SIZE);
        UNROLL for (int i = threadIdx.x % 32; i < HEAD_SIZE / 2; i += 32) out[i] = halves(pairs[i].x, pairs[i].y);
#if INDEXED
    } else if (const int index = value - KV_HEADS; index < INDEX_HEADS) {
        u16* out = (u16*)args.index_queries + (row * INDEX_HEADS + index) * INDEX_SIZE;
        const auto read = from(INDEX_QUERY_COLUMN + index * INDEX_SIZE);
        normalise_and_rotate<INDEX_SIZE>(args, read, args.index_query_norm, token.position, out);
    } else if (index == INDEX_HEADS) {
        pool_index_key(args, token, row);
#endif
    }
}
