// Attention over the paged cache, with the query heads that share KV head y as the rows of the products.
//
// WIDE, for prompts: a block is a tile of (token, head) rows, 16 to a warp, and every warp meets every key.
// Otherwise: a block is one token and a run of its keys, which the warps share out. This form also does sparse
// attention, where it reads only the blocks on the token's list.
#include "attended.cuh"
#include "cache.cuh"

constexpr int GROUP = HEADS / KV_HEADS, WARPS = THREADS / 32;
constexpr int ROWS = WIDE ? 16 * WARPS : 16, STAGE_KEYS = WIDE ? WARP_KEYS : WARP_KEYS * WARPS;
constexpr int PIECES = HEAD_SIZE / 8, ROW_BYTES = 16 * PIECES, STAGE_BYTES = 2 * STAGE_KEYS * ROW_BYTES;

// Where a 16-byte piece lies in shared memory. Pieces move only within their 128 bytes, which keeps the copies whole,
// and so that the same piece of eight rows is in different banks.
DEVICE u32 offset_of(u32 row, u32 piece) { return row * ROW_BYTES + 16 * (piece ^ (row % 8 & PIECES - 1)); }

// A warp's running softmax. Index r is for its rows g and g + 8.
struct Running {
    float sums[HEAD_SIZE / 8][4] = {};
    float most[2] = {-1e30f, -1e30f}, total[2] = {};

    // Takes in WARP_KEYS keys, of which row r may see the first visible[r].
    DEVICE void absorb(const u8* queries, const u8* keys, const u8* values, const int (&visible)[2]) {
        const int lane = threadIdx.x % 32;
        float scores[WARP_KEYS / 8][4] = {};
        UNROLL for (int k = 0; k < HEAD_SIZE / 16; k++) {
            const uint4 q = load_matrices<false>(queries + k / 4 * 128 + offset_of(lane % 16, k % 4 * 2 + lane / 16));
            UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
                const uint4 b = load_matrices<false>(keys + n * 16 * ROW_BYTES + k / 4 * 128 +
                                                     offset_of(lane / 16 * 8 + lane % 8, k % 4 * 2 + lane % 16 / 8));
                mma(scores[2 * n], q.x, q.y, q.z, q.w, b.x, b.y);
                mma(scores[2 * n + 1], q.x, q.y, q.z, q.w, b.z, b.w);
            }
        }
        const float scale = 1.442695f / sqrtf(HEAD_SIZE);
        UNROLL for (int r = 0; r < 2; r++) {
            float next = most[r];
            UNROLL for (int i = 0; i < WARP_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = i / 2 * 8 + lane % 4 * 2 + i % 2 < visible[r] ? score * scale : minus_infinity();
                next = fmaxf(next, score);
            }
            next = warp_reduce<4>(next, Max());
            const float fade = exp2f(most[r] - next);
            most[r] = next, total[r] *= fade;
            UNROLL for (int i = 0; i < WARP_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                total[r] += score = exp2f(score - next);
            }
            UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) sums[d][2 * r] *= fade, sums[d][2 * r + 1] *= fade;
        }
        UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
            const float *a = scores[2 * n], *b = scores[2 * n + 1];
            const u32 p[4] = {halves(a[0], a[1]), halves(a[2], a[3]), halves(b[0], b[1]), halves(b[2], b[3])};
            UNROLL for (int d = 0; d < HEAD_SIZE / 16; d++) {
                const uint4 v = load_matrices<true>(values + n * 16 * ROW_BYTES + d / 4 * 128 +
                                                    offset_of(lane % 16, d % 4 * 2 + lane / 16));
                mma(sums[2 * d], p[0], p[1], p[2], p[3], v.x, v.y);
                mma(sums[2 * d + 1], p[0], p[1], p[2], p[3], v.z, v.w);
            }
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
            out[4 * d + threadIdx.x % 4] = {running.sums[d][2 * r], running.sums[d][2 * r + 1]};
        if (threadIdx.x % 4 == 0) out[HEAD_SIZE / 2] = {running.most[r], running.total[r]};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < GROUP * HEAD_SIZE / 2; i += THREADS) {
        const int row = i / (HEAD_SIZE / 2), column = i % (HEAD_SIZE / 2) * 2, head = blockIdx.y * GROUP + row;
        float most = -1e30f, total = 0, a = 0, b = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) most = fmaxf(most, partials[warp][row][HEAD_SIZE]);
        UNROLL for (int warp = 0; warp < WARPS; warp++) {
            const float *partial = partials[warp][row], weight = exp2f(partial[HEAD_SIZE] - most);
            a += weight * partial[column], b += weight * partial[column + 1], total += weight * partial[HEAD_SIZE + 1];
        }
        if (run.parts == 1) {
            store_attended(args, run.token, head, column, __fdividef(a, total), __fdividef(b, total));
        } else {
            float2* out = (float2*)((float*)args.partials + (blockIdx.x * HEADS + head) * PARTIAL_SIZE);
            out[column / 2] = {a, b};
            if (column == 0) out[HEAD_SIZE / 2] = {most, total};
        }
    }
}

KERNEL(attend) {
    const Step* step = args.step;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
    const KeyRun run = WIDE ? KeyRun{} : step->find(step->key_runs, blockIdx.x);
    const QueryTile tile = WIDE ? step->find(step->query_tiles, blockIdx.x) : QueryTile{run.token, run.parts > 0, 0};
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
                const u16* from = key_at(args.cache, places[i], blockIdx.y) + piece * 8;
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
    begin(args.stamp);
    for (int i = threadIdx.x; i < ROWS * PIECES; i += THREADS) {
        const int row = tile.row + min(i / PIECES, rows - 1), head = blockIdx.y * GROUP + row % GROUP;
        const u16* query = (const u16*)args.queries + ((tile.token + row / GROUP) * HEADS + head) * HEAD_SIZE;
        copy_async(queries + offset_of(i / PIECES, i % PIECES), query + i % PIECES * 8);
    }
    _Pragma("unroll 1") for (int round = 0; round < STAGES - 1; round++) {
        if (!early) {
            load(round, [](int) { return true; });
        } else if (const u32 key = token.position - start - round * STAGE_KEYS;
                   key < STAGE_KEYS && round < rounds && threadIdx.x < 2 * PIECES) {
            const int side = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
            const u16* from = key_at(args.cache, newest, blockIdx.y) + side * KEYS_SIZE + piece * 8;
            copy_async(stages + round * STAGE_BYTES + offset_of(side * STAGE_KEYS + key, piece), from);
        }
        commit_copies();
    }

    Running running;
    const int first_row = tile.row + (WIDE ? 16 * warp : 0) + g, key_offset = WIDE ? 0 : warp * WARP_KEYS;
    for (int round = 0; round < rounds; round++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        load(round + STAGES - 1, [](int) { return true; });
        commit_copies();
        const int first = start + round * STAGE_KEYS + key_offset;
        int visible[2];
        UNROLL for (int r = 0; r < 2; r++) visible[r] =
            (WIDE ? token.position + (first_row + 8 * r) / GROUP + 1 : end) - first;
        const u8* keys = stages + round % STAGES * STAGE_BYTES + key_offset * ROW_BYTES;
        running.absorb(queries + (WIDE ? 16 * warp : 0) * ROW_BYTES, keys, keys + STAGE_KEYS * ROW_BYTES, visible);
    }
    await_copies<0>();
    UNROLL for (int r = 0; r < 2; r++) running.total[r] = warp_reduce<4>(running.total[r], Sum());

    if constexpr (WIDE) {
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = first_row + 8 * r, head = blockIdx.y * GROUP + row % GROUP;
            if (row >= tile.row + rows) break;
            const float factor = 1 / running.total[r];
            UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
                const float* sums = running.sums[d] + 2 * r;
                store_attended(args, tile.token + row / GROUP, head, 8 * d + threadIdx.x % 4 * 2, sums[0] * factor,
                               sums[1] * factor);
            }
        }
    } else {
        merge_warps(args, running, run);
    }
}
