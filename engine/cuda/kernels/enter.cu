// The way into a block: adds the last block's result to the residual, and normalises it to f16.
// A block is one stream of one token. For the head it is an output's token, and the residual is left as it was.
#include "step.cuh"

KERNEL(enter) {
    constexpr int QUADS = WIDTH / 4, EACH = divide_up(QUADS, THREADS);
    const Step* step = args.step;
    const int stream = blockIdx.y, count = HEAD ? step->outputs.count : step->tokens.count;
    const int token = HEAD ? step->find(step->outputs, blockIdx.x).row : blockIdx.x;
    const int parts = HEAD ? step->pending_parts : PARTS;
    float4 weights[EACH], values[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        weights[i] = ((const float4*)args.norm)[stream * QUADS + min(i * THREADS + (int)threadIdx.x, QUADS - 1)];
    }
    begin_brief(args.stamp);
    if (blockIdx.x >= count) return;

    const float share = STREAMS > 1 && parts > 0 ? ((const float*)args.shares)[token * STREAMS + stream] : 1;
    float squares = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
        const int quad = i * THREADS + threadIdx.x;
        if (quad >= QUADS) break;
        float4 *residual = (float4*)args.residual + (token * STREAMS + stream) * QUADS + quad, x = *residual, sum = {};
        UNROLL for (int part = 0; part < parts; part++) {
            const float4 more = ((const float4*)args.results)[((u64)token * parts + part) * QUADS + quad];
            sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
        }
        x.x += share * sum.x, x.y += share * sum.y, x.z += share * sum.z, x.w += share * sum.w;
        if (!HEAD && parts > 0) *residual = x;
        values[i] = x;
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    const float factor = rsqrtf(block_reduce(squares, Sum()) / WIDTH + args.epsilon.real());
    UNROLL for (int i = 0; i < EACH; i++) {
        const int quad = i * THREADS + threadIdx.x;
        if (quad >= QUADS) break;
        const float4 x = values[i], w = weights[i];
        ((uint2*)args.normed)[(blockIdx.x * STREAMS + stream) * QUADS + quad] = {
            halves(x.x * factor * w.x, x.y * factor * w.y), halves(x.z * factor * w.z, x.w * factor * w.w)};
    }
}
