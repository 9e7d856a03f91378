// Turns the gated residual's projections into the next matmul's input and the streams' shares. A thread has one quad.
#include "low_rank.cuh"

KERNEL(low_rank) {
    const int token = blockIdx.x;
    const int quad = blockIdx.y * THREADS + threadIdx.x;
    const int tokens = *(const int*)args.tokens;
    begin_brief(args.stamp);
    if (token >= tokens || quad >= PROJECTION_QUADS) {
        return;
    }

    const float4 projections = projection_quad(args, token, quad);
    if (quad < RANK_QUADS) {
        ToHalves to_halves{args.saturations};
        store_input_quad((u32*)args.low + token * (padded(RANK) / 2), quad, activated(projections), to_halves);
    } else {
        store_shares(args, token, projections);
    }
}
