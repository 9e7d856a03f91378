// Reading a token's row of the embedding, which is stored in tiles like any other matrix.
#pragma once
#include "tile.cuh"

// The block's threads share the row. Each calls use(column, pairs) for every eight values that it decodes.
template <class Use>
DEVICE void decode_embedding(const Args& args, int id, Use use) {
    constexpr int RUNS = UNIT_COLUMNS<Format> / 32;
    constexpr int UNITS = divide_up(WIDTH / 32, RUNS);
    for (int run = threadIdx.x; run < WIDTH / 32; run += THREADS) {
        const u8* unit = (const u8*)args.tiles + ((u64)(id / 16) * UNITS + run / RUNS) * TILE_BYTES<Format>;
        const auto weights = Run<Format>::load(unit, id % 16, run % RUNS);
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            u32 pairs[4];
            weights.decode(eighth, args.table, pairs);
            use(run * 32 + eighth * 8, pairs);
        }
    }
}
