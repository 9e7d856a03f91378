// The warpgroup of gemm.cu that finds the block's jobs and fills the ring with them.
#pragma once
#include "expert_cache.cuh"
#include "gemm_jobs.cuh"

// An expert's weights are read once if its tokens fit one job, and should not push the activations out of the L2 cache.
constexpr bool READS_WEIGHTS_ONCE = EXPERTS && TOKENS < 128;

// Which rows, columns and tokens a job has.
struct JobExtent {
    u32 segment = 0;
    u32 row_block = 0;
    u32 part = 0;
    u32 expert = 0;
    // Its first token, among the step's or the expert's.
    u32 first = 0;
    int tokens = 0;
    bool routed = false;

    // The block's `job_number`-th job. Only the last segment can be routed. counters[0] is its number of groups, and
    // counters[1 + e] expert e's tokens.
    DEVICE JobExtent(const Args& args, u32 job_number, u32 token_count, u32 routed_groups) {
        // The first jobs are the shared expert's, which take longest. They go to the blocks that have fewest jobs.
        u32 job = job_number == 0 ? gridDim.x - 1 - blockIdx.x : job_number * gridDim.x + blockIdx.x;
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

// The first four lanes of each warp copy one of a job's tiles each.
struct JobTile {
    const u32 pair = threadIdx.x / 32 * 2 + threadIdx.x / 2 % 2;
    const u32 side = threadIdx.x % 2;
    // These are the job's.
    u32 pairs;
    u32 first_round;
    u32 rounds;
    TileSize sizes[2];
    // From its first round on.
    const u8* weights;

    DEVICE JobTile(const Args& args, const JobExtent& extent) {
        const u32 segment = extent.segment;
        const u32 all_pairs = args.pairs[segment].number();
        const u32 first_pair = extent.row_block * JOB_PAIRS;
        pairs = min(JOB_PAIRS, all_pairs - first_pair);
        // Parts are split between units.
        const u32 all_rounds = args.columns[segment].number() / 128;
        const u32 even = all_rounds % 2 ? 1 : 2;
        first_round = all_rounds / even * extent.part / PARTS * even;
        rounds = all_rounds / even * (extent.part + 1) / PARTS * even - first_round;
        UNROLL for (int i = 0; i < 2; i++) {
            sizes[i] = {(u32)args.heads[2 * segment + i].number(), (u32)args.bodies[2 * segment + i].number()};
        }

        // For cached experts, `args.first` and `args.second` are offsets from the expert's location.
        const u64 base = CACHED && extent.routed ? (u64)((const Location*)args.locations)[extent.expert].weights : 0;
        const u64 row_pair = (u64)(CACHED ? 0 : extent.expert) * all_pairs + first_pair + pair;
        const u64 rounds_before = (EPILOGUE == SWIGLU ? row_pair : 2 * row_pair + side) * all_rounds + first_round;
        const u8* matrix = (const u8*)(base + (side ? args.second : args.first)[segment].bits);
        weights = matrix + rounds_before * size().body + rounds_before / 2 * size().head;
    }

    static DEVICE bool is_copier() {
        return threadIdx.x % 32 < 4;
    }

    DEVICE TileSize size() const {
        return side ? sizes[1] : sizes[0];
    }

    DEVICE u32 pair_bytes(u32 stage_rounds) const {
        return sizes[0].of_rounds(stage_rounds) + sizes[1].of_rounds(stage_rounds);
    }

    // Four, two or one, whichever fits. Larger copies cost fewer instructions, and the memory serves them faster.
    DEVICE u32 stage_rounds(u32 panel_bytes) const {
        const u32 two_rounds = 4 * panel_bytes + pairs * pair_bytes(2);
        return 2 * two_rounds <= STAGE_BYTES ? 4 : two_rounds <= STAGE_BYTES ? 2 : 1;
    }
};

// Waits for the previous kernel. Its last jobs leave much of the memory's bandwidth idle, so the first weights are
// asked into the L2 cache before that, unless that kernel is the one that chooses the experts or brings them.
DEVICE void begin_loading(const Args& args) {
    constexpr bool KNOWS_JOBS = !CACHED && !(EXPERTS && EPILOGUE == SWIGLU);
    constexpr int JOBS = !KNOWS_JOBS ? 0 : EXPERTS ? 2 : 1;
    constexpr u32 ROUNDS = EXPERTS ? 6 : 2;
    NO_UNROLL for (int job_number = 0; job_number < JOBS; job_number++) {
        const JobExtent extent(args, job_number, *(const int*)args.tokens, EXPERTS ? *(const int*)args.counters : 0);
        if (extent.tokens == 0) {
            break;
        }
        if (const JobTile tile(args, extent); JobTile::is_copier() && tile.pair < tile.pairs) {
            prefetch_bulk(tile.weights, tile.size().of_rounds(min(tile.rounds, ROUNDS)));
        }
    }
    begin(args.stamp);
}

// A thread copies the same 16 bytes of every eighth token. `rows` are where those tokens start in the input.
DEVICE void copy_round_input(u8* to, const u16* from, const u32 (&rows)[TOKENS / 8], int tokens) {
    from = opaque(from);
    UNROLL for (int i = 0; i < TOKENS / 8; i++) {
        // Most experts' jobs can skip the second half's instructions.
        if (EXPERTS && i == TOKENS / 16 && tokens <= TOKENS / 2) {
            break;
        }
        const bool wanted = (int)threadIdx.x / 16 + 8 * i < tokens;
        copy_async_if(wanted, to + 8 * PANEL_ROW_BYTES * i, from + rows[i], true);
    }
}

// Describes a job to the other warpgroups, and fills stages with it.
DEVICE void load_job(const Args& args, Common& common, Ring& ring, const JobExtent& extent, u32 slot) {
    const u32 vector = threadIdx.x % 16;
    const u32 first_token = threadIdx.x / 16;
    Job& job = common.jobs[slot];
    // The 16 threads that copy the same tokens each look up one of them.
    const u32 own_token = (first_token + 8 * vector) % TOKENS;
    const u32 output_row = extent.output_row(args, own_token);
    job.output_rows[own_token] = output_row;
    u32 rows[TOKENS / 8];
    UNROLL for (int i = 0; i < TOKENS / 8; i++) {
        rows[i] = __shfl_sync(WARP, input_row(args, output_row), first_token % 2 * 16 + i);
    }

    const JobTile tile(args, extent);
    const u32 panel_bytes = PANEL_ROW_BYTES * job_width(extent.tokens, extent.routed);
    const u32 stage_rounds = tile.stage_rounds(panel_bytes);
    if (threadIdx.x == 0) {
        job.segment = extent.segment;
        job.first_pair = extent.row_block * JOB_PAIRS;
        job.pairs = tile.pairs;
        job.rounds = tile.rounds;
        job.stage_rounds = stage_rounds;
        job.tokens = extent.tokens;
#if SCALED
        job.scales = scales_of(args, extent.segment, extent.expert);
#endif
    }
    arrive(&common.described[slot]);

    const u32 pair_at = 2 * stage_rounds * panel_bytes + tile.pair * tile.pair_bytes(stage_rounds);
    const u32 tile_at = pair_at + tile.side * tile.sizes[0].of_rounds(stage_rounds);
    const u32 vector_at = vector / 8 * panel_bytes + first_token * PANEL_ROW_BYTES + 16 * (vector % 8 ^ first_token);
    const u16* input = (const u16*)args.input + tile.first_round * 128 + 8 * vector;
    const u8* weights = tile.weights;
    NO_UNROLL for (u32 round = 0; round < tile.rounds; round += stage_rounds, ring.advance()) {
        const u32 rounds = min(stage_rounds, tile.rounds - round);
        u64* filled = &common.filled[ring.index];
        await_barrier(&common.emptied[ring.index], ring.parity ^ 1);
        if (JobTile::is_copier()) {
            // A stage that starts within a unit leaves the head's place empty.
            const u32 skipped = round % 2 * tile.size().head;
            const u32 bytes = tile.pair < tile.pairs ? tile.size().of_rounds(rounds) - skipped : 0;
            expect_bytes(filled, bytes);
            if (bytes > 0) {
                copy_bulk<READS_WEIGHTS_ONCE>(ring.stage() + tile_at + skipped, weights, bytes, filled);
            }
            weights += bytes;
        }
        NO_UNROLL for (u32 done = 0; done < rounds; done++, input += 128) {
            copy_round_input(ring.stage() + vector_at + 2 * done * panel_bytes, input, rows, extent.tokens);
        }
        arrive_after_copies(filled);
    }
}

DEVICE void load_jobs(const Args& args, Common& common, Ring ring) {
    begin_loading(args);
    const u32 token_count = *(const int*)args.tokens;
    const u32 routed_groups = EXPERTS ? *(const int*)args.counters : 0;
    for (u32 job_number = 0;; job_number++) {
        const JobExtent extent(args, job_number, token_count, routed_groups);
        const u32 slot = job_number % JOB_SLOTS;
        if (extent.tokens == 0) {
            common.jobs[slot].tokens = 0;
            arrive(&common.described[slot]);
            commit_copies();
            await_copies<0>();
            return;
        }
        load_job(args, common, ring, extent, slot);
    }
}
