// Makes the Keys of one chunk (x) and key head (y), and the Values of every head that shares it. A thread convolves
// four channels through the chunk, and then a warp solves for each value head.
#include "delta_chunk.cuh"

constexpr int WARPS = THREADS / 32;

DEVICE void convolve(const Args& args, const Piece& piece, int offset, int count, Keys& keys, Values* values) {
    const int quad = threadIdx.x % QUADS;
    const int index = min(threadIdx.x / QUADS, 1 + SHARERS);
    const int qkv = min(index, 2);
    const int head = value_head_of(blockIdx.y, index - qkv);
    const int channel = channel_of(head, qkv, quad);
    auto input = [&](int token) { return quad_at(args, piece.first + offset + token, QKV_COLUMN + channel); };
    Convolution convolution(args, channel);
    float4 inputs[CHUNK];
    UNROLL for (int token = 0; token < CHUNK; token++) {
        inputs[token] = input(min(token, count - 1));
    }
    UNROLL for (int age = 0; age < TAPS - 1; age++) {
        const int token = age + 1 - TAPS;
        const float4* stored = state_of(args, piece.slot, head);
        convolution.window[age] = offset > 0 ? input(token) : stored[history_index(piece.position + token, qkv, quad)];
    }
    ToHalves to_halves{args.saturations};
    u32 made[2][CHUNK];
    UNROLL for (int token = 0; token < CHUNK; token++) {
        const float4 convolved = convolution.next(inputs[token], qkv < 2, args.epsilon.real());
        const float4 x = token < count ? convolved : float4{};
        made[0][token] = to_halves(x.x, x.y);
        made[1][token] = to_halves(x.z, x.w);
    }
    UNROLL for (int half = 0; half < 2; half++) {
        const u32* m = made[half];
        if (qkv < 2) {
            UNROLL for (int token = 0; token < CHUNK; token++) {
                ((u32*)&keys.rows[qkv][Keys::index(token, quad / 4 * 2 + half)])[quad % 4] = m[token];
            }
        } else {
            UNROLL for (int t = 0; t < 4; t++) {
                values[head].pairs[Values::index(2 * quad + half, t)] = {m[2 * t], m[2 * t + 1], m[2 * t + 8],
                                                                         m[2 * t + 9]};
            }
        }
    }
}

DEVICE void solve(const Args& args, int first, int count, int head, const Keys& keys, Values& values) {
    __shared__ __align__(16) float squares[WARPS][CHUNK][CHUNK + 4];
    const int lane = threadIdx.x % 32;
    const int g = lane / 4;
    const int t = lane % 4;
    const int own = lane % CHUNK;
    auto& square = squares[threadIdx.x / 32];
    const Projection* projections = projections_of(args, first + min(own, count - 1));
    const float rate = ((const float*)args.decay)[head];
    const float bias = ((const float*)args.step_bias)[head];
    const float beta = own < count ? sigmoid(value_of(projections + BETA_COLUMN + head)) : 0;
    // A decay of e^-100 is already zero, and a larger exponent would swamp those after it in the running sum.
    float gamma = own < count ? fmaxf(log_decay(value_of(projections + ALPHA_COLUMN + head), rate, bias), -100) : 0;
    UNROLL for (int step = 1; step < CHUNK; step *= 2) {
        const float below = __shfl_up_sync(WARP, gamma, step);
        if (own >= step) {
            gamma += below;
        }
    }
    values.until_end[own] = __expf(__shfl_sync(WARP, gamma, CHUNK - 1) - gamma);
    values.since_start[own] = __expf(gamma);

    float dots[2][2][4] = {};  // Queries or keys, by eight keys.
    UNROLL for (int held = 0; held < HELD; held++) {
        const uint4 b = keys.as_columns(1, held);
        UNROLL for (int qkv = 0; qkv < 2; qkv++) {
            const uint4 a = keys.as_rows<false>(qkv, held);
            mma(dots[qkv][0], a.x, a.y, a.z, a.w, b.x, b.y);
            mma(dots[qkv][1], a.x, a.y, a.z, a.w, b.z, b.w);
        }
    }
    UNROLL for (int e = 0; e < 8; e++) {
        const int i = g + e / 2 % 2 * 8;
        const int j = e / 4 * 8 + 2 * t + e % 2;
        const float fade = __expf(fminf(__shfl_sync(WARP, gamma, i) - __shfl_sync(WARP, gamma, j), 0));
        dots[0][e / 4][e % 4] *= j <= i ? fade : 0;
        square[i][j] = __shfl_sync(WARP, beta, i) * fade * dots[1][e / 4][e % 4];
    }
    const auto& p = dots[0];
    values.mixer[lane] = {halves(p[0][0], p[0][1]), halves(p[1][0], p[1][1]), halves(p[0][2], p[0][3]),
                          halves(p[1][2], p[1][3])};
    __syncwarp();

    float column[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; i++) {
        column[i] = i == own ? beta : 0;
        UNROLL for (int j = 0; j < i; j++) {
            column[i] -= square[i][j] * column[j];
        }
    }
    __syncwarp();
    UNROLL for (int i = 0; i < CHUNK; i++) {
        square[i][own] = column[i];
    }
    __syncwarp();
    auto pair = [&](int i, int j) { return halves(square[g + i][2 * t + j], square[g + i][2 * t + j + 1]); };
    values.solver[lane] = {pair(0, 0), pair(0, 8), pair(8, 0), pair(8, 8)};
    __syncwarp();
}

KERNEL(delta_prepare) {
    __shared__ Keys keys;
    const Step* step = args.step;
    const Chunk chunk = step->find(step->chunks, blockIdx.x);
    const Piece piece = step->at(step->pieces, chunk.piece);
    begin(args.stamp);
    if (chunk.count == 0) {
        return;
    }

    Values* values = (Values*)args.values + blockIdx.x * VALUE_HEADS;
    convolve(args, piece, chunk.offset, chunk.count, keys, values);
    __syncthreads();
    uint4* out = (uint4*)((Keys*)args.keys + blockIdx.x * KEY_HEADS + blockIdx.y);
    for (int i = threadIdx.x; i < sizeof(Keys) / 16; i += THREADS) {
        out[i] = ((const uint4*)&keys)[i];
    }
    for (int sharer = threadIdx.x / 32; sharer < SHARERS; sharer += WARPS) {
        const int head = value_head_of(blockIdx.y, sharer);
        solve(args, piece.first + chunk.offset, chunk.count, head, keys, values[head]);
    }
}
