// What the kernels of Gated DeltaNet share.
//
// A value head's share of the slot is its state, a ring of the convolution's inputs, and a log of updates.
// - Of the state, thread 4c + t has value columns 2c and 2c + 1, and in every 16 keys the t-th four. It is stored in
// the
//   order in which threads hold it.
// - The ring has the query, key and value of the last HISTORY positions, each at position % HISTORY. Heads that share a
//   key head each keep a copy, so none waits for another.
// - A token's rank-one update is a small fraction of the state's size. So decoding appends updates to the log, which
//   every reader applies again, and only now and then folds them into the stored state. Provisional tokens are never
//   folded, so taking them back only shortens the log. The host keeps its length: see src/slots.rs.
#pragma once
#include "input.cuh"
#include "projections.cuh"
#include "step.cuh"

constexpr int QUADS = SIZE / 4;
constexpr int HELD = SIZE / 16;

// One token's change to four keys of one value column.
DEVICE float4 updated(float4 state, float decay, float4 key, float delta) {
    return multiply_add(state, {decay, decay, decay, decay}, key * delta);
}

struct Update {
    float4 key[QUADS];
    float2 deltas[SIZE / 2];  // For each pair of value columns.
    float decay;

    // `state` is a thread's `held`-th four of its value column `column`.
    DEVICE float4 applied(float4 state, int thread, int column, int held) const {
        const float2 pair = deltas[thread / 4];
        return updated(state, decay, key[4 * held + thread % 4], column ? pair.y : pair.x);
    }
};

constexpr int UPDATE_QUADS = sizeof(Update) / 16;
constexpr int LOG_START = SIZE * QUADS + HISTORY * 3 * QUADS;
static_assert(LOG_START + LOG_ENTRIES * UPDATE_QUADS <= HEAD_QUADS, "src/program/delta_net.rs disagrees");

DEVICE float4* state_of(const Args& args, int slot, int head) {
    return (float4*)((u8*)args.state + slot * args.slot_bytes.bits) + head * HEAD_QUADS;
}

// Of `held` for value column `column` of a thread's two.
DEVICE int state_index(int thread, int column, int held) {
    return (2 * held + column) * 2 * SIZE + thread;
}

// The value heads that share a key head are neighbours if GROUPED, and otherwise KEY_HEADS apart.
constexpr int SHARERS = VALUE_HEADS / KEY_HEADS;
DEVICE int key_head_of(int head) {
    return GROUPED ? head / SHARERS : head % KEY_HEADS;
}
DEVICE int value_head_of(int key_head, int sharer) {
    return GROUPED ? key_head * SHARERS + sharer : key_head + sharer * KEY_HEADS;
}

// `qkv` is 0 for the query, 1 for the key and 2 for the value. Positions before 0 find zeros.
DEVICE int history_index(int position, int qkv, int quad) {
    return SIZE * QUADS + ((u32)(position + HISTORY) % HISTORY * 3 + qkv) * QUADS + quad;
}
DEVICE int channel_of(int head, int qkv, int quad) {
    return (qkv * KEY_HEADS + (qkv == 2 ? head : key_head_of(head))) * SIZE + 4 * quad;
}

DEVICE float4 quad_at(const Args& args, int token, int column) {
    return four_of(projections_of(args, token) + column);
}

// Four channels of the convolution. `window` is the inputs before the next, the oldest first.
struct Convolution {
    float4 weights[TAPS];
    float4 window[TAPS - 1];

    DEVICE Convolution(const Args& args, int channel) {
        const float* from = (const float*)args.convolution + channel * TAPS;
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            weights[tap] = {from[tap], from[TAPS + tap], from[2 * TAPS + tap], from[3 * TAPS + tap]};
        }
    }

    // Queries and keys come out with length 1, as the QUADS lanes of a head share their squares.
    DEVICE float4 next(float4 input, bool normalised, float epsilon) {
        float4 sum = weights[TAPS - 1] * input;
        UNROLL for (int age = 0; age < TAPS - 1; age++) {
            sum = multiply_add(weights[age], window[age], sum);
            window[age] = age < TAPS - 2 ? window[(age + 1) % (TAPS - 1)] : input;
        }
        sum = {silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)};
        const float squares = warp_reduce<QUADS>(dot(sum, sum), Sum());
        return sum * (normalised ? rsqrtf(squares + epsilon) : 1);
    }
};

DEVICE float log_decay(float alpha, float rate, float bias) {
    const float x = alpha + bias;
    return rate * (x > 20 ? x : log1pf(expf(x)));
}

// `result` is a quad of Sᵀq for a query of length 1. The QUADS lanes of a head call this together.
DEVICE float4 gated(float4 result, float4 norm, float4 z, float epsilon) {
    auto gate = [](float x) { return SILU_GATE ? silu(x) : sigmoid(x); };
    const float factor = rsqrtf(fmaf(epsilon, SIZE, warp_reduce<QUADS>(dot(result, result), Sum()) / SIZE));
    return result * factor * norm * float4{gate(z.x), gate(z.y), gate(z.z), gate(z.w)};
}

DEVICE u32* output_of(const Args& args, int token) {
    return (u32*)args.output + token * (padded(VALUE_HEADS * SIZE) / 2);
}
