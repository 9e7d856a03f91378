// The jobs of grouped_matmul.cu, and how its teams share them out.
//
// The segments are the gate and up matrices, and then the down matrices. Each time, a shared expert comes before the
// routed ones. A job is a few pairs of tiles for one group of tokens.
//
// The memory serves some multiprocessors faster than others, so teams claim their jobs from one counter. A job
// therefore waits only for jobs that a running team has already claimed, however few blocks are resident.
#pragma once
#include "formats/wide_tables.cuh"
#include "step_groups.cuh"

// Those that multiply.
constexpr u32 TEAM_WARPS = THREADS / 32 / TEAMS - 2;
// Stands for the segment after the last job.
constexpr u32 NO_SEGMENT = SEGMENTS;

// How a segment is cut into jobs, and a job among a team's warps.
struct Division {
    u32 segment;
    // Of one matrix, and of one job.
    u32 pairs;
    u32 job_pairs;
    // A pair's columns go to this many warps, each of which has `warp_halves` × 128 of them.
    u32 k_warps;
    u32 warp_halves;
    // A team claims this many of a group's jobs at once, since it must load activations whenever its group changes.
    u32 claim_jobs;
    // In the block's dynamic shared memory.
    u32 table_at;
};

// A segment's formats and its Division.
template <class First, class Second, bool IS_ROUTED, int... FIELDS>
struct Kind {
    using Narrow = First;
    using A = typename Widened<First, IS_ROUTED>::Format;
    using B = typename Widened<Second, IS_ROUTED>::Format;
    static constexpr Division DIVISION = {FIELDS...};
    static constexpr bool ROUTED = IS_ROUTED;
    static constexpr u32 SEGMENT = DIVISION.segment;
    static constexpr bool IS_DOWN = SEGMENT >= SEGMENTS / 2;
    static constexpr u32 PAIRS = DIVISION.pairs;
    static constexpr u32 JOB_PAIRS = DIVISION.job_pairs;
    static constexpr u32 GROUP_JOBS = PAIRS / JOB_PAIRS;
    static constexpr u32 K_WARPS = DIVISION.k_warps;
    static constexpr int WARP_HALVES = DIVISION.warp_halves;
    static constexpr u32 CLAIM_JOBS = DIVISION.claim_jobs;
    static constexpr u32 GROUP_CLAIMS = divide_up(GROUP_JOBS, CLAIM_JOBS);
    static constexpr u32 TABLE_AT = DIVISION.table_at;
    static_assert(ROUTED ? SAME<A, B> : A::TABLE + B::TABLE == 0);
    static_assert(PAIRS % JOB_PAIRS == 0 && (IS_DOWN || JOB_PAIRS == 1));

    static DEVICE const Group& group_of(const Groups& groups, u32 job) {
        return (ROUTED ? groups.routed : groups.shared)[job / GROUP_JOBS];
    }

    static DEVICE u32 first_pair(u32 job) {
        return job % GROUP_JOBS * JOB_PAIRS;
    }
};

template <u32 INDEX, class First, class... Rest>
struct Nth : Nth<INDEX - 1, Rest...> {};
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
    using Type = First;
};

// Without a shared expert, its two stand for the routed ones.
constexpr bool HAS_SHARED = SEGMENTS > 2;
using SharedUp = Nth<0, SEGMENT_KINDS>::Type;
using RoutedUp = Nth<SEGMENTS / 2 - 1, SEGMENT_KINDS>::Type;
using SharedDown = Nth<SEGMENTS / 2, SEGMENT_KINDS>::Type;
using RoutedDown = Nth<SEGMENTS - 1, SEGMENT_KINDS>::Type;

template <class... Kinds, class Visit>
DEVICE void visit_kinds(Visit visit) {
    (visit(Kinds()), ...);
}

// Calls `visit` with a value of each segment's Kind, in their order.
template <class Visit>
DEVICE void each_segment(Visit visit) {
    visit_kinds<SEGMENT_KINDS>(visit);
}

template <class Visit>
DEVICE void in_segment(u32 segment, Visit visit) {
    each_segment([&](auto kind) {
        if (segment == kind.SEGMENT) {
            visit(kind);
        }
    });
}

struct Job {
    u32 segment;
    u32 index;
};

// What a team keeps about a job that is under way. The barriers' phases end in this order, once for each job.
struct Stage {
    u64 described;
    u64 filled;
    u64 multiplied;
    u64 emptied;
    Job job;
};

// A team's `turn`s count its jobs.
struct Team {
    Stage* stages;
    u8* ring;

    DEVICE Stage& stage_of(u32 turn) const {
        return stages[turn % STAGES];
    }

    static DEVICE u32 parity_of(u32 turn) {
        return turn / STAGES % 2;
    }
};

// Gives a loader its team's jobs.
class JobQueue {
  public:
    DEVICE JobQueue(u32* counter) : counter(counter) {}

    // Asks for the jobs after those that the team has. Nothing waits for the answer until the next `take`.
    DEVICE void claim_ahead() {
        if (next >= end) {
            // The compiler would turn `atomicAdd` into code that waits for the answer at once.
            claim = atomicInc(counter, ~0u);
        }
    }

    // `claim_ahead` must come before each call, until one returns NO_SEGMENT.
    DEVICE Job take(const Groups& groups) {
        if (next >= end) {
            find_range(groups, claim);
        }
        return {segment, next++};
    }

  private:
    u32* counter;
    u32 claim = 0;
    u32 segment = 0;
    u32 next = 0;
    u32 end = 0;

    // A group's down jobs come LAG groups after its gate and up jobs, which have then usually ended. In between, the
    // two alternate, because the one may keep the multiprocessors busy and the other the memory. The last jobs are
    // claimed one at a time, so that all teams end together.
    DEVICE void find_range(const Groups& groups, u32 number) {
        constexpr u32 ROUND_CLAIMS = RoutedUp::GROUP_CLAIMS + RoutedDown::GROUP_CLAIMS;
        const u32 shared = HAS_SHARED ? groups.shared_count : 0;
        const u32 lag = min(LAG, groups.routed_count);
        const u32 rounds = groups.routed_count - lag;
        const u32 in_single = min(SINGLE_GROUPS, lag);
        // Whether the claim is among the next `count`. If not, they are skipped.
        auto is_among = [&](u32 count) {
            const bool is_inside = number < count;
            number -= is_inside ? 0 : count;
            return is_inside;
        };
        if (is_among(shared * SharedUp::GROUP_CLAIMS)) {
            set_range<SharedUp>(0, number);
        } else if (is_among(lag * RoutedUp::GROUP_CLAIMS)) {
            set_range<RoutedUp>(0, number);
        } else if (is_among(rounds * ROUND_CLAIMS)) {
            const u32 round = number / ROUND_CLAIMS;
            number %= ROUND_CLAIMS;
            if (is_among(RoutedUp::GROUP_CLAIMS)) {
                set_range<RoutedUp>(round + lag, number);
            } else {
                set_range<RoutedDown>(round, number);
            }
        } else if (is_among(shared * SharedDown::GROUP_CLAIMS)) {
            set_range<SharedDown>(0, number);
        } else if (is_among((lag - in_single) * RoutedDown::GROUP_CLAIMS)) {
            set_range<RoutedDown>(rounds, number);
        } else {
            segment = is_among(in_single * RoutedDown::GROUP_JOBS) ? RoutedDown::SEGMENT : NO_SEGMENT;
            next = (groups.routed_count - in_single) * RoutedDown::GROUP_JOBS + number;
            end = next + 1;
        }
    }

    // Claim `number`, counted from the first of `first_group`.
    template <class K>
    DEVICE void set_range(u32 first_group, u32 number) {
        const u32 group_start = (first_group + number / K::GROUP_CLAIMS) * K::GROUP_JOBS;
        segment = K::SEGMENT;
        next = group_start + number % K::GROUP_CLAIMS * K::CLAIM_JOBS;
        end = min(next + K::CLAIM_JOBS, group_start + K::GROUP_JOBS);
    }
};
