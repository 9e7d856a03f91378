// Adds the bias to the vision encoder's queries, keys and values, rotates the first two, and lays them out for
// vision_attention.cu: `[3 × HEADS][MAX_PATCHES]` rows, as in head_rows.cuh. A head's TRUE_SIZE elements are followed
// by zeros up to HEAD_SIZE, which suits the tensor cores.
#include "head_rows.cuh"
#include "rope.cuh"
#include "vision.cuh"

// Element j turns with element j + HALF. The first half of those turn with the row, and the rest with the column.
constexpr int HALF = TRUE_SIZE / 2;

KERNEL(vision_rope) {
    __shared__ float2 angles[HALF];
    const PatchGrid grid = patch_grid(args);
    // The softmax divides by the root of the padded size.
    const float query_factor = sqrtf((float)HEAD_SIZE / TRUE_SIZE);
    begin(args.stamp);
    ToHalves to_halves{args.saturations};
    for (int patch = blockIdx.x; patch < grid.patches; patch += gridDim.x) {
        const Place place(grid, patch);
        __syncthreads();
        if (const int j = threadIdx.x; j < HALF) {
            const float frequency = args.frequencies[j % (HALF / 2)].real();
            angles[j] = rope_angle(j < HALF / 2 ? place.row : place.column, frequency);
        }
        __syncthreads();
        const u32* results = (const u32*)args.results + patch * (STRIDE / 2);
        for (int index = threadIdx.x; index < 3 * HEADS * HEAD_SIZE / 2; index += THREADS) {
            const int head = index / (HEAD_SIZE / 2);
            const int element = index % (HEAD_SIZE / 2) * 2;
            const int j = element % HALF;
            float2 a = biased_pair(results, args.bias, (head * TRUE_SIZE + j) / 2);
            float2 b = biased_pair(results, args.bias, (head * TRUE_SIZE + HALF + j) / 2);
            if (head < 2 * HEADS) {
                rotate(a.x, b.x, angles[j]);
                rotate(a.y, b.y, angles[j + 1]);
            }
            const float2 own = element < HALF ? a : element < TRUE_SIZE ? b : float2{};
            const float factor = head < HEADS ? query_factor : 1;
            u8* rows = (u8*)args.heads + (u64)head * MAX_PATCHES * ROW_BYTES;
            *(u32*)(rows + offset_of(patch, element / 8) + element % 8 * 2) = to_halves(own.x * factor, own.y * factor);
        }
    }
}
