// The experts' matmuls in decoding on Hopper, in groups of up to eight TOKENS. matmul.cu is its portable twin.
//
// A job is one pair of tiles for one group of tokens. A persistent block has TEAMS teams, and each takes one job after
// another (grouped_jobs.cuh). A team is K_WARPS warps that share out a job's columns, and one loader. The loader keeps
// a ring of whole jobs in flight. It also adds up the others' sums and stores the results, so they wait only for
// weights.
//
// If the experts are CACHED, a missed one is read straight from the host's memory. If FILLS_CACHE, each warp then
// stores what it has read in the expert's new slot.
#include "expert_cache.cuh"
#include "grouped_jobs.cuh"
#include "held_input.cuh"
#include "prefetch.cuh"
#include "tile_pair.cuh"

static_assert(TOKENS <= 8 && THREADS == 32 * TEAMS * (K_WARPS + 1) && !BY_RANK);

// The router has just run, so even the number of jobs must wait for it.
constexpr bool WAITS_FIRST = EPILOGUE == SWIGLU;

// What a team keeps about a stage of its ring. The barriers' phases end in this order, once for each job.
struct Stage {
    u64 described;
    u64 filled;
    u64 multiplied;
    u32 job;
};

// A warp's place in the block. The loaders come last.
struct Member {
    u32 team;
    u32 k_warp;
    bool is_loader;

    DEVICE Member() {
        // The shuffle tells the compiler that it is the same for the whole warp, which frees registers.
        const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
        is_loader = warp >= TEAMS * K_WARPS;
        team = is_loader ? warp - TEAMS * K_WARPS : warp / K_WARPS;
        k_warp = warp % K_WARPS;
    }

    DEVICE u32 team_in_grid() const {
        return team * gridDim.x + blockIdx.x;
    }
};

// Asks for one of the PORTIONS of what the next matmul reads first: the start of every group's down matrix, or else of
// that matmul's weights.
template <u32 PORTIONS>
DEVICE void prefetch_ahead(const Args& args, const Groups& groups, u32 portion) {
#if PREFETCH_NEXT == EXPERT
    constexpr u32 BYTES = PREFETCH_BYTES / PORTIONS / LINE_BYTES * LINE_BYTES;
    const u32 count = groups.counts[SEGMENTS - 1];
    const u32 size = args.prefetch_size.number();
    if (count > 0 && (portion / count + 1) * BYTES <= size) {
        const u8* matrix = (const u8*)args.prefetch + (u64)groups.routed[portion % count].expert * size;
        Prefetch{matrix + portion / count * BYTES, BYTES}.request();
    }
#elif PREFETCH_WEIGHTS
    const u32 bytes = args.next_weight_bytes.number() / PORTIONS / LINE_BYTES * LINE_BYTES;
    Prefetch{(const u8*)args.next_weights + portion * bytes, bytes}.request();
#endif
}

// A matrix has PAIRS pairs of tiles. A team's `turn`s count its jobs in the segment.
template <class First, class Second, bool ROUTED, int PAIRS, int STAGES>
struct Kind {
    using A = typename Widened<First, ROUTED>::Format;
    using B = typename Widened<Second, ROUTED>::Format;
    static constexpr int SEGMENT = ROUTED ? SEGMENTS - 1 : 0;
    static constexpr int FIRST_BYTES = WEIGHT_BYTES<A>;
    static constexpr int SECOND_BYTES = WEIGHT_BYTES<B>;
    static constexpr bool CAN_GO_BY_RUN = ROUTED && HAS_CODES<A> && !IN_FIXED_ORDER;
    static_assert(ROUTED ? SAME<A, B> && A::TABLE <= TABLE_BYTES : A::TABLE + B::TABLE == 0);

    const Args& args;
    const Groups& groups;
    const Member member;
    Stage (&stages)[SEGMENTS][MAX_STAGES];

    // All of the block's threads must call this.
    static DEVICE void fill_table(const Args& args) {
        const u8* table = args.tables[2 * SEGMENT];
        if constexpr (SAME<A, First>) {
            copy_together<A::TABLE, THREADS>(dynamic_shared(), table, threadIdx.x);
        } else {
            A::fill_table(dynamic_shared(), table);
        }
    }

    DEVICE Stage& stage_of(u32 turn) const {
        return stages[SEGMENT][turn % STAGES];
    }

    // A block's dynamic shared memory is the routed experts' table, and then each team's ring.
    DEVICE u8* first_tile(u32 turn) const {
        u8* ring = dynamic_shared() + TABLE_BYTES + member.team * RING_BYTES;
        return ring + turn % STAGES * (STAGED_BYTES<A> + STAGED_BYTES<B>);
    }

    DEVICE u8* second_tile(u32 turn) const {
        return first_tile(turn) + STAGED_BYTES<A>;
    }

    DEVICE const Group& group_of(u32 job) const {
        return (ROUTED ? groups.routed : groups.shared)[job / PAIRS];
    }

    DEVICE Location location_of(const Group& group) const {
        return ROUTED && CACHED ? ((const Location*)args.locations)[group.expert] : Location{};
    }

    // Chance decides which tokens are in an expert's later groups, so those must sum as its first does.
    static DEVICE bool is_by_run(const Group& group) {
        return CAN_GO_BY_RUN && (TOKENS <= MAX_TOKENS_BY_RUN || group.tokens <= MAX_TOKENS_BY_RUN && group.is_first);
    }

    // Otherwise lane 4g + t has the sums of tokens 2t and 2t + 1.
    static DEVICE bool has_sums(const Group& group) {
        return is_by_run(group) || threadIdx.x % 4 * 2 < group.tokens;
    }

    DEVICE void load_weights(u32 job, u32 turn) const {
        const Group& group = group_of(job);
        const u64 base = (u64)location_of(group).weights;
        const TilePair from(args, SEGMENT, base, group.expert, job % PAIRS, FIRST_BYTES, SECOND_BYTES);
        u64* filled = &stage_of(turn).filled;
        expect_bytes(filled, FIRST_BYTES + SECOND_BYTES);
        copy_bulk<ROUTED>(first_tile(turn), from.first, FIRST_BYTES, filled);
        copy_bulk<ROUTED>(second_tile(turn), from.second, SECOND_BYTES, filled);
    }

    // The loader starts the team's next job. Once there are none, it keeps the memory busy with prefetches instead.
    DEVICE void start_job(JobQueue& queue, u32 turn, u32& idle_turns) const {
        const u32 job = queue.take();
        if (threadIdx.x % 32 != 0) {
            return;
        }
        stage_of(turn).job = job;
        arrive(&stage_of(turn).described);
        if (job != NO_JOB) {
            queue.claim_ahead();
            load_weights(job, turn);
        } else if (ROUTED) {
            prefetch_ahead<STAGES * ALL_TEAMS>(args, groups, idle_turns++ * ALL_TEAMS + member.team_in_grid());
        }
    }

    DEVICE void load_jobs() const {
        JobQueue queue(args, groups, ROUTED, member.team_in_grid());
        u32 idle_turns = 0;
        if (threadIdx.x % 32 == 0) {
            queue.claim_ahead();
        }
        NO_UNROLL for (u32 turn = 0; turn < STAGES; turn++) {
            start_job(queue, turn, idle_turns);
        }
        if constexpr (ROUTED && !WAITS_FIRST) {
            begin(args.stamp);
        }
        NO_UNROLL for (u32 turn = 0;; turn++) {
            __syncwarp();
            const u32 job = stage_of(turn).job;
            if (job == NO_JOB) {
                return;
            }
            const Group& group = group_of(job);
            await_barrier(&stage_of(turn).multiplied, turn / STAGES % 2);
            Sums<1> sums = {};
            if (has_sums(group)) {
                add_up_warps<A>(sums[0][0], first_tile(turn));
                add_up_warps<B>(sums[1][0], second_tile(turn));
            }
            __syncwarp();
            start_job(queue, turn + STAGES, idle_turns);
            if (is_by_run(group)) {
                add_runs(sums);
            }
#if SCALED
            apply_scales<1>(sums, scales_of(args, SEGMENT, group.expert));
#endif
            epilogue<1>(args, sums, SEGMENT, job % PAIRS, group.output_rows, group.tokens);
        }
    }

    // Columns of the `mma` that have no token of their own repeat the last.
    DEVICE void load_input(HeldInputs& inputs, const Group& group) const {
        const u32 column = threadIdx.x % 32 / 4;
        const u32 token = min(is_by_run(group) ? column % MAX_TOKENS_BY_RUN : column, group.tokens - 1u);
        const u16* row = (const u16*)args.input + input_row(args, group.output_rows[token]);
        UNROLL for (int half = 0; half < WARP_HALVES; half++) {
            inputs[half].load<A>(row + (member.k_warp * WARP_HALVES + half) * 128);
        }
        if constexpr (CAN_GO_BY_RUN) {
            if (is_by_run(group)) {
                UNROLL for (HeldInput& input : inputs) {
                    input.separate_runs<A>();
                }
            }
        }
    }

    DEVICE void multiply(const WarpTile<A>& first, const WarpTile<B>& second, const HeldInputs& inputs,
                         const Group& group) const {
        float4 sums[2];
        if (!is_by_run(group)) {
            if constexpr (HAS_SECOND_SUMS) {
                first.second_sums() = first.template times<1>(inputs, 1);
                second.second_sums() = second.template times<1>(inputs, 1);
            }
            constexpr int COUNT = HAS_SECOND_SUMS ? 1 : WARP_HALVES;
            sums[0] = first.template times<COUNT>(inputs, 0);
            sums[1] = second.template times<COUNT>(inputs, 0);
        } else if constexpr (CAN_GO_BY_RUN) {
            sums[0] = first.times_by_run(inputs);
            sums[1] = second.times_by_run(inputs);
        }
        __syncwarp();
        if (has_sums(group)) {
            first.sums() = sums[0];
            second.sums() = sums[1];
        }
        // The next job's copy overwrites the sums. In the loader, this fence would wait for its stores to global
        // memory.
        publish_to_async();
        __syncwarp();
    }

    DEVICE void multiply_jobs() const {
        HeldInputs inputs;
        u32 held_group = NO_JOB;
        NO_UNROLL for (u32 turn = 0;; turn++) {
            Stage& stage = stage_of(turn);
            await_barrier(&stage.described, turn / STAGES % 2);
            const u32 job = stage.job;
            if (job == NO_JOB) {
                return;
            }
            const Group& group = group_of(job);
            if (job / PAIRS != held_group) {
                held_group = job / PAIRS;
                load_input(inputs, group);
            }
            const WarpTile<A> first = {first_tile(turn), member.k_warp};
            const WarpTile<B> second = {second_tile(turn), member.k_warp};
            const auto [weights, slot] = FILLS_CACHE ? location_of(group) : Location{};
            await_barrier(&stage.filled, turn / STAGES % 2);
            if (slot && slot != weights && group.is_first) {
                const TilePair to(args, SEGMENT, (u64)slot, 0, job % PAIRS, FIRST_BYTES, SECOND_BYTES);
                first.copy_to((u8*)to.first);
                second.copy_to((u8*)to.second);
            }
            multiply(first, second, inputs, group);
            if (threadIdx.x % 32 == 0) {
                arrive(&stage.multiplied);
            }
        }
    }

    DEVICE void run() const {
        if (member.is_loader) {
            load_jobs();
        } else {
            multiply_jobs();
        }
    }
};

template <class... Kinds>
DEVICE void fill_tables(const Args& args) {
    (Kinds::fill_table(args), ...);
}

template <class... Kinds>
DEVICE void run_kinds(const Args& args, const Groups& groups, Member member, Stage (&stages)[SEGMENTS][MAX_STAGES]) {
    UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
        ((Kinds::SEGMENT == segment ? Kinds{args, groups, member, stages}.run() : void()), ...);
    }
}

KERNEL(grouped_matmul) {
    __shared__ Stage stages[TEAMS][SEGMENTS][MAX_STAGES];
    __shared__ Groups groups;
    const Member member;
    if (threadIdx.x < TEAMS * SEGMENTS * MAX_STAGES) {
        Stage& stage = (&stages[0][0][0])[threadIdx.x];
        prepare_barrier(&stage.described, 1);
        prepare_barrier(&stage.filled, 1);
        prepare_barrier(&stage.multiplied, K_WARPS);
        publish_to_async();
    }
    fill_tables<KINDS>(args);
    commit_copies();
    await_copies<0>();
    groups.clear();
    __syncthreads();
    if constexpr (WAITS_FIRST) {
        begin(args.stamp);
    }
    groups.find(args);
    // A loader stores nothing until the warps that waited here have multiplied.
    if (!WAITS_FIRST && !member.is_loader) {
        begin(args.stamp);
    }
    run_kinds<KINDS>(args, groups, member, stages[member.team]);
}
