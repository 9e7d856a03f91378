// The vision encoder's attention, in which every patch sees every other. A block has one head of a tile of queries.
// vision_rope.cu laid the rows out as they lie in shared memory, so they are copied straight. Those past the last patch
// hold finite values from earlier work, and get no weight.
#include "online_softmax.cuh"
#include "vision.cuh"

constexpr int ROWS = 16 * TILES * THREADS / 32;
constexpr int KEYS_BYTES = WARP_KEYS * ROW_BYTES;
enum Part { QUERIES, KEYS, VALUES };

static_assert(ROW_BYTES == PLANNED_ROW_BYTES, "src/program/vision.rs disagrees");
static_assert(MAX_PATCHES % ROWS == 0 && ROWS % WARP_KEYS == 0);

DEVICE const u8* row_at(const Args& args, Part part, int patch) {
    return (const u8*)args.heads + ((u64)(part * HEADS + blockIdx.y) * MAX_PATCHES + patch) * ROW_BYTES;
}

// There are two stages, each of keys and then their values.
DEVICE u8* stage_of(int round) {
    return dynamic_shared() + ROWS * ROW_BYTES + round % 2 * 2 * KEYS_BYTES;
}

DEVICE void load_keys(const Args& args, int round) {
    copy_together<KEYS_BYTES, THREADS>(stage_of(round), row_at(args, KEYS, round * WARP_KEYS), threadIdx.x);
    copy_together<KEYS_BYTES, THREADS>(stage_of(round) + KEYS_BYTES, row_at(args, VALUES, round * WARP_KEYS),
                                       threadIdx.x);
    commit_copies();
}

KERNEL(vision_attention) {
    const int patches = patch_grid(args).patches;
    const int first_patch = blockIdx.x * ROWS;
    begin(args.stamp);
    if (first_patch >= patches) {
        return;
    }
    copy_together<ROWS * ROW_BYTES, THREADS>(dynamic_shared(), row_at(args, QUERIES, first_patch), threadIdx.x);
    load_keys(args, 0);

    OnlineSoftmax softmax;
    const int warp_row = threadIdx.x / 32 * 16 * TILES;
    const int rounds = divide_up(patches, WARP_KEYS);
    for (int round = 0; round < rounds; round++) {
        await_copies<0>();
        __syncthreads();
        if (round + 1 < rounds) {
            load_keys(args, round + 1);
        }
        const int left = patches - round * WARP_KEYS;
        const u8* keys = stage_of(round);
        softmax.absorb(dynamic_shared() + warp_row * ROW_BYTES, keys, keys + KEYS_BYTES, left < WARP_KEYS,
                       [&](int) { return left; });
    }

    UNROLL for (int r = 0; r < 2 * TILES; r++) {
        const float factor = 1 / warp_reduce<4>(softmax.total[r], Sum());
        const int patch = first_patch + warp_row + threadIdx.x % 32 / 4 + 8 * r;
        u32* out = (u32*)args.attended + patch * (padded(HEADS * TRUE_SIZE) / 2);
        UNROLL for (int d = 0; d < HEAD_SIZE / 8; d++) {
            const int column = 8 * d + threadIdx.x % 4 * 2;
            const float* pair = softmax.sums[r / 2][d] + r % 2 * 2;
            store_if(patch < patches && column < TRUE_SIZE, out + input_pair((blockIdx.y * TRUE_SIZE + column) / 2),
                     halves(pair[0] * factor, pair[1] * factor));
        }
    }
}
