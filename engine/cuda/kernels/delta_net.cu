// Gated DeltaNet from projections to gated output. A block is one value head (x) of one sequence (y); its state stays
// in registers while it goes through the sequence's tokens, CHUNK at a time.
//
// A head's part of the slot is its state, in the order in which the threads hold it, and then the last TAPS - 1 inputs
// of the convolution for its query, key and value. Heads that share a key head each keep a copy, so none waits for
// another.
#include "step.cuh"

// Four neighbouring threads share two columns of the state, each with a quarter of the keys.
constexpr int QUADS = SIZE / 16, WARPS = THREADS / 32, CHANNELS = 3 * SIZE, RING = CHUNK + TAPS - 1, EACH = SIZE / 32;
constexpr int HEAD_FLOATS = SIZE * SIZE + (TAPS - 1) * CHANNELS;

struct Shared {
    float inputs[RING][CHANNELS];  // Token i is in row (i + TAPS - 1) % RING.
    float weights[TAPS][CHANNELS];
    float mixed[CHUNK][3][SIZE];
    float results[CHUNK][SIZE];
    float2 decay_and_beta[CHUNK];
};

DEVICE float dot(float4 a, float4 b, float sum) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

DEVICE void convolve(Shared& shared, int done, int count, float epsilon) {
    for (int item = threadIdx.x / 32; item < 3 * count; item += WARPS) {
        const int token = item / 3, part = item % 3;
        float values[EACH], squares = 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            const int channel = part * SIZE + i * 32 + threadIdx.x % 32;
            float sum = 0;
            UNROLL for (int tap = 0; tap < TAPS; tap++) sum +=
                shared.weights[tap][channel] * shared.inputs[(done + token + tap) % RING][channel];
            values[i] = silu(sum);
            squares += values[i] * values[i];
        }
        const float factor = part == 2 ? 1 : rsqrtf((warp_reduce(squares, Sum()) + epsilon) * (part == 0 ? SIZE : 1));
        UNROLL for (int i = 0; i < EACH; i++) shared.mixed[token][part][i * 32 + threadIdx.x % 32] = values[i] * factor;
    }
}

DEVICE void update(Shared& shared, int token, float4 (&state)[2][QUADS]) {
    const float4 *query = (const float4*)shared.mixed[token][0] + threadIdx.x % 4, *key = query + SIZE / 4;
    const float decay = shared.decay_and_beta[token].x, beta = shared.decay_and_beta[token].y;
    const int column = threadIdx.x / 4 * 2;
    float recalled[2][2] = {}, delta[2], result[2][2] = {};
    UNROLL for (int i = 0; i < QUADS; i++) {
        UNROLL for (int c = 0; c < 2; c++) recalled[c][i % 2] = dot(state[c][i], key[4 * i], recalled[c][i % 2]);
    }
    UNROLL for (int c = 0; c < 2; c++) {
        delta[c] = beta * (shared.mixed[token][2][column + c] -
                           decay * warp_reduce<4>(recalled[c][0] + recalled[c][1], Sum()));
    }
    UNROLL for (int i = 0; i < QUADS; i++) {
        const float4 k = key[4 * i], q = query[4 * i];
        UNROLL for (int c = 0; c < 2; c++) {
            float4& s = state[c][i];
            s = {s.x * decay + k.x * delta[c], s.y * decay + k.y * delta[c], s.z * decay + k.z * delta[c],
                 s.w * decay + k.w * delta[c]};
            result[c][i % 2] = dot(s, q, result[c][i % 2]);
        }
    }
    const float2 both = {warp_reduce<4>(result[0][0] + result[0][1], Sum()),
                         warp_reduce<4>(result[1][0] + result[1][1], Sum())};
    if (threadIdx.x % 4 == 0) *(float2*)&shared.results[token][column] = both;
}

KERNEL(delta_net) {
    Shared& shared = *(Shared*)dynamic_shared();
    const Step* step = args.step;
    Sequence sequence = step->find(step->sequences, blockIdx.y);
    const int head = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (sequence.count == 0) return begin(args.stamp);
    if (CHUNK == 1) sequence.count = 1;  // Known here, it takes the loops out of decoding.
    auto column_of = [&](int channel) {
        const int part = channel / SIZE;
        return (part * KEY_HEADS + (part == 2 ? head : head % KEY_HEADS)) * SIZE + channel % SIZE;
    };

    float4* stored = (float4*)((float*)((u8*)args.state + sequence.slot * args.slot_bytes.bits) + head * HEAD_FLOATS);
    float4 *history = stored + SIZE * SIZE / 4, state[2][QUADS];
    UNROLL for (int i = 0; i < 2 * QUADS; i++) state[i % 2][i / 2] = stored[i * THREADS + threadIdx.x];
    for (int i = threadIdx.x; i < (TAPS - 1) * CHANNELS / 4; i += THREADS)
        copy_async((float4*)shared.inputs + i, history + i);
    UNROLL for (int i = threadIdx.x; i < TAPS * CHANNELS; i += THREADS) {
        shared.weights[i % TAPS][i / TAPS] = ((const float*)args.convolution)[column_of(i / TAPS) * TAPS + i % TAPS];
    }
    const float rate = ((const float*)args.decay)[head], bias = ((const float*)args.step_bias)[head];
    float norm[EACH];
    UNROLL for (int i = 0; i < EACH; i++) norm[i] = ((const float*)args.norm)[i * 32 + lane];
    begin(args.stamp);

    auto row = [&](int token) { return (const float*)args.projections + (u64)(sequence.first + token) * STRIDE; };
    float alpha = 0, beta = 0;
    auto load = [&](int done) {
        const int count = min(CHUNK, sequence.count - done);
        for (int i = threadIdx.x; i < count * (CHANNELS / 4); i += THREADS) {
            const int token = done + i / (CHANNELS / 4), channel = i % (CHANNELS / 4) * 4;
            copy_async(&shared.inputs[(token + TAPS - 1) % RING][channel],
                       row(token) + QKV_COLUMN + column_of(channel));
        }
        commit_copies();
        if ((int)threadIdx.x < count)
            alpha = row(done + threadIdx.x)[ALPHA_COLUMN + head], beta = row(done + threadIdx.x)[BETA_COLUMN + head];
    };
    load(0);
    for (int done = 0; done < sequence.count; done += CHUNK) {
        constexpr int TURNS = divide_up(CHUNK, WARPS);
        const int count = min(CHUNK, sequence.count - done);
        float gates[TURNS][EACH];
        UNROLL for (int i = 0; i < TURNS * EACH; i++) {
            const int token = min(i / EACH * WARPS + warp, count - 1);
            gates[i / EACH][i % EACH] = row(done + token)[GATE_COLUMN + head * SIZE + i % EACH * 32 + lane];
        }
        if (threadIdx.x < count) {
            const float x = alpha + bias;
            shared.decay_and_beta[threadIdx.x] = {expf(rate * (x > 20 ? x : log1pf(expf(x)))), sigmoid(beta)};
        }
        await_copies<0>();
        __syncthreads();
        convolve(shared, done, count, args.epsilon.real());
        __syncthreads();
        load(done + CHUNK);
        for (int token = 0; token < count; token++) update(shared, token, state);
        __syncthreads();
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int token = turn * WARPS + warp;
            if (token >= count) break;
            float values[EACH], squares = 0;
            UNROLL for (int i = 0; i < EACH; i++) values[i] = shared.results[token][i * 32 + lane],
                                                  squares += values[i] * values[i];
            const float factor = rsqrtf(warp_reduce(squares, Sum()) / SIZE + args.epsilon.real());
            u16* out = (u16*)args.output + ((sequence.first + done + token) * VALUE_HEADS + head) * SIZE;
            UNROLL for (int i = 0; i < EACH; i++) {
                const float gate = SILU_GATE ? silu(gates[turn][i]) : sigmoid(gates[turn][i]);
                out[i * 32 + lane] = (u16)halves(values[i] * factor * norm[i] * gate, 0);
            }
        }
    }
    UNROLL for (int i = 0; i < 2 * QUADS; i++) stored[i * THREADS + threadIdx.x] = state[i % 2][i / 2];
    for (int i = threadIdx.x; i < (TAPS - 1) * CHANNELS / 4; i += THREADS) {
        history[i] = ((const float4*)shared.inputs[(sequence.count + i / (CHANNELS / 4)) % RING])[i % (CHANNELS / 4)];
    }
}
