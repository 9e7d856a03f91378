// One layer's attention cache, in f16. A page is keys [KV_HEADS][PAGE_TOKENS][HEAD_SIZE], values of the same shape,
// and then, under sparse attention, an index key for each block of tokens.
#pragma once
#include "step.cuh"

constexpr int KEYS_SIZE = KV_HEADS * PAGE_TOKENS * HEAD_SIZE;
constexpr int PAGE_SIZE = 2 * KEYS_SIZE + PAGE_TOKENS / BLOCK_TOKENS * INDEX_SIZE;

// A row is page × PAGE_TOKENS + the token's offset in the page.
DEVICE u32 cache_row(const Step* step, const Token& token, int position) {
    return step->page(token, position) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// The value is KEYS_SIZE further on.
DEVICE u16* key_at(u16* cache, u32 row, int kv_head) {
    return cache + (u64)(row / PAGE_TOKENS) * PAGE_SIZE + (kv_head * PAGE_TOKENS + row % PAGE_TOKENS) * HEAD_SIZE;
}

DEVICE u16* index_key_at(u16* cache, u32 row) {
    return cache + (u64)(row / PAGE_TOKENS) * PAGE_SIZE + 2 * KEYS_SIZE + row % PAGE_TOKENS / BLOCK_TOKENS * INDEX_SIZE;
}

// Whether a token has more whole blocks before it than the indexer may keep.
DEVICE bool is_sparse(int position) {
    return INDEX_HEADS > 0 && (position + 1) / BLOCK_TOKENS > BUDGET;
}
