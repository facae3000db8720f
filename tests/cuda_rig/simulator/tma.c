// Hopper's mbarrier, and tiled loads through a tensor map. A load lands at once.
#include "machine.h"

// Both are opaque on a GPU. driver/tensor_maps.py mirrors the second.
typedef struct { int32_t bytes; uint16_t pending, expected : 15, parity : 1; } Barrier;
typedef struct { u64 address; u32 rank, element_bytes; u64 sizes[5], strides[4]; u32 box[5]; } TensorMap;

static Barrier *barrier_at(Warp *w, int lane, u64 address) {
    return (Barrier *)locate(w, lane, SHARED, (u32)address, 8, "mbarrier access");
}

static void settle(Warp *w, Barrier *barrier) {
    w->block->progressed = true;
    if (barrier->pending || barrier->bytes) return;
    barrier->pending = barrier->expected;
    barrier->parity ^= 1;
}

OPERATION(mbarrier_init) { EACH(l, lanes) *barrier_at(w, l, R(0)[l] + i->offset) = (Barrier){0, R(1)[l], R(1)[l], 0}; }

OPERATION(mbarrier_arrive_expect_tx) {
    EACH(l, lanes) {
        Barrier *barrier = barrier_at(w, l, R(0)[l] + i->offset);
        if (!barrier->pending) fault(w, l, FAILED, "more arrivals than the mbarrier expects");
        barrier->bytes += (u32)R(1)[l], barrier->pending--;
        settle(w, barrier);
    }
}

// A lane that has to wait sleeps until the rest of the block has had its turn, and then tries again.
OPERATION(mbarrier_try_wait) {
    u32 waiting = 0;
    EACH(l, lanes) {
        if (barrier_at(w, l, R(1)[l] + i->offset)->parity == (R(2)[l] & 1)) waiting |= 1u << l;
        else R(0)[l] = 1;
    }
    if (waiting) sleep_lanes(w, i, waiting);
}

// Operands: the tile, the map, the barrier, and the corner from its innermost axis on.
OPERATION(tma_load) {
    EACH(l, lanes) {
        const TensorMap *map = (TensorMap *)locate(w, l, GENERIC, R(1)[l], 64, "read of a tensor map");
        if (map->rank != i->count) fault(w, l, ILLEGAL_INSTRUCTION, "the tensor map has rank %u", map->rank);
        if (R(0)[l] % 128) fault(w, l, MISALIGNED, "a tile of TMA must be aligned to 128 bytes");
        u32 size = map->element_bytes, count = 1;
        for (u32 axis = 0; axis < map->rank; axis++) count *= map->box[axis];
        for (u32 n = 0; n < count; n++) {
            u64 from = map->address, inside = true;
            for (u32 axis = 0, rest = n; axis < map->rank; rest /= map->box[axis++]) {
                u64 index = (i64)(int32_t)R(3 + axis)[l] + rest % map->box[axis];
                inside &= index < map->sizes[axis];
                from += index * (axis ? map->strides[axis - 1] : size);
            }
            u8 *to = locate(w, l, SHARED, (u32)R(0)[l] + n * size, size, "write");
            if (inside) memcpy(to, locate(w, l, GLOBAL, from, size, "read"), size);
            else memset(to, 0, size);
        }
        Barrier *barrier = barrier_at(w, l, R(2)[l]);
        barrier->bytes -= count * size;
        settle(w, barrier);
    }
}
