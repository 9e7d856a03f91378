// The way into a block of the vision encoder: adds the last matmul's result and bias to the residual, and gives its
// layer norm as a matmul's input. The FIRST starts the residual from the position table. An input's row is JOINED
// patches, which is a whole group for the merger.
#include "vision.cuh"

constexpr int PAIRS = WIDTH / 2;
constexpr int EACH = divide_up(PAIRS, THREADS);

// The table's bilinear sample. The image's corners meet the table's.
DEVICE float2 position_pair(const Args& args, const PatchGrid& grid, const Place& place, int pair) {
    const float y = (float)(place.row * (TABLE_SIDE - 1)) / (grid.rows - 1);
    const float x = (float)(place.column * (TABLE_SIDE - 1)) / (grid.columns - 1);
    float2 sum = {};
    UNROLL for (int corner = 0; corner < 4; corner++) {
        const int row = (int)y + corner / 2;
        const int column = (int)x + corner % 2;
        const float weight = (1 - fabsf(y - row)) * (1 - fabsf(x - column));
        const int entry = min(row, TABLE_SIDE - 1) * TABLE_SIDE + min(column, TABLE_SIDE - 1);
        const float2 value = ((const float2*)args.position_table)[entry * PAIRS + pair];
        sum = {fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y)};
    }
    return sum;
}

KERNEL(vision_norm) {
    const PatchGrid grid = patch_grid(args);
    begin(args.stamp);
    ToHalves to_halves{args.saturations};
    for (int patch = blockIdx.x; patch < grid.patches; patch += gridDim.x) {
        float2* residual = (float2*)args.residual + patch * PAIRS;
        const u32* results = (const u32*)args.results + patch * (STRIDE / 2);
        float2 values[EACH] = {};
        float sum = 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            if (const int pair = i * THREADS + threadIdx.x; pair < PAIRS) {
                const float2 before = FIRST ? position_pair(args, grid, Place(grid, patch), pair) : residual[pair];
                const float2 more = biased_pair(results, args.result_bias, pair);
                values[i] = {before.x + more.x, before.y + more.y};
                residual[pair] = values[i];
                sum += values[i].x + values[i].y;
            }
        }
        const float mean = block_reduce(sum, Sum()) / WIDTH;
        float squares = 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            if (i * THREADS + threadIdx.x < PAIRS) {
                values[i] = {values[i].x - mean, values[i].y - mean};
                squares += values[i].x * values[i].x + values[i].y * values[i].y;
            }
        }
        const float factor = rsqrtf(block_reduce(squares, Sum()) / WIDTH + args.epsilon.real());
        u32* out = (u32*)args.normed + patch / JOINED * (padded(JOINED * WIDTH) / 2);
        UNROLL for (int i = 0; i < EACH; i++) {
            if (const int pair = i * THREADS + threadIdx.x; pair < PAIRS) {
                const float2 weight = ((const float2*)args.weight)[pair];
                const float2 bias = ((const float2*)args.bias)[pair];
                out[input_pair(patch % JOINED * PAIRS + pair)] =
                    to_halves(values[i].x * factor * weight.x + bias.x, values[i].y * factor * weight.y + bias.y);
            }
        }
    }
}
