// Matmuls of many tokens on Hopper, by wgmma with the decoded weights as its register operand.
//
// Persistent blocks take the jobs of gemm_jobs.cuh in turn. One warpgroup fills a ring of stages, and runs ahead into
// the next job while two others multiply. Each of their warps has one pair of tiles.
#include "gemm_loader.cuh"
#include "tile.cuh"

static_assert(!FILLS_CACHE, "only the matmuls of few tokens fill the expert cache");

template <class F>
constexpr TileSize SIZE_OF = {16 * F::HEAD, 64 * F::BODY};

// A block's dynamic shared memory starts with its formats' tables.
template <class A, class B, bool ROUTED, int FIRST_TABLE_AT, int SECOND_TABLE_AT>
struct Kind {
    // Adds one round to the sums. `input` is the first of its two panels.
    template <int OCTETS>
    static DEVICE void multiply_round(Sums<OCTETS>& sums, const Run<A> (&first)[2], const Run<B> (&second)[2],
                                      Panels input) {
        constexpr int PANEL_BYTES = PANEL_ROW_BYTES * 8 * OCTETS;
        // Usually each eighth of a run is decoded while the last is multiplied. Each lookup in a table would then be
        // waited for, so where registers allow, the whole round is decoded at once.
        constexpr int AT_ONCE = A::TABLE > 0 && OCTETS <= 8 ? 4 : 1;
        UNROLL for (int done = 0; done < 4; done += AT_ONCE) {
            // By eighth, by tile, by row, and then four pairs of f16.
            u32 w[AT_ONCE][2][2][4];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                UNROLL for (int r = 0; r < 2; r++) {
                    first[r].decode(done + i, dynamic_shared() + FIRST_TABLE_AT, w[i][0][r]);
                    second[r].decode(done + i, dynamic_shared() + SECOND_TABLE_AT, w[i][1][r]);
                }
            }
            UNROLL for (int i = 0; i < 16 * AT_ONCE; i++) {
                settle(w[i / 16][i / 8 % 2][i / 4 % 2][i % 4]);
            }
            wgmma_fence();
            UNROLL for (int i = 0; i < 4 * AT_ONCE; i++) {
                const int eighth = done + i / 4;
                const int k = i / 2 % 2 * 2;
                const auto& rows = w[i / 4][i % 2];
                const Panels x = input + (eighth / 2 * PANEL_BYTES + eighth % 2 * 64 + k * 16);
                wgmma(sums[i % 2], rows[0][k], rows[1][k], rows[0][k + 1], rows[1][k + 1], x);
            }
            wgmma_commit();
            // The assembler keeps a matmul's operands safe only in straight code, so none may run into the next round.
            if (done + AT_ONCE < 4) {
                wgmma_wait<1>();
            } else {
                wgmma_wait<0>();
            }
        }
    }

    template <int OCTETS>
    static DEVICE void multiply(const Args& args, Common& common, const Job& job, Ring& ring) {
        constexpr int PANEL_BYTES = PANEL_ROW_BYTES * 8 * OCTETS;
        constexpr TileSize FIRST = SIZE_OF<A>;
        constexpr TileSize SECOND = SIZE_OF<B>;
        // The shuffles tell the compiler that these are the same for the whole warp.
        const int warp = __shfl_sync(WARP, threadIdx.x / 32 - 4, 0);
        const int rounds = __shfl_sync(WARP, job.rounds, 0);
        const int stage_rounds = __shfl_sync(WARP, job.stage_rounds, 0);
        const int row = threadIdx.x % 32 / 4 * 2;
        const u32 pair_bytes = FIRST.of_rounds(stage_rounds) + SECOND.of_rounds(stage_rounds);
        const u32 pair_at = 2 * stage_rounds * PANEL_BYTES + min(warp, job.pairs - 1) * pair_bytes;
        Sums<OCTETS> sums = {};
        Run<A> first[2];
        Run<B> second[2];
        NO_UNROLL for (int round = 0; round < rounds; ring.advance()) {
            await_barrier(&common.filled[ring.index], ring.parity);
            publish_to_async();
            Panels input = panels_at(ring.stage(), PANEL_BYTES);
            const u8* first_tile = ring.stage() + pair_at;
            const u8* second_tile = first_tile + FIRST.of_rounds(stage_rounds);
            const int stage_end = min(round + stage_rounds, rounds);
            NO_UNROLL for (; round < stage_end; round++) {
                UNROLL for (int r = 0; r < 2; r++) {
                    first[r].load_half(first_tile, row + r, round % 2);
                    second[r].load_half(second_tile, row + r, round % 2);
                }
                multiply_round<OCTETS>(sums, first, second, input);
                input = input + 2 * PANEL_BYTES;
                first_tile += FIRST.body + round % 2 * FIRST.head;
                second_tile += SECOND.body + round % 2 * SECOND.head;
            }
            if (threadIdx.x % 32 == 0) {
                arrive(&common.emptied[ring.index]);
            }
        }
        UNROLL for (int i = 0; i < 8 * OCTETS; i++) {
            settle(sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4]);
        }
        if (warp < job.pairs) {
#if SCALED
            apply_scales<OCTETS>(sums, job.scales);
#endif
            epilogue<OCTETS>(args, sums, job.segment, job.first_pair + warp, job.output_rows, job.tokens);
        }
    }

    template <int INDEX = 0>
    static DEVICE void run(const Args& args, Common& common, const Job& job, Ring& ring) {
        constexpr int JOB_WIDTH = nth_width(INDEX);
        if constexpr (ROUTED && INDEX + 1 < WIDTH_COUNT) {
            if (job.tokens <= nth_width(INDEX + 1)) {
                return run<INDEX + 1>(args, common, job, ring);
            }
        }
        multiply<JOB_WIDTH / 8>(args, common, job, ring);
    }
};

template <class... Kinds>
DEVICE void multiply_jobs(const Args& args, Common& common, Ring ring) {
    begin(args.stamp);
    for (u32 job_number = 0;; job_number++) {
        await_barrier(&common.described[job_number % JOB_SLOTS], job_number / JOB_SLOTS % 2);
        const Job& job = common.jobs[job_number % JOB_SLOTS];
        if (job.tokens == 0) {
            return;
        }
        int index = 0;
        const int kind = args.kind[job.segment].number();
        ((sizeof...(Kinds) == 1 || kind == index++ ? Kinds::run(args, common, job, ring) : void()), ...);
    }
}

KERNEL(gemm) {
    __shared__ Common common;
    u8* tables = dynamic_shared();
    u8* stages = tables + TABLES_BYTES + (-shared_address(tables + TABLES_BYTES) & 1023);
    if (threadIdx.x < STAGES) {
        prepare_barrier(&common.filled[threadIdx.x], 128 + 2 * JOB_PAIRS);
    }
    if (threadIdx.x < STAGES) {
        prepare_barrier(&common.emptied[threadIdx.x], JOB_PAIRS);
    }
    if (threadIdx.x < JOB_SLOTS) {
        prepare_barrier(&common.described[threadIdx.x], 128);
    }
    publish_to_async();
    UNROLL for (int table = 0; table < 2 * SEGMENTS; table++) {
        for (int i = threadIdx.x; i < args.table_bytes[table].number() / 16; i += THREADS) {
            ((uint4*)(tables + args.tables_at[table].number()))[i] = ((const uint4*)args.tables[table])[i];
        }
    }
    __syncthreads();
    if (threadIdx.x < 128) {
        keep_registers<72>();
        load_jobs(args, common, {stages});
    } else {
        keep_registers<216>();
        multiply_jobs<KINDS>(args, common, {stages});
    }
}
