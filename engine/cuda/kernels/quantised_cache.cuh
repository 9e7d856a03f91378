// Heads as integers of 8 or 4 bits, with an f16 scale for each run of 32.
//
// A head is first rotated by a Hadamard matrix: see model/src/cache.rs. Its integers are stored plus half their range,
// in 16-byte vectors of eight 16-bit elements. Field i of element e is the vector's integer 8i + e. So `ldmatrix` hands
// each lane the very integers that it needs as an operand of `mma`, for keys and for values alike.
#pragma once
#include "cache.cuh"

// Where a value's scales start among those of its token and head.
constexpr int VALUE_SCALES_AT = KEY_BITS < 16 ? HEAD_SIZE / 32 : 0;
// The largest value whose scale, times the largest integer of either size, is still an f16.
constexpr float QUANTISED_MAX = 65024;

// One stride of the Hadamard transform: within a lane, and between two lanes.
DEVICE void butterfly(float& a, float& b) {
    const float sum = a + b;
    b = a - b;
    a = sum;
}
DEVICE float butterfly_across(float value, int lanes_apart) {
    const float other = __shfl_xor_sync(WARP, value, lanes_apart);
    return threadIdx.x & lanes_apart ? other - value : value + other;
}

// Among a warp's values. With the sign as the lowest bit they sort by size, and the negative one wins a tie.
DEVICE float furthest_from_zero(float value) {
    const u32 bits = __float_as_uint(value);
    const u32 largest = __reduce_max_sync(WARP, bits << 1 | bits >> 31);
    return __uint_as_float(largest >> 1 | largest << 31);
}

// A head that a warp has rotated in spans of SPAN. A lane has one value of each run.
template <int SIZE, int SPAN>
struct RotatedHead {
    static constexpr int RUNS = SIZE / 32;
    float values[RUNS];

    // `read(i)` gives the head's elements.
    template <class Read>
    DEVICE explicit RotatedHead(Read read) {
        UNROLL for (int run = 0; run < RUNS; run++) {
            values[run] = read(32 * run + threadIdx.x % 32) * (1 / sqrtf(SPAN));
            UNROLL for (int apart = 1; apart < 32; apart *= 2) {
                values[run] = butterfly_across(values[run], apart);
            }
        }
        UNROLL for (int apart = 1; apart < SPAN / 32; apart *= 2) {
            UNROLL for (int run = 0; run < RUNS; run++) {
                if (!(run & apart)) {
                    butterfly(values[run], values[run | apart]);
                }
            }
        }
    }

    DEVICE void store_halves(const Args& args, u16* out) const {
        ToHalves to_halves{args.saturations};
        UNROLL for (int run = 0; run < RUNS; run++) {
            out[32 * run + threadIdx.x % 32] = to_halves(values[run], 0);
        }
    }

    template <int BITS>
    DEVICE void store_quantised(const Args& args, u16* elements, u16* scales) const {
        constexpr int FIELDS = 16 / BITS;
        constexpr int CENTRE = 1 << (BITS - 1);
        const int lane = threadIdx.x % 32;
        const int field = lane / 8 % FIELDS;
        bool any_clipped = false;
        UNROLL for (int run = 0; run < RUNS; run++) {
            // A rotated run is all NaN or has none, and its scale keeps that.
            const bool clipped = fabsf(values[run]) > QUANTISED_MAX;
            const float value = clipped ? copysignf(QUANTISED_MAX, values[run]) : values[run];
            any_clipped |= clipped;
            const float extreme = furthest_from_zero(value);
            const float scale = BITS == 8 ? fabsf(extreme) / (CENTRE - 1) : extreme / -CENTRE;
            const float steps = fabsf(scale) > 0 ? __fdividef(value, scale) : 0;
            u32 element = (u32)fminf(fmaxf(rintf(steps) + CENTRE, 0), 2 * CENTRE - 1) << BITS * field;
            UNROLL for (int apart = 8; apart < 8 * FIELDS; apart *= 2) {
                element |= __shfl_xor_sync(WARP, element, apart);
            }
            if (field == 0) {
                elements[(32 * run + lane) / (8 * FIELDS) * 8 + lane % 8] = element;
            }
            if (lane == 0) {
                scales[run] = halves(scale, 0);
            }
        }
        increment_if(any_clipped, args.saturations);
    }
};

// Undoes the values' rotation in a warp's sums of them: eight columns at a time, as `mma` has them. Only the first
// USED of each four sums matter, which are two for each row.
template <int USED>
DEVICE void rotate_sums(float (&sums)[HEAD_SIZE / 8][4]) {
    UNROLL for (float (&octet)[4] : sums) {
        butterfly(octet[0], octet[1]);
        butterfly(octet[2], octet[3]);
        UNROLL for (int i = 0; i < USED; i++) {
            octet[i] = butterfly_across(butterfly_across(octet[i], 1), 2) * (1 / sqrtf(VALUE_ROTATION));
        }
    }
    UNROLL for (int apart = 1; apart < VALUE_ROTATION / 8; apart *= 2) {
        UNROLL for (int i = 0; i < HEAD_SIZE / 2; i++) {
            if (!(i / 4 & apart)) {
                butterfly(sums[i / 4][i % 4], sums[i / 4 | apart][i % 4]);
            }
        }
    }
}
