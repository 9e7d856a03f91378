// A block's share of attention: a tile of ROWS (token, head) pairs that have one KV head, and one split of their keys,
// which it takes STAGE_KEYS at a time. src/descriptor/key_splits.rs makes the list of them.
#pragma once
#include "attention_output.cuh"
#include "cache.cuh"
#include "online_softmax.cuh"

constexpr int GROUP = HEADS / KV_HEADS;

// Keys are numbered by position, or under sparse attention by their order on the list.
struct Tile : KeySplit {
    Token first_token;
    u32 kv_head;
    // Whether it is the first that its block takes.
    bool is_first;
    bool sparse;
    int rows;
    int start;
    int end;

    DEVICE Tile(const Step* step, u32 block)
        : KeySplit(step->find(PROMPT ? step->prompt_splits : step->decode_splits, block / KV_HEADS)) {
        first_token = step->at(step->tokens, token);
        // The blocks that have work come first, so they are the ones to start early.
        kv_head = block % KV_HEADS;
        is_first = !FIXED_SPLITS || block == blockIdx.x;
        sparse = !PROMPT && is_sparse(first_token.position);
        rows = ONE_TOKEN ? GROUP : min(ROWS, count * GROUP - first_row);
        const int dense_keys = keys_seen_by(rows - 1);
        const int keys = sparse ? BUDGET * BLOCK_TOKENS + dense_keys % BLOCK_TOKENS : dense_keys;
        const int split_keys = max(divide_up(keys, max(splits, 1) * STAGE_KEYS) * STAGE_KEYS, least_keys);
        start = split * split_keys;
        end = min(keys, start + split_keys);
    }

    // Rows count from the tile's first, and tokens from the piece's.
    DEVICE int token_of(int row) const {
        return ONE_TOKEN ? 0 : (first_row + row) / GROUP;
    }

    DEVICE int head_of(int row) const {
        return kv_head * GROUP + (ONE_TOKEN ? row : (first_row + row) % GROUP);
    }

    DEVICE int keys_seen_by(int row) const {
        return first_token.position + token_of(row) + 1;
    }

    // Where the keys that a row may see in this split end. A sparse token's list is shorter than its position.
    DEVICE int end_for(int row) const {
        return ONE_TOKEN ? end : min(end, keys_seen_by(row));
    }

    DEVICE int rounds() const {
        return divide_up(max(end - start, 0), STAGE_KEYS);
    }

    DEVICE Partial& partial(const Args& args, int row) const {
        return partial_at(args, first_partial + token_of(row) * splits + split, head_of(row));
    }
};

// `r` is the softmax's index of the row.
DEVICE void store_partial(Partial& partial, const OnlineSoftmax& softmax, int r) {
    UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
        const float* pair = softmax.sums[r / 2][d] + r % 2 * 2;
        partial.sums[4 * d + threadIdx.x % 4] = {pair[0], pair[1]};
    }
    if (threadIdx.x % 4 == 0) {
        partial.most_and_total = {softmax.most[r], softmax.total[r]};
    }
}

DEVICE void store_final(const Args& args, int token, int head, const OnlineSoftmax& softmax, int r) {
    const float factor = 1 / softmax.total[r];
    auto column = [](int d) { return 8 * d + threadIdx.x % 4 * 2; };
    u32 pairs[HEAD_SIZE / 8];
    UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
        const float* pair = softmax.sums[r / 2][d] + r % 2 * 2;
        pairs[d] = attended_pair(args, token, head, column(d), pair[0] * factor, pair[1] * factor);
    }
    UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
        u32* out = attended_at(args, token, head, column(d));
        // A lane has the same pair of all four runs, and those are neighbours.
        if constexpr (HEAD_SIZE < 128) {
            *out = pairs[d];
        } else if (d % 16 < 4) {
            *(uint4*)out = {pairs[d], pairs[d + 4], pairs[d + 8], pairs[d + 12]};
        }
    }
}

// Stores the rows of a warp that has met every key of the split. The softmax's row r is the tile's row_of(r).
template <class RowOf>
DEVICE void store_rows(const Args& args, const Tile& tile, const OnlineSoftmax& softmax, RowOf row_of) {
    UNROLL for (int r = 0; r < 2 * TILES; r++) {
        const int row = row_of(r);
        if (row >= tile.rows) {
            continue;
        }
        if (tile.splits == 1) {
            store_final(args, tile.token + tile.token_of(row), tile.head_of(row), softmax, r);
        } else {
            store_partial(tile.partial(args, row), softmax, r);
        }
    }
}
