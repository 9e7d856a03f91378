// One layer's attention cache. A page is keys [KV_HEADS][PAGE_TOKENS][HEAD_SIZE], values of the same shape, their
// scales if they are quantised, and then, under sparse attention, an index key for each block of tokens.
//
// Keys have KEY_BITS each and values VALUE_BITS: 16 for f16, or else integers as in quantised_cache.cuh. A head of a
// token has SCALE_BYTES of scales, first its key's and then its value's. Index keys have INDEX_BITS, which is 16 or 8,
// and their scales end the page.
#pragma once
#include "step.cuh"

constexpr bool QUANTISED = SCALE_BYTES > 0;
constexpr int KEY_BYTES = HEAD_SIZE * KEY_BITS / 8;
constexpr int VALUE_BYTES = HEAD_SIZE * VALUE_BITS / 8;

// These count 16 bits.
constexpr int KEYS_SIZE = KV_HEADS * PAGE_TOKENS * KEY_BYTES / 2;
constexpr int SCALES_AT = KEYS_SIZE + KV_HEADS * PAGE_TOKENS * VALUE_BYTES / 2;
constexpr int INDEX_KEYS_AT = SCALES_AT + KV_HEADS * PAGE_TOKENS * SCALE_BYTES / 2;
constexpr int INDEX_KEY_SIZE = INDEX_SIZE * INDEX_BITS / 16;
constexpr int INDEX_SCALES = INDEX_BITS < 16 ? INDEX_SIZE / 32 : 0;
constexpr int INDEX_SCALES_AT = INDEX_KEYS_AT + PAGE_TOKENS / BLOCK_TOKENS * INDEX_KEY_SIZE;
constexpr int PAGE_SIZE = INDEX_SCALES_AT + divide_up(PAGE_TOKENS / BLOCK_TOKENS * INDEX_SCALES, 8) * 8;

// A row is page × PAGE_TOKENS + the token's offset in the page.
DEVICE u32 cache_row(const Step* step, const Token& token, int position) {
    return step->page(token, position) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// In an array that starts each page and has BYTES for each head of each token.
template <int BYTES>
DEVICE u16* head_at(u16* cache, u32 row, int kv_head) {
    return cache + (u64)(row / PAGE_TOKENS) * PAGE_SIZE + (kv_head * PAGE_TOKENS + row % PAGE_TOKENS) * (BYTES / 2);
}

// In an f16 cache, the value is KEYS_SIZE further on.
DEVICE u16* key_at(u16* cache, u32 row, int kv_head) {
    return head_at<KEY_BYTES>(cache, row, kv_head);
}
DEVICE u16* value_at(u16* cache, u32 row, int kv_head) {
    return head_at<VALUE_BYTES>(cache, row, kv_head) + KEYS_SIZE;
}
DEVICE u16* scales_at(u16* cache, u32 row, int kv_head) {
    return head_at<SCALE_BYTES>(cache, row, kv_head) + SCALES_AT;
}

// In an array that starts each page and has SIZE elements for each block of tokens.
template <int SIZE>
DEVICE u16* block_at(u16* cache, u32 row) {
    return cache + (u64)(row / PAGE_TOKENS) * PAGE_SIZE + row % PAGE_TOKENS / BLOCK_TOKENS * SIZE;
}

DEVICE u16* index_key_at(u16* cache, u32 row) {
    return block_at<INDEX_KEY_SIZE>(cache, row) + INDEX_KEYS_AT;
}
DEVICE u16* index_scales_at(u16* cache, u32 row) {
    return block_at<INDEX_SCALES>(cache, row) + INDEX_SCALES_AT;
}

// Whether a token has more whole blocks before it than the indexer may keep.
DEVICE bool is_sparse(int position) {
    return INDEX_HEADS > 0 && (position + 1) / BLOCK_TOKENS > BUDGET;
}
