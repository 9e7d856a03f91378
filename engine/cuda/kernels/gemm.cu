// Matmuls of many tokens on Hopper, by wgmma with the decoded weights as its register operand.
//
// Persistent blocks take the jobs in turn. A job is eight pairs of tiles by up to TOKENS rows of activations. One
// warpgroup fills a ring of stages, each of 128 columns, and runs ahead into the next job while two others multiply.
#include "epilogue.cuh"
#include "expert_cache.cuh"
#include "tile.cuh"

constexpr int JOB_PAIRS = 8;
// A stage's activations are two panels of 64 columns, as wgmma reads them. Each pair's weights follow.
constexpr int PANEL_BYTES = 128 * TOKENS;
constexpr int WEIGHTS_AT = 2 * PANEL_BYTES;
// The loader is at most STAGES + 1 jobs ahead.
constexpr int JOB_SLOTS = 8;
static_assert(STAGES + 2 <= JOB_SLOTS);
static_assert(!FILLS_CACHE, "only the matmuls of few tokens fill the expert cache");

struct Job {
    int segment;
    int first_pair;
    int pairs;
    int rounds;
    int tokens;  // A job of none ends the block.
    u32 output_rows[TOKENS];
#if SCALED
    float2 scales;
#endif
};

struct Common {
    u64 filled[STAGES];
    u64 emptied[STAGES];
    u64 described[JOB_SLOTS];
    Job jobs[JOB_SLOTS];
};

struct Ring {
    u8* stages;
    u32 index = 0;
    u32 parity = 0;

    DEVICE u8* stage() const {
        return stages + index * STAGE_BYTES;
    }
    DEVICE void advance() {
        if (++index == STAGES) {
            index = 0;
            parity ^= 1;
        }
    }
};

// Which rows, columns and tokens a job has.
struct JobExtent {
    u32 segment = 0;
    u32 row_block = 0;
    u32 part = 0;
    u32 expert = 0;
    u32 first = 0;
    int tokens = 0;
    bool routed = false;

    // Only the last segment can be routed. counters[0] is its number of groups, and counters[1 + e] expert e's tokens.
    DEVICE JobExtent(const Args& args, u32 job, u32 token_count, u32 routed_groups) {
        const u32 token_groups = (token_count + TOKENS - 1) / TOKENS;
        for (; segment < SEGMENTS; segment++) {
            const u32 row_blocks = divide_up(args.pairs[segment].number(), JOB_PAIRS);
            routed = EXPERTS && segment == SEGMENTS - 1;
            const u32 jobs = row_blocks * (routed ? routed_groups : token_groups * PARTS);
            if (job >= jobs) {
                job -= jobs;
            } else if (routed) {
                const int2 group = ((const int2*)args.groups)[job / row_blocks];
                row_block = job % row_blocks;
                expert = group.x;
                first = group.y;
                tokens = min(TOKENS, ((const int*)args.counters)[1 + expert] - (int)first);
                return;
            } else {
                first = job % token_groups * TOKENS;
                part = job / token_groups % PARTS;
                row_block = job / token_groups / PARTS;
                tokens = min(TOKENS, (int)(token_count - first));
                return;
            }
        }
    }

    DEVICE u32 output_row(const Args& args, int token) const {
        token = first + min(token, tokens - 1);
        return routed ? ((const u32*)args.members)[expert * args.member_stride.number() + token]
                      : unrouted_output_row(token, part);
    }
};

// A thread copies the same 16 bytes of every eighth token, and four lanes of each warp copy a tile each.
DEVICE void load(const Args& args, Common& common, Ring ring) {
    const u32 vector = threadIdx.x % 16;
    const u32 first_token = threadIdx.x / 16;
    const u32 lane = threadIdx.x % 32;
    const u32 pair = threadIdx.x / 32 * 2 + lane / 2 % 2;
    const u32 side = lane % 2;
    const u32 vector_at = vector / 8 * PANEL_BYTES + first_token * 128 + 16 * (vector % 8 ^ first_token);
    const u32 token_count = *(const int*)args.tokens;
    const u32 routed_groups = EXPERTS ? *(const int*)args.counters : 0;
    for (u32 job_number = 0;; job_number++) {
        const JobExtent extent(args, blockIdx.x + job_number * gridDim.x, token_count, routed_groups);
        Job& job = common.jobs[job_number % JOB_SLOTS];
        if (threadIdx.x == 0) {
            job.tokens = extent.tokens;
        }
        if (extent.tokens == 0) {
            arrive(&common.described[job_number % JOB_SLOTS]);
            commit_copies();
            await_copies<0>();
            return;
        }

        u32 rows[TOKENS / 8];
        UNROLL for (int i = 0; i < TOKENS / 8; i++) {
            rows[i] = extent.output_row(args, first_token + 8 * i);
        }
        UNROLL for (int i = 0; i < TOKENS / 8; i++) {
            if (vector == 0) {
                job.output_rows[first_token + 8 * i] = rows[i];
            }
            rows[i] = input_row(args, rows[i]);
        }
        // Parts are split between units, and a unit's heads come with its first 128 columns.
        const u32 segment = extent.segment;
        const u32 all_pairs = args.pairs[segment].number();
        const u32 first_pair = extent.row_block * JOB_PAIRS;
        const u32 pairs = min(JOB_PAIRS, all_pairs - first_pair);
        const u32 all_rounds = args.columns[segment].number() / 128;
        const u32 even = all_rounds % 2 ? 1 : 2;
        const u32 start = all_rounds / even * extent.part / PARTS * even;
        const u32 end = all_rounds / even * (extent.part + 1) / PARTS * even;
        if (threadIdx.x == 0) {
            job.segment = segment;
            job.first_pair = first_pair;
            job.pairs = pairs;
            job.rounds = end - start;
#if SCALED
            job.scales = scales_of(args, segment, extent.expert);
#endif
        }
        arrive(&common.described[job_number % JOB_SLOTS]);

        const u32 first_bytes = args.heads[2 * segment].number() + args.bodies[2 * segment].number();
        const u32 pair_bytes =
            first_bytes + args.heads[2 * segment + 1].number() + args.bodies[2 * segment + 1].number();
        const u32 head = args.heads[2 * segment + side].number();
        const u32 body = args.bodies[2 * segment + side].number();
        // For cached experts, `args.first` and `args.second` are offsets from the expert's location.
        const u64 base = CACHED && extent.routed ? (u64)((const Location*)args.locations)[extent.expert].weights : 0;
        const u64 row_pair = (u64)(CACHED ? 0 : extent.expert) * all_pairs + first_pair + pair;
        const u64 round_before = (EPILOGUE == SWIGLU ? row_pair : 2 * row_pair + side) * all_rounds + start;
        const u8* matrix = (const u8*)(base + (side ? args.second : args.first)[segment].bits);
        const u8* weights = matrix + round_before * body + round_before / 2 * head;
        const u32 weights_at = WEIGHTS_AT + pair * pair_bytes + side * first_bytes;
        for (u32 round = start; round < end; round++, ring.advance()) {
            u64* filled = &common.filled[ring.index];
            await_barrier(&common.emptied[ring.index], ring.parity ^ 1);
            if (const u32 skipped = round % 2 * head, bytes = pair < pairs ? head + body - skipped : 0; lane < 4) {
                expect_bytes(filled, bytes);
                if (bytes > 0) {
                    copy_bulk<false>(ring.stage() + weights_at + skipped, weights, bytes, filled);
                }
                weights += bytes;
            }
            const u16* from = (const u16*)args.input + round * 128 + 8 * vector;
            UNROLL for (int i = 0; i < TOKENS / 8; i++) {
                const bool wanted = (int)first_token + 8 * i < extent.tokens;
                copy_async_if(wanted, ring.stage() + vector_at + 1024 * i, from + rows[i], true);
            }
            arrive_after_copies(filled);
        }
    }
}

template <class A, class B, int OCTETS>
DEVICE void multiply(const Args& args, Common& common, const Job& job, Ring& ring, const u8* tables) {
    constexpr int A_BYTES = 16 * A::HEAD + 64 * A::BODY;
    constexpr int PAIR_BYTES = A_BYTES + 16 * B::HEAD + 64 * B::BODY;
    const int warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0);
    const int row = threadIdx.x % 32 / 4 * 2;
    const int rounds = job.rounds;
    const u32 weights_at = WEIGHTS_AT + min(warp, job.pairs - 1) * PAIR_BYTES;
    const u8* first_table = tables + args.tables_at[2 * job.segment].number();
    const u8* second_table = tables + args.tables_at[2 * job.segment + 1].number();
    Sums<OCTETS> sums = {};
    Run<A> first[2];
    Run<B> second[2];
    NO_UNROLL for (int round = 0; round < rounds; round++, ring.advance()) {
        await_barrier(&common.filled[ring.index], ring.parity);
        publish_to_async();
        const u8* stage = ring.stage();
        UNROLL for (int r = 0; r < 2; r++) {
            first[r].load_half(stage + weights_at, row + r, round % 2);
            second[r].load_half(stage + weights_at + A_BYTES, row + r, round % 2);
        }
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            u32 w[2][2][4];
            UNROLL for (int r = 0; r < 2; r++) {
                first[r].decode(eighth, first_table, w[0][r]);
                second[r].decode(eighth, second_table, w[1][r]);
            }
            UNROLL for (int i = 0; i < 16; i++) {
                settle(w[i / 8][i / 4 % 2][i % 4]);
            }
            wgmma_fence();
            UNROLL for (int i = 0; i < 4; i++) {
                const int t = i % 2;
                const int k = i / 2 * 2;
                const u8* x = stage + eighth / 2 * PANEL_BYTES + eighth % 2 * 64 + k * 16;
                wgmma(sums[t], w[t][0][k], w[t][1][k], w[t][0][k + 1], w[t][1][k + 1], x);
            }
            wgmma_commit();
            // The assembler keeps a matmul's operands safe only in straight code, so none may run into the next round.
            if (eighth < 3) {
                wgmma_wait<1>();
            } else {
                wgmma_wait<0>();
            }
        }
        if (threadIdx.x % 32 == 0) {
            arrive(&common.emptied[ring.index]);
        }
    }
    UNROLL for (int i = 0; i < 8 * OCTETS; i++) {
        settle(sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4]);
    }
    if (warp < job.pairs) {
#if SCALED
        apply_scales<OCTETS>(sums, job.scales);
#endif
        epilogue<OCTETS>(args, sums, job.segment, job.first_pair + warp, job.output_rows, job.tokens);
    }
}

template <class A, class B, bool ROUTED>
struct Kind {
    static DEVICE void run(const Args& args, Common& common, const Job& job, Ring& ring, const u8* tables) {
        if constexpr (ROUTED) {
            if (job.tokens <= TOKENS / 2) {
                return multiply<A, B, TOKENS / 16>(args, common, job, ring, tables);
            }
        }
        multiply<A, B, TOKENS / 8>(args, common, job, ring, tables);
    }
};

template <class... Kinds>
DEVICE void work(const Args& args, Common& common, Ring ring, const u8* tables) {
    for (u32 job_number = 0;; job_number++) {
        await_barrier(&common.described[job_number % JOB_SLOTS], job_number / JOB_SLOTS % 2);
        const Job& job = common.jobs[job_number % JOB_SLOTS];
        if (job.tokens == 0) {
            return;
        }
        int index = 0;
        const int kind = args.kind[job.segment].number();
        ((sizeof...(Kinds) == 1 || kind == index++ ? Kinds::run(args, common, job, ring, tables) : void()), ...);
    }
}

KERNEL(gemm) {
    __shared__ Common common;
    u8* stages = dynamic_shared() + (-shared_address(dynamic_shared()) & 1023);
    u8* tables = stages + STAGES * STAGE_BYTES;
    if (threadIdx.x < STAGES) {
        prepare_barrier(&common.filled[threadIdx.x], 128 + 2 * JOB_PAIRS);
    }
    if (threadIdx.x < STAGES) {
        prepare_barrier(&common.emptied[threadIdx.x], JOB_PAIRS);
    }
    if (threadIdx.x < JOB_SLOTS) {
        prepare_barrier(&common.described[threadIdx.x], 128);
    }
    publish_to_async();
    UNROLL for (int table = 0; table < 2 * SEGMENTS; table++) {
        for (int i = threadIdx.x; i < args.table_bytes[table].number() / 16; i += THREADS) {
            ((uint4*)(tables + args.tables_at[table].number()))[i] = ((const uint4*)args.tables[table])[i];
        }
    }
    __syncthreads();
    begin(args.stamp);
    if (threadIdx.x < 128) {
        keep_registers<56>();
        load(args, common, {stages});
    } else {
        keep_registers<224>();
        work<KINDS>(args, common, {stages}, tables);
    }
}
