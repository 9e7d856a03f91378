// What the kernels of the expert cache share. src/expert_cache.rs describes its memory.
#pragma once
#include "common.cuh"

// A layer keeps its experts in a list of places. The first are its slots on the card.
struct Place {
    int expert;
    float score;  // The expert's uses, with old ones counting less.
    int is_loaded;  // Whether this is a slot, and holds the expert's weights.
};

// Where a matmul finds an expert: its gate, up and down matrices, one after another.
struct alignas(16) Location {
    const u8* weights;
    // Null unless the weights are on the host. If it differs from `weights`, the matmul must also store them here.
    u8* slot;
};

struct Transfer {
    const u8* from;
    u8* to;
};

// `args.host` lacks the experts that are fixed on the card.
template <class Arguments>
DEVICE const u8* host_address(const Arguments& args, int expert) {
    return (const u8*)args.host + (expert - args.fixed.number()) * args.bytes.bits;
}

// For a place beyond the layer's own slots.
template <class Arguments>
DEVICE u8* staging_address(const Arguments& args, int place) {
    return (u8*)args.staging + (place - args.own_slots.number()) * args.bytes.bits;
}

// A warp copies a tile from a stage to a slot.
template <int BYTES>
DEVICE void store_tile(u8* to, const u8* tile) {
    for (int at = 16 * (threadIdx.x % 32); at < BYTES; at += 16 * 32) {
        *(uint4*)(to + at) = *(const uint4*)(tile + at);
    }
}
