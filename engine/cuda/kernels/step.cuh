// The description of a step, which the host writes before the first kernel. It mirrors src/description.rs.
#pragma once
#include "common.cuh"

// `start` counts words from the beginning of the Step.
template <class T>
struct List {
    int start, count;
};

struct Token {
    int id, position, sequence;
    int pages;  // Where its sequence's page table starts, in words.
};

struct Sequence {
    int first, count, position, slot, first_chunk;
};

// Up to 16 tokens of a sequence that has more than one.
struct Chunk {
    int sequence, offset, count;
};

// One of the `parts` runs into which a token's keys are cut. The parts of a token are neighbours.
struct KeyRun {
    int token, part, parts;
};

// A token whose keys are cut, and the first of its runs.
struct CutToken {
    int token, first_run, parts;
};

// Rows from `row` on of the (token, head of a group) pairs of `count` tokens of one sequence.
struct QueryTile {
    int token, count, row;
};

struct Edit {
    int token;
    float bias, repeat, penalty;
};

struct Output {
    int row;
    int forced, logprobs;  // Or -1.
    int top_k;
    float temperature, top_p, min_p;
    u32 seed_low, seed_high;
    List<Edit> edits;
    List<u32> allowed;  // A bit for each token, or empty.
};

struct Step {
    List<Token> tokens;
    List<Sequence> sequences;
    List<KeyRun> key_runs;
    List<CutToken> cut_tokens;
    List<QueryTile> query_tiles;
    List<Output> outputs;
    List<Chunk> chunks;
    List<int> first_pages;  // That attention will read whole.
    int pending_parts;  // Of the last block's result, which the head adds to the residual.

    template <class T>
    DEVICE T at(List<T> list, int index) const {
        return ((const T*)((const int*)this + list.start))[index];
    }

    // Zeros if the list has no such item.
    template <class T>
    DEVICE T find(List<T> list, int index) const {
        return index < list.count ? at(list, index) : T{};
    }

    DEVICE int page(const Token& token, int position) const {
        return ((const int*)this)[token.pages + position / PAGE_TOKENS];
    }
};
