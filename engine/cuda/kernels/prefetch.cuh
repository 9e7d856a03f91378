// While a matmul of few tokens finishes and the next kernel starts, the memory would idle. Asking for what comes next
// into the L2 cache fills that gap. PREFETCH_NEXT says what the next kernel reads first, of which up to PREFETCH_BYTES
// are asked for. If PREFETCH_WEIGHTS, so are the first weights of the next matmul. On Hopper, the experts of one token
// ask for PAGES too, which are those of the next layer. grouped_matmul.cu cuts its own portions.
#pragma once
#include "step.cuh"

#define NOTHING 0
#define PAGES 1  // Of the attention cache
#define SLOTS 2  // Of recurrent state
#define EXPERT 3  // The same experts' down matrices

// The threads that ask for one portion together: on Hopper one instruction asks for all of it.
constexpr u32 PREFETCH_THREADS = HOPPER ? 1 : 32;
constexpr u32 PORTION_BYTES = 8192;
constexpr u32 LINE_BYTES = 128;

// One portion.
struct Prefetch {
    const u8* from = nullptr;
    u32 bytes = 0;

    // Consecutive portions go to different blocks, so that all multiprocessors share the work.
    static DEVICE u32 portion() {
        return threadIdx.x / PREFETCH_THREADS * gridDim.x + blockIdx.x;
    }

    // One of `count` equal shares. A few lines at the end may be in none.
    static DEVICE Prefetch share_of(const u8* all, u32 all_bytes, u32 index, u32 count) {
        const u32 bytes = all_bytes / count / LINE_BYTES * LINE_BYTES;
        return {all + index * bytes, bytes};
    }

    static DEVICE Prefetch of_step(const Args& args) {
#if PREFETCH_NEXT == PAGES || PREFETCH_NEXT == SLOTS
        const Step* step = args.step;
        const u32 size = args.prefetch_size.number();
        const u32 portions = (size + PORTION_BYTES - 1) / PORTION_BYTES;
        const u32 item = portion() / portions;
        const u32 offset = portion() % portions * PORTION_BYTES;
#if PREFETCH_NEXT == PAGES
        if (portion() >= PREFETCH_BYTES / PORTION_BYTES || item >= step->first_pages.count) {
            return {};
        }
        const u64 start = (u64)step->at(step->first_pages, item) * size;
#else
        if (portion() >= PREFETCH_BYTES / PORTION_BYTES || item >= step->pieces.count) {
            return {};
        }
        const u64 start = step->at(step->pieces, item).slot * args.slot_bytes.bits;
#endif
        return {(const u8*)args.prefetch + start + offset, min(PORTION_BYTES, size - offset)};
#else
        return {};
#endif
    }

    // For one of the `workers` of each of the `groups`. `args.prefetch` counts from `base`.
    static DEVICE Prefetch of_expert(const Args& args, u64 base, u32 expert, u32 groups, u32 worker, u32 workers) {
#if PREFETCH_NEXT == EXPERT
        const u32 size = args.prefetch_size.number();
        const u32 share = size / workers & ~127;
        const u32 bytes = threadIdx.x < PREFETCH_THREADS ? min(share, PREFETCH_BYTES / (groups * workers) & ~127) : 0;
        return {(const u8*)(base + args.prefetch.bits) + (u64)expert * size + worker * bytes, bytes};
#else
        return {};
#endif
    }

    static DEVICE Prefetch of_next_weights(const Args& args) {
#if PREFETCH_WEIGHTS
        const u32 size = args.next_weight_bytes.number();
        const u32 offset = min(portion() * PORTION_BYTES, size);
        return {(const u8*)args.next_weights + offset, min(PORTION_BYTES, size - offset)};
#else
        return {};
#endif
    }

    // While an expert crosses the link there is time for far more of them. Each of its `workers` asks for a share.
    static DEVICE Prefetch during_miss(const Args& args, u32 worker, u32 workers) {
#if PREFETCH_WEIGHTS
        constexpr u32 WARPS = THREADS / 32;
        const u32 warp = worker * WARPS + threadIdx.x / 32;
        return share_of(args.next_weights, args.miss_weight_bytes.number(), warp, workers * WARPS);
#else
        return {};
#endif
    }

    DEVICE void request() const {
#if HOPPER
        if (bytes > 0) {
            prefetch_bulk(from, bytes);
        }
#else
        NO_UNROLL for (u32 at = threadIdx.x % 32 * LINE_BYTES; at < bytes; at += 32 * LINE_BYTES) {
            prefetch_line(from + at);
        }
#endif
    }
};
