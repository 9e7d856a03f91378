// Flash attention's inner step: a warp's online softmax over 16 × TILES rows of queries.
#pragma once
#include "head_rows.cuh"

constexpr float LOG2_E = 1.442695f;
// If a block HAS_EIGHT_ROWS, the other eight of each `mma` are idle, and nothing else is done for them.
#if HAS_EIGHT_ROWS
constexpr int ROW_OCTETS = 1;
#else
constexpr int ROW_OCTETS = 2 * TILES;
#endif

// Of the group-th 16 rows of f16 and their step-th 16 columns: the operands of two `mma`s. For keys those are of eight
// rows each, and for values of eight columns each.
DEVICE uint4 key_operands(const u8* keys, int group, int step, int lane) {
    return load_matrices<false>(keys + group * 16 * ROW_BYTES + step / 4 * 128 +
                                offset_of(lane / 16 * 8 + lane % 8, step % 4 * 2 + lane % 16 / 8));
}
DEVICE uint4 value_operands(const u8* values, int group, int step, int lane) {
    return load_matrices<true>(values + group * 16 * ROW_BYTES + step / 4 * 128 +
                               offset_of(lane % 16, step % 4 * 2 + lane / 16));
}

using Scores = float[TILES][WARP_KEYS / 8][4];

// The weights of the n-th 16 keys for the m-th 16 rows, as the first operand of a product with their values.
DEVICE uint4 weight_operands(const Scores& weights, int m, int n) {
    const float* low = weights[m][2 * n];
    const float* high = weights[m][2 * n + 1];
    auto second_row = [](const float* four) { return ROW_OCTETS > 1 ? halves(four[2], four[3]) : 0; };
    return {halves(low[0], low[1]), second_row(low), halves(high[0], high[1]), second_row(high)};
}

// With g = lane / 4, index r is for the warp's row g + 8r. Scores are in base 2.
struct OnlineSoftmax {
    float sums[TILES][HEAD_SIZE / 8][4] = {};
    float most[ROW_OCTETS];
    float total[ROW_OCTETS] = {};
    // What the latest keys' weights have made of the earlier ones.
    float fade[ROW_OCTETS];

    DEVICE OnlineSoftmax() {
        UNROLL for (float& value : most) {
            value = NO_SCORE;
        }
    }

    // Turns the scores of WARP_KEYS keys into their weights. Row r may see the first visible(r), which is all of them
    // if not `masked`. The sums must be faded before they get these keys' values.
    template <class Visible>
    DEVICE void weigh(Scores& scores, bool masked, Visible visible) {
        auto score = [&](int r, int i) -> float& { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; };
        if (masked) {
            UNROLL for (int r = 0; r < ROW_OCTETS; r++) {
                const int seen = visible(r) - (int)threadIdx.x % 4 * 2;
                UNROLL for (int i = 0; i < WARP_KEYS / 4; i++) {
                    if (i / 2 * 8 + i % 2 >= seen) {
                        score(r, i) = minus_infinity();
                    }
                }
            }
        }
        const float scale = LOG2_E / sqrtf(HEAD_SIZE);
        UNROLL for (int r = 0; r < ROW_OCTETS; r++) {
            float next = score(r, 0);
            UNROLL for (int i = 1; i < WARP_KEYS / 4; i++) {
                next = fmaxf(next, score(r, i));
            }
            next = fmaxf(most[r], scale * warp_reduce<4>(next, Max()));
            fade[r] = fast_exp2(most[r] - next);
            most[r] = next;
            total[r] *= fade[r];
            UNROLL for (int i = 0; i < WARP_KEYS / 4; i++) {
                score(r, i) = fast_exp2(fmaf(score(r, i), scale, -next));
                total[r] += score(r, i);
            }
        }
    }

    DEVICE void fade_sums() {
        UNROLL for (int r = 0; r < ROW_OCTETS; r++) {
            UNROLL for (int i = 0; i < HEAD_SIZE / 4; i++) {
                sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= fade[r];
            }
        }
    }

    // Until this is called, each of a row's four lanes has a share of its total.
    DEVICE void gather_totals() {
        UNROLL for (float& value : total) {
            value = warp_reduce<4>(value, Sum());
        }
    }

    // Takes in WARP_KEYS keys by `mma`. `keys` and `values` point at f16, or are as in quantised_rows.cuh.
    template <class Keys, class Values, class Visible>
    DEVICE void absorb(const u8* queries, Keys keys, Values values, bool masked, Visible visible) {
        const int lane = threadIdx.x % 32;
        Scores scores = {};
        UNROLL for (int k = 0; k < HEAD_SIZE / 16; k++) {
            uint4 q[TILES];
            UNROLL for (int m = 0; m < TILES; m++) {
                q[m] = load_matrices<false>(queries + m * 16 * ROW_BYTES + k / 4 * 128 +
                                            offset_of(lane % 16 % (8 * ROW_OCTETS), k % 4 * 2 + lane / 16));
            }
            UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
                const uint4 b = key_operands(keys, n, k, lane);
                UNROLL for (int m = 0; m < TILES; m++) {
                    mma(scores[m][2 * n], q[m].x, q[m].y, q[m].z, q[m].w, b.x, b.y);
                    mma(scores[m][2 * n + 1], q[m].x, q[m].y, q[m].z, q[m].w, b.z, b.w);
                }
            }
        }
        weigh(scores, masked, visible);
        fade_sums();
        UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
            uint4 p[TILES];
            UNROLL for (int m = 0; m < TILES; m++) {
                p[m] = weight_operands(scores, m, n);
            }
            UNROLL for (int d = 0; d < HEAD_SIZE / 16; d++) {
                const uint4 v = value_operands(values, n, d, lane);
                UNROLL for (int m = 0; m < TILES; m++) {
                    mma(sums[m][2 * d], p[m].x, p[m].y, p[m].z, p[m].w, v.x, v.y);
                    mma(sums[m][2 * d + 1], p[m].x, p[m].y, p[m].z, p[m].w, v.z, v.w);
                }
            }
        }
    }
};
