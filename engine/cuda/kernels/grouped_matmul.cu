// All the matmuls of a layer's experts, in decoding on Hopper, in groups of up to eight TOKENS. Its portable twin is
// two launches of matmul.cu.
//
// A persistent block has TEAMS teams, and each takes one job after another (grouped_jobs.cuh). A team is TEAM_WARPS
// warps that multiply, one that loads their weights (grouped_loader.cuh), and one that adds up their sums and stores
// the results. The down matrices' weights follow the others with no gap, and their jobs wait only for their own tokens'
// hidden values.
//
// If the experts are CACHED, a missed one is read straight from the host's memory. If FILLS_CACHE, each warp then
// stores what it has read in the expert's new slot.
#include "grouped_loader.cuh"

static_assert(TOKENS <= 8 && !BY_RANK);

// A warp's place in the block. Those that multiply come first, then the loaders, and then the adders.
struct Member {
    u32 team;
    u32 in_team;
    bool is_loader;
    bool is_adder;

    DEVICE Member() {
        constexpr u32 MULTIPLIERS = TEAMS * TEAM_WARPS;
        // The shuffle tells the compiler that it is the same for the whole warp, which frees registers.
        const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
        is_adder = warp >= MULTIPLIERS + TEAMS;
        is_loader = warp >= MULTIPLIERS && !is_adder;
        team = warp < MULTIPLIERS ? warp / TEAM_WARPS : warp % TEAMS;
        in_team = warp % TEAM_WARPS;
    }

    DEVICE u32 team_in_grid() const {
        return team * gridDim.x + blockIdx.x;
    }
};

// All of the block's threads must call this.
template <class K>
DEVICE void fill_table(const Args& args) {
    const u8* table = args.tables[2 * K::SEGMENT];
    if constexpr (SAME<typename K::A, typename K::Narrow>) {
        copy_together<K::A::TABLE, THREADS>(dynamic_shared() + K::TABLE_AT, table, threadIdx.x);
    } else {
        K::A::fill_table(dynamic_shared() + K::TABLE_AT, table);
    }
}

// One warp's part in the jobs of one segment.
template <class K>
class Multiplier {
  public:
    DEVICE Multiplier(const Args& args, const Groups& groups, Team team, u32 in_team)
        : args(args), groups(groups), team(team), k_warp(in_team % K::K_WARPS), set(in_team / K::K_WARPS) {}

    // Returns at the first `turn` of another segment.
    DEVICE void run(u32& turn) {
        NO_UNROLL for (;; turn++) {
            Stage& stage = team.stage_of(turn);
            await_barrier(&stage.described, team.parity_of(turn));
            if (stage.job.segment != K::SEGMENT) {
                return;
            }
            if (SETS * K::K_WARPS == TEAM_WARPS || set < SETS) {
                multiply_job(turn);
            }
            __syncwarp();
            if (threadIdx.x % 32 == 0) {
                arrive(&stage.multiplied);
            }
        }
    }

  private:
    // A team may have warps for several pairs at once. Any that are left over have no work.
    static constexpr u32 SETS = TEAM_WARPS / K::K_WARPS < K::JOB_PAIRS ? TEAM_WARPS / K::K_WARPS : K::JOB_PAIRS;
    static_assert(K::JOB_PAIRS % SETS == 0);

    const Args& args;
    const Groups& groups;
    const Team team;
    const u32 k_warp;
    const u32 set;
    // Unless they start as zeros, the compiler keeps every segment's in registers at once.
    HeldInput inputs[K::WARP_HALVES] = {};
    u32 held_group = ~0u;

    DEVICE void multiply_job(u32 turn) {
        Stage& stage = team.stage_of(turn);
        const u32 job = stage.job.index;
        const Group& group = K::group_of(groups, job);
        const JobTiles<K> tiles(team, turn);
        const auto [weights, slot] = FILLS_CACHE ? location_of<K>(args, group) : Location{};
        if (job / K::GROUP_JOBS != held_group) {
            held_group = job / K::GROUP_JOBS;
            load_input(group);
        }
        await_barrier(&stage.filled, team.parity_of(turn));
        NO_UNROLL for (u32 done = 0; done < K::JOB_PAIRS; done += SETS) {
            const auto first = tiles.first(done + set, k_warp);
            const auto second = tiles.second(done + set, k_warp);
            if (slot && slot != weights && group.is_first) {
                const auto to = tiles.in_matrix(args, slot, 0, K::first_pair(job) + done + set);
                first.copy_to((u8*)to.first);
                second.copy_to((u8*)to.second);
            }
            multiply(first, second, group);
        }
        // The next job's copy overwrites the sums. In the adder, this fence would wait for its stores to global memory.
        publish_to_async();
    }

    // Columns of the `mma` that have no token of their own repeat the last.
    DEVICE void load_input(const Group& group) {
        const u32 column = threadIdx.x % 32 / 4;
        const u32 token = min(is_by_run<K>(group) ? column % MAX_TOKENS_BY_RUN : column, group.tokens - 1u);
        const u32 output_row = group.output_rows[token];
        const u16* row = K::IS_DOWN ? (const u16*)args.hidden + output_row * args.hidden_stride.number()
                                    : (const u16*)args.input + output_row / ROWS_PER_TOKEN * args.input_stride.number();
        UNROLL for (int half = 0; half < K::WARP_HALVES; half++) {
            inputs[half].template load<typename K::A, K::IS_DOWN>(row + (k_warp * K::WARP_HALVES + half) * 128);
        }
        if constexpr (CAN_GO_BY_RUN<K>) {
            if (is_by_run<K>(group)) {
                UNROLL for (HeldInput& input : inputs) {
                    input.template separate_runs<typename K::A>();
                }
            }
        }
    }

    template <class First, class Second>
    DEVICE void multiply(const First& first, const Second& second, const Group& group) const {
        auto keep = [&](int half, float4 of_first, float4 of_second) {
            __syncwarp();
            if (has_sums<K>(group)) {
                first.sums(half) = of_first;
                second.sums(half) = of_second;
            }
        };
        if constexpr (HAS_SECOND_SUMS<K>) {
            keep(1, first.template times<1>(inputs, 1), second.template times<1>(inputs, 1));
        }
        float4 sums[2];
        if (!is_by_run<K>(group)) {
            constexpr int COUNT = HAS_SECOND_SUMS<K> ? 1 : K::WARP_HALVES;
            sums[0] = first.template times<COUNT>(inputs, 0);
            sums[1] = second.template times<COUNT>(inputs, 0);
        } else if constexpr (CAN_GO_BY_RUN<K>) {
            sums[0] = first.times_by_run(inputs);
            sums[1] = second.times_by_run(inputs);
        }
        keep(0, sums[0], sums[1]);
    }
};

// Takes the segments in the order of `JobQueue`.
DEVICE void multiply_jobs(const Args& args, const Groups& groups, Team team, u32 in_team) {
    u32 turn = 0;
    if constexpr (HAS_SHARED) {
        Multiplier<SharedUp>(args, groups, team, in_team).run(turn);
    }
    do {
        Multiplier<RoutedUp>(args, groups, team, in_team).run(turn);
        if constexpr (HAS_SHARED) {
            Multiplier<SharedDown>(args, groups, team, in_team).run(turn);
        }
        Multiplier<RoutedDown>(args, groups, team, in_team).run(turn);
    } while (team.stage_of(turn).job.segment != NO_SEGMENT);
}

// Adds up the sums that a job's warps have left, which frees its stage, and stores the results.
template <class K>
DEVICE void finish_job(const Args& args, const Groups& groups, Team team, u32 turn) {
    Stage& stage = team.stage_of(turn);
    const u32 job = stage.job.index;
    const Group& group = K::group_of(groups, job);
    const JobTiles<K> tiles(team, turn);
    const bool wanted = has_sums<K>(group);
    Sums<1> sums[K::JOB_PAIRS];
    await_barrier(&stage.multiplied, team.parity_of(turn));
    UNROLL for (u32 pair = 0; pair < K::JOB_PAIRS; pair++) {
        add_up_warps(sums[pair][0][0], tiles.first(pair, 0), wanted);
        add_up_warps(sums[pair][1][0], tiles.second(pair, 0), wanted);
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
        arrive(&stage.emptied);
    }
    const Destination to = {K::IS_DOWN ? args.output : args.hidden,
                            (K::IS_DOWN ? args.output_stride : args.hidden_stride).number()};
    UNROLL for (u32 pair = 0; pair < K::JOB_PAIRS; pair++) {
        if (is_by_run<K>(group)) {
            add_runs(sums[pair]);
        }
#if SCALED
        apply_scales<1>(sums[pair], scales_of(args, K::SEGMENT, group.expert));
#endif
        store_sums<K::IS_DOWN ? DOWN : AWAITED_SWIGLU, 1>(args, to, sums[pair], K::first_pair(job) + pair,
                                                          group.output_rows, group.tokens);
    }
}

DEVICE void finish_jobs(const Args& args, const Groups& groups, Team team) {
    NO_UNROLL for (u32 turn = 0;; turn++) {
        Stage& stage = team.stage_of(turn);
        await_barrier(&stage.described, team.parity_of(turn));
        const u32 segment = stage.job.segment;
        if (segment == NO_SEGMENT) {
            return;
        }
        in_segment(segment, [&](auto kind) { finish_job<decltype(kind)>(args, groups, team, turn); });
    }
}

KERNEL(grouped_matmul) {
    __shared__ Stage stages[TEAMS][STAGES];
    __shared__ Groups groups;
    const Member member;
    const Team team = {stages[member.team], dynamic_shared() + TABLES_END + member.team * RING_BYTES};
    // This writes before `begin`. The counter is its own, and the mixer's last matmul has waited for it to be cleared.
    JobQueue queue(args.claims);
    const bool loads = member.is_loader && threadIdx.x % 32 == 0;
    if (loads) {
        queue.claim_ahead();
    }
    if (member.is_loader) {
        prefetch_early(args, member.team_in_grid());
    }
    if (threadIdx.x < TEAMS * STAGES) {
        Stage& stage = (&stages[0][0])[threadIdx.x];
        prepare_barrier(&stage.described, 1);
        prepare_barrier(&stage.filled, 1);
        prepare_barrier(&stage.multiplied, TEAM_WARPS);
        prepare_barrier(&stage.emptied, 1);
        publish_to_async();
    }
    each_segment([&](auto kind) { fill_table<decltype(kind)>(args); });
    commit_copies();
    await_copies<0>();
    groups.clear();
    __syncthreads();
    begin(args.stamp);
    groups.find(args);
    if (member.is_adder) {
        finish_jobs(args, groups, team);
    } else if (!member.is_loader) {
        multiply_jobs(args, groups, team, member.in_team);
    } else if (loads) {
        Loader(args, groups, team, queue).run(member.team_in_grid());
    }
}
