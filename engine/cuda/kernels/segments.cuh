// One launch of a matmul covers several matrices ("segments") that read the same buffer. Each has a range of the
// blocks, and a kind: a type whose `run` multiplies matrices of its formats.
#pragma once
#include "common.cuh"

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
