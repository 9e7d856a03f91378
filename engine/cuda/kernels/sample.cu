// Samples a token from a row of logits, as the host's sampler does. A block is an output. Every sum is of integers or
// in a fixed order, so a seed always gives the same token.
#include "radix.cuh"
#include "step.cuh"

constexpr int SHORTLIST = 2048;

// Orders by score, and then prefers the lower token.
DEVICE u64 ranked(float score, u32 token) {
    return (u64)ordered(score) << 32 | ~token;
}
DEVICE float score_of(u64 rank) {
    return unordered(rank >> 32);
}

// The tokens still in question: the whole row, or a shortlist in shared memory.
struct Candidates {
    const float* logits;
    const u32* allowed = nullptr;
    const u64* shortlist = nullptr;
    int count = 0;

    template <class Visit>
    DEVICE void each(Visit visit) const {
        if (shortlist) {
            for (int i = threadIdx.x; i < count; i += THREADS) {
                visit(score_of(shortlist[i]), ~(u32)shortlist[i]);
            }
            return;
        }
        if (allowed) {
#pragma unroll 4
            for (int i = threadIdx.x; i < VOCABULARY; i += THREADS) {
                visit(allowed[i / 32] >> i % 32 & 1 ? logits[i] : minus_infinity(), i);
            }
            return;
        }
#pragma unroll 8
        for (int i = threadIdx.x; i < VOCABULARY / 4; i += THREADS) {
            const float4 four = ((const float4*)logits)[i];
            visit(four.x, 4 * i);
            visit(four.y, 4 * i + 1);
            visit(four.z, 4 * i + 2);
            visit(four.w, 4 * i + 3);
        }
        if (const int last = VOCABULARY / 4 * 4 + threadIdx.x; last < VOCABULARY) {
            visit(logits[last], last);
        }
    }

    // This thread's best, or token 0 if it has none above minus infinity.
    DEVICE u64 own_best() const {
        float most = minus_infinity();
        u32 best = 0;
        each([&](float logit, u32 token) {
            if (logit > most) {
                most = logit;
                best = token;
            }
        });
        return ranked(most, best);
    }

    // Shortlists at least the `wanted` best, if that leaves few enough. The wanted-th largest of the threads' bests
    // cannot be above the wanted-th largest of all.
    DEVICE void narrow(int wanted, u64 own_best) {
        __shared__ u64 list[SHORTLIST];
        __shared__ int listed;
        if (wanted > THREADS / 2) {
            return;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            listed = 0;
        }
        const float bound = unordered(find_threshold(wanted, [&](auto add) { add(own_best >> 32, 1); }).key);
        each([&](float logit, u32 token) {
            if (!(logit >= bound)) {
                return;
            }
            if (const int index = atomicAdd(&listed, 1); index < SHORTLIST) {
                list[index] = ranked(logit, token);
            }
        });
        __syncthreads();
        if (listed <= SHORTLIST) {
            shortlist = list;
            count = listed;
        }
    }

    // The sum of exp(logit - most) over those at or above the threshold.
    DEVICE float total(float most, float threshold) const {
        u64 sum = 0;
        each([&](float logit, u32) {
            if (logit >= threshold) {
                sum += (u64)(__expf(logit - most) * 0x1p40f);
            }
        });
        return block_reduce(sum, Sum()) * 0x1p-40f;
    }
};

DEVICE float gumbel(u64 seed, u32 token) {
    u64 bits = seed + (token + 1ull) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return -logf(-log1pf(-fminf(((u32)(bits >> 32) + 0.5f) * 0x1p-32f, 0.99999994f)));
}

DEVICE u32 sample_token(Candidates candidates, const Output& output) {
    const u64 own_best = candidates.own_best();
    const u64 best = block_reduce(own_best, Max());
    const float most = score_of(best);
    if (output.temperature <= 0 || !(fabsf(most) < 3e38f)) {
        return ~(u32)best;
    }

    float threshold = minus_infinity();
    if (output.top_k > 0 && output.top_k < VOCABULARY) {
        candidates.narrow(output.top_k, own_best);
        const auto by_count = [&](auto add) { candidates.each([&](float logit, u32) { add(ordered(logit), 1); }); };
        threshold = fmaxf(threshold, unordered(find_threshold(output.top_k, by_count).key));
    }
    if (output.top_p < 1) {
        const float unit = 0x1p31f / candidates.total(most, threshold);
        const auto by_weight = [&](auto add) {
            candidates.each([&](float logit, u32) {
                add(ordered(logit), logit >= threshold ? (u32)(__expf(logit - most) * unit + 0.5f) : 0);
            });
        };
        threshold = fmaxf(threshold, unordered(find_threshold(max(1u, (u32)(output.top_p * 0x1p31f)), by_weight).key));
    }
    if (output.min_p > 0) {
        threshold = fmaxf(threshold, most + logf(fminf(output.min_p, 1)));
    }

    const u64 seed = (u64)output.seed.high << 32 | output.seed.low;
    u64 winner = 0;
    candidates.each([&](float logit, u32 token) {
        if (logit >= threshold) {
            winner = Max()(winner, ranked((logit - most) / output.temperature + gumbel(seed, token), token));
        }
    });
    return ~(u32)block_reduce(winner, Max());
}

DEVICE void report_logprobs(const float* logits, int count, u32 token, Sampled* sampled) {
    Candidates candidates = {logits};
    const u64 own_best = candidates.own_best();
    const float most = score_of(block_reduce(own_best, Max()));
    const float total = most + logf(candidates.total(most, minus_infinity()));
    if (threadIdx.x == 0) {
        sampled->logprob = logits[token] - total;
    }
    if (count > 0) {
        candidates.narrow(count, own_best);
    }
    u64 previous = ~0ull;
    for (int rank = 0; rank < count; rank++) {
        u64 best = 0;
        candidates.each([&](float logit, u32 other) {
            if (const u64 key = ranked(logit, other); key < previous) {
                best = Max()(best, key);
            }
        });
        previous = block_reduce(best, Max());
        if (threadIdx.x == 0) {
            sampled->top_tokens[rank] = min(~(u32)previous, VOCABULARY - 1u);
            sampled->top_logprobs[rank] = score_of(previous) - total;
        }
    }
}

KERNEL(sample) {
    const Step* step = args.step;
    const Output output = step->find(step->outputs, blockIdx.x);
    begin(args.stamp);
    if (blockIdx.x >= step->outputs.count) {
        return;
    }
    float* logits = (float*)args.logits + (u64)blockIdx.x * STRIDE;
    float* unedited = (float*)args.unedited + blockIdx.x * MAX_EDITS;
    Sampled* sampled = (Sampled*)args.samples + step->first_sample + blockIdx.x;

    u32 token = output.forced;
    if (output.forced < 0) {
        for (int i = threadIdx.x; i < output.edits.count; i += THREADS) {
            const LogitEdit edit = step->at(output.edits, i);
            unedited[i] = logits[edit.token];
            const float biased = unedited[i] + edit.bias;
            logits[edit.token] = (biased > 0 ? biased / edit.repeat : biased * edit.repeat) - edit.penalty;
        }
        __syncthreads();
        token = sample_token({logits, output.allowed.count ? step->items(output.allowed) : nullptr}, output);
        for (int i = threadIdx.x; i < output.edits.count; i += THREADS) {
            logits[step->at(output.edits, i).token] = unedited[i];
        }
        __syncthreads();
    }
    if (output.logprobs >= 0) {
        report_logprobs(logits, output.logprobs, token, sampled);
    }
    if (threadIdx.x == 0) {
        sampled->token = token;
        sampled->nanoseconds = (u32)nanoseconds();
        sampled->saturations = *(const u32*)args.saturations;
        ((int*)args.sampled_tokens)[blockIdx.x] = token;
    }
    if ((threadIdx.x | blockIdx.x) == 0) {
        ((u64*)args.stamp)[1] = nanoseconds();
    }
}
