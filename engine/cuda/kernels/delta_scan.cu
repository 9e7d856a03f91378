// Takes the state of one prompt (y) through its chunks. A warp holds 16 value columns of a head as the rows of its
// matmuls, in f32, and needs nothing from any other warp. The blocks along x share out the heads' columns.
#include "delta_chunk.cuh"

constexpr int BLOCKS_A_HEAD = 2 * SIZE / THREADS;

struct Stage {
    Keys keys;
    Values values;
};

// Two matmuls' results, each of eight tokens, as the next matmul's rows.
DEVICE void times(float (&out)[2][4], const float (&x)[2][4], uint4 b) {
    const u32 a[4] = {halves(x[0][0], x[0][1]), halves(x[0][2], x[0][3]), halves(x[1][0], x[1][1]),
                      halves(x[1][2], x[1][3])};
    mma(out[0], a[0], a[1], a[2], a[3], b.x, b.y);
    mma(out[1], a[0], a[1], a[2], a[3], b.z, b.w);
}

// Returns the chunk's results, as Values::pairs has them.
DEVICE uint4 absorb(float (&state)[HELD][2][4], const Stage& stage, int thread, ToHalves& to_halves) {
    const int lane = thread % 32;
    const int t = thread % 4;
    float results[2][4] = {};
    float errors[2][4] = {};
    float deltas[2][4] = {};
    UNROLL for (int held = 0; held < HELD; held++) {
        times(errors, state[held], stage.keys.as_columns(1, held));
        times(results, state[held], stage.keys.as_columns(0, held));
    }
    const uint4 four = stage.values.pairs[Values::index(thread / 4, t)];
    const u32 values[4] = {four.x, four.y, four.z, four.w};
    auto token_of = [&](int e) { return e / 4 * 8 + 2 * t + e % 2; };
    UNROLL for (int e = 0; e < 8; e++) {
        const float kept = stage.values.since_start[token_of(e)];
        const u32 pair = values[e / 4 * 2 + e % 2];
        errors[e / 4][e % 4] = (e % 4 < 2 ? low_half(pair) : high_half(pair)) - kept * errors[e / 4][e % 4];
        results[e / 4][e % 4] *= kept;
    }
    times(deltas, errors, stage.values.solver[lane]);
    times(results, deltas, stage.values.mixer[lane]);
    UNROLL for (int e = 0; e < 8; e++) {
        deltas[e / 4][e % 4] *= stage.values.until_end[token_of(e)];
    }
    const float decay = stage.values.since_start[CHUNK - 1];
    UNROLL for (int held = 0; held < HELD; held++) {
        UNROLL for (int e = 0; e < 8; e++) {
            state[held][e / 4][e % 4] *= decay;
        }
        times(state[held], deltas, stage.keys.as_rows<true>(1, held));
    }
    auto pair = [&](int octet, int i) { return to_halves(results[octet][i], results[octet][i + 2]); };
    return {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
}

// Adds the piece's last inputs of the convolution to the ring.
DEVICE void remember_inputs(const Args& args, const Piece& piece, int head, int thread, float4* stored) {
    if (thread >= 3 * QUADS) {
        return;
    }
    const int qkv = thread / QUADS;
    const int quad = thread % QUADS;
    for (int token = max(piece.count + 1 - TAPS, 0); token < piece.count; token++) {
        const float4 input = quad_at(args, piece.first + token, QKV_COLUMN + channel_of(head, qkv, quad));
        stored[history_index(piece.position + token, qkv, quad)] = input;
    }
}

KERNEL(delta_scan) {
    Stage* stages = (Stage*)dynamic_shared();
    const Step* step = args.step;
    const Piece piece = step->find(step->pieces, blockIdx.y);
    if (piece.count == 0 || piece.is_decode) {
        return begin(args.stamp);
    }

    const int head = blockIdx.x / BLOCKS_A_HEAD;
    const int thread = blockIdx.x % BLOCKS_A_HEAD * THREADS + threadIdx.x;
    float4* stored = state_of(args, piece.slot, head);
    const Update* log = (const Update*)(stored + LOG_START);
    float4 fours[2 * HELD];
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        fours[i] = stored[state_index(thread, i % 2, i / 2)];
    }
    for (int entry = 0; entry < piece.logged; entry++) {
        UNROLL for (int i = 0; i < 2 * HELD; i++) {
            fours[i] = log[entry].applied(fours[i], thread, i % 2, i / 2);
        }
    }
    float state[HELD][2][4];
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        const float4 four = fours[i];
        float* low = state[i / 2][0] + i % 2 * 2;
        float* high = state[i / 2][1] + i % 2 * 2;
        low[0] = four.x;
        low[1] = four.y;
        high[0] = four.z;
        high[1] = four.w;
    }
    begin(args.stamp);

    const int chunks = divide_up(piece.count, CHUNK);
    const Keys* keys = (const Keys*)args.keys + piece.first_chunk * KEY_HEADS + key_head_of(head);
    Values* values = (Values*)args.values + piece.first_chunk * VALUE_HEADS + head;
    auto load = [&](int chunk) {
        if (chunk < chunks) {
            Stage& stage = stages[chunk % STAGES];
            copy_together<sizeof(Keys), THREADS>((u8*)&stage.keys, (const u8*)(keys + chunk * KEY_HEADS), threadIdx.x);
            copy_together<sizeof(Values), THREADS>((u8*)&stage.values, (const u8*)(values + chunk * VALUE_HEADS),
                                                   threadIdx.x);
        }
        commit_copies();
    };
    UNROLL for (int chunk = 0; chunk < STAGES - 1; chunk++) {
        load(chunk);
    }
    remember_inputs(args, piece, head, thread, stored);
    ToHalves to_halves{args.saturations};
    for (int chunk = 0; chunk < chunks; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        load(chunk + STAGES - 1);
        values[chunk * VALUE_HEADS].pairs[Values::index(thread / 4, thread % 4)] =
            absorb(state, stages[chunk % STAGES], thread, to_halves);
    }
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        const float* low = state[i / 2][0] + i % 2 * 2;
        const float* high = state[i / 2][1] + i % 2 * 2;
        stored[state_index(thread, i % 2, i / 2)] = {low[0], low[1], high[0], high[1]};
    }
}
