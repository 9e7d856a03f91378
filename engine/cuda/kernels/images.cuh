// Where a sequence's tokens lie on the three axes of the rotary embedding. Without IMAGES, that is their index.
#pragma once
#include "step.cuh"

#if IMAGES
struct Position {
    int time;
    int row;
    int column;

    // The axes take the rotary pairs in turn.
    DEVICE int of_pair(int pair) const {
        return pair % 3 == 0 ? time : pair % 3 == 1 ? row : column;
    }
};

// The last image that starts at or before an index in the token's sequence. If there is none, it is an empty one at 0.
// The images lie just before the sequence's page table, the latest nearest, and end with that empty one.
DEVICE Image latest_image(const Step* step, const Token& token, int index) {
    const Image* image = (const Image*)((const int*)step + token.page_table) - 1;
    while (image->start > index) {
        image--;
    }
    return *image;
}

DEVICE bool is_in_image(const Step* step, const Token& token) {
    return token.position < latest_image(step, token, token.position).end;
}

DEVICE Position position_at(const Step* step, const Token& token, int index) {
    const Image image = latest_image(step, token, index);
    if (index >= image.end) {
        const int text = image.next_position + index - image.end;
        return {text, text, text};
    }
    const int offset = index - image.start;
    return {image.position, image.position + offset / image.columns, image.position + offset % image.columns};
}
#else
struct Position {
    int index;

    DEVICE int of_pair(int) const {
        return index;
    }
};

DEVICE Position position_at(const Step*, const Token&, int index) {
    return {index};
}
#endif
