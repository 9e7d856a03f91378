// How attention's rows of HEAD_SIZE f16 lie in shared memory, so that the same vector of eight rows is in different
// banks.
#pragma once
#include "common.cuh"

constexpr int VECTORS = HEAD_SIZE / 8;  // Of 16 bytes, in a head.
// Other rows than those of a power of two are padded to an odd number of vectors.
constexpr bool SWIZZLED = (VECTORS & VECTORS - 1) == 0;
constexpr int ROW_BYTES = 16 * (SWIZZLED ? VECTORS : VECTORS | 1);

// Where a vector lies. Vectors move only within their 128 bytes, which keeps the copies whole.
DEVICE u32 offset_of(u32 row, u32 vector) {
    return row * ROW_BYTES + 16 * (SWIZZLED ? vector ^ (row % 8 & VECTORS - 1) : vector);
}
