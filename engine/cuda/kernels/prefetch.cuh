// While a matmul of few tokens finishes and the next kernel starts, the memory would idle. Asking for the next
// kernel's first PREFETCH_BYTES into the L2 cache fills that gap. PREFETCH_NEXT says what they are.
#pragma once
#include "step.cuh"

#define NOTHING 0
#define PAGES 1  // Of the attention cache
#define SLOTS 2  // Of recurrent state
#define EXPERT 3  // The same experts' down matrices

constexpr u32 PREFETCH_BYTES = 12 << 20;

// One thread's share.
struct Prefetch {
    const u8* from = nullptr;
    u32 bytes = 0;

    static DEVICE Prefetch of_step(const Args& args) {
#if PREFETCH_NEXT == PAGES || PREFETCH_NEXT == SLOTS
        constexpr u32 PORTION = 8192;
        const Step* step = args.step;
        const u32 size = args.prefetch_size.number();
        const u32 portions = (size + PORTION - 1) / PORTION;
        const u32 portion = threadIdx.x * gridDim.x + blockIdx.x;
        const u32 item = portion / portions;
        const u32 offset = portion % portions * PORTION;
#if PREFETCH_NEXT == PAGES
        if (portion >= PREFETCH_BYTES / PORTION || item >= step->first_pages.count) {
            return {};
        }
        const u64 start = (u64)step->at(step->first_pages, item) * size;
#else
        if (portion >= PREFETCH_BYTES / PORTION || item >= step->pieces.count) {
            return {};
        }
        const u64 start = step->at(step->pieces, item).slot * args.slot_bytes.bits;
#endif
        return {(const u8*)args.prefetch + start + offset, min(PORTION, size - offset)};
#else
        return {};
#endif
    }

    // For one of the `workers` of each of the `groups`.
    static DEVICE Prefetch of_expert(const Args& args, u32 expert, u32 groups, u32 worker, u32 workers) {
#if PREFETCH_NEXT == EXPERT
        const u32 size = args.prefetch_size.number();
        const u32 share = size / workers & ~127;
        const u32 bytes = threadIdx.x == 0 ? min(share, PREFETCH_BYTES / (groups * workers) & ~127) : 0;
        return {(const u8*)args.prefetch + (u64)expert * size + worker * bytes, bytes};
#else
        return {};
#endif
    }

    DEVICE void request() const {
#if HOPPER
        if (PREFETCH_NEXT != NOTHING && bytes > 0) {
            prefetch_bulk(from, bytes);
        }
#endif
    }
};
