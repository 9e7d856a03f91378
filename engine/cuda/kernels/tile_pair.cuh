// Where a pair of tiles starts. They are the same rows of a gate and an up matrix, or else neighbours in one matrix.
#pragma once
#include "epilogue.cuh"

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
