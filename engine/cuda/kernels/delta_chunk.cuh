// Gated DeltaNet for prompts, 16 tokens at a time on the tensor cores.
//
// With γ the running sum of log decays in a chunk and S the state before it, the chunk's corrections Δ solve
// (I + A) Δ = β (V - e^γ K S), where A[i][j] = β[i] e^(γ[i] - γ[j]) k[i]·k[j] below the diagonal. Then its results are
// e^γ Q S + P Δ, where P[i][j] = e^(γ[i] - γ[j]) q[i]·k[j] up to the diagonal, and the state becomes
// e^γ[15] S + Kᵀ e^(γ[15] - γ) Δ. delta_prepare.cu works out for all chunks at once whatever does not depend on S.
#pragma once
#include "delta.cuh"

constexpr int CHUNK = 16;
constexpr int VECTORS = SIZE / 8;

// Of one chunk and key head. In every 16 keys, a thread's four (delta.cuh) are where the tensor cores look for them.
struct Keys {
    uint4 rows[2][CHUNK * VECTORS];  // Queries, then keys.

    // Vectors are moved so that the same vector of eight tokens is in different banks.
    static DEVICE int index(int token, int vector) {
        return token * VECTORS + (vector ^ (token % 8 & VECTORS - 1));
    }

    // Of 16 keys, for tokens 0 to 7 in x and y, and for 8 to 15 in z and w.
    DEVICE uint4 as_columns(int qkv, int held) const {
        const int lane = threadIdx.x % 32;
        return load_matrices<false>(&rows[qkv][index(lane / 16 * 8 + lane % 8, 2 * held + lane % 16 / 8)]);
    }

    template <bool TRANSPOSE>
    DEVICE uint4 as_rows(int qkv, int held) const {
        return load_matrices<TRANSPOSE>(&rows[qkv][index(threadIdx.x % 16, 2 * held + threadIdx.x % 32 / 16)]);
    }
};

// Of one chunk and value head.
struct Values {
    // A pair of columns of tokens 2t, 2t + 1, 2t + 8 and 2t + 9. The scan puts its results in their place.
    uint4 pairs[8 * QUADS];
    // (I + A)⁻¹ β and P, for each lane as `as_columns` has them.
    uint4 solver[32];
    uint4 mixer[32];
    // e^γ and e^(γ[15] - γ)
    float since_start[CHUNK];
    float until_end[CHUNK];

    static DEVICE int index(int pair, int t) {
        return (2 * t + pair % 2) * QUADS + (pair / 2 ^ (2 * t + pair % 2));
    }
};

static_assert(sizeof(Keys) == KEYS_BYTES && sizeof(Values) == VALUES_BYTES, "src/program/delta_net.rs disagrees");
