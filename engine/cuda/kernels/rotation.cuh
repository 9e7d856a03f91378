#pragma once
#include "common.cuh"

// The cosine and sine of position × frequency.
DEVICE float2 turn_of(int position, float frequency) {
    // Whole turns are taken off in three exact pieces, since the fast sine is accurate only near zero.
    float angle = position * frequency;
    const float turns = rintf(angle * 0.15915494f);
    angle = fmaf(turns, 6.8604980e-15f, fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)));
    return {__cosf(angle), __sinf(angle)};
}

DEVICE void rotate(float& a, float& b, float2 turn) {
    const float first = a * turn.x - b * turn.y;
    b = a * turn.y + b * turn.x, a = first;
}
