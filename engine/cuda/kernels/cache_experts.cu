// Decides, once a layer's tokens are routed, which experts the cache admits and where the matmuls find each one.
// There is one block, and a thread has one of the layer's places. If it ROUTES, it first does the work of route.cu.
// Locations are listed by expert, or for a step of one token BY_RANK.
//
// The missed expert with the best score replaces the resident with the worst, the second best the second worst, and so
// on while that is a gain. An expert that this step uses is never replaced.
#include "expert_cache.cuh"
#include "step.cuh"
#if ROUTES
#include "route.cuh"
#endif

// How missed experts reach the card, as in src/program/experts.rs.
enum Fetch { DIRECT, ON_DEMAND, STREAMED, THROUGH_BOUNCE };

// A use counts half as much when each sequence has had this many more tokens.
constexpr float HALF_LIFE_TOKENS = 64;
// A step counts as at most this many tokens, so that one prompt does not drive out every other stream's experts.
constexpr float MAX_STEP_TOKENS = 64;
// A prompt that has the step to itself may count for more, as it foretells the experts of its answer.
constexpr float MAX_LONE_STEP_TOKENS = 256;
constexpr float EMPTY_SLOT_SCORE = -1;
constexpr float PROTECTED_SCORE = 1e30f;
constexpr u32 NO_KEY = ~0u;
constexpr u32 MAX_THREADS = 1024;

struct Counts {
    int hits;
    int misses;
    int candidates;  // Misses that have no slot.
    int copies;
};

DEVICE u8* slot_address(const Args& args, int place) {
    const int own_slots = args.own_slots.number();
    if (place < own_slots) {
        return (u8*)args.slots + place * args.bytes.bits;
    }
    return (u8*)args.borrowed + (place - own_slots) * args.bytes.bits;
}

// An integer that sorts nearly as the score does. Its low bits are the place, so no two keys are equal.
DEVICE u32 key_of(float score, int place) {
    constexpr u32 PLACE_MASK = MAX_THREADS - 1;
    return ordered(score) & ~PLACE_MASK | place;
}

// How many of the first `count` keys are below `key`. Those that follow them must be NO_KEY.
DEVICE int rank_of(const u32* keys, int count, u32 key) {
    uint4 below = {};
#pragma unroll 4
    for (int first = 0; first < count; first += 4) {
        const uint4 others = *(const uint4*)(keys + first);
        below.x += others.x < key;
        below.y += others.y < key;
        below.z += others.z < key;
        below.w += others.w < key;
    }
    return below.x + below.y + below.z + below.w;
}

// Arranges for the expert that was missed at `place` to arrive. `slot` is null if the cache does not admit it.
DEVICE Location fetch(const Args& args, int expert, int place, u8* slot, Counts& counts) {
    if constexpr (FETCH == DIRECT) {
        const u8* weights = host_address(args, expert);
        return {weights, slot ? slot : (u8*)weights};
    }
    u8* to = slot ? slot : staging_address(args, place);
    if (FETCH == STREAMED && !slot) {
        return {to, nullptr};
    }
    const int index = atomicAdd(&counts.copies, 1);
    const u8* from = FETCH == STREAMED ? staging_address(args, place) : host_address(args, expert);
    if constexpr (FETCH == THROUGH_BOUNCE) {
        ((u64*)args.requests)[1 + index] = expert - args.fixed.number();
        from = (const u8*)args.bounce + index % args.bounce_experts.number() * args.bytes.bits;
    }
    ((Transfer*)args.copies)[index] = {from, to};
    return {to, nullptr};
}

KERNEL(cache_experts) {
    __shared__ Place places[EXPERTS];
    __shared__ float slot_scores[EXPERTS];
    __shared__ __align__(16) u32 slot_keys[THREADS];
    __shared__ __align__(16) u32 candidate_keys[THREADS];  // Of negated scores, so that the best has rank 0.
    __shared__ int victims[EXPERTS];  // Places, by rank.
    __shared__ Counts counts;
    const Step* step = args.step;
    const int place = threadIdx.x;
    const bool exists = place < EXPERTS;
    const int own_slots = args.own_slots.number();
    const int slots = own_slots + args.borrowed_slots.number();
    const float tokens = step->tokens.count;
    const float weight = fminf(1, (step->pieces.count > 1 ? MAX_STEP_TOKENS : MAX_LONE_STEP_TOKENS) / tokens);
    const float decay = fast_exp2(-tokens * weight / (step->pieces.count * HALF_LIFE_TOKENS));
    if (place == 0) {
        counts = {};
    }
    candidate_keys[place] = NO_KEY;
#if ROUTES
    __shared__ Counters counters;
    clear_counters(counters);
#else
    const int* counters = args.counters;
    __syncthreads();
#endif
    begin_brief(args.stamp);

    Place mine = exists ? ((const Place*)args.places)[place] : Place{};
#if BY_RANK
    __shared__ u8 ranks[EXPERTS];
    route_by_rank(args, step->tokens.count, counters, ranks);
#elif ROUTES
    route_all_tokens(args, step->tokens.count, counters);
#endif
    const int uses = exists ? counters[1 + mine.expert] : 0;
    const bool is_slot = place < slots;
    const bool is_hit = uses > 0 && is_slot && mine.is_loaded;
    const bool is_candidate = uses > 0 && !is_slot;
    mine.score = mine.score * decay + uses * weight;
    mine.is_loaded = is_slot && (mine.is_loaded || uses > 0);
    const bool is_protected = uses > 0 || place < args.fixed.number();
    const float slot_score = is_protected ? PROTECTED_SCORE : mine.is_loaded ? mine.score : EMPTY_SLOT_SCORE;
    slot_keys[place] = is_slot ? key_of(slot_score, place) : NO_KEY;
    if (exists) {
        places[place] = mine;
        slot_scores[place] = slot_score;
    }
    if (uses > 0) {
        atomicAdd(is_hit ? &counts.hits : &counts.misses, 1);
    }
    if (is_candidate) {
        candidate_keys[atomicAdd(&counts.candidates, 1)] = key_of(-mine.score, place);
    }
    __syncthreads();

    const int candidates = counts.candidates;
    if (candidates > 0 && is_slot) {
        victims[rank_of(slot_keys, slots, slot_keys[place])] = place;
    }
    __syncthreads();

    u8* slot = is_slot ? slot_address(args, place) : nullptr;
    if (is_candidate) {
        const int rank = rank_of(candidate_keys, candidates, key_of(-mine.score, place));
        if (rank < slots && slot_scores[victims[rank]] < mine.score) {
            const int victim = victims[rank];
            places[place] = {places[victim].expert, places[victim].score, false};
            places[victim] = {mine.expert, mine.score, true};
            slot = slot_address(args, victim);
        }
    }
    if (uses > 0) {
#if BY_RANK
        // kernels/matvec.cu multiplies only what is on the card, so an expert that is not admitted passes through.
        slot = slot ? slot : (u8*)args.passing + ranks[mine.expert] * args.bytes.bits;
#endif
        const Location location = is_hit ? Location{slot, nullptr} : fetch(args, mine.expert, place, slot, counts);
#if BY_RANK
        ((Location*)args.locations)[ranks[mine.expert]] = location;
#else
        ((Location*)args.locations)[mine.expert] = location;
#endif
    }
    __syncthreads();

    if (exists) {
        ((Place*)args.places)[place] = places[place];
    }
    if (place == 0) {
        *(int*)args.copy_count = counts.copies;
        if constexpr (FETCH == THROUGH_BOUNCE) {
            *(u64*)args.requests = counts.copies;
        }
        // The totals since the start, in the order of `ExpertCounts`.
        u64* totals = args.totals;
        const int fetched = FETCH == STREAMED ? EXPERTS - own_slots : counts.misses;
        atomicAdd(totals, (u64)counts.hits);
        atomicAdd(totals + 1, (u64)counts.misses);
        atomicAdd(totals + 2, fetched * args.bytes.bits);
    }
}
