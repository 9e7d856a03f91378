// Rotary position embedding.
#pragma once
#include "common.cuh"

// The cosine and sine of position × frequency.
DEVICE float2 rope_angle(int position, float frequency) {
    // Whole revolutions are taken off in three exact terms, since the fast sine is accurate only near zero.
    float angle = position * frequency;
    const float revolutions = rintf(angle * 0.15915494f);
    angle = fmaf(revolutions, 6.8604980e-15f, fmaf(revolutions, 1.7484555e-7f, fmaf(revolutions, -6.2831855f, angle)));
    return {__cosf(angle), __sinf(angle)};
}

DEVICE void rotate(float& a, float& b, float2 cos_sin) {
    const float first = a * cos_sin.x - b * cos_sin.y;
    b = a * cos_sin.y + b * cos_sin.x;
    a = first;
}
