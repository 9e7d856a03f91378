// CUDA's built-ins, kernels/ptx.cuh and kernels/hopper.cuh, on the CPU. An asynchronous copy lands only when it is
// awaited.
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "threads.h"

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;
struct alignas(8) float2 {
    float x;
    float y;
};
struct alignas(16) float4 {
    float x;
    float y;
    float z;
    float w;
};
struct alignas(8) int2 {
    int x;
    int y;
};
struct alignas(8) uint2 {
    u32 x;
    u32 y;
};
struct alignas(16) uint4 {
    u32 x;
    u32 y;
    u32 z;
    u32 w;
};

static Block* running_block;
#define threadIdx (running_block->thread->index)
#define blockIdx (running_block->index)
#define blockDim (running_block->size)
#define gridDim (running_block->grid)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define DEVICE inline
#define KERNEL(name)                                       \
    static void body(const Args& args);                    \
    extern "C" void name(Block* block, const void* args) { \
        running_block = block, body(*(const Args*)args);   \
    }                                                      \
    extern "C" const size_t argument_bytes = sizeof(Args); \
    static void body(const Args& args)

template <class A, class B>
constexpr auto min(A a, B b) {
    return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
constexpr auto max(A a, B b) {
    return std::max<std::common_type_t<A, B>>(a, b);
}
#define __expf expf
#define fast_exp2 exp2f
#define __sinf sinf
#define __cosf cosf
#define KERNEL_WITH_REGISTERS(name, most) KERNEL(name)
#define opaque(address) (address)
#define __ldcs __ldcg
#define __ldg __ldcg
#define __popc __builtin_popcount
inline float __fdividef(float a, float b) {
    return a / b;
}
inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}
inline float __uint_as_float(u32 bits) {
    return std::bit_cast<float>(bits);
}
inline u32 __float_as_uint(float value) {
    return std::bit_cast<u32>(value);
}
template <class T>
T __ldcg(const T* at) {
    return *at;
}
template <class T, class U>
T atomicAdd(T* at, U more) {
    return (*at += more) - more;
}
inline u32 atomicInc(u32* at, u32 most) {
    const u32 old = *at;
    *at = old < most ? old + 1 : 0;
    return old;
}
inline void atomicOr(u32* at, u32 bits) {
    *at |= bits;
}
inline float __fmul_rn(float a, float b) {
    volatile float product = a * b;
    return product;
}
inline void __threadfence() {}
static void __syncthreads() {
    running_block->sync_block();
}
static void __syncwarp() {
    running_block->sync_warp();
}

// Publishes `value`, and returns a function that reads any lane's.
template <class T>
static auto exchange(const T& value) {
    auto* mail = running_block->mail[threadIdx.x / 32][running_block->thread->exchanges++ % 2];
    memcpy(mail[threadIdx.x % 32], &value, sizeof(T));
    __syncwarp();
    return [=](int lane) -> const T& { return *(const T*)mail[lane]; };
}

template <class T>
static T __shfl_sync(u32, T value, int lane) {
    return exchange(value)(lane);
}
template <class T>
static T __shfl_xor_sync(u32, T value, int mask) {
    return exchange(value)(threadIdx.x % 32 ^ mask);
}
template <class T>
static T __shfl_up_sync(u32, T value, int step) {
    return exchange(value)(max(int(threadIdx.x % 32) - step, 0));
}

static u32 __reduce_max_sync(u32, u32 value) {
    auto of = exchange(value);
    for (int lane = 0; lane < 32; lane++) {
        value = max(value, of(lane));
    }
    return value;
}

static u32 __reduce_min_sync(u32 mask, u32 value) {
    return ~__reduce_max_sync(mask, ~value);
}

inline float from_half(u16 bits) {
    return std::bit_cast<_Float16>(bits);
}
inline u32 rounded(float low, float high) {
    return std::bit_cast<u16>((_Float16)low) | (u32)std::bit_cast<u16>((_Float16)high) << 16;
}
inline u32 halves(float low, float high) {
    return rounded(std::clamp(low, -65504.f, 65504.f), std::clamp(high, -65504.f, 65504.f));
}

inline u32 fma2(u32 a, u32 b, u32 c) {
    auto widen = [](u32 pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); };
    return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_fmadd_ps(widen(a), widen(b), widen(c)), 0));
}

inline u32 sub2(u32 a, u32 b) {
    return fma2(b, 0xbc00bc00, a);
}
inline u32 mul2(u32 a, u32 b) {
    return fma2(a, b, 0x80008000);
}
inline u32 and_or(u32 a, u32 mask, u32 b) {
    return (a & mask) | b;
}

inline u32 pick_bytes(u32 a, u32 b, u32 selector) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++) {
        picked |= (((u64)b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    }
    return picked;
}

// Of 16 f16, as two sets of eight.
inline float dot_halves(const void* a0, const void* a1, const void* b0, const void* b1) {
    auto widen = [](const void* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); };
    const __m256 p = widen(a0) * widen(b0) + widen(a1) * widen(b1);
    return ((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7]));
}

// Each of COUNT words for the four lanes of a group g, as 16 bytes.
template <int COUNT, class Of>
static void gather_group(u32 (&out)[COUNT][4], Of of, int g) {
    for (int i = 0; i < 4 * COUNT; i++) {
        out[i / 4][i % 4] = of(4 * g + i % 4)[i / 4];
    }
}

[[gnu::noinline]] static void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    const auto of = exchange(std::array{a0, a1, a2, a3, b0, b1});
    u32 rows[4][4];
    u32 column[6][4];
    gather_group(rows, of, threadIdx.x % 32 / 4);
    for (int j = 0; j < 2; j++) {
        gather_group(column, of, threadIdx.x % 4 * 2 + j);
        for (int r = 0; r < 2; r++) {
            c[2 * r + j] += dot_halves(rows[r], rows[2 + r], column[4], column[5]);
        }
    }
}

template <bool TRANSPOSE>
static uint4 load_matrices(const void* row) {
    const auto of = exchange((const u16*)row);
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    auto at = [&](int m, int column) -> u32 { return TRANSPOSE ? of(8 * m + column)[g] : of(8 * m + g)[column]; };
    auto pair = [&](int m) { return at(m, 2 * t) | at(m, 2 * t + 1) << 16; };
    return {pair(0), pair(1), pair(2), pair(3)};
}

template <class T>
void store_if(bool wanted, void* to, T value) {
    if (wanted) {
        *(T*)to = value;
    }
}

inline void store_awaited_if(bool wanted, void* to, u32 value) {
    store_if(wanted, to, value);
}

inline uint4 load_awaited(const uint4* from) {
    return *from;
}

static void pause() {
    running_block->poll();
}

inline void increment_if(bool wanted, u32* counter) {
    *counter += wanted;
}

static void copy_async(void* to, const void* from, bool present = true) {
    if (((u64)to | (u64)from) % 16) {
        __builtin_trap();
    }
    memset(to, 0xff, 16);
    running_block->thread->copies.push_back({to, present ? from : nullptr, running_block->thread->committed});
}

static void copy_async_if(bool wanted, void* to, const void* from, bool present) {
    wanted ? copy_async(to, from, present) : void();
}
static void commit_copies() {
    running_block->thread->committed++;
}

template <int PENDING>
static void await_copies() {
    std::erase_if(running_block->thread->copies, [](const Copy& copy) {
        const bool due = copy.group < running_block->thread->committed - PENDING;
        if (due) {
            copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
        }
        return due;
    });
}

struct Barrier {
    u16 arrivals;
    u16 missing;
    u16 parity;
};

inline void prepare_barrier(u64* barrier, u16 arrivals) {
    *(Barrier*)barrier = {arrivals, arrivals, 0};
}
inline void publish_to_async() {}

inline void arrive(u64* at) {
    Barrier& barrier = *(Barrier*)at;
    if (--barrier.missing == 0) {
        barrier.missing = barrier.arrivals;
        barrier.parity ^= 1;
    }
}

static void arrive_after_copies(u64* barrier) {
    commit_copies();
    await_copies<0>();
    arrive(barrier);
}
inline void expect_bytes(u64* barrier, u32) {
    arrive(barrier);
}

static void await_barrier(u64* barrier, u32 parity) {
    while (((volatile Barrier*)barrier)->parity == parity) {
        running_block->poll();
    }
}

template <bool ONCE>
void copy_bulk(void* to, const void* from, u32 bytes, u64*) {
    if (((u64)to | (u64)from | bytes) % 16) {
        __builtin_trap();
    }
    memcpy(to, from, bytes);
}

inline u32 shared_address(const void* pointer) {
    return (u64)pointer;
}
template <int COUNT>
void keep_registers() {}
inline void settle(auto&) {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING>
void wgmma_wait() {}

inline const u16* swizzled(const void* at) {
    return (const u16*)((u64)at ^ ((u64)at >> 3 & 0x70));
}

struct Panels {
    const u8* start;
    u32 panel_bytes;

    Panels operator+(u32 bytes) const {
        return {start + bytes, panel_bytes};
    }
    const u16* at(int row, int column) const {
        return swizzled(start + column / 64 * panel_bytes + 128 * row + column % 64 * 2);
    }
};

inline Panels panels_at(const void* start, u32 panel_bytes) {
    return {(const u8*)start, panel_bytes};
}

template <int COUNT>
[[gnu::noinline]] static void wgmma(float (&c)[COUNT][4], u32 a0, u32 a1, u32 a2, u32 a3, Panels x) {
    u32 rows[4][4];
    gather_group(rows, exchange(std::array{a0, a1, a2, a3}), threadIdx.x % 32 / 4);
    for (int i = 0; i < 4 * COUNT; i++) {
        const u8* token = x.start + 128 * (i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
        c[i / 4][i % 4] += dot_halves(rows[i % 4 / 2], rows[2 + i % 4 / 2], swizzled(token), swizzled(token + 16));
    }
}

template <int COUNT>
[[gnu::noinline]] static void wgmma_rows(float (*c)[4], Panels a, Panels b, bool is_first) {
    for (int i = 0; i < 4 * COUNT; i++) {
        const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i % 4 / 2 * 8;
        const int other = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const float product = dot_halves(a.at(row, 0), a.at(row, 8), b.at(other, 0), b.at(other, 8));
        c[i / 4][i % 4] = is_first ? product : c[i / 4][i % 4] + product;
    }
}

template <int COUNT>
[[gnu::noinline]] static void wgmma_columns(float (*c)[4], uint4 a, Panels b) {
    u32 rows[4][4];
    gather_group(rows, exchange(std::array{a.x, a.y, a.z, a.w}), threadIdx.x % 32 / 4);
    for (int i = 0; i < 2 * COUNT; i++) {
        u16 column[16];
        for (int k = 0; k < 16; k++) {
            column[k] = *b.at(k, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        }
        for (int r = 0; r < 2; r++) {
            c[i / 2][2 * r + i % 2] += dot_halves(rows[r], rows[2 + r], column, column + 8);
        }
    }
}

inline void prefetch_bulk(const void*, u32) {}
inline void prefetch_line(const void*) {}

static u8* dynamic_shared() {
    return running_block->shared;
}
inline void await_previous_kernel() {}
inline void release_next_kernel() {}
inline u64 nanoseconds() {
    return 0;
}
