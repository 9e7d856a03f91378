// Matmuls of many tokens by `mma`: the twin of gemm.cu for every other card.
//
// A block multiplies up to TOKENS rows of activations by a pair of tiles for each of its warps, 128 columns a round. It
// then does the same for the next pairs, `args.passes` times in all, so that narrow matrices keep its pipeline full
// too. Only the activations go through shared memory. No two warps share weights, so those go straight to registers.
#define READ_WEIGHTS __ldg
#include "accumulate.cuh"
#include "expert_group.cuh"
#include "segments.cuh"
#include "tile_pair.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int STAGE_BYTES = TOKENS * HALF_INPUT_BYTES;
// Blocks that run together cover this many groups of tokens, so that they share both weights and activations in L2.
constexpr u32 BAND_GROUPS = 8;
// An expert's last group is seldom full, so the tokens' count is checked after every so many octets. Without those
// branches the assembler also loads so far ahead that it runs out of registers.
constexpr int CHECKED_OCTETS = 4;
static_assert(!FILLS_CACHE, "only the matmuls of few tokens fill the expert cache");

struct Common {
    u32 output_rows[TOKENS];
    u32 input_rows[TOKENS];  // In elements from the start of the input.
};

// What a block does.
struct Job {
    int tokens;
    u32 expert = 0;
    u64 base = 0;  // As `TilePair` takes it.
    u32 first_pair;
    u32 passes;
    u32 first_round;
    u32 end_round;
};

// Starts copying a round of the tokens. A thread has the same 16 bytes of several of them.
DEVICE void load_activations(const Args& args, const Common& common, bool wanted, u32 round, u8* stage) {
    constexpr int ROW_VECTORS = HALF_INPUT_BYTES / 16;
    constexpr int TOKEN_STEP = THREADS / ROW_VECTORS;
    const u32 vector = threadIdx.x % ROW_VECTORS;
    const int first_token = threadIdx.x / ROW_VECTORS;
    const u16* from = opaque((const u16*)args.input + (round * 128 + 8 * vector));
    u8* to = stage + first_token * HALF_INPUT_BYTES + vector_offset(vector, first_token);
    u32 rows[TOKENS / TOKEN_STEP];
    UNROLL for (int done = 0; done < TOKENS; done += TOKEN_STEP) {
        rows[done / TOKEN_STEP] = common.input_rows[first_token + done];
    }
    UNROLL for (int done = 0; done < TOKENS; done += TOKEN_STEP) {
        copy_async_if(wanted, to + done * HALF_INPUT_BYTES, from + rows[done / TOKEN_STEP], true);
    }
    commit_copies();
}

// A warp asks 128 columns of a tile into the L2 cache, a line for each lane.
template <class F>
DEVICE void prefetch_half(const u8* tile, u32 half) {
    prefetch_line(tile + (half * HALF_BYTES<F> + min(threadIdx.x % 32 * 128, HALF_BYTES<F> - 1u)));
}

// A warp's passes take consecutive pairs.
template <class A, class B, int ROUNDS>
DEVICE void multiply(const Args& args, int segment, const Common& common, const Job& job) {
    const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    const u32 pairs = args.pairs[segment].number();
    const u32 first_pair = job.first_pair + warp * job.passes;
    const u8* tables = dynamic_shared();
    u8* stages = dynamic_shared() + TABLES_BYTES<A, B>;

    // A warp finds weights by their `half`, which counts 128 columns from the start of its first tiles. Past its last
    // weights it reads those again, and has no use for them.
    const u32 valid_pair = min(first_pair, pairs - 1);
    const TilePair tiles(args, segment, job.base, job.expert, valid_pair, ROUNDS * HALF_BYTES<A>,
                         ROUNDS * HALF_BYTES<B>);
    constexpr u32 PASS_HALVES = (EPILOGUE == SWIGLU ? 1 : 2) * ROUNDS;
    const u32 last_half = (min(job.passes, pairs - valid_pair) - 1) * PASS_HALVES + job.end_round - 1;

    load_tables<A, B>(args, segment);
    load_activations(args, common, true, job.first_round, stages);
    Runs<A, B> runs;
    runs.load_global(tiles.first, tiles.second, job.first_round);
    u32 stage_at = 0;
    NO_UNROLL for (u32 pass = 0; pass < job.passes; pass++) {
        Sums<OCTETS> sums = {};
        NO_UNROLL for (u32 round = job.first_round; round < job.end_round; round++) {
            await_copies<0>();
            __syncthreads();
            const u32 token = threadIdx.x % 8;
            const u8* row = stages + stage_at + token * HALF_INPUT_BYTES;
            stage_at ^= STAGE_BYTES;
            const bool ends_pass = round + 1 == job.end_round;
            const u32 next_pass = ends_pass ? pass + 1 : pass;
            const u32 next_round = ends_pass ? job.first_round : round + 1;
            const u32 next_half = min(next_pass * PASS_HALVES + next_round, last_half);
            UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                // After the first multiplications, which the barrier has kept waiting.
                if (eighth == 1) {
                    load_activations(args, common, next_pass < job.passes, next_round, stages + stage_at);
                }
                if (eighth == 0) {
                    prefetch_half<A>(tiles.first, next_half);
                    prefetch_half<B>(tiles.second, next_half);
                }
                uint4 x[OCTETS];
                auto load_octet = [&](int octet) {
                    x[octet] = load_matrices<false>(row + octet * 8 * HALF_INPUT_BYTES + eighth_offset(eighth, token));
                };
                load_octet(0);
                u32 w[2][2][4];
                runs.decode(eighth, tables, tables + SECOND_TABLE_AT<A, B>, w);
                // The last multiplications hide the wait for the next weights, which so need no registers of their own.
                if (eighth == 3) {
                    runs.load_global(tiles.first, tiles.second, next_half);
                }
                UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                    if (octet > 0 && octet % CHECKED_OCTETS == 0 && 8 * octet >= job.tokens) {
                        break;
                    }
                    if (octet + 1 < OCTETS) {
                        load_octet(octet + 1);
                    }
                    multiply_octet<OCTETS>(sums, octet, w, x[octet]);
                }
            }
        }
        if (first_pair + pass < pairs) {
#if SCALED
            apply_scales<OCTETS>(sums, scales_of(args, segment, job.expert));
#endif
            epilogue<OCTETS>(args, sums, segment, first_pair + pass, common.output_rows, job.tokens);
        }
    }
}

template <class A, class B, bool ROUTED, int ROUNDS>
struct Kind {
    static DEVICE void run(const Args& args, int segment, u32 block, Common& common) {
        const u32 pairs = args.pairs[segment].number();
        const u32 block_pairs = args.passes.number() * WARPS;
        const u32 row_blocks = (pairs + block_pairs - 1) / block_pairs;
        Job job;
        u32 row_block;
        u32 part = 0;
        u32 output_row;
        if constexpr (ROUTED) {
            const int index = block / row_blocks;
            const Group group = find_group(args, index, false);
            row_block = block % row_blocks;
            job.tokens = index < group.count ? group.tokens : 0;
            job.expert = group.expert;
            job.base = (u64)group.location.weights;
            output_row = group.output_row;
        } else {
            const u32 band_blocks = BAND_GROUPS * row_blocks * PARTS;
            const u32 first_group = block / band_blocks * BAND_GROUPS;
            const u32 groups = min(BAND_GROUPS, args.token_groups.number() - first_group);
            const u32 first_token = (first_group + block % band_blocks % groups) * TOKENS;
            row_block = block % band_blocks / groups / PARTS;
            part = block % band_blocks / groups % PARTS;
            job.tokens = min(TOKENS, *(const int*)args.tokens - (int)first_token);
            output_row = unrouted_output_row(first_token + threadIdx.x, part);
        }
        if (job.tokens <= 0) {
            return;
        }
        job.first_pair = row_block * block_pairs;
        job.passes = divide_up(min(block_pairs, pairs - job.first_pair), WARPS);
        job.first_round = ROUNDS * part / PARTS;
        job.end_round = ROUNDS * (part + 1) / PARTS;
        static_assert(TOKENS <= THREADS);
        if (threadIdx.x < TOKENS) {
            common.output_rows[threadIdx.x] = output_row;
            // Past the last token any valid row will do.
            common.input_rows[threadIdx.x] = (int)threadIdx.x < job.tokens ? input_row(args, output_row) : 0;
        }
        __syncthreads();

        multiply<A, B, ROUNDS>(args, segment, common, job);
    }
};

KERNEL_WITH_REGISTERS(portable_gemm, REGISTERS) {
    __shared__ Common common;
    begin(args.stamp);
    run_segment<KINDS>(args, common);
}
