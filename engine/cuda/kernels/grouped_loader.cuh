// The warp of grouped_matmul.cu that claims a team's jobs and keeps their weights in flight.
#pragma once
#include "held_input.cuh"
#include "prefetch.cuh"

// The memory need not idle while the experts are chosen. This asks for a team's share of the shared expert, and of the
// first EARLY_BYTES of every routed gate and up matrix.
DEVICE void prefetch_early(const Args& args, u32 team_in_grid) {
    const u32 lane = threadIdx.x % 32;
    if constexpr (HAS_SHARED && PREFETCHES_SHARED) {
        using Up = JobTiles<SharedUp>;
        using Down = JobTiles<SharedDown>;
        auto request = [&](const u8* matrix, u32 bytes) {
            Prefetch::share_of(matrix, lane == 0 ? bytes : 0, team_in_grid, ALL_TEAMS).request();
        };
        const auto [gate, up] = Up::in_matrix(args, nullptr, 0, 0);
        request(gate, SharedUp::PAIRS * Up::FIRST_BYTES);
        request(up, SharedUp::PAIRS * Up::SECOND_BYTES);
        request(Down::in_matrix(args, nullptr, 0, 0).first, SharedDown::PAIRS * Down::PAIR_BYTES);
    }
    if constexpr (EARLY_BYTES > 0) {
        const u32 matrix = lane * ALL_TEAMS + team_in_grid;
        const auto [gate, up] = JobTiles<RoutedUp>::in_matrix(args, nullptr, matrix / 2, 0);
        Prefetch{matrix % 2 ? up : gate, matrix / 2 < ALL_EXPERTS ? (u32)EARLY_BYTES : 0}.request();
    }
}

// Only one thread of the warp has any work.
class Loader {
  public:
    // `queue` has made its first claim.
    DEVICE Loader(const Args& args, const Groups& groups, Team team, JobQueue queue)
        : args(args), groups(groups), team(team), queue(queue) {}

    DEVICE void run(u32 team_in_grid) {
        NO_UNROLL for (Job job = queue.take(groups); job.segment != NO_SEGMENT; job = queue.take(groups)) {
            in_segment(job.segment, [&](auto kind) { start<decltype(kind)>(job); });
        }
        describe({NO_SEGMENT}, STAGES - 1);
        prefetch_next_weights(team_in_grid);
        await_room(STAGES - 2);
        prefetch_next_weights(ALL_TEAMS + team_in_grid);
    }

  private:
    const Args& args;
    const Groups& groups;
    const Team team;
    JobQueue queue;
    // Turns.
    u32 started = 0;
    u32 emptied = 0;
    // Whether the last job has the whole ring.
    bool was_wide = false;

    // Until at most this many turns are under way.
    DEVICE void await_room(u32 turns) {
        NO_UNROLL for (; started - emptied > turns; emptied++) {
            await_barrier(&team.stage_of(emptied).emptied, team.parity_of(emptied));
        }
    }

    // `beside` is the number of earlier jobs that may still be under way.
    DEVICE void describe(Job job, u32 beside) {
        await_room(beside);
        Stage& stage = team.stage_of(started);
        stage.job = job;
        arrive(&stage.described);
    }

    // It works out the addresses before it waits for room.
    template <class K>
    DEVICE void start(Job job) {
        using Tiles = JobTiles<K>;
        const Group& group = K::group_of(groups, job.index);
        const u8* base = location_of<K>(args, group).weights;
        const auto [first, second] = Tiles::in_matrix(args, base, CACHED ? 0 : group.expert, K::first_pair(job.index));
        u8* to = Tiles(team, started).start;
        u64* filled = &team.stage_of(started).filled;
        describe(job, Tiles::IS_WIDE || was_wide ? 0 : STAGES - 1);
        queue.claim_ahead();
        expect_bytes(filled, K::JOB_PAIRS * Tiles::PAIR_BYTES);
        if constexpr (K::IS_DOWN) {
            copy_bulk<K::ROUTED>(to, first, K::JOB_PAIRS * Tiles::PAIR_BYTES, filled);
        } else {
            copy_bulk<K::ROUTED>(to, first, Tiles::FIRST_BYTES, filled);
            copy_bulk<K::ROUTED>(to + Tiles::FIRST_BYTES, second, Tiles::SECOND_BYTES, filled);
        }
        was_wide = Tiles::IS_WIDE;
        started++;
    }

    // Each team asks for two portions of the next matmul's weights, in place of two further jobs.
    DEVICE void prefetch_next_weights(u32 portion) const {
#if PREFETCH_WEIGHTS
        Prefetch::share_of(args.next_weights, args.next_weight_bytes.number(), portion, 2 * ALL_TEAMS).request();
#endif
    }
};
