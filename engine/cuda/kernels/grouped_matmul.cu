// The experts' matmuls for a few sequences on Hopper, in groups of up to eight TOKENS. matmul.cu is its portable twin.
//
// A job is one pair of tiles for one group of tokens. Each persistent block has an equal range of the jobs, so all
// blocks end together, and it keeps a ring of whole jobs in flight, so the memory never waits for a block to start.
// Its K_WARPS share out a job's columns, and each has the same 256 in every job. A warp therefore holds its
// activations in registers, and loads them again only when the group changes.
//
// If the experts are CACHED, a missed one is read straight from the host's memory. If FILLS_CACHE, each warp then
// stores what it has read in the expert's new slot.
#include "accumulate.cuh"
#include "expert_group.cuh"
#include "grouped_jobs.cuh"
#include "stored_sums.cuh"
#include "tile_pair.cuh"

static_assert(OCTETS == 1 && THREADS == 32 * K_WARPS && !BY_RANK);

// Of 128 columns each. A warp has one unit of a format with heads.
constexpr int WARP_HALVES = 2;
constexpr int HALVES = K_WARPS * WARP_HALVES;
// The router has just run, so even the number of jobs must wait for it.
constexpr bool WAITS_FIRST = EPILOGUE == SWIGLU;

// What a block keeps beside its stages.
struct Common {
    u64 filled[SEGMENTS][MAX_STAGES];
    u32 output_rows[TOKENS];
    // The first warp adds up one job's sums while the others store the next one's.
    StoredSums sums[2][K_WARPS];
};

// A warp's 128 columns of a group's tokens, as `load_matrices` would give them from shared memory.
struct HeldInput {
    uint4 eighths[4];

    // `row` is that of the token in this lane's column of the `mma`.
    DEVICE void load(const u16* row) {
        const u32* pairs = (const u32*)row + threadIdx.x % 4;
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            const u32* at = pairs + 16 * eighth;
            eighths[eighth] = {at[0], at[4], at[8], at[12]};
        }
    }
};

// A matrix has PAIRS pairs of tiles.
template <class A, class B, bool ROUTED, int PAIRS, int STAGES>
struct Kind {
    static constexpr int FIRST_BYTES = HALVES * HALF_BYTES<A>;
    static constexpr int SECOND_BYTES = HALVES * HALF_BYTES<B>;
    static_assert(TABLES_BYTES<A, B> == 0);

    const Args& args;
    Common& common;
    const int segment;
    const JobRange range;
    // The shuffle tells the compiler that it is the same for the whole warp, which frees registers.
    const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);

    DEVICE u8* stage_of(u32 job) const {
        return dynamic_shared() + (job - range.first) % STAGES * (FIRST_BYTES + SECOND_BYTES);
    }

    DEVICE u64* barrier_of(u32 job) const {
        return &common.filled[segment][(job - range.first) % STAGES];
    }

    // The last warp does this, as the first has the sums to add up.
    DEVICE void load_weights(u32 job) const {
        if (threadIdx.x != THREADS - 32 || job >= range.end) {
            return;
        }
        const u32 expert = ROUTED ? ((const int2*)args.groups)[job / PAIRS].x : 0;
        const u8* base = ROUTED && CACHED ? ((const Location*)args.locations)[expert].weights : nullptr;
        const TilePair tiles(args, segment, (u64)base, expert, job % PAIRS, FIRST_BYTES, SECOND_BYTES);
        expect_bytes(barrier_of(job), FIRST_BYTES + SECOND_BYTES);
        copy_bulk<ROUTED>(stage_of(job), tiles.first, FIRST_BYTES, barrier_of(job));
        copy_bulk<ROUTED>(stage_of(job) + FIRST_BYTES, tiles.second, SECOND_BYTES, barrier_of(job));
    }

    DEVICE Group group_of(u32 job) const {
        if constexpr (ROUTED) {
            return find_group(args, job / PAIRS, false);
        }
        const u32 first = job / PAIRS * TOKENS;
        const int tokens = min(TOKENS, *(const int*)args.tokens - (int)first);
        return {0, 0, first, tokens, unrouted_output_row(first + threadIdx.x % TOKENS, 0)};
    }

    // Columns of the `mma` that have no token of their own repeat the last.
    DEVICE void load_input(HeldInput (&inputs)[WARP_HALVES], const Group& group) const {
        const int token = min((int)threadIdx.x % 32 / 4, group.tokens - 1);
        const u32 row = __shfl_sync(WARP, input_row(args, group.output_row), token);
        UNROLL for (int half = 0; half < WARP_HALVES; half++) {
            inputs[half].load((const u16*)args.input + row + (warp * WARP_HALVES + half) * 128);
        }
    }

    // Stores this warp's columns of a job in the slot of a missed expert.
    DEVICE void fill_slot(u32 job, const u8* slot) const {
        constexpr int OF_FIRST = FIRST_BYTES / K_WARPS;
        constexpr int OF_SECOND = SECOND_BYTES / K_WARPS;
        const TilePair to(args, segment, (u64)slot, 0, job % PAIRS, FIRST_BYTES, SECOND_BYTES);
        store_tile<OF_FIRST>((u8*)to.first + warp * OF_FIRST, stage_of(job) + warp * OF_FIRST);
        store_tile<OF_SECOND>((u8*)to.second + warp * OF_SECOND, stage_of(job) + FIRST_BYTES + warp * OF_SECOND);
    }

    // Adds up a job's sums and stores its results. The first warp does this.
    DEVICE void finish(u32 job, const Group& group) const {
        Sums<1> sums = {};
        UNROLL for (const StoredSums& of_warp : common.sums[job % 2]) {
            of_warp.add_to(sums);
        }
#if SCALED
        apply_scales<1>(sums, scales_of(args, segment, group.expert));
#endif
        epilogue<1>(args, sums, segment, job % PAIRS, common.output_rows, group.tokens);
    }

    // This warp's columns of a job.
    DEVICE void multiply(u32 job, const HeldInput (&inputs)[WARP_HALVES]) const {
        Sums<1> sums = {};
        UNROLL for (int half = 0; half < WARP_HALVES; half++) {
            Runs<A, B> runs;
            runs.load(stage_of(job), stage_of(job) + FIRST_BYTES, warp * WARP_HALVES + half);
            UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                u32 weights[2][2][4];
                runs.decode(eighth, nullptr, nullptr, weights);
                multiply_octet<1>(sums, 0, weights, inputs[half].eighths[eighth]);
            }
        }
        common.sums[job % 2][warp].store(sums);
    }

    // Takes the jobs from `first` to `end`, which are all of one group.
    DEVICE void take_group(u32 first, u32 end, const Group& group) const {
        const auto [weights, slot] = group.location;
        const bool fills_slot = ROUTED && FILLS_CACHE && slot && slot != weights && group.first == 0;
        __syncwarp();
        if (threadIdx.x < TOKENS) {
            common.output_rows[threadIdx.x] = group.output_row;
        }
        HeldInput inputs[WARP_HALVES];
        load_input(inputs, group);
        NO_UNROLL for (u32 job = first; job < end; job++) {
            await_barrier(barrier_of(job), (job - range.first) / STAGES % 2);
            if (fills_slot) {
                fill_slot(job, slot);
            }
            multiply(job, inputs);
            __syncthreads();
            load_weights(job + STAGES);
            if (warp == 0) {
                finish(job, group);
            }
        }
    }

    DEVICE void run() const {
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            load_weights(range.first + stage);
        }
        Group group = group_of(range.first);
        if constexpr (!WAITS_FIRST) {
            begin(args.stamp);
        }
        for (u32 job = range.first;; group = group_of(job)) {
            const u32 group_end = min((job / PAIRS + 1) * PAIRS, range.end);
            take_group(job, group_end, group);
            job = group_end;
            if (job == range.end) {
                return;
            }
        }
    }
};

template <class... Kinds>
DEVICE void run_kind(const Args& args, Common& common, int segment, JobRange range) {
    const int kind = args.kind[segment].number();
    int index = 0;
    ((sizeof...(Kinds) == 1 || kind == index++ ? Kinds{args, common, segment, range}.run() : void()), ...);
}

KERNEL(grouped_matmul) {
    __shared__ Common common;
    if (threadIdx.x < SEGMENTS * MAX_STAGES) {
        prepare_barrier(&common.filled[0][0] + threadIdx.x, 1);
        publish_to_async();
    }
    __syncthreads();
    if constexpr (WAITS_FIRST) {
        begin(args.stamp);
    }
    const JobShares shares(args);
    bool has_begun = WAITS_FIRST;
    NO_UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
        if (const JobRange range = shares.range(segment); range.first < range.end) {
            run_kind<KINDS>(args, common, segment, range);
            has_begun = true;
            // The next segment uses the same memory for its sums.
            __syncthreads();
        }
    }
    if (!has_begun) {
        begin(args.stamp);
    }
}
