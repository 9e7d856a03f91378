// Cuts the pixels into patches of SIDE × SIDE, each `[colour][row][column]`, as the input of the patch embedding.
#include "vision.cuh"

constexpr int COLOURS = 3;
constexpr int VALUES = COLOURS * SIDE * SIDE;

KERNEL(vision_patches) {
    const PatchGrid grid = patch_grid(args);
    begin(args.stamp);
    for (int patch = blockIdx.x; patch < grid.patches; patch += gridDim.x) {
        const Place place(grid, patch);
        auto value = [&](int index) {
            const int colour = index / (SIDE * SIDE);
            const u64 y = place.row * SIDE + index / SIDE % SIDE;
            const u64 x = place.column * SIDE + index % SIDE;
            const u8 byte = ((const u8*)args.pixels)[(y * grid.columns * SIDE + x) * COLOURS + colour];
            return (byte / 255.0f - args.mean[colour].real()) / args.deviation[colour].real();
        };
        u32* out = (u32*)args.patches + patch * (padded(VALUES) / 2);
        for (int pair = threadIdx.x; pair < VALUES / 2; pair += THREADS) {
            out[input_pair(pair)] = halves(value(2 * pair), value(2 * pair + 1));
        }
    }
}
