// Gated DeltaNet for decode pieces, of up to TOKENS tokens, from projections to gated output. A block is one value head
// (x) of one piece (y). It reads the state once, and writes it only if the piece folds.
#include "delta.cuh"
#include "prefetch.cuh"

// The first warps convolve the query, key and value, and the rest gate the results.
constexpr int CONVOLVING_WARPS = divide_up(3 * QUADS, 32);
constexpr int GATING_WARPS = THREADS / 32 - CONVOLVING_WARPS;
// The inputs of this many tokens are loaded together.
constexpr int LOAD_BATCH = TOKENS < 4 ? TOKENS : 4;

// What the recurrence needs of one token.
struct Operands {
    // The query, key and value. The token's result then takes the value's place.
    float4 qkv[3][QUADS];
    float decay;
    float beta;
};

// A thread's share of the head's state: by value column, and then by four keys.
using State = float4[2][HELD];

// In a step that has prompts, this kernel comes after delta_scan.cu, which cannot begin until the projections are
// complete. The two share no data, and the scan leaves multiprocessors idle, so they run side by side.
DEVICE void await_projections(const Args& args) {
    if constexpr (!FOLLOWS_SCAN) {
        begin(args.stamp);
    }
}

// Waits for the projections once the weights and the history are on their way.
DEVICE void convolve(const Args& args, const Piece& piece, int count, float4* stored, Operands* operands) {
    const int quad = threadIdx.x % QUADS;
    const int qkv = min(threadIdx.x / QUADS, 2);
    const int channel = channel_of(blockIdx.x, qkv, quad);
    Convolution convolution(args, channel);
    UNROLL for (int age = 0; age < TAPS - 1; age++) {
        convolution.window[age] = stored[history_index(piece.position + age + 1 - TAPS, qkv, quad)];
    }
    await_projections(args);
    for (int done = 0; done < count; done += LOAD_BATCH) {
        float4 inputs[LOAD_BATCH];
        UNROLL for (int i = 0; i < LOAD_BATCH; i++) {
            inputs[i] = quad_at(args, piece.first + min(done + i, count - 1), QKV_COLUMN + channel);
        }
        UNROLL for (int i = 0; i < LOAD_BATCH; i++) {
            const float4 convolved = convolution.next(inputs[i], qkv < 2, args.epsilon.real());
            if (done + i < count) {
                operands[done + i].qkv[qkv][quad] = convolved;
                stored[history_index(piece.position + done + i, qkv, quad)] = inputs[i];
            }
        }
    }
}

DEVICE void store_state(const State& state, float4* stored) {
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        stored[state_index(threadIdx.x, i % 2, i / 2)] = state[i % 2][i / 2];
    }
}

// One token of the recurrence. Its update goes to `logged`, unless that is null.
DEVICE void advance(State& state, Operands& token, Update* logged) {
    const int t = threadIdx.x % 4;
    const float4* query = token.qkv[0];
    const float4* key = token.qkv[1];
    float2& value = ((float2*)token.qkv[2])[threadIdx.x / 4];
    const float decay = token.decay;
    float recalled[2] = {};
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        recalled[i % 2] += dot(state[i % 2][i / 2], key[i / 2 * 4 + t]);
    }
    const float2 wanted = value;
    const float delta[2] = {token.beta * (wanted.x - decay * warp_reduce<4>(recalled[0], Sum())),
                            token.beta * (wanted.y - decay * warp_reduce<4>(recalled[1], Sum()))};
    float result[2] = {};
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        state[i % 2][i / 2] = updated(state[i % 2][i / 2], decay, key[i / 2 * 4 + t], delta[i % 2]);
        result[i % 2] += dot(state[i % 2][i / 2], query[i / 2 * 4 + t]);
    }
    if (logged) {
        if (threadIdx.x < QUADS) {
            logged->key[threadIdx.x] = key[threadIdx.x];
        }
        if (t == 0) {
            logged->deltas[threadIdx.x / 4] = {delta[0], delta[1]};
        }
        if (threadIdx.x == 0) {
            logged->decay = decay;
        }
    }
    const float2 results = {warp_reduce<4>(result[0], Sum()), warp_reduce<4>(result[1], Sum())};
    if (t == 0) {
        value = results;
    }
}

// Few blocks fit a multiprocessor, and they load nothing while they compute. So each asks for the state of a block that
// starts BLOCKS_AHEAD after it.
DEVICE void prefetch_later_state(const Args& args) {
    const Step* step = args.step;
    const u32 block = blockIdx.y * VALUE_HEADS + blockIdx.x + BLOCKS_AHEAD;
    if (const Piece piece = step->find(step->pieces, block / VALUE_HEADS); piece.is_decode) {
        const u8* state = (const u8*)state_of(args, piece.slot, block % VALUE_HEADS);
        Prefetch{state, (u32)sizeof(float4) * (LOG_START + piece.logged * UPDATE_QUADS)}.request();
    }
}

DEVICE void decode_piece(const Args& args) {
    __shared__ Operands operands[TOKENS];
    __shared__ Update old_updates[LOG_ENTRIES];
    const Step* step = args.step;
    const Piece piece = step->find(step->pieces, blockIdx.y);
    if (!piece.is_decode) {
        return await_projections(args);
    }

    const int head = blockIdx.x;
    const int count = TOKENS == 1 ? 1 : piece.count;
    float4* stored = state_of(args, piece.slot, head);
    State state;
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        state[i % 2][i / 2] = stored[state_index(threadIdx.x, i % 2, i / 2)];
    }
    for (int i = threadIdx.x; i < piece.logged * UPDATE_QUADS; i += THREADS) {
        copy_async((float4*)old_updates + i, stored + LOG_START + i);
    }
    commit_copies();
    if (BLOCKS_AHEAD > 0 && threadIdx.x >= THREADS - PREFETCH_THREADS) {
        prefetch_later_state(args);
    }

    // Gating warps count from the last, and take the tokens in turn.
    const int gating_warp = THREADS / 32 - 1 - threadIdx.x / 32;
    const int quad = threadIdx.x % QUADS;
    auto gate_of = [&](int token) { return quad_at(args, piece.first + token, GATE_COLUMN + head * SIZE + 4 * quad); };
    float4 norm;
    float4 gate;
    if (gating_warp >= GATING_WARPS) {
        convolve(args, piece, count, stored, operands);
    } else {
        const float rate = ((const float*)args.decay)[head];
        const float bias = ((const float*)args.step_bias)[head];
        norm = ((const float4*)args.norm)[quad];
        await_projections(args);
        gate = gate_of(min(gating_warp, count - 1));
        if (const int token = THREADS - 1 - threadIdx.x; token < count) {
            const Projection* projections = projections_of(args, piece.first + token);
            operands[token].decay = expf(log_decay(value_of(projections + ALPHA_COLUMN + head), rate, bias));
            operands[token].beta = sigmoid(value_of(projections + BETA_COLUMN + head));
        }
    }
    await_copies<0>();
    __syncthreads();

    for (int entry = 0; entry < piece.logged; entry++) {
        UNROLL for (int i = 0; i < 2 * HELD; i++) {
            state[i % 2][i / 2] = old_updates[entry].applied(state[i % 2][i / 2], threadIdx.x, i % 2, i / 2);
        }
    }
    // The log goes on where it ended, or starts again after the fold.
    const int first_entry = piece.fold_after < 0 ? piece.logged : -piece.fold_after;
    Update* log = (Update*)(stored + LOG_START);
    if (piece.fold_after == 0) {
        store_state(state, stored);
    }
    NO_UNROLL for (int token = 0; token < count; token++) {
        const int entry = first_entry + token;
        advance(state, operands[token], entry < 0 ? nullptr : log + entry);
        if (piece.fold_after == token + 1) {
            store_state(state, stored);
        }
    }
    __syncthreads();

    ToHalves to_halves{args.saturations};
    for (int token = gating_warp; gating_warp < GATING_WARPS && token < count; token += GATING_WARPS) {
        if (token > gating_warp) {
            gate = gate_of(token);
        }
        const float4 result = gated(operands[token].qkv[2][quad], norm, gate, args.epsilon.real());
        store_input_quad(output_of(args, piece.first + token), head * QUADS + quad, result, to_halves);
    }
}

KERNEL(delta_decode) {
    decode_piece(args);
    // The next kernel waits only for this one, so one block keeps it from ending before the scan.
    if (FOLLOWS_SCAN && (blockIdx.x | blockIdx.y) == 0) {
        begin_brief(args.stamp);
    }
}
