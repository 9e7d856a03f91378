// What every kernel uses. A kernel's source is this, then its constants and its `Args`, then its own file.
#pragma once
#include "ptx.cuh"
#if HOPPER
#include "hopper.cuh"
#endif

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 WARP = 0xffffffff;
constexpr float F16_MAX = 65504;
// Stands for minus infinity as the largest score so far, where a difference of two infinities would be NaN.
constexpr float NO_SCORE = -1e30f;

// An argument: an address or a number.
struct Any {
    u64 bits;
    template <class T>
    DEVICE operator T*() const {
        return (T*)bits;
    }
    DEVICE int number() const {
        return (int)bits;
    }
    DEVICE float real() const {
        return __uint_as_float((u32)bits);
    }
};

// One thread of each launch notes when the launch before it ended, for profiles.
DEVICE void stamp_time(u64* stamp, bool wanted) {
    if (wanted) {
        *stamp = nanoseconds();
    }
}

// A kernel may start while earlier ones still run. Until it calls one of these it must write nothing, and may read
// only weights, the step descriptor, and what no earlier kernel of the step writes. Every block must call one.
// attention.cu and delta_decode.cu make exceptions for steps with prompts, and say why.

// The next kernel may then also read early what any kernel before this one wrote.
DEVICE void begin(u64* stamp) {
    await_previous_kernel();
    release_next_kernel();
    stamp_time(stamp, (threadIdx.x | blockIdx.x | blockIdx.y) == 0);
}

// For a brief kernel: the next may load its weights while the one before this is still running.
DEVICE void begin_brief(u64* stamp) {
    release_next_kernel();
    await_previous_kernel();
    stamp_time(stamp, (threadIdx.x | blockIdx.x | blockIdx.y) == 0);
}

DEVICE constexpr int divide_up(int a, int b) {
    return (a + b - 1) / b;
}
DEVICE float minus_infinity() {
    return __uint_as_float(0xff800000);
}
DEVICE float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(-x));
}
DEVICE float silu(float x) {
    return x * sigmoid(x);
}
DEVICE float low_half(u32 pair) {
    return from_half((u16)pair);
}
DEVICE float high_half(u32 pair) {
    return from_half((u16)(pair >> 16));
}
DEVICE float4 widened(uint2 four) {
    return {low_half(four.x), high_half(four.x), low_half(four.y), high_half(four.y)};
}

// Rounds activations to f16. If any had to be clipped, the count at `saturations` rises by one when this goes out of
// scope. A test at every pair would put branches between a loop's loads.
struct ToHalves {
    u32* saturations;
    float largest = 0;

    DEVICE u32 operator()(float low, float high, bool counts = true) {
        const float larger = fmaxf(fabsf(low), fabsf(high));
        largest = counts ? fmaxf(largest, larger) : largest;
        return halves(low, high);
    }

    DEVICE ~ToHalves() {
        increment_if(largest > F16_MAX, saturations);
    }
};

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
DEVICE float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
DEVICE float4 operator*(float4 a, float b) {
    return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// Of two products in a sum, the compiler may fuse either with the addition, and need not choose alike in every kernel.
// These two say which, so that a token gets the same bits from each.
DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
    return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}
DEVICE float dot(float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.x, b.x, a.y * b.y)));
}

template <int BYTES, int WORKERS>
DEVICE void copy_together(u8* to, const u8* from, int worker) {
    UNROLL for (int done = 0; done < BYTES; done += 16 * WORKERS) {
        const int at = done + 16 * worker;
        if (done + 16 * WORKERS <= BYTES || at < BYTES) {
            copy_async(to + at, from + at);
        }
    }
}

// An integer that sorts as the float does, with NaN last.
DEVICE u32 ordered(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return value != value ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float unordered(u32 key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

struct Sum {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

// Over each group of LANES neighbours. All of them get the result.
template <int LANES = 32, class T, class Op>
DEVICE T warp_reduce(T value, Op op) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) {
        value = op(value, __shfl_xor_sync(WARP, value, step));
    }
    return value;
}

// `Op` must leave a value unchanged when it meets zero.
template <class T, class Op>
DEVICE T block_reduce(T value, Op op) {
    __shared__ T warps[32];
    value = warp_reduce(value, op);
    if (threadIdx.x % 32 == 0) {
        warps[threadIdx.x / 32] = value;
    }
    __syncthreads();
    value = warp_reduce(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : T(0), op);
    __syncthreads();
    return value;
}

// The sum over this lane and those below it.
DEVICE u32 warp_running_sum(u32 value) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        u32 below = __shfl_up_sync(WARP, value, step);
        if (threadIdx.x % 32 >= step) {
            value += below;
        }
    }
    return value;
}
