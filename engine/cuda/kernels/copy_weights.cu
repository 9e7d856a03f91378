// Copies items of `args.bytes` each, most often from the host's memory. The blocks take chunks in turn.
// A kernel does this because only the card knows which experts it lacks.
#include "expert_cache.cuh"

#define LISTED 0  // Up to `args.limit` of the copies that cache_experts.cu listed, from number `args.first`
#define ABSENT 1  // Every expert that the layer's own slots lack, into a staging buffer
#define MATRIX 2  // One item

// The link is full only if many loads are in flight.
constexpr int VECTORS_A_THREAD = 8;
constexpr u32 CHUNK_VECTORS = THREADS * VECTORS_A_THREAD;

DEVICE int item_count(const Args& args) {
#if ITEMS == LISTED
    return max(0, min(*(const int*)args.copy_count - args.first.number(), args.limit.number()));
#elif ITEMS == ABSENT
    return args.experts.number() - args.own_slots.number();
#else
    return 1;
#endif
}

DEVICE Transfer item_at(const Args& args, int index) {
#if ITEMS == LISTED
    return ((const Transfer*)args.copies)[args.first.number() + index];
#elif ITEMS == ABSENT
    const int place = args.own_slots.number() + index;
    return {host_address(args, ((const Place*)args.places)[place].expert), staging_address(args, place)};
#else
    return {args.from, args.to};
#endif
}

KERNEL(copy_weights) {
#if ITEMS != ABSENT
    begin(args.stamp);
#endif
    const u32 vectors = args.bytes.bits / sizeof(uint4);
    const u32 item_chunks = (vectors + CHUNK_VECTORS - 1) / CHUNK_VECTORS;
    const u32 chunks = item_count(args) * item_chunks;
    for (u32 chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
        const Transfer copy = item_at(args, chunk / item_chunks);
        const u32 first = chunk % item_chunks * CHUNK_VECTORS + threadIdx.x;
        uint4 loaded[VECTORS_A_THREAD];
        UNROLL for (int i = 0; i < VECTORS_A_THREAD; i++) {
            if (first + i * THREADS < vectors) {
                loaded[i] = __ldcg((const uint4*)copy.from + first + i * THREADS);
            }
        }
        UNROLL for (int i = 0; i < VECTORS_A_THREAD; i++) {
            if (first + i * THREADS < vectors) {
                ((uint4*)copy.to)[first + i * THREADS] = loaded[i];
            }
        }
    }
}
