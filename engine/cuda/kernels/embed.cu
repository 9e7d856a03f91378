// Starts each stream of the residual as the token's embedding. A block is a token.
#include "step.cuh"
#include "tile.cuh"

KERNEL(embed) {
    constexpr int RUNS = UNIT_COLUMNS<Format> / 32;
    constexpr int UNITS = divide_up(WIDTH / 32, RUNS);
    const Step* step = args.step;
    begin_brief(args.stamp);
    int* counters = args.counters;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < args.counter_count.number(); i += gridDim.x * THREADS) {
        counters[i] = 0;
    }
    if (blockIdx.x >= step->tokens.count) {
        return;
    }

    const Token token = step->at(step->tokens, blockIdx.x);
    const int id = token.output < 0 ? token.id : ((const int*)args.sampled_tokens)[token.output];
    if (token.output >= 0 && threadIdx.x == 0) {
        // For the n-gram embedding, whose kernels read ids only once they have waited.
        step->items(step->tokens)[blockIdx.x].id = id;
    }
    for (int run = threadIdx.x; run < WIDTH / 32; run += THREADS) {
        const u8* unit = (const u8*)args.tiles + ((u64)(id / 16) * UNITS + run / RUNS) * TILE_BYTES<Format>;
        const auto weights = Run<Format>::load(unit, id % 16, run % RUNS);
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            u32 pairs[4];
            weights.decode(eighth, args.table, pairs);
            UNROLL for (int stream = 0; stream < STREAMS; stream++) {
                float4* out =
                    (float4*)args.residual + ((blockIdx.x * STREAMS + stream) * WIDTH + run * 32 + eighth * 8) / 4;
                out[0] = {low_half(pairs[0]), high_half(pairs[0]), low_half(pairs[1]), high_half(pairs[1])};
                out[1] = {low_half(pairs[2]), high_half(pairs[2]), low_half(pairs[3]), high_half(pairs[3])};
            }
        }
    }
}
