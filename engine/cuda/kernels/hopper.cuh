// The inline PTX that only Hopper has. The emulator replaces this file, as it does ptx.cuh.
#pragma once
#include "ptx.cuh"

// A barrier's phases alternate in parity. One ends when all have arrived, and all the bytes expected have come.

DEVICE void prepare_barrier(u64* barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Lets bulk copies and wgmma see what this thread has seen of shared memory.
DEVICE void publish_to_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void arrive(u64* barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives once this thread's `copy_async`s have landed.
DEVICE void arrive_after_copies(u64* barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Also arrives.
DEVICE void expect_bytes(u64* barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

DEVICE void await_barrier(u64* barrier, u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

// Bytes that are read ONCE are the first to leave the L2 cache.
template <bool ONCE>
DEVICE void copy_bulk(void* to, const void* from, u32 bytes, u64* barrier) {
    u64 policy;
    if constexpr (ONCE) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
        : "memory");
}

DEVICE void prefetch_bulk(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// For a whole warpgroup, of a block of three that each started with 168.
template <int COUNT>
DEVICE void keep_registers() {
    if constexpr (COUNT < 168) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    }
}

// Keeps the compiler from moving work on a value across the waits and fences around it.
DEVICE void settle(float& value) {
    asm volatile("" : "+f"(value)::"memory");
}
DEVICE void settle(u32& value) {
    asm volatile("" : "+r"(value)::"memory");
}

DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define OCTET(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define OCTETS_FROM(i) OCTET(i), OCTET(i + 1), OCTET(i + 2), OCTET(i + 3)
#define OPERANDS "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(x.descriptor())
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_24 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FIRST_32 FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_48 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// An operand of wgmma in panels of 64 columns. A panel is aligned to 1,024 bytes, and each of its rows has 128, whose
// 16-byte vector p lies at p ^ row % 8. Adding bytes moves the operand within its panels.
struct Panels {
    u32 bits;

    DEVICE Panels operator+(u32 bytes) const {
        return {bits + bytes / 16};
    }
    DEVICE u64 descriptor() const {
        return 0x4000004000000000 | bits;
    }
};

DEVICE Panels panels_at(const void* start, u32 panel_bytes) {
    return {panel_bytes / 16 << 16 | (shared_address(start) & 0x3ffff) / 16};
}

// Starts `mma` for a warpgroup and COUNT octets of tokens, which are the rows of `x`.
template <int COUNT>
DEVICE void wgmma(float (&c)[COUNT][4], u32 a0, u32 a1, u32 a2, u32 a3, Panels x) {
    if constexpr (COUNT == 2) {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7"
            "}, {%8,%9,%10,%11}, %12, 1, 1, 1, 0;"
            : OCTET(0), OCTET(1)
            : OPERANDS);
    } else if constexpr (COUNT == 4) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" FIRST_16
                     "}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
                     : OCTETS_FROM(0)
                     : OPERANDS);
    } else if constexpr (COUNT == 6) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {" FIRST_24
                     "}, {%24,%25,%26,%27}, %28, 1, 1, 1, 0;"
                     : OCTETS_FROM(0), OCTET(4), OCTET(5)
                     : OPERANDS);
    } else if constexpr (COUNT == 8) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32
                     "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                     : OCTETS_FROM(0), OCTETS_FROM(4)
                     : OPERANDS);
    } else if constexpr (COUNT == 12) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 {" FIRST_48
                     "}, {%48,%49,%50,%51}, %52, 1, 1, 1, 0;"
                     : OCTETS_FROM(0), OCTETS_FROM(4), OCTETS_FROM(8)
                     : OPERANDS);
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_64
                     "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
                     : OCTETS_FROM(0), OCTETS_FROM(4), OCTETS_FROM(8), OCTETS_FROM(12)
                     : OPERANDS);
    }
}

// Starts c = a·bᵀ over 16 columns, for 64 rows of `a` and COUNT octets of rows of `b`. Unless `is_first`, it adds to c.
template <int COUNT>
DEVICE void wgmma_rows(float (*c)[4], Panels a, Panels b, bool is_first) {
    if constexpr (COUNT == 8) {
        asm volatile(
            "{ .reg .pred p; setp.eq.u32 p, %34, 0;"
            "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32 "}, %32, %33, p, 1, 1, 0, 0; }"
            : OCTETS_FROM(0), OCTETS_FROM(4)
            : "l"(a.descriptor()), "l"(b.descriptor()), "r"((u32)is_first));
    } else {
        asm volatile(
            "{ .reg .pred p; setp.eq.u32 p, %66, 0;"
            "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_64 "}, %64, %65, p, 1, 1, 0, 0; }"
            : OCTETS_FROM(0), OCTETS_FROM(4), OCTETS_FROM(8), OCTETS_FROM(12)
            : "l"(a.descriptor()), "l"(b.descriptor()), "r"((u32)is_first));
    }
}

// Starts c += a·b, with `a` as `mma` has it, for 16 rows of `b` and COUNT octets of its columns.
template <int COUNT>
DEVICE void wgmma_columns(float (*c)[4], uint4 a, Panels b) {
    if constexpr (COUNT == 8) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32
                     "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                     : OCTETS_FROM(0), OCTETS_FROM(4)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_64
                     "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                     : OCTETS_FROM(0), OCTETS_FROM(4), OCTETS_FROM(8), OCTETS_FROM(12)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()));
    }
}
