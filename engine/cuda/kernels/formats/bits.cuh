// Ways to store the 32 small integers of a run so that they become f16 in very few instructions.
#pragma once
#include "common.cuh"

DEVICE u32 read16(const u8* bytes) {
    return bytes[0] | bytes[1] << 8;
}
DEVICE u32 read32(const u8* bytes) {
    return read16(bytes) | read16(bytes + 2) << 16;
}
DEVICE u32 both_low(u32 pair) {
    return pick_bytes(pair, 0, 0x1010);
}
DEVICE u32 both_high(u32 pair) {
    return pick_bytes(pair, 0, 0x3232);
}

// Weight k of 32 that fill 16 bytes with first the low nibbles and then the high ones.
DEVICE u32 split_nibble(const u8* bytes, int k) {
    return bytes[k % 16] >> (k / 16 * 4) & 15;
}

// Whether a body's last byte is half of an f16 scale, whose other half is the neighbouring run's. `pack` and `decode`
// have all of the scale, in the body's last word.
template <class F>
constexpr bool SHARES_SCALE = false;

// Whether a format can also give its weights as unscaled codes, which takes fewer instructions. It then has
//   codes(body, eighth, table, out)  eight whole numbers, as subnormal f16, with pair i shifted left by i × CODE_SHIFT
//   scaling(head, body, run)         what makes weights of the run's codes
template <class F>
constexpr bool HAS_CODES = false;

// Whether the codes of odd pairs are nibbles that stay where they lie, and so are 16 times too large.
template <class F>
constexpr bool HAS_HIGH_NIBBLES = false;

// Whether a format's weights are whole numbers times one factor for each row of a unit. A warp that multiplies just one
// unit can leave that factor to its sums, which takes fewer instructions. The format then has
//   whole_numbers(body, eighth, table, out)  eight weights divided by the factor, as exact f16
//   unit_factor(head)
template <class F>
constexpr bool HAS_UNIT_FACTOR = false;

// weight = scale × (code + offset)
struct Scaling {
    float scale;
    float offset;

    // Given the sums of a run's activations times its codes, and times 1.
    DEVICE float add_run(float sum, float of_codes, float of_ones) const {
        return fmaf(scale, fmaf(offset, of_ones, of_codes), sum);
    }
};

// weight = scale × code
struct PlainScaling {
    float scale;

    DEVICE float add_run(float sum, float of_codes, float) const {
        return fmaf(scale, of_codes, sum);
    }
};

// weight = scale × code + minimum
struct AffineScaling {
    float scale;
    float minimum;

    DEVICE float add_run(float sum, float of_codes, float of_ones) const {
        return fmaf(scale, of_codes, fmaf(minimum, of_ones, sum));
    }
};

// What a subnormal f16 counts in.
constexpr float F16_SMALLEST = 0x1p-24f;
constexpr u32 F16_ONES = 0x3c003c00;
// Adding this to two normal f16 doubles them.
constexpr u32 F16_OCTAVES = 0x04000400;

constexpr u32 SIGNS = 0x80008000;

// An E4M3 float's exponent and mantissa, moved to these bits, make an f16 that is 256 times smaller.
constexpr int E4M3_SHIFT = 7;
constexpr u32 E4M3_BITS = 0x3f803f80;

// An f16 of 1024 counts in ones, so an integer below 1024 set into its mantissa is added to it.
constexpr u32 BASE = 0x64006400;

// Two integers, one in each half of `pair`, less CENTRE.
template <int CENTRE>
DEVICE u32 to_halves(u32 pair) {
    return sub2(pair | BASE, BASE + CENTRE * 0x10001);
}

// The same for integers that start at `bit` of each half, which `base_at(bit)` fills out to an f16.
DEVICE u32 base_at(int bit) {
    return BASE - bit * F16_OCTAVES;
}
template <int CENTRE>
DEVICE u32 less_base(u32 pair, int bit) {
    return sub2(pair, base_at(bit) + (CENTRE << bit) * 0x10001);
}

// Sets `bits` bits of each half of `into`, from bit `to` up, to those of `word` from bit `from` up.
DEVICE u32 merge_bits(u32 word, int from, int bits, int to, u32 into) {
    return and_or(from >= to ? word >> (from - to) : word << (to - from), ((1 << bits) - 1 << to) * 0x10001, into);
}

// Bytes 2i and 2i + 1 of `word`, less 128.
DEVICE u32 bytes_to_halves(u32 word, int i) {
    return sub2(pick_bytes(word, 0x64, i ? 0x4342 : 0x4140), BASE + 128 * 0x10001);
}

// Integers as a plane of LOW bits each and a plane of HIGH bits each: LOW + HIGH words for a run. In a plane, the
// two weights of a pair sit 16 bits apart, so one mask takes both.
template <int LOW, int HIGH>
struct Planes {
    static constexpr int WORDS = LOW + HIGH;

    static DEVICE void put(u32* words, int k, u32 value) {
        put_field<LOW>(words, k, value & ((1 << LOW) - 1));
        if constexpr (HIGH > 0) {
            put_field<HIGH>(words + LOW, k, value >> LOW);
        }
    }

    // Weights 2 × pair and 2 × pair + 1, less CENTRE.
    template <int CENTRE>
    static DEVICE u32 get(const u32* words, int pair) {
        const int bit = lowest_bit(pair);
        return less_base<CENTRE>(merge(words, pair, base_at(bit)), bit);
    }

    // Sets the bits of the same two weights in `into`.
    static DEVICE u32 merge(const u32* words, int pair, u32 into) {
        const u32 low = merge_field<LOW>(words, pair, lowest_bit(pair), into);
        if constexpr (HIGH > 0) {
            return merge_field<HIGH>(words + LOW, pair, lowest_bit(pair) + LOW, low);
        }
        return low;
    }

  private:
    // A nibble at bit 4 is used where it lies.
    static DEVICE int lowest_bit(int pair) {
        return LOW == 4 && pair % 2 ? 4 : 0;
    }

    template <int BITS>
    static DEVICE void put_field(u32* words, int k, u32 value) {
        words[k / 2 * BITS / 16] |= value << (k / 2 * BITS % 16 + k % 2 * 16);
    }

    template <int BITS>
    static DEVICE u32 merge_field(const u32* words, int pair, int to, u32 into) {
        return merge_bits(words[pair * BITS / 16], pair * BITS % 16, BITS, to, into);
    }
};

// Integers of five bits. As planes, each would take two masks and a shift. Here each half of a word has three of them
// whole, and its top bit belongs to the last pair.
struct FiveBits {
    static constexpr int WORDS = 5;
    static constexpr int LAST_PAIR = 15;

    static DEVICE void put(u32* words, int k, u32 value) {
        const int pair = k / 2;
        if (pair < LAST_PAIR) {
            words[pair / 3] |= value << (pair % 3 * 5 + k % 2 * 16);
            return;
        }
        UNROLL for (int bit = 0; bit < WORDS; bit++) {
            words[bit] |= (value >> bit & 1) << (15 + k % 2 * 16);
        }
    }

    template <int CENTRE>
    static DEVICE u32 get(const u32* words, int pair) {
        if (pair < LAST_PAIR) {
            const int to = pair % 3 == 1 ? 5 : 0;
            return less_base<CENTRE>(merge_bits(words[pair / 3], pair % 3 * 5, 5, to, base_at(to)), to);
        }
        u32 merged = base_at(5);
        UNROLL for (int bit = 0; bit < WORDS; bit++) {
            merged = merge_bits(words[bit], 15, 1, 5 + bit, merged);
        }
        return less_base<CENTRE>(merged, 5);
    }
};

// Integers of six bits. Each half of a word has two of them whole, at bits 0 and 10. The four bits between belong to
// the last four pairs: the first four words have their high bits, and the other two words their low bits.
struct SixBits {
    static constexpr int WORDS = 6;
    static constexpr int WHOLE_PAIRS = 12;

    static DEVICE void put(u32* words, int k, u32 value) {
        const int half = k % 2 * 16;
        const int pair = k / 2;
        if (pair < WHOLE_PAIRS) {
            words[pair / 2] |= value << (pair % 2 * 10 + half);
            return;
        }
        const int split = pair - WHOLE_PAIRS;
        words[split] |= value >> 2 << (6 + half);
        words[4 + split / 2] |= (value & 3) << (6 + split % 2 * 2 + half);
    }

    template <int CENTRE>
    static DEVICE u32 get(const u32* words, int pair) {
        if (pair < WHOLE_PAIRS) {
            return less_base<CENTRE>(merge_bits(words[pair / 2], pair % 2 * 10, 6, 0, BASE), 0);
        }
        const int split = pair - WHOLE_PAIRS;
        const u32 high = merge_bits(words[split], 6, 4, 6, base_at(4));
        return less_base<CENTRE>(merge_bits(words[4 + split / 2], 6 + split % 2 * 2, 2, 4, high), 4);
    }
};
