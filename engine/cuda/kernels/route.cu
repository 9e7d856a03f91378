// Routes a step's tokens: all in one block if it is ALONE, and otherwise one for each warp of each block.
//
// If only the head reads the last layer's results, that layer's blocks route ONLY_WANTED tokens: those with an output.
#include "route.cuh"
#include "step.cuh"

KERNEL(route) {
    __shared__ Counters counters;
    const Step* step = args.step;
    const int tokens = step->tokens.count;
    const int token = (blockIdx.x * THREADS + threadIdx.x) / 32;
    const bool is_routed = ONLY_WANTED ? step->find(step->tokens, token).is_wanted : token < tokens;
    if constexpr (ALONE) {
        clear_counters(counters);
    }
    begin_brief(args.stamp);
    if constexpr (ALONE) {
        route_all_tokens(args, tokens, counters);
    } else if (is_routed) {
        route_token(args, token, args.counters);
    }
}
