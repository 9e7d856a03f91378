// The way into a block: adds the last block's result to the residual, and normalises it as a matmul's input.
// A block is one stream of one token. For the head it is an output's token, and the residual is left as it was.
#include "input.cuh"
#include "step.cuh"

KERNEL(add_norm) {
    constexpr int QUADS = WIDTH / 4;
    constexpr int EACH = divide_up(QUADS, THREADS);
    const Step* step = args.step;
    const int row = blockIdx.x / STREAMS;
    const int stream = blockIdx.x % STREAMS;
    const int count = HEAD ? step->outputs.count : step->tokens.count;
    const int token = HEAD ? step->find(step->outputs, row).row : row;
    const int parts = HEAD ? step->pending_parts : RESULT_PARTS;
    auto quad_of = [](int i) { return min(i * THREADS + (int)threadIdx.x, QUADS - 1); };
    auto is_own = [](int i) { return QUADS % THREADS == 0 || i * THREADS + threadIdx.x < QUADS; };
    float4 weights[EACH];
    float4 values[EACH];
    float4 sums[EACH] = {};
    UNROLL for (int i = 0; i < EACH; i++) {
        weights[i] = ((const float4*)args.norm)[stream * QUADS + quad_of(i)];
    }
    begin_brief(args.stamp);
    if (row >= count) {
        return;
    }

    float4* residual = (float4*)args.residual + (token * STREAMS + stream) * QUADS;
    const float share =
        F16_HEADROOM * (STREAMS > 1 && parts > 0 ? ((const float*)args.shares)[token * STREAMS + stream] : 1);
    UNROLL for (int i = 0; i < EACH; i++) {
        values[i] = residual[quad_of(i)];
    }
    UNROLL for (int part = 0; part < parts; part++) {
        const float weight = WEIGHTED ? ((const float*)args.expert_weights)[token * parts + part] : 1;
        UNROLL for (int i = 0; i < EACH; i++) {
            const uint2 more = ((const uint2*)args.results)[((u64)token * parts + part) * QUADS + quad_of(i)];
            sums[i].x += weight * low_half(more.x);
            sums[i].y += weight * high_half(more.x);
            sums[i].z += weight * low_half(more.y);
            sums[i].w += weight * high_half(more.y);
        }
    }
    float squares = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
        float4& x = values[i];
        x.x += share * sums[i].x;
        x.y += share * sums[i].y;
        x.z += share * sums[i].z;
        x.w += share * sums[i].w;
        if (is_own(i)) {
            squares += dot(x, x);
        }
        if (is_own(i) && !HEAD && parts > 0) {
            residual[quad_of(i)] = x;
        }
#if KEEPS_COPY
        if (is_own(i)) {
            ((float4*)args.residual_copy)[quad_of(i)] = x;
        }
#endif
    }
    const float factor = rsqrtf(block_reduce(squares, Sum()) / WIDTH + args.epsilon.real());
    ToHalves to_halves{args.saturations};
    u32* normed = (u32*)args.normed + row * (padded(STREAMS * WIDTH) / 2);
    UNROLL for (int i = 0; i < EACH; i++) {
        if (is_own(i)) {
            store_input_quad(normed, stream * QUADS + quad_of(i), values[i] * factor * weights[i], to_halves);
        }
    }
}
