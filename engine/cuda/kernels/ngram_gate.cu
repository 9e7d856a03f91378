// Adds the n-gram value to a stream, as far as its key agrees with the stream, and leaves it normalised in place of the
// key for the convolution. A block is one stream (y) of one token (x).
#include "step.cuh"

KERNEL(ngram_gate) {
    begin(args.stamp);
    if (blockIdx.x >= ((const Step*)args.step)->tokens.count) {
        return;
    }
    const int offset = blockIdx.y * WIDTH;
    float* projections = (float*)args.projections + (u64)blockIdx.x * STRIDE;
    float* key = projections + offset;
    float* residual = (float*)args.residual + blockIdx.x * STREAMS * WIDTH + offset;
    const float* value = projections + VALUE_COLUMN;
    const float epsilon = args.epsilon.real();
    const float* key_norm = (const float*)args.key_norm + offset;
    const float* query_norm = (const float*)args.query_norm + offset;

    float keys = 0;
    float queries = 0;
    float values = 0;
    float overlap = 0;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
        keys += key[i] * key[i];
        queries += residual[i] * residual[i];
        values += value[i] * value[i];
        overlap += key[i] * key_norm[i] * residual[i] * query_norm[i];
    }
    auto mean = [](float sum) { return block_reduce(sum, Sum()) / WIDTH; };
    keys = mean(keys);
    queries = mean(queries);
    values = mean(values);
    const float agreement = mean(overlap) * sqrtf(WIDTH) * rsqrtf(keys + epsilon) * rsqrtf(queries + epsilon);
    const float gate = sigmoid(agreement == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(agreement), 1e-6f)), agreement));
    const float factor = gate * rsqrtf(gate * gate * values + epsilon);
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
        residual[i] += gate * value[i];
        key[i] = factor * value[i] * ((const float*)args.convolution_norm)[offset + i];
    }
}
