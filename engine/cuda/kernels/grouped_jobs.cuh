// The jobs of grouped_matmul.cu, and how its teams share them out. A segment's jobs run through each group's pairs of
// tiles in turn. The last segment is the routed one, and any before it is the shared expert.
//
// Most jobs are dealt out in equal ranges, so that a team seldom changes its group. The memory serves some
// multiprocessors faster than others, so the last routed jobs go, CLAIM_JOBS at a time, to whichever team asks first.
#pragma once
#include "step_groups.cuh"

constexpr u32 NO_JOB = ~0u;
static_assert(SEGMENTS <= 2);

// Gives a loader its team's jobs in a segment.
class JobQueue {
  public:
    // The dealt jobs of the segments lie end to end, each as long as its cost, and every team has an equal stretch.
    DEVICE JobQueue(const Args& args, const Groups& groups, bool is_routed, u32 team) : claims(args.claims) {
        const u32 routed_jobs = groups.counts[SEGMENTS - 1] * ROUTED_PAIRS;
        const u32 dealt = routed_jobs * DEALT_PERCENT / 100;
        const int shared_cost = SEGMENTS > 1 ? groups.counts[0] * SHARED_PAIRS * SHARED_JOB_COST : 0;
        const u32 total = shared_cost + dealt;
        auto first_job = [&](u32 index) {
            const int start = total * index / ALL_TEAMS;
            return is_routed ? max(start - shared_cost, 0) : divide_up(min(start, shared_cost), SHARED_JOB_COST);
        };
        next = first_job(team);
        end = first_job(team + 1);
        first_undealt = dealt;
        all_jobs = is_routed ? routed_jobs : 0;
    }

    // Lane 0 asks for the jobs after those that the team has. Nothing waits for the answer until the next `take`.
    DEVICE void claim_ahead() {
        if (next >= end && first_undealt < all_jobs) {
            // The compiler would turn `atomicAdd` into code that waits for the answer at once.
            claim = atomicInc(claims, ~0u);
        }
    }

    // `claim_ahead` must come before each call, until one returns NO_JOB.
    DEVICE u32 take() {
        if (next >= end) {
            next = first_undealt + __shfl_sync(WARP, claim, 0) * CLAIM_JOBS;
            end = min(next + CLAIM_JOBS, all_jobs);
        }
        return next < end ? next++ : NO_JOB;
    }

  private:
    u32* claims;
    u32 next;
    u32 end;
    u32 first_undealt;
    u32 all_jobs;
    u32 claim = 0;
};
