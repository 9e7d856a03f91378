// Normalises and gates what the scan left of one chunk (x). A thread has four columns of a head, for four tokens.
#include "delta_chunk.cuh"

KERNEL(delta_gate) {
    const Step* step = args.step;
    const Chunk chunk = step->find(step->chunks, blockIdx.x);
    const int first = step->at(step->pieces, chunk.piece).first + chunk.offset;
    const int head = blockIdx.y;
    const int quad = threadIdx.x % QUADS;
    const int t = threadIdx.x / QUADS;
    const float4 norm = ((const float4*)args.norm)[quad];
    begin(args.stamp);
    if (chunk.count == 0) {
        return;
    }

    const uint4* pairs = ((const Values*)args.values)[blockIdx.x * VALUE_HEADS + head].pairs;
    const uint4 a = pairs[Values::index(2 * quad, t)];
    const uint4 b = pairs[Values::index(2 * quad + 1, t)];
    const u32 low[4] = {a.x, a.y, a.z, a.w};
    const u32 high[4] = {b.x, b.y, b.z, b.w};
    auto token_of = [&](int i) { return i / 2 * 8 + 2 * t + i % 2; };
    ToHalves to_halves{args.saturations};
    float4 z[4];
    UNROLL for (int i = 0; i < 4; i++) {
        z[i] = quad_at(args, first + min(token_of(i), chunk.count - 1), GATE_COLUMN + head * SIZE + 4 * quad);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const float4 result = {low_half(low[i]), high_half(low[i]), low_half(high[i]), high_half(high[i])};
        const float4 out = gated(result, norm, z[i], args.epsilon.real());
        if (token_of(i) < chunk.count) {
            store_input_quad(output_of(args, first + token_of(i)), head * QUADS + quad, out, to_halves);
        }
    }
}
