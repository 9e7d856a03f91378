// The jobs of gemm.cu, and how its warpgroups pass them on.
//
// A job is eight pairs of tiles by up to TOKENS rows of activations. It goes through shared memory in stages, each of
// one or more rounds of 128 columns. A stage starts with each round's activations, as two panels of 64 columns in the
// layout that wgmma reads. Each pair's tiles follow.
#pragma once
#include "epilogue.cuh"

constexpr int JOB_PAIRS = 8;
// Of one token in a panel.
constexpr int PANEL_ROW_BYTES = 128;
// The loader is at most STAGES + 1 jobs ahead.
constexpr int JOB_SLOTS = 8;
static_assert(STAGES + 2 <= JOB_SLOTS);

struct Job {
    int segment;
    int first_pair;
    int pairs;
    int rounds;
    // In each stage but the last, which may have fewer.
    int stage_rounds;
    int tokens;  // A job of none ends the block.
    u32 output_rows[TOKENS];
#if SCALED
    float2 scales;
#endif
};

struct Common {
    u64 filled[STAGES];
    u64 emptied[STAGES];
    u64 described[JOB_SLOTS];
    Job jobs[JOB_SLOTS];
};

struct Ring {
    u8* stages;
    u32 index = 0;
    u32 parity = 0;

    DEVICE u8* stage() const {
        return stages + index * STAGE_BYTES;
    }
    DEVICE void advance() {
        if (++index == STAGES) {
            index = 0;
            parity ^= 1;
        }
    }
};

// An expert may have few tokens. Its job then multiplies the narrowest of JOB_WIDTHS that holds them. The list descends
// from TOKENS, and each width in it is compiled separately.
DEVICE constexpr int nth_width(int index) {
    constexpr int WIDTHS[] = {JOB_WIDTHS};
    return WIDTHS[index];
}
static_assert(nth_width(0) == TOKENS);

DEVICE int job_width(int tokens, bool is_routed) {
    int width = TOKENS;
    UNROLL for (int i = 1; i < WIDTH_COUNT; i++) {
        width = is_routed && tokens <= nth_width(i) ? nth_width(i) : width;
    }
    return width;
}

// The bytes that a tile takes.
struct TileSize {
    // For each unit of two rounds. It comes before the first of them.
    u32 head;
    // For each round.
    u32 body;

    DEVICE u32 of_rounds(u32 rounds) const {
        return rounds * body + (rounds + 1) / 2 * head;
    }
};
