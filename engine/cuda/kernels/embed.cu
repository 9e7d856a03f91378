// Starts each stream of the residual as the token's embedding, or as its row of an image. A block is a token.
#include "embedding.cuh"
#include "images.cuh"

KERNEL(embed) {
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
        // For the n-gram embedding and the draft block, whose kernels read ids only once they have waited.
        step->items(step->tokens)[blockIdx.x].id = id;
    }
#if IMAGES
    if (is_in_image(step, token)) {
        const float4* row = (const float4*)args.image_rows + blockIdx.x * WIDTH / 4;
        for (int quad = threadIdx.x; quad < STREAMS * WIDTH / 4; quad += THREADS) {
            ((float4*)args.residual)[blockIdx.x * STREAMS * WIDTH / 4 + quad] = row[quad % (WIDTH / 4)];
        }
        return;
    }
#endif
    decode_embedding(args, id, [&](int column, const u32(&pairs)[4]) {
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            float4* out = (float4*)args.residual + ((blockIdx.x * STREAMS + stream) * WIDTH + column) / 4;
            out[0] = {low_half(pairs[0]), high_half(pairs[0]), low_half(pairs[1]), high_half(pairs[1])};
            out[1] = {low_half(pairs[2]), high_half(pairs[2]), low_half(pairs[3]), high_half(pairs[3])};
        }
    });
}
