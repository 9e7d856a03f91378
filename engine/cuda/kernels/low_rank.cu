// The middle of the gated residual. A token's projections are RANK values, and then one for each stream that gives
// its share of the block's result.
#include "input.cuh"

KERNEL(low_rank) {
    const int token = blockIdx.x;
    const int column = blockIdx.y * THREADS + threadIdx.x;
    const int tokens = *(const int*)args.tokens;
    begin_brief(args.stamp);
    if (token >= tokens || column >= RANK + (SHARES ? STREAMS : 0)) {
        return;
    }

    float sum = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
        sum += ((const float*)args.projections)[(token * PARTS + part) * STRIDE + column];
    }
    if (column < RANK) {
        ((u16*)args.low)[token * padded(RANK) + input_index(column)] =
            (u16)ToHalves{args.saturations}(silu(sum / STREAMS), 0);
    } else {
        ((float*)args.shares)[token * STREAMS + column - RANK] = 2 * sigmoid(sum / STREAMS);
    }
}
