// Adds the bias to a matmul's result, and gives its GELU, divided by F16_HEADROOM, as the next matmul's input.
// The MERGER has a row for each token and the exact GELU. The layers have one for each patch, and approximate it by
// tanh.
#include "vision.cuh"

DEVICE float gelu(float x) {
    constexpr float ROOT_HALF = 0.70710678f;
    constexpr float ROOT_OF_8_OVER_PI = 1.5957691f;
    constexpr float CUBIC = 0.044715f;
    // ½(1 + tanh u) is the sigmoid of 2u.
    return x * (MERGER ? 0.5f * (1 + erff(x * ROOT_HALF)) : sigmoid(ROOT_OF_8_OVER_PI * (x + CUBIC * x * x * x)));
}

KERNEL(vision_gelu) {
    const PatchGrid grid = patch_grid(args);
    begin(args.stamp);
    ToHalves to_halves{args.saturations};
    for (int row = blockIdx.x; row < (MERGER ? grid.tokens : grid.patches); row += gridDim.x) {
        const u32* results = (const u32*)args.results + row * (STRIDE / 2);
        u32* out = (u32*)args.hidden + row * (padded(COLUMNS) / 2);
        UNROLL for (int first = 0; first < padded(COLUMNS) / 2; first += THREADS) {
            if (const int pair = first + threadIdx.x; pair < padded(COLUMNS) / 2) {
                const float2 x = pair < COLUMNS / 2 ? biased_pair(results, args.bias, pair) : float2{};
                out[input_pair(pair)] = to_halves(gelu(x.x) / F16_HEADROOM, gelu(x.y) / F16_HEADROOM);
            }
        }
    }
}
