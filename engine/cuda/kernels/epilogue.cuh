// What becomes of a matmul's sums. A warp has two tiles: neighbours, or the same rows of a gate and an up matrix.
//
// Each row of activations has an output row, token × ROWS_PER_TOKEN + part. A part is one of the token's experts, or
// one of the PARTS among which the columns are split (split-K). A later kernel adds a token's parts up.
#pragma once
#include "input.cuh"

enum Epilogue {
    STORE,  // f32
    STORE_HALVES,  // f16
    SWIGLU,  // The next matmul's input: silu(gate) × up / F16_HEADROOM
    AWAITED_SWIGLU,  // The same, for other blocks of the same launch
    DOWN,  // f16, of an input that was divided by F16_HEADROOM
    BLOCK_OUTPUT,  // f16, divided by F16_HEADROOM
    MIX,  // The next matmul's input: the mean over four streams of σ(result) × normed
};

// By tile, by eight tokens, and then as `mma` has them.
template <int OCTETS>
using Sums = float[2][OCTETS][4];

// In elements from the start of the input.
DEVICE u32 input_row(const Args& args, u32 output_row) {
    return (EPILOGUE == DOWN && EXPERTS ? output_row : output_row / ROWS_PER_TOKEN) * args.input_stride.number();
}

DEVICE u32 unrouted_output_row(u32 token, u32 part) {
    return token * ROWS_PER_TOKEN + (EXPERTS ? ROWS_PER_TOKEN - 1 : part);
}

// The normalised streams at one index of a token's row.
DEVICE float4 streams_at(const Args& args, u32 token, u32 index) {
    const u16* normed = (const u16*)args.normed + token * padded(4 * WIDTH);
    auto at = [&](int stream) {
        const u32 column = stream * WIDTH + min(input_column(index), WIDTH - 1u);
        return from_half(normed[WIDTH % 128 ? input_index(column) : stream * WIDTH + index]);
    };
    return {at(0), at(1), at(2), at(3)};
}

// The streams that a lane's results of a MIX go with. A matmul of few tokens asks for them before it multiplies, which
// spares its epilogue a trip to the L2 cache.
template <int OCTETS>
struct EarlyStreams {
    static constexpr bool EXIST = EPILOGUE == MIX && OCTETS <= 2;
    float4 of_tokens[EXIST ? 2 * OCTETS : 1];

    DEVICE EarlyStreams(const Args& args, u32 pair, int first_token, int tokens) {
        UNROLL for (int i = 0; EXIST && i < 2 * OCTETS; i++) {
            const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            of_tokens[i] = streams_at(args, token < tokens ? first_token + token : 0, pair * 8 + threadIdx.x % 32 / 4);
        }
    }

    DEVICE const float4* or_null() const {
        return EXIST ? of_tokens : nullptr;
    }
};

#if SCALED
// What a warp's two tiles are multiplied by. A matrix's scales are null, or have a value for each expert.
DEVICE float2 scales_of(const Args& args, int segment, u32 expert) {
    const float* first = args.scales[2 * segment];
    const float* second = args.scales[2 * segment + 1];
    return {first ? first[expert] : 1, second ? second[expert] : 1};
}

template <int OCTETS>
DEVICE void apply_scales(Sums<OCTETS>& sums, float2 scales) {
    UNROLL for (int i = 0; i < 4 * OCTETS; i++) {
        sums[0][i / 4][i % 4] *= scales.x;
        sums[1][i / 4][i % 4] *= scales.y;
    }
}
#endif

// Where a matrix's results go. The last two count elements.
struct Destination {
    u8* start;
    int stride;
    int first_column = 0;
};

// Of the first result of lanes 4g to 4g + 3, in bytes. The matrices that make an input were packed with their rows in
// its order.
template <Epilogue WHICH>
DEVICE u32 offset_in_row(Destination to, int pair, u32 g) {
    const u32 index = pair * 8 + g;
    switch (WHICH) {
        case AWAITED_SWIGLU:
            return 4 * awaited_pair(index);
        case SWIGLU:
            return 4 * index;
        case MIX:
            return 2 * index;
        case STORE:
            return 4 * to.first_column + 128 * pair + 8 * g;
        default:
            return 2 * to.first_column + 64 * pair + 4 * g;
    }
}

template <Epilogue WHICH, int OCTETS, class Row>
DEVICE void store_sums(const Args& args, Destination to, const Sums<OCTETS>& sums, int pair, const Row* output_rows,
                       int tokens, const float4* early_streams = nullptr) {
    constexpr bool IS_SWIGLU = WHICH == SWIGLU || WHICH == AWAITED_SWIGLU;
    // A batch's loads are all asked for before its first store.
    constexpr int BATCH = OCTETS % 4 == 0 ? 8 : OCTETS % 2 == 0 ? 4 : 2;
    const u32 g = threadIdx.x % 32 / 4;
    const u32 t = threadIdx.x % 4;
    const u32 index = pair * 8 + g;
    const u32 row_bytes = to.stride * (WHICH == STORE ? 4 : 2);
    u8* first_row = to.start + offset_in_row<WHICH>(to, pair, g);
    ToHalves to_halves{args.saturations};
    UNROLL for (int done = 0; done < 2 * OCTETS; done += BATCH) {
        if (done > 0 && 4 * done >= tokens) {
            break;
        }
        auto token_of = [&](int i) { return (int)((done + i) / 2 * 8 + 2 * t + i % 2); };
        u32 rows[BATCH];
        float4 streams[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            rows[i] = output_rows[token_of(i) % TOKENS];
        }
        UNROLL for (int i = 0; WHICH == MIX && i < BATCH; i++) {
            const u32 row = token_of(i) < tokens ? rows[i] : 0;
            streams[i] = early_streams ? early_streams[done + i] : streams_at(args, row, index);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const bool wanted = token_of(i) < tokens;
            const float* first = sums[0][(done + i) / 2] + i % 2;
            const float* second = sums[1][(done + i) / 2] + i % 2;
            const float a = first[0];
            const float b = first[2];
            const float c = second[0];
            const float d = second[2];
            u8* out = first_row + (u64)rows[i] * row_bytes;
            auto as_halves = [&](float low, float high) { return to_halves(low, high, wanted); };
            if constexpr (IS_SWIGLU) {
                const u32 hidden = as_halves(silu(a) * c / F16_HEADROOM, silu(b) * d / F16_HEADROOM);
                if constexpr (WHICH == AWAITED_SWIGLU) {
                    store_awaited_if(wanted, out, hidden);
                } else {
                    store_if(wanted, out, hidden);
                }
            } else if constexpr (WHICH == MIX) {
                store_if(wanted, out,
                         (u16)halves(dot({sigmoid(a), sigmoid(b), sigmoid(c), sigmoid(d)}, streams[i]) / 4, 0));
            } else if constexpr (WHICH == STORE) {
                store_if(wanted, out, float2{a, b});
                store_if(wanted, out + 64, float2{c, d});
            } else {
                constexpr float FACTOR = WHICH == BLOCK_OUTPUT ? 1 / F16_HEADROOM : 1;
                store_if(wanted, out, as_halves(a * FACTOR, b * FACTOR));
                store_if(wanted, out + 32, as_halves(c * FACTOR, d * FACTOR));
            }
        }
    }
}

// The launch's own EPILOGUE.
template <int OCTETS>
DEVICE void epilogue(const Args& args, const Sums<OCTETS>& sums, int segment, int pair, const u32* output_rows,
                     int tokens, const float4* early_streams = nullptr) {
    constexpr bool IS_SIDE_BY_SIDE = EPILOGUE == STORE || EPILOGUE == STORE_HALVES;
    const int first_column = IS_SIDE_BY_SIDE ? args.first_output[segment].number() : 0;
    const Destination to = {args.output, args.output_stride.number(), first_column};
    store_sums<EPILOGUE, OCTETS>(args, to, sums, pair, output_rows, tokens, early_streams);
}
