#include "reshard/cache/ring.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "reshard/cache/store.h"

enum {
    BLOCK_SIZE = sizeof(Extent) + EXTENT,
    BLOCKS = 255,
    MEMORY = 32 << 20,
    SLOTS = 8192,
};
_Static_assert(MEMORY / BLOCK_SIZE >= BLOCKS, "the blocks must fit");

/* One large extent, or many small ones, which are overwritten together. */
typedef struct RingBlock {
    atomic_int holders;
    uint64_t generation;
} RingBlock;

typedef struct {
    uint64_t number;
    uint64_t generation;
    RingBlock *block;
    Extent *extent;
} Slot;

struct Ring {
    pthread_mutex_t lock;
    char *memory;
    size_t current; /* the block that is being filled */
    size_t used;
    RingBlock blocks[BLOCKS];
    Slot slots[SLOTS]; /* by number; numbers are consecutive, so recent extents seldom collide */
};

Ring *ring_open(void)
{
    Ring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return NULL;
    ring->memory = mmap(NULL, MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring->memory == MAP_FAILED) {
        free(ring);
        return NULL;
    }
    madvise(ring->memory, MEMORY, MADV_HUGEPAGE);
    pthread_mutex_init(&ring->lock, NULL);
    return ring;
}

void ring_close(Ring *ring)
{
    if (!ring)
        return;
    munmap(ring->memory, MEMORY);
    pthread_mutex_destroy(&ring->lock);
    free(ring);
}

uint64_t extent_numbers(uint64_t count)
{
    static atomic_uint_fast64_t next;
    return atomic_fetch_add(&next, count);
}

static Extent *hold(Ring *ring, uint64_t number)
{
    Slot *slot = &ring->slots[number % SLOTS];
    if (!slot->extent || slot->number != number || slot->generation != slot->block->generation)
        return NULL;
    slot->block->holders++;
    return slot->extent;
}

static bool start_next_block(Ring *ring)
{
    for (size_t step = 1; step <= BLOCKS; step++) {
        size_t next = (ring->current + step) % BLOCKS;
        if (ring->blocks[next].holders == 0) {
            ring->blocks[next].generation++;
            ring->current = next;
            ring->used = 0;
            return true;
        }
    }
    return false;
}

static Extent *add(Ring *ring, uint64_t number, size_t size)
{
    size_t needed = sizeof(Extent) + roundup(size, _Alignof(Extent));
    if (needed > BLOCK_SIZE - ring->used && !start_next_block(ring))
        return NULL;
    Extent *extent = (Extent *)(ring->memory + ring->current * BLOCK_SIZE + ring->used);
    ring->used += needed;
    extent->state = 0;
    extent->block = &ring->blocks[ring->current];
    ring->slots[number % SLOTS] = (Slot){number, extent->block->generation, extent->block, extent};
    return hold(ring, number);
}

Extent *ring_find(Ring *ring, uint64_t number)
{
    pthread_mutex_lock(&ring->lock);
    Extent *extent = hold(ring, number);
    pthread_mutex_unlock(&ring->lock);
    return extent;
}

Extent *ring_place(Ring *ring, uint64_t number, size_t size)
{
    pthread_mutex_lock(&ring->lock);
    Extent *extent = hold(ring, number);
    if (!extent)
        extent = add(ring, number, size);
    pthread_mutex_unlock(&ring->lock);
    return extent;
}

void extent_release(Extent *extent)
{
    if (extent)
        extent->block->holders--;
}
