// Takes the state of one prompt (y) through its chunks. A warp holds 16 value columns of a head as the rows of its
// products, in f32, and needs nothing from any other warp. The blocks along x share out the heads' columns.
#include "delta_chunk.cuh"

constexpr int BLOCKS_A_HEAD = 2 * SIZE / THREADS;

struct Stage {
    Keys keys;
    Values values;
};

// Two products' results, each of eight tokens, as the next product's rows.
DEVICE void times(float (&out)[2][4], const float (&x)[2][4], uint4 b) {
    const u32 a[4] = {halves(x[0][0], x[0][1]), halves(x[0][2], x[0][3]), halves(x[1][0], x[1][1]),
                      halves(x[1][2], x[1][3])};
    mma(out[0], a[0], a[1], a[2], a[3], b.x, b.y), mma(out[1], a[0], a[1], a[2], a[3], b.z, b.w);
}

// Returns the chunk's results, as Values::pairs has them.
DEVICE uint4 absorb(float (&state)[HELD][2][4], const Stage& stage, int thread) {
    const int lane = thread % 32, t = thread % 4;
    float results[2][4] = {}, errors[2][4] = {}, deltas[2][4] = {};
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
    UNROLL for (int e = 0; e < 8; e++) deltas[e / 4][e % 4] *= stage.values.until_end[token_of(e)];
    const float decay = stage.values.since_start[CHUNK - 1];
    UNROLL for (int held = 0; held < HELD; held++) {
        UNROLL for (int e = 0; e < 8; e++) state[held][e / 4][e % 4] *= decay;
        times(state[held], deltas, stage.keys.as_rows<true>(1, held));
    }
    const auto& r = results;
    return {halves(r[0][0], r[0][2]), halves(r[0][1], r[0][3]), halves(r[1][0], r[1][2]), halves(r[1][1], r[1][3])};
}

// The convolution's last inputs. Some are the old ones, if the prompt is short.
DEVICE void remember_inputs(const Args& args, const Sequence& sequence, int head, int thread, float4* stored) {
    if (thread >= 3 * QUADS) return;
    const int part = thread / QUADS, quad = thread % QUADS;
    UNROLL for (int age = 0; age < TAPS - 1; age++) {
        const int token = sequence.count + age + 1 - TAPS;
        stored[history_index(age, part, quad)] =
            token < 0 ? stored[history_index(age + sequence.count, part, quad)]
                      : quad_at(args, sequence.first + token, QKV_COLUMN + channel_of(head, part, quad));
    }
}

KERNEL(delta_scan) {
    Stage* stages = (Stage*)dynamic_shared();
    const Step* step = args.step;
    const Sequence sequence = step->find(step->sequences, blockIdx.y);
    if (sequence.count <= 1) return begin(args.stamp);

    const int head = blockIdx.x / BLOCKS_A_HEAD, thread = blockIdx.x % BLOCKS_A_HEAD * THREADS + threadIdx.x;
    float4* stored = state_of(args, sequence.slot, head);
    Update* deferred = (Update*)(stored + UPDATES_START);
    float4 fours[2 * HELD];
    UNROLL for (int i = 0; i < 2 * HELD; i++) fours[i] = stored[state_index(thread, i % 2, i / 2)];
    for (int earlier = 0; earlier < sequence.position % PERIOD; earlier++) {
        UNROLL for (int i = 0; i < 2 * HELD; i++) fours[i] = deferred[earlier].applied(fours[i], thread, i % 2, i / 2);
    }
    float state[HELD][2][4];
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        const float4 four = fours[i];
        float *low = state[i / 2][0] + i % 2 * 2, *high = state[i / 2][1] + i % 2 * 2;
        low[0] = four.x, low[1] = four.y, high[0] = four.z, high[1] = four.w;
    }
    begin(args.stamp);

    const int chunks = divide_up(sequence.count, CHUNK);
    const Keys* keys = (const Keys*)args.keys + sequence.first_chunk * KEY_HEADS + head % KEY_HEADS;
    Values* values = (Values*)args.values + sequence.first_chunk * VALUE_HEADS + head;
    auto load = [&](int chunk) {
        if (chunk < chunks) {
            Stage& stage = stages[chunk % STAGES];
            copy_together<sizeof(Keys), THREADS>((u8*)&stage.keys, (const u8*)(keys + chunk * KEY_HEADS), threadIdx.x);
            copy_together<sizeof(Values), THREADS>((u8*)&stage.values, (const u8*)(values + chunk * VALUE_HEADS),
                                                   threadIdx.x);
        }
        commit_copies();
    };
    UNROLL for (int chunk = 0; chunk < STAGES - 1; chunk++) load(chunk);
    remember_inputs(args, sequence, head, thread, stored);
    for (int chunk = 0; chunk < chunks; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        load(chunk + STAGES - 1);
        values[chunk * VALUE_HEADS].pairs[Values::index(thread / 4, thread % 4)] =
            absorb(state, stages[chunk % STAGES], thread);
    }
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        const float *low = state[i / 2][0] + i % 2 * 2, *high = state[i / 2][1] + i % 2 * 2;
        stored[state_index(thread, i % 2, i / 2)] = {low[0], low[1], high[0], high[1]};
    }
    // The state is now whole, so the updates that its position implies must change nothing.
    if (thread % 4 < (sequence.position + sequence.count) % PERIOD)
        deferred[thread % 4].columns[thread / 4] = {0, 0, 1, 0};
    static_assert(PERIOD <= 5);
}
