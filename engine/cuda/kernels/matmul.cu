// Weights times activations on the tensor cores, with the weights as the 16-row operand, decoded in registers.
//
// One launch covers several matrices ("segments") that read the same buffer. A warp owns two tiles: neighbours, or the
// same rows of a gate and an up matrix. A block is ROW_WARPS of those by K_WARPS that share out the columns, for up to
// TOKENS rows of activations. Each row has an entry, token × FAN + branch, where a branch is one of the token's experts
// or one of the PARTS into which the columns are cut. Results go to the entry's row, for a later kernel to add up.
#include "step.cuh"
#include "tile.cuh"

enum Finish {
    STORE,     // f32
    SWIGLU,    // f16 silu(gate) × up, scaled down so that outliers fit
    DOWN,      // f32 scaled back up, and by the entry's weight if there are experts
    MIX,       // f16 mean over four streams of σ(result) × normed
};

constexpr float HIDDEN_SCALE = 16;
constexpr int OCTETS = divide_up(TOKENS, 8);

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// By tile, by eight tokens, and then as `mma` has them.
using Sums = float[2][OCTETS][4];

// Adds the product of COLUMNS columns. `activations` points at this lane's first 16 bytes.
template <class A, class B, int COLUMNS, int ROW_BYTES>
DEVICE void accumulate(Sums& sums, const u8* tiles, const u8* tables, const u8* activations, int tokens) {
    const int row = threadIdx.x % 32 / 4 * 2;
    const u8 *second_tile = tiles + TILE_BYTES<A, COLUMNS>, *second_table = tables + (SAME<A, B> ? 0 : A::TABLE);
    UNROLL for (int half = 0; half < COLUMNS / 128; half++) {
        const int run = 4 * half + threadIdx.x % 4;
        const Run<A> first[2] = {Run<A>::load(tiles, row, run), Run<A>::load(tiles, row + 1, run)};
        const Run<B> second[2] = {Run<B>::load(second_tile, row, run), Run<B>::load(second_tile, row + 1, run)};
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            u32 w[2][2][4];
            UNROLL for (int r = 0; r < 2; r++) {
                first[r].decode(eighth, tables, w[0][r]);
                second[r].decode(eighth, second_table, w[1][r]);
            }
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                // Checked seldom, since every branch keeps the compiler from overlapping loads and products.
                if (octet > 0 && octet % 4 == 0 && 8 * octet >= tokens) break;
                const uint4 x = *(const uint4*)(activations + octet * 8 * ROW_BYTES + half * 256 + eighth * 64);
                UNROLL for (int t = 0; t < 2; t++) mma(sums[t][octet], w[t][0][0], w[t][1][0], w[t][0][1], w[t][1][1], x.x, x.y);
                UNROLL for (int t = 0; t < 2; t++) mma(sums[t][octet], w[t][0][2], w[t][1][2], w[t][0][3], w[t][1][3], x.z, x.w);
            }
        }
    }
}

// Leaves the totals in the warps with `k_warp` 0.
DEVICE void add_across_warps(Sums& sums, int k_warp) {
    if constexpr (K_WARPS > 1) {
        float4* shared = (float4*)dynamic_shared() + threadIdx.x;
        __syncthreads();
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            const float* s = sums[i % 2][i / 2];
            if (k_warp > 0) shared[i * THREADS] = {s[0], s[1], s[2], s[3]};
        }
        __syncthreads();
        if (k_warp > 0) return;
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            UNROLL for (int other = 1; other < K_WARPS; other++) {
                const float4 more = shared[i * THREADS + other * 32];
                float* s = sums[i % 2][i / 2];
                s[0] += more.x, s[1] += more.y, s[2] += more.z, s[3] += more.w;
            }
        }
    }
}

DEVICE void finish(const Args& args, const Sums& sums, int segment, int pair, const int* entries, int tokens) {
    const int g = threadIdx.x % 32 / 4, stride = args.output_stride.number();
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (token >= tokens) break;
        const u64 entry = entries[token];
        const float a = sums[0][i / 2][i % 2], b = sums[0][i / 2][i % 2 + 2];
        const float c = sums[1][i / 2][i % 2], d = sums[1][i / 2][i % 2 + 2];
        if constexpr (FINISH == SWIGLU) {
            u32* out = args.output;
            out[entry * stride / 2 + pair * 8 + g] = halves(silu(a) * c / HIDDEN_SCALE, silu(b) * d / HIDDEN_SCALE);
        } else if constexpr (FINISH == MIX) {
            const u16* normed = (const u16*)args.factors + entry * 4 * stride + pair * 8 + g;
            const float sum = sigmoid(a) * from_half(normed[0]) + sigmoid(b) * from_half(normed[stride]) +
                              sigmoid(c) * from_half(normed[2 * stride]) + sigmoid(d) * from_half(normed[3 * stride]);
            ((u16*)args.output)[entry * stride + pair * 8 + g] = (u16)halves(sum / 4, 0);
        } else {
            const float factor = FINISH == STORE ? 1 : HIDDEN_SCALE * (EXPERTS ? ((const float*)args.factors)[entry] : 1);
            float2* out = (float2*)((float*)args.output + entry * stride + args.first_output[segment].number() + pair * 32);
            out[g] = {a * factor, b * factor};
            out[g + 8] = {c * factor, d * factor};
        }
    }
}

template <int BYTES, int WORKERS>
DEVICE void copy_together(u8* to, const u8* from, int worker) {
    UNROLL for (int done = 0; done < BYTES; done += 16 * WORKERS) {
        const int at = done + 16 * worker;
        if (done + 16 * WORKERS <= BYTES || at < BYTES) copy_async(to + at, from + at);
    }
}

// STAGES - 1 rounds of loads are in flight while one is multiplied; with one stage they take turns.
template <class A, class B, bool ROUTED, int STAGES>
DEVICE void multiply(const Args& args, int segment, int block, int* entries) {
    constexpr int COLUMNS = A::HEAD || B::HEAD ? 256 : 128;
    constexpr int A_BYTES = TILE_BYTES<A, COLUMNS>, B_BYTES = TILE_BYTES<B, COLUMNS>;
    constexpr int TABLE_BYTES = A::TABLE + (SAME<A, B> ? 0 : B::TABLE), WEIGHT_BYTES = THREADS / 32 * (A_BYTES + B_BYTES);
    // The padding puts neighbouring tokens in different banks.
    constexpr int ROW_PIECES = K_WARPS * COLUMNS / 8, ROW_BYTES = 16 * ROW_PIECES + 64;
    constexpr int STAGE_BYTES = WEIGHT_BYTES + TOKENS * ROW_BYTES, AHEAD = STAGES > 1 ? STAGES - 1 : 1;
    // The router has just run, so even the weights' addresses must wait for it.
    constexpr bool WAITS_FIRST = ROUTED && FINISH == SWIGLU;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, k_warp = warp % K_WARPS;
    const int pairs = args.pairs[segment].number(), row_blocks = divide_up(pairs, ROW_WARPS);
    const int columns = args.columns[segment].number(), units = divide_up(columns, COLUMNS);
    u8 *tables = dynamic_shared(), *stages = tables + TABLE_BYTES;
    if constexpr (WAITS_FIRST) begin(args.stamp);

    int row_block, expert = 0, part = 0, first, tokens;
    if constexpr (ROUTED) {
        // counters[0] is the number of groups, and counters[1 + e] the number of expert e's tokens.
        const int *counters = args.counters, group = block / row_blocks;
        const int2 found = ((const int2*)args.groups)[group];
        const bool exists = group < counters[0];
        row_block = block % row_blocks, expert = found.x, first = found.y, tokens = exists;
    } else {
        const int groups = args.token_groups.number();
        first = block % groups * TOKENS, part = block / groups % PARTS, row_block = block / groups / PARTS;
        tokens = min(TOKENS, *(const int*)args.tokens - first);
    }
    if (tokens <= 0) {
        if constexpr (!WAITS_FIRST) begin(args.stamp);
        return;
    }

    const int pair = row_block * ROW_WARPS + warp / K_WARPS;
    const int first_unit = units * part / PARTS, end_unit = units * (part + 1) / PARTS;
    const int rounds = divide_up(end_unit - first_unit, K_WARPS);
    const u64 tile = ((u64)expert * pairs + pair) * (FINISH == SWIGLU ? 1 : 2) * units;
    const u8* first_tile = (const u8*)args.first[segment] + tile * A_BYTES;
    const u8* second_tile = FINISH == SWIGLU ? (const u8*)args.second[segment] + tile * B_BYTES : first_tile + units * A_BYTES;
    auto unit_of = [&](int round) { return first_unit + round * K_WARPS + k_warp; };
    auto has_work = [&](int round) { return pair < pairs && unit_of(round) < end_unit; };
    auto stage_of = [&](int round) { return stages + round % STAGES * STAGE_BYTES; };

    auto load_weights = [&](int round) {
        if (!has_work(round)) return;
        u8* to = stage_of(round) + warp * (A_BYTES + B_BYTES);
        copy_together<A_BYTES, 32>(to, first_tile + unit_of(round) * A_BYTES, lane);
        copy_together<B_BYTES, 32>(to + A_BYTES, second_tile + unit_of(round) * B_BYTES, lane);
    };
    auto load_activations = [&](int round) {
        const int start = (first_unit + round * K_WARPS) * COLUMNS;
        for (int i = threadIdx.x; round < rounds && i < tokens * ROW_PIECES; i += THREADS) {
            const int token = i / ROW_PIECES, piece = i % ROW_PIECES, column = start + 8 * piece;
            const u32 row = FINISH == DOWN && EXPERTS ? entries[token] : (u32)entries[token] / FAN;
            const u16* from = (const u16*)args.input + (u64)row * args.input_stride.number();
            // Each 128 columns are stored eighth by eighth, so that four lanes read neighbouring pieces.
            u8* to = stage_of(round) + WEIGHT_BYTES + token * ROW_BYTES + (piece / 16 * 16 + piece % 4 * 4 + piece % 16 / 4) * 16;
            copy_async(to, from + (column < columns ? column : 0), column < columns);
        }
        commit_copies();
    };

    copy_together<A::TABLE, THREADS>(tables, args.first_table[segment], threadIdx.x);
    copy_together<TABLE_BYTES - A::TABLE, THREADS>(tables + A::TABLE, args.second_table[segment], threadIdx.x);
    UNROLL for (int round = 0; round < AHEAD; round++) load_weights(round);
    if constexpr (ROUTED) {
        const int* members = (const int*)args.members + expert * args.member_stride.number() + first;
        for (int i = threadIdx.x; i < TOKENS; i += THREADS) entries[i] = members[i];
        tokens = min(TOKENS, ((const int*)args.counters)[1 + expert] - first);
    } else {
        for (int i = threadIdx.x; i < TOKENS; i += THREADS) entries[i] = (first + i) * FAN + (EXPERTS ? FAN - 1 : part);
    }
    __syncthreads();
    if constexpr (!WAITS_FIRST) begin(args.stamp);
    UNROLL for (int round = 0; round < AHEAD; round++) load_activations(round);

    Sums sums = {};
    for (int round = 0; round < rounds; round++) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        if constexpr (STAGES > 1) load_weights(round + AHEAD), load_activations(round + AHEAD);
        if (has_work(round)) {
            const u8* stage = stage_of(round);
            const u8* activations = stage + WEIGHT_BYTES + lane / 4 % TOKENS * ROW_BYTES + k_warp * COLUMNS * 2 + lane % 4 * 16;
            accumulate<A, B, COLUMNS, ROW_BYTES>(sums, stage + warp * (A_BYTES + B_BYTES), tables, activations, tokens);
        }
        if constexpr (STAGES == 1) __syncthreads(), load_weights(round + 1), load_activations(round + 1);
    }
    add_across_warps(sums, k_warp);
    if (k_warp == 0 && pair < pairs) finish(args, sums, segment, pair, entries, tokens);
}

template <class A, class B, bool ROUTED, int STAGES>
struct Kind {
    static DEVICE void run(const Args& args, int segment, int block, int* entries) {
        multiply<A, B, ROUTED, STAGES>(args, segment, block, entries);
    }
};

template <class... Kinds>
DEVICE void dispatch(const Args& args) {
    __shared__ int entries[TOKENS];
    int segment = 0, index = 0;
    UNROLL for (int next = 1; next < SEGMENTS; next++) segment += blockIdx.x >= args.first_block[next].number();
    const int kind = args.kind[segment].number(), block = blockIdx.x - args.first_block[segment].number();
    ((sizeof...(Kinds) == 1 || kind == index++ ? Kinds::run(args, segment, block, entries) : void()), ...);
}

KERNEL(matmul) { dispatch<KINDS>(args); }
