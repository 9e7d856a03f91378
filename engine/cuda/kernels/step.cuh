// The step descriptor, which the host writes before the first kernel. Its structs are in src/descriptor/structs.rs,
// from which descriptor.cuh is generated.
#pragma once
#include "common.cuh"

// `start` counts words from the beginning of the descriptor.
template <class T>
struct List {
    int start;
    int count;
};

#include "descriptor.cuh"

struct Step : Header {
    template <class T>
    DEVICE T* items(List<T> list) const {
        return (T*)((int*)this + list.start);
    }

    template <class T>
    DEVICE T at(List<T> list, int index) const {
        return items(list)[index];
    }

    // Zeros if the list has no such item.
    template <class T>
    DEVICE T find(List<T> list, int index) const {
        return index < list.count ? at(list, index) : T{};
    }

    DEVICE int page(const Token& token, int position) const {
        return ((const int*)this)[token.page_table + position / PAGE_TOKENS];
    }
};
