// Attention over the paged cache, with the query heads that share a KV head as the rows of the products.
//
// WIDE, for prompts: a block is a tile of (token, head) rows, 16 × TILES to a warp, and every warp meets every key.
// Otherwise: a block is one token and a run of its keys, which the warps share out. This form also does sparse
// attention, where it reads only the blocks on the token's list.
#include "attended.cuh"
#include "cache.cuh"
#if PREPARES
#include "fresh_heads.cuh"
#endif

constexpr int GROUP = HEADS / KV_HEADS, WARPS = THREADS / 32;
constexpr int ROWS = WIDE ? 16 * TILES * WARPS : 16, STAGE_KEYS = WIDE ? WARP_KEYS : WARP_KEYS * WARPS;
constexpr int PIECES = HEAD_SIZE / 8, ROW_BYTES = 16 * PIECES, STAGE_BYTES = 2 * STAGE_KEYS * ROW_BYTES;

// A tile or a run. The blocks that have one come first, so they are the ones to start early.
DEVICE u32 item() { return blockIdx.x / KV_HEADS; }
DEVICE u32 kv_head() { return blockIdx.x % KV_HEADS; }

// Where a 16-byte piece lies in shared memory. Pieces move only within their 128 bytes, which keeps the copies whole,
// and so that the same piece of eight rows is in different banks.
DEVICE u32 offset_of(u32 row, u32 piece) { return row * ROW_BYTES + 16 * (piece ^ (row % 8 & PIECES - 1)); }

// A warp's running softmax. Index r is for its row g + 8r.
struct Running {
    float sums[TILES][HEAD_SIZE / 8][4] = {};
    float most[2 * TILES], total[2 * TILES] = {};

    DEVICE Running() { UNROLL for (float& value : most) value = -1e30f; }

    // Takes in WARP_KEYS keys. Row r may see the first visible(r), which is all of them if not `masked`.
    template <class Visible>
    DEVICE void absorb(const u8* queries, const u8* keys, const u8* values, bool masked, Visible visible) {
        const int lane = threadIdx.x % 32;
        float scores[TILES][WARP_KEYS / 8][4] = {};
        UNROLL for (int k = 0; k < HEAD_SIZE / 16; k++) {
            uint4 q[TILES];
            UNROLL for (int m = 0; m < TILES; m++) {
                q[m] = load_matrices<false>(queries + m * 16 * ROW_BYTES + k / 4 * 128 +
                                            offset_of(lane % 16, k % 4 * 2 + lane / 16));
            }
            UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
                const uint4 b = load_matrices<false>(keys + n * 16 * ROW_BYTES + k / 4 * 128 +
                                                     offset_of(lane / 16 * 8 + lane % 8, k % 4 * 2 + lane % 16 / 8));
                UNROLL for (int m = 0; m < TILES; m++) {
                    mma(scores[m][2 * n], q[m].x, q[m].y, q[m].z, q[m].w, b.x, b.y);
                    mma(scores[m][2 * n + 1], q[m].x, q[m].y, q[m].z, q[m].w, b.z, b.w);
                }
            }
        }
        auto score = [&](int r, int i) -> float& { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; };
        if (masked) {
            UNROLL for (int r = 0; r < 2 * TILES; r++) {
                const int seen = visible(r) - lane % 4 * 2;
                UNROLL for (int i = 0; i < WARP_KEYS / 4; i++) {
                    if (i / 2 * 8 + i % 2 >= seen) score(r, i) = minus_infinity();
                }
            }
        }
        const float scale = 1.442695f / sqrtf(HEAD_SIZE);
        UNROLL for (int r = 0; r < 2 * TILES; r++) {
            float next = score(r, 0);
            UNROLL for (int i = 1; i < WARP_KEYS / 4; i++) next = fmaxf(next, score(r, i));
            next = fmaxf(most[r], scale * warp_reduce<4>(next, Max()));
            const float fade = fast_exp2(most[r] - next);
            most[r] = next, total[r] *= fade;
            UNROLL for (int i = 0; i < WARP_KEYS / 4; i++) total[r] += score(r, i) =
                fast_exp2(fmaf(score(r, i), scale, -next));
            UNROLL for (int i = 0; i < HEAD_SIZE / 4; i++) sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= fade;
        }
        UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
            u32 p[TILES][4];
            UNROLL for (int i = 0; i < 4 * TILES; i++) {
                const float* pair = scores[i / 4][2 * n + i % 4 / 2] + i % 2 * 2;
                p[i / 4][i % 4] = halves(pair[0], pair[1]);
            }
            UNROLL for (int d = 0; d < HEAD_SIZE / 16; d++) {
                const uint4 v = load_matrices<true>(values + n * 16 * ROW_BYTES + d / 4 * 128 +
                                                    offset_of(lane % 16, d % 4 * 2 + lane / 16));
                UNROLL for (int m = 0; m < TILES; m++) {
                    mma(sums[m][2 * d], p[m][0], p[m][1], p[m][2], p[m][3], v.x, v.y);
                    mma(sums[m][2 * d + 1], p[m][0], p[m][1], p[m][2], p[m][3], v.z, v.w);
                }
            }
        }
    }

    DEVICE void store_row(const Args& args, int r, int token, int head) const {
        const float factor = 1 / total[r];
        auto column = [](int d) { return 8 * d + threadIdx.x % 4 * 2; };
        u32 pairs[HEAD_SIZE / 8];
        UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
            const float* pair = sums[r / 2][d] + r % 2 * 2;
            pairs[d] = attended_pair(args, token, head, column(d), pair[0] * factor, pair[1] * factor);
        }
        UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
            u32* out = attended_at(args, token, head, column(d));
            // A lane has the same pair of all four runs, and those are neighbours.
            if constexpr (HEAD_SIZE < 128) *out = pairs[d];
            else if (d % 16 < 4) *(uint4*)out = {pairs[d], pairs[d + 4], pairs[d + 8], pairs[d + 12]};
        }
    }
};

// Joins the warps' results for one token, and stores them as final or, if its keys are cut, as partial.
DEVICE void merge_warps(const Args& args, const Running& running, const KeyRun& run) {
    float (*partials)[GROUP][PARTIAL_SIZE] = (float (*)[GROUP][PARTIAL_SIZE])dynamic_shared();
    __syncthreads();
    UNROLL for (int r = 0; r < 2; r++) {
        if (threadIdx.x % 32 / 4 + 8 * r >= GROUP) break;
        float2* out = (float2*)partials[threadIdx.x / 32][threadIdx.x % 32 / 4 + 8 * r];
        UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++)
            out[4 * d + threadIdx.x % 4] = {running.sums[0][d][2 * r], running.sums[0][d][2 * r + 1]};
        if (threadIdx.x % 4 == 0) out[HEAD_SIZE / 2] = {running.most[r], running.total[r]};
    }
    __syncthreads();
    _Pragma("unroll 2") for (int i = threadIdx.x; i < GROUP * HEAD_SIZE / 2; i += THREADS) {
        const int row = i / (HEAD_SIZE / 2), column = i % (HEAD_SIZE / 2) * 2, head = kv_head() * GROUP + row;
        float most = -1e30f, total = 0, a = 0, b = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) most = fmaxf(most, partials[warp][row][HEAD_SIZE]);
        UNROLL for (int warp = 0; warp < WARPS; warp++) {
            const float *partial = partials[warp][row], weight = fast_exp2(partial[HEAD_SIZE] - most);
            a += weight * partial[column], b += weight * partial[column + 1], total += weight * partial[HEAD_SIZE + 1];
        }
        if (run.parts == 1) {
            store_attended(args, run.token, head, column, __fdividef(a, total), __fdividef(b, total));
        } else {
            float2* out = (float2*)((float*)args.partials + (item() * HEADS + head) * PARTIAL_SIZE);
            out[column / 2] = {a, b};
            if (column == 0) out[HEAD_SIZE / 2] = {most, total};
        }
    }
}

KERNEL(attend) {
    const Step* step = args.step;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
    const KeyRun run = WIDE ? KeyRun{} : step->find(step->key_runs, item());
    const QueryTile tile = WIDE ? step->find(step->query_tiles, item()) : QueryTile{run.token, run.parts > 0, 0};
    const Token token = step->at(step->tokens, tile.token);
    if (tile.count == 0) return begin(args.stamp);

    // Keys are numbered by position, or under sparse attention by their order on the list.
    const bool sparse = !WIDE && is_sparse(token.position);
    const int rows = min(ROWS, tile.count * GROUP - tile.row);
    int start = 0, end = token.position + (tile.row + rows - 1) / GROUP + 1;
    if (sparse) end = BUDGET * BLOCK_TOKENS + end % BLOCK_TOKENS;
    if constexpr (!WIDE) {
        const int each = divide_up(end, run.parts * STAGE_KEYS) * STAGE_KEYS;
        start = run.part * each, end = min(end, start + each);
    }
    const int rounds = divide_up(max(end - start, 0), STAGE_KEYS);

    u8 *queries = dynamic_shared(), *stages = queries + ROWS * ROW_BYTES;
    auto load = [&](int round, auto wanted) {
        constexpr int STRIDE_KEYS = THREADS / PIECES, EACH = STAGE_KEYS / STRIDE_KEYS;
        const int first = start + round * STAGE_KEYS, piece = threadIdx.x % PIECES, mine = threadIdx.x / PIECES;
        if (round < rounds) {
            // A dense stage lies within one page.
            const u32 first_place = sparse ? 0 : place_of(step, token, first);
            u32 places[EACH];
            UNROLL for (int i = 0; i < EACH; i++) {
                const int key = min(first + mine + i * STRIDE_KEYS, end - 1);
                const u32* chosen = (const u32*)args.chosen + tile.token * (BUDGET + 1);
                places[i] = sparse ? chosen[key / BLOCK_TOKENS] + key % BLOCK_TOKENS : first_place + key - first;
            }
            UNROLL for (int i = 0; i < EACH; i++) {
                const int key = mine + i * STRIDE_KEYS;
                if (!wanted(first + key)) continue;
                u8* to = stages + round % STAGES * STAGE_BYTES + offset_of(key, piece);
                const u16* from = key_at(args.cache, places[i], kv_head()) + piece * 8;
                copy_async(to, from, first + key < end);
                copy_async(to + STAGE_KEYS * ROW_BYTES, from + KEYS_SIZE, first + key < end);
            }
        }
    };
    // In decoding, all keys but the token's own were written by earlier steps, and need not wait.
    const u32 newest = place_of(step, token, token.position);
    const bool early = DECODE && !sparse;
    _Pragma("unroll 1") for (int round = 0; early && round < STAGES - 1; round++)
        load(round, [&](int key) { return key != token.position; });
#if PREPARES
    const FreshHead fresh(args, token.position);
    begin(args.stamp);
    fresh.make(args, tile.token, kv_head(), [&](int quad, uint2 four) {
        const u32 key = token.position - start, side = fresh.row - GROUP, within = quad % 2 * 8;
        if (fresh.row < GROUP) {
            *(uint2*)(queries + offset_of(fresh.row, quad / 2) + within) = four;
        } else if (start <= token.position && token.position < end) {
            ((uint2*)(key_at(args.cache, newest, kv_head()) + side * KEYS_SIZE))[quad] = four;
            const u32 place =
                key / STAGE_KEYS * STAGE_BYTES + offset_of(side * STAGE_KEYS + key % STAGE_KEYS, quad / 2);
            if (key < (STAGES - 1) * STAGE_KEYS) *(uint2*)(stages + place + within) = four;
        }
    });
    UNROLL for (int round = 0; round < STAGES - 1; round++) commit_copies();
#else
    begin(args.stamp);
    for (int i = threadIdx.x; i < ROWS * PIECES; i += THREADS) {
        const int row = tile.row + min(i / PIECES, rows - 1), head = kv_head() * GROUP + row % GROUP;
        const u16* query = (const u16*)args.queries + ((tile.token + row / GROUP) * HEADS + head) * HEAD_SIZE;
        copy_async(queries + offset_of(i / PIECES, i % PIECES), query + i % PIECES * 8);
    }
    _Pragma("unroll 1") for (int round = 0; round < STAGES - 1; round++) {
        if (!early) {
            load(round, [](int) { return true; });
        } else if (const u32 key = token.position - start - round * STAGE_KEYS;
                   key < STAGE_KEYS && round < rounds && threadIdx.x < 2 * PIECES) {
            const int side = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
            const u16* from = key_at(args.cache, newest, kv_head()) + side * KEYS_SIZE + piece * 8;
            copy_async(stages + round * STAGE_BYTES + offset_of(side * STAGE_KEYS + key, piece), from);
        }
        commit_copies();
    }
#endif

    Running running;
    const int warp_row = WIDE ? 16 * TILES * warp : 0, first_row = tile.row + warp_row + g;
    const int key_offset = WIDE ? 0 : warp * WARP_KEYS,
              seen_by_all = WIDE ? token.position + tile.row / GROUP + 1 : end;
    for (int round = 0; round < rounds; round++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        load(round + STAGES - 1, [](int) { return true; });
        commit_copies();
        const int first = start + round * STAGE_KEYS + key_offset;
        auto visible = [&](int r) { return (WIDE ? token.position + (first_row + 8 * r) / GROUP + 1 : end) - first; };
        const u8* keys = stages + round % STAGES * STAGE_BYTES + key_offset * ROW_BYTES;
        running.absorb(queries + warp_row * ROW_BYTES, keys, keys + STAGE_KEYS * ROW_BYTES,
                       first + WARP_KEYS > seen_by_all, visible);
    }
    await_copies<0>();
    UNROLL for (int r = 0; r < 2 * TILES; r++) running.total[r] = warp_reduce<4>(running.total[r], Sum());

    if constexpr (WIDE) {
        UNROLL for (int r = 0; r < 2 * TILES; r++) {
            const int row = first_row + 8 * r;
            if (row < tile.row + rows)
                running.store_row(args, r, tile.token + row / GROUP, kv_head() * GROUP + row % GROUP);
        }
    } else {
        merge_warps(args, running, run);
    }
}
