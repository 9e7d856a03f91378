// What the driver's scheduler and a kernel share. A block's threads are fibers on one host thread.
#pragma once
#include <cstdint>
#include <vector>

struct Dimensions {
    unsigned x;
    unsigned y;
    unsigned z;
};

struct Copy {
    void* to;
    const void* from;  // Null for zeros.
    int group;
};

struct Thread {
    Dimensions index;
    int committed = 0;
    unsigned exchanges = 0;
    std::vector<Copy> copies;
};

struct Block {
    Dimensions index;
    Dimensions size;
    Dimensions grid;
    Thread* thread;
    uint8_t* shared;
    // Lanes publish here. Two sets take turns, so one barrier serves an exchange.
    uint32_t mail[32][2][32][8];
    void (*sync_block)();
    void (*sync_warp)();
    void (*poll)();  // Lets the other threads run.
};
