// What the vision encoder's kernels share. Its descriptor is a PatchGrid, and a row of its activations is a patch.
#pragma once
#include "input.cuh"
#include "step.cuh"

// The patches along each side of the group that becomes one token.
constexpr int GROUP_SIDE = 2;
constexpr int GROUP_PATCHES = GROUP_SIDE * GROUP_SIDE;

// Groups are in the order of their rows, and so are the patches in each.
struct Place {
    int row;
    int column;

    DEVICE Place(const PatchGrid& grid, int patch) {
        const int group = patch / GROUP_PATCHES;
        const int groups_across = grid.columns / GROUP_SIDE;
        row = group / groups_across * GROUP_SIDE + patch % GROUP_PATCHES / GROUP_SIDE;
        column = group % groups_across * GROUP_SIDE + patch % GROUP_SIDE;
    }
};

DEVICE PatchGrid patch_grid(const Args& args) {
    return *(const PatchGrid*)args.step;
}

// Two neighbouring values of a matmul's result, which is f16 divided by F16_HEADROOM, with their bias.
DEVICE float2 biased_pair(const u32* results, const float2* bias, int pair) {
    const u32 both = results[pair];
    const float2 added = bias[pair];
    return {fmaf(F16_HEADROOM, low_half(both), added.x), fmaf(F16_HEADROOM, high_half(both), added.y)};
}
