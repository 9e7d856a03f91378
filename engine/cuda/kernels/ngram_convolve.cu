// The n-gram embedding's convolution, and its memory. A block is 32 channels (x) of one piece (y), whose tokens its
// warps share out. The slot has two rings, indexed by position: ID_RING token ids, and then HISTORY inputs.
#include "step.cuh"

KERNEL(ngram_convolve) {
    const Step* step = args.step;
    const Piece piece = step->find(step->pieces, blockIdx.y);
    begin(args.stamp);
    const int channel = blockIdx.x * 32 + threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    int* ids = (int*)((u8*)args.state + piece.slot * args.slot_bytes.bits);
    auto remembered = [&](int token) -> float& {
        return ((float*)ids)[ID_RING + (piece.position + token + HISTORY) % HISTORY * CHANNELS + channel];
    };
    auto input = [&](int token) {
        return ((const float*)args.projections)[(u64)(piece.first + token) * STRIDE + channel];
    };

    for (int token = warp; token < piece.count; token += THREADS / 32) {
        float sum = 0;
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            const int source = token - (TAPS - 1 - tap) * SIZE;
            sum += ((const float*)args.convolution)[channel * TAPS + tap] *
                   (source < 0 ? remembered(source) : input(source));
        }
        ((float*)args.residual)[(piece.first + token) * CHANNELS + channel] += silu(sum);
    }
    __syncthreads();
    for (int token = max(piece.count - HISTORY, 0) + warp; token < piece.count; token += THREADS / 32) {
        remembered(token) = input(token);
    }
    if (blockIdx.x == 0) {
        for (int token = max(piece.count - ID_RING, 0) + threadIdx.x; token < piece.count; token += THREADS) {
            ids[(piece.position + token) % ID_RING] = step->at(step->tokens, piece.first + token).id;
        }
    }
}
