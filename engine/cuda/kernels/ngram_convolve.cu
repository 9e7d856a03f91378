// The n-gram embedding's convolution, and its memory. A block is 32 channels (x) of one sequence (y), whose tokens its
// warps share out. After ID_WORDS of ids, the slot has the last REACH inputs, each at position % REACH.
#include "step.cuh"

constexpr int REACH = (TAPS - 1) * SIZE;

KERNEL(ngram_convolve) {
    const Step* step = args.step;
    const Sequence sequence = step->find(step->sequences, blockIdx.y);
    begin(args.stamp);
    const int channel = blockIdx.x * 32 + threadIdx.x % 32, warp = threadIdx.x / 32;
    int* ids = (int*)((u8*)args.state + sequence.slot * args.slot_bytes.bits);
    auto remembered = [&](int token) -> float& {
        return ((float*)ids)[ID_WORDS + (sequence.position + token + REACH) % REACH * CHANNELS + channel];
    };
    auto input = [&](int token) {
        return ((const float*)args.projections)[(u64)(sequence.first + token) * STRIDE + channel];
    };

    for (int token = warp; token < sequence.count; token += THREADS / 32) {
        float sum = 0;
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            const int source = token - (TAPS - 1 - tap) * SIZE;
            sum += ((const float*)args.convolution)[channel * TAPS + tap] *
                   (source < 0 ? remembered(source) : input(source));
        }
        ((float*)args.residual)[(sequence.first + token) * CHANNELS + channel] += silu(sum);
    }
    __syncthreads();
    for (int token = max(sequence.count - REACH, 0) + warp; token < sequence.count; token += THREADS / 32) {
        remembered(token) = input(token);
    }
    if (const int token = sequence.count - 1 - threadIdx.x; blockIdx.x == 0 && threadIdx.x < SIZE && token >= 0) {
        ids[(sequence.position + token) % SIZE] = step->at(step->tokens, sequence.first + token).id;
    }
}
