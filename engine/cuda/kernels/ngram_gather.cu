// Hashes a token's n-grams and decodes their rows of the table, which is as the file has it.
// A block is one head (y) of one token (x). The slot begins with the last ids, at position % ID_RING.
#include "input.cuh"
#include "step.cuh"
#include "tile.cuh"

// As in src/program/ngram.rs. A table on disk takes two launches, between which the host copies the rows.
enum Role { WHOLE, REQUESTING, RECEIVING };

DEVICE u64 hashed_row(const Args& args) {
    const Step* step = args.step;
    const Token token = step->at(step->tokens, blockIdx.x);
    const Piece piece = step->at(step->pieces, token.piece);
    const int* remembered = (const int*)((const u8*)args.state + piece.slot * args.slot_bytes.bits);
    u64 hash = token.id * args.multipliers[0].bits;
    bool at_boundary = false;
    for (int back = 1; back <= 1 + blockIdx.y / (HEADS / (SIZE - 1)); back++) {
        const int position = token.position - back;
        u32 id = END_OF_TEXT;
        if (!at_boundary && position >= 0) {
            id = position < piece.position ? remembered[position % ID_RING]
                                           : step->at(step->tokens, blockIdx.x - back).id;
        }
        at_boundary = id == END_OF_TEXT;
        hash ^= id * args.multipliers[back].bits;
    }
    return args.first_rows[blockIdx.y].bits + hash % args.row_counts[blockIdx.y].bits;
}

KERNEL(ngram_gather) {
    constexpr int RUNS = ROW_WIDTH / 32;
    constexpr int ROW_BYTES = RUNS / Format::BLOCK_RUNS * Format::BLOCK_BYTES;
    __shared__ u8 stored[ROW_BYTES];
    const Step* step = args.step;
    begin_brief(args.stamp);
    if (blockIdx.x >= step->tokens.count) {
        return;
    }

    const u64 request = blockIdx.x * HEADS + blockIdx.y;
    if constexpr (ROLE == REQUESTING) {
        u64* requests = args.requests;
        if (threadIdx.x == 0) {
            requests[1 + request] = hashed_row(args);
        }
        if (threadIdx.x == 0 && request == 0) {
            requests[0] = step->tokens.count * HEADS;
        }
        return;
    }
    const u8* row = (const u8*)args.rows + (ROLE == RECEIVING ? request : hashed_row(args)) * ROW_BYTES;
    for (int i = threadIdx.x; i < ROW_BYTES; i += THREADS) {
        stored[i] = row[i];
    }
    __syncthreads();

    const float scale = args.scale.real();
    ToHalves to_halves{args.saturations};
    for (int run = threadIdx.x; run < RUNS; run += THREADS) {
        const auto weights = Run<Format>::from_file(stored, run);
        u32* out = (u32*)args.gathered + blockIdx.x * (padded(HEADS * ROW_WIDTH) / 2) +
                   input_pair((blockIdx.y * RUNS + run) * 16);
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            u32 pairs[4];
            weights.decode(eighth, args.table, pairs);
            UNROLL for (int i = 0; i < 4; i++) {
                out[4 * (4 * eighth + i)] = to_halves(low_half(pairs[i]) * scale, high_half(pairs[i]) * scale);
            }
        }
    }
}
