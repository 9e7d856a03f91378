// Routes a step's tokens: all in one block if it is ALONE, and otherwise one for each warp of each block.
#include "route.cuh"
#include "step.cuh"

KERNEL(route) {
    __shared__ Counters counters;
    const int tokens = ((const Step*)args.step)->tokens.count;
    if constexpr (ALONE) {
        clear_counters(counters);
    }
    begin(args.stamp);
    if constexpr (ALONE) {
        route_all_tokens(args, tokens, counters);
    } else if (const int token = (blockIdx.x * THREADS + threadIdx.x) / 32; token < tokens) {
        route_token(args, token, args.counters);
    }
}
