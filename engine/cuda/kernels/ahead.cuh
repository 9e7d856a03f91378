// While a product of few tokens finishes and the next kernel starts, the memory would idle. Asking for the next
// kernel's first AHEAD_BYTES into the L2 cache fills that gap. AHEAD says what they are.
#pragma once
#include "step.cuh"

#define NOTHING 0
#define PAGES 1  // Of the attention cache
#define SLOTS 2  // Of recurrent state
#define EXPERT 3  // The same experts' down matrices

constexpr u32 AHEAD_BYTES = 12 << 20;

// One thread's share.
struct Ahead {
    const u8* from = nullptr;
    u32 bytes = 0;

    static DEVICE Ahead of_step(const Args& args) {
#if AHEAD == PAGES || AHEAD == SLOTS
        constexpr u32 PIECE = 8192;
        const Step* step = args.step;
        const u32 size = args.ahead_size.number(), pieces = (size + PIECE - 1) / PIECE;
        const u32 piece = threadIdx.x * gridDim.x + blockIdx.x, item = piece / pieces, offset = piece % pieces * PIECE;
#if AHEAD == PAGES
        if (piece >= AHEAD_BYTES / PIECE || item >= step->first_pages.count) return {};
        const u64 start = (u64)step->at(step->first_pages, item) * size;
#else
        if (piece >= AHEAD_BYTES / PIECE || item >= step->sequences.count) return {};
        const u64 start = step->at(step->sequences, item).slot * args.slot_bytes.bits;
#endif
        return {(const u8*)args.ahead + start + offset, min(PIECE, size - offset)};
#else
        return {};
#endif
    }

    // For one of the `workers` of each of the `groups`.
    static DEVICE Ahead of_expert(const Args& args, u32 expert, u32 groups, u32 worker, u32 workers) {
#if AHEAD == EXPERT
        const u32 size = args.ahead_size.number(), share = size / workers & ~127;
        const u32 bytes = threadIdx.x == 0 ? min(share, AHEAD_BYTES / (groups * workers) & ~127) : 0;
        return {(const u8*)args.ahead + (u64)expert * size + worker * bytes, bytes};
#else
        return {};
#endif
    }

    DEVICE void request() const {
#if HOPPER
        if (AHEAD != NOTHING && bytes > 0) prefetch_bulk(from, bytes);
#endif
    }
};
