// The inline PTX for every supported card. The emulator replaces this file.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define KERNEL(name) \
    extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) name(const __grid_constant__ Args args)
// For a kernel that must leave some of a multiprocessor's registers to another. NVRTC can do that from 12.4 on.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define KERNEL_WITH_REGISTERS(name, most) \
    extern "C" __global__ void __maxnreg__(most) name(const __grid_constant__ Args args)
#else
#define KERNEL_WITH_REGISTERS(name, most) KERNEL(name)
#endif

DEVICE u8* dynamic_shared() {
    extern __shared__ __align__(128) u8 bytes[];
    return bytes;
}

// Keeps the compiler from taking an address apart, which can cost a register and an addition for each use of it.
template <class T>
DEVICE const T* opaque(const T* address) {
    asm("" : "+l"(address));
    return address;
}

// A u32 holds two f16, the first in its low half.

DEVICE u32 sub2(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 mul2(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 fma2(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Saturates, so that an outlier never becomes an infinity.
DEVICE u32 halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Each of the selector's low four nibbles, which must be below 8, picks a byte of `a` and `b`.
DEVICE u32 pick_bytes(u32 a, u32 b, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
    return a;
}

// (a & mask) | b in one instruction, which the compiler does not find when both are constants.
DEVICE u32 and_or(u32 a, u32 mask, u32 b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

// c += a·b for 16×16 by 16×8. With g = lane / 4 and t = lane % 4: a0 and a2 are of row g, a1 and a3 of row g + 8;
// b0 and b1 are of column g, and meet a0, a1 and a2, a3 of the same t; c is rows g and g + 8 by columns 2t and 2t + 1.
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

// Four 8×8 matrices of f16 from shared memory. Lane 8m + r gives the address of row r of matrix m.
template <bool TRANSPOSE>
DEVICE uint4 load_matrices(const void* row) {
    uint4 m;
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row))
                     : "memory");
    }
    return m;
}

// A store to global memory with no branch, which would keep the work for one value from overlapping the next's.
#define STORE_IF(kind, operands, ...)                                                          \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." kind " [%1], " operands \
                 "; }" ::"r"((u32)wanted),                                                     \
                 "l"(to), __VA_ARGS__)

DEVICE void store_if(bool wanted, void* to, u16 value) {
    STORE_IF("b16", "%2", "h"(value));
}
DEVICE void store_if(bool wanted, void* to, u32 value) {
    STORE_IF("b32", "%2", "r"(value));
}
DEVICE void store_if(bool wanted, void* to, float2 value) {
    STORE_IF("v2.f32", "{%2, %3}", "f"(value.x), "f"(value.y));
}

// For words that one block writes while another reads them again and again.
DEVICE void store_awaited_if(bool wanted, void* to, u32 value) {
    STORE_IF("relaxed.gpu.b32", "%2", "r"(value));
}
DEVICE uint4 load_awaited(const uint4* from) {
    uint4 x;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(from));
    return x;
}

// Between two reads of such words.
DEVICE void pause() {
    asm volatile("nanosleep.u32 100;");
}

// An atomic increment with no branch.
DEVICE void increment_if(bool wanted, u32* counter) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.u32 [%1], 1; }" ::"r"((u32)wanted),
                 "l"(counter));
}

// Starts copying 16 bytes to shared memory. If not `present`, writes zeros and reads nothing.
DEVICE void copy_async(void* to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

// The same, but only if `wanted`, with no branch.
DEVICE void copy_async_if(bool wanted, void* to, const void* from, bool present) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0), "r"((u32)wanted)
                 : "memory");
}

// Asks for a line of the L2 cache, and does not wait for it.
DEVICE void prefetch_line(const void* at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void await_previous_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void release_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
