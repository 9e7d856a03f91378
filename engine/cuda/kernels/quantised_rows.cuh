// Turning a quantised cache's rows in shared memory into operands of `mma`, in registers.
#pragma once
#include "formats/bits.cuh"
#include "quantised_cache.cuh"

template <int BITS>
struct QuantisedRows {
    static constexpr int FIELDS = 16 / BITS;
    static constexpr int ROW_VECTORS = HEAD_SIZE * BITS / 128;

    const u8* elements;
    // The first row's. Rows are SCALE_BYTES apart.
    const u16* scales;

    // Where a vector lies, so that the same vector of eight rows is in different banks.
    static DEVICE u32 offset(u32 row, u32 vector) {
        constexpr int SWAPPED = ROW_VECTORS < 8 ? ROW_VECTORS : 8;
        return 16 * (row * ROW_VECTORS + (vector ^ row % 8 / (8 / SWAPPED)));
    }

    // Of the group-th 16 rows and the step-th 16 columns: the elements of the first eight rows, and of the others.
    // One load serves FIELDS steps, so it is kept in `held` and the steps must come in order.
    template <bool TRANSPOSE>
    DEVICE uint2 load(int group, int step, uint4& held) const {
        const u32 lane = threadIdx.x % 32;
        if (step % FIELDS == 0) {
            const u32 vector = (step / FIELDS * 2 + lane / 16) % ROW_VECTORS;
            held = load_matrices<TRANSPOSE>(elements + group * 16 * 16 * ROW_VECTORS + offset(lane % 16, vector));
        }
        return step % FIELDS < FIELDS / 2 ? uint2{held.x, held.y} : uint2{held.z, held.w};
    }

    DEVICE u32 scale(int row, int step) const {
        return scales[row * (SCALE_BYTES / 2) + step / 2];
    }

    // From two elements, the integers of the octet-th eight columns, times their scales.
    static DEVICE u32 decode(u32 pair, int octet, u32 scales) {
        const u32 fields = and_or(pair >> octet % FIELDS * BITS, ((1 << BITS) - 1) * 0x10001, BASE);
        return mul2(sub2(fields, BASE + (1 << (BITS - 1)) * 0x10001), scales);
    }
};

// These two give what online_softmax.cuh's functions of the same names give for f16.

template <int BITS>
struct QuantisedKeys : QuantisedRows<BITS> {
    uint4 held[WARP_KEYS / 16];
};

template <int BITS>
DEVICE uint4 key_operands(QuantisedKeys<BITS>& keys, int group, int step, int lane) {
    const uint2 pairs = keys.template load<false>(group, step, keys.held[group]);
    const int row = 16 * group + lane / 4;
    const u32 first = both_low(keys.scale(row, step));
    const u32 second = both_low(keys.scale(row + 8, step));
    return {keys.decode(pairs.x, 2 * step, first), keys.decode(pairs.x, 2 * step + 1, first),
            keys.decode(pairs.y, 2 * step, second), keys.decode(pairs.y, 2 * step + 1, second)};
}

template <int BITS>
struct QuantisedValues : QuantisedRows<BITS> {
    uint4 held;
    uint2 held_scales;
};

template <int BITS>
DEVICE uint4 value_operands(QuantisedValues<BITS>& values, int group, int step, int lane) {
    const uint2 pairs = values.template load<true>(group, step, values.held);
    const int row = 16 * group + lane % 4 * 2;
    auto two_scales = [&](int first) { return values.scale(first, step) | values.scale(first + 1, step) << 16; };
    if (step % 2 == 0) {
        values.held_scales = {two_scales(row), two_scales(row + 8)};
    }
    const uint2 scales = values.held_scales;
    return {values.decode(pairs.x, 2 * step, scales.x), values.decode(pairs.y, 2 * step, scales.y),
            values.decode(pairs.x, 2 * step + 1, scales.x), values.decode(pairs.y, 2 * step + 1, scales.y)};
}
