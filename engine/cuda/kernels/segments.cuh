// One launch of a matmul covers several matrices ("segments") that read the same buffer. Each has a range of the
// blocks, and a kind: a type whose `run` multiplies matrices of its formats.
#pragma once
#include "epilogue.cuh"

// Calls `run(args, segment, block, more...)` of this block's kind. `block` counts from the segment's first.
template <class... Kinds, class... More>
DEVICE void run_segment(const Args& args, More&... more) {
    int segment = 0;
    int index = 0;
    UNROLL for (int next = 1; next < SEGMENTS; next++) {
        segment += blockIdx.x >= args.first_block[next].number();
    }
    const int kind = args.kind[segment].number();
    const int block = blockIdx.x - args.first_block[segment].number();
    ((sizeof...(Kinds) == 1 || kind == index++ ? Kinds::run(args, segment, block, more...) : void()), ...);
}

// Where a pair of tiles starts. They are the same rows of a gate and an up matrix, or else neighbours in one matrix.
struct TilePair {
    const u8* first;
    const u8* second;

    // For cached experts, `args.first` and `args.second` are offsets from `base`. Otherwise that is 0, and `expert`
    // picks the matrix. The last two are the bytes of a whole tile of each.
    DEVICE TilePair(const Args& args, int segment, u64 base, u32 expert, u32 pair, u32 first_bytes, u32 second_bytes) {
        const u64 index = (u64)(CACHED ? 0 : expert) * args.pairs[segment].number() + pair;
        first = (const u8*)(base + args.first[segment].bits) + index * (EPILOGUE == SWIGLU ? 1 : 2) * first_bytes;
        const u8* up_matrix = (const u8*)(base + args.second[segment].bits);
        second = EPILOGUE == SWIGLU ? up_matrix + index * second_bytes : first + first_bytes;
    }
};
