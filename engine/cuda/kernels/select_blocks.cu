// Sparse attention's indexer: scores a token's blocks and lists the cache rows of the best, in order, then of the tail.
//
// The blocks along y take the tokens in turn. Those along x share one token's scoring, and the last to finish
// chooses; there are several only when each token has a y to itself.
#include "cache.cuh"
#include "formats/bits.cuh"
#include "radix.cuh"

static_assert(INDEX_HEADS <= 8, "the heads are the columns of one `mma`");

// Of the index key for cache row `row`, the quarter-th eight elements of a run of 32, as f16.
DEVICE uint4 load_index_key(const Args& args, u32 row, int run, int quarter) {
    const uint4* vectors = (const uint4*)index_key_at(args.cache, row);
    if constexpr (INDEX_BITS == 16) {
        return vectors[4 * run + quarter];
    } else {
        // See quantised_cache.cuh for the order of the integers.
        const uint4 words = vectors[2 * run + quarter / 2];
        const u32 scale = both_low(index_scales_at(args.cache, row)[run]);
        auto decode = [&](u32 word) { return mul2(to_halves<128>(word >> quarter % 2 * 8 & 0x00ff00ff), scale); };
        return {decode(words.x), decode(words.y), decode(words.z), decode(words.w)};
    }
}

DEVICE void score(const Args& args, const Token& token, int row, int candidates, u32* scores) {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    constexpr int VECTORS = INDEX_SIZE / 32;
    constexpr int WARPS = THREADS / 32;
    uint4 query[VECTORS] = {};
    UNROLL for (int i = 0; i < VECTORS && g < INDEX_HEADS; i++) {
        query[i] = ((const uint4*)args.index_queries)[(row * INDEX_HEADS + g) * INDEX_SIZE / 8 + 4 * i + t];
    }
    for (int first = 16 * (blockIdx.x * WARPS + threadIdx.x / 32); first < candidates;
         first += 16 * gridDim.x * WARPS) {
        auto row_of = [&](int block) { return cache_row(args.step, token, min(block, candidates - 1) * BLOCK_TOKENS); };
        const u32 upper = row_of(first + g);
        const u32 lower = row_of(first + g + 8);
        float dots[4] = {};
        UNROLL for (int i = 0; i < VECTORS; i++) {
            const uint4 a = load_index_key(args, upper, i, t);
            const uint4 b = load_index_key(args, lower, i, t);
            mma(dots, a.x, b.x, a.y, b.y, query[i].x, query[i].y);
            mma(dots, a.z, b.z, a.w, b.w, query[i].z, query[i].w);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            const float sum = warp_reduce<4>(fmaxf(dots[2 * half], 0) + fmaxf(dots[2 * half + 1], 0), Sum());
            if (t == 0 && first + g + 8 * half < candidates) {
                scores[first + g + 8 * half] = ordered(sum);
            }
        }
    }
}

// Calls use(block, score) for the blocks in the fours `first`, `first + stride` and so on, up to block `end`.
// One thread block reads all of a token's scores several times, so each thread keeps many loads in flight.
template <class Use>
DEVICE void visit_scores(const u32* scores, int first, int stride, int end, Use use) {
    constexpr int IN_FLIGHT = 8;
    for (int start = first; 4 * start < end; start += IN_FLIGHT * stride) {
        uint4 loaded[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            loaded[i] = __ldcg((const uint4*)scores + min(start + i * stride, (end - 1) / 4));
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            const u32 four[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
            UNROLL for (int j = 0; j < 4; j++) {
                if (const int block = 4 * (start + i * stride) + j; block < end) {
                    use(block, four[j]);
                }
            }
        }
    }
}

// Among equal scores the earliest blocks are kept.
DEVICE void list_best(const Args& args, const Token& token, int candidates, const u32* scores, u32* cache_rows) {
    __shared__ u32 warp_totals[2][THREADS / 32];
    const Threshold threshold = find_threshold(BUDGET, [&](auto add) {
        visit_scores(scores, threadIdx.x, THREADS, candidates, [&](int, u32 key) { add(key, 1); });
    });
    // From here on a thread has neighbouring blocks, so that the list comes out in order.
    const int fours = divide_up(candidates, 4 * THREADS);
    const int first = threadIdx.x * fours;
    const int end = min(4 * (first + fours), candidates);
    // Above the threshold, and at it.
    u32 counts[2] = {};
    u32 before[2];
    visit_scores(scores, first, 1, end, [&](int, u32 key) {
        counts[0] += key > threshold.key;
        counts[1] += key == threshold.key;
    });
    UNROLL for (int i = 0; i < 2; i++) {
        before[i] = warp_running_sum(counts[i]) - counts[i];
        if (threadIdx.x % 32 == 31) {
            warp_totals[i][threadIdx.x / 32] = before[i] + counts[i];
        }
    }
    __syncthreads();
    for (int warp = 0; warp < threadIdx.x / 32; warp++) {
        before[0] += warp_totals[0][warp];
        before[1] += warp_totals[1][warp];
    }
    u32 next = before[0] + min(before[1], threshold.wanted_at_key);
    visit_scores(scores, first, 1, end, [&](int block, u32 key) {
        if (key > threshold.key || (key == threshold.key && before[1]++ < threshold.wanted_at_key)) {
            cache_rows[next++] = block;
        }
    });
    __syncthreads();
    // Looked up apart, so that no warp waits on the page table once for each of its lanes.
    for (int i = threadIdx.x; i < BUDGET; i += THREADS) {
        cache_rows[i] = cache_row(args.step, token, cache_rows[i] * BLOCK_TOKENS);
    }
    if (threadIdx.x == 0) {
        cache_rows[BUDGET] = cache_row(args.step, token, min(candidates * BLOCK_TOKENS, token.position));
    }
    __syncthreads();
}

KERNEL(select_blocks) {
    __shared__ bool is_last;
    const Step* step = args.step;
    begin(args.stamp);
    u32* scores = (u32*)args.scores + blockIdx.y * args.score_stride.bits;
    for (int row = blockIdx.y; row < step->tokens.count; row += gridDim.y) {
        const Token token = step->at(step->tokens, row);
        if (!is_sparse(token.position)) {
            continue;
        }
        const int candidates = (token.position + 1) / BLOCK_TOKENS;
        score(args, token, row, candidates, scores);
        __threadfence();
        __syncthreads();
        if (gridDim.x > 1) {
            if (threadIdx.x == 0) {
                is_last = atomicAdd((int*)args.arrivals + row, 1) == gridDim.x - 1;
            }
            __syncthreads();
            if (!is_last) {
                return;
            }
            __threadfence();
        }
        list_best(args, token, candidates, scores, (u32*)args.selected + row * (BUDGET + 1));
    }
}
