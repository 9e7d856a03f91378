// The way into a block: adds the last block's result to the residual, and normalises it as a matmul's input.
// A block is one stream of one token. For the head it is an output's token, and the residual is left as it was.
#include "norm_row.cuh"
#include "step.cuh"

KERNEL(add_norm) {
    const Step* step = args.step;
    const int row = blockIdx.x / STREAMS;
    const int stream = blockIdx.x % STREAMS;
    const int count = HEAD ? step->outputs.count : step->tokens.count;
    const int token = HEAD ? step->find(step->outputs, row).row : row;
    const int parts = HEAD ? step->pending_parts : RESULT_PARTS;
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
            sums[i] = add_scaled(sums[i], widened(more), weight);
        }
    }
    UNROLL for (int i = 0; i < EACH; i++) {
        values[i] = add_scaled(values[i], sums[i], share);
        if (is_own(i) && !HEAD && parts > 0) {
            residual[quad_of(i)] = values[i];
        }
#if KEEPS_COPY
        if (is_own(i)) {
            ((float4*)args.residual_copy)[token * QUADS + quad_of(i)] = values[i];
        }
#endif
    }
#if CLEARS_HIDDEN
    // grouped_matmul.cu tells by this which of the token's hidden values it has yet to work out.
    for (int i = threadIdx.x; i < HIDDEN_VECTORS; i += THREADS) {
        ((uint4*)args.hidden)[blockIdx.x * HIDDEN_VECTORS + i] = {UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN};
    }
#endif
    const float factor = norm_factor(values, args.epsilon.real());
    ToHalves to_halves{args.saturations};
    u32* normed = (u32*)args.normed + row * (padded(STREAMS * WIDTH) / 2);
    UNROLL for (int i = 0; i < EACH; i++) {
        if (is_own(i)) {
            store_input_quad(normed, stream * QUADS + quad_of(i), values[i] * factor * weights[i], to_halves);
        }
    }
}
