/* The most recent extents, in memory: so that data that several readers want is made by one of them, and
 * where work done ahead waits for its reader. The oldest are overwritten. Thread-safe. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Ring Ring;

Ring *ring_open(void);       /* NULL when memory is short */
void ring_close(Ring *ring); /* accepts NULL */

typedef struct {
    atomic_uint state; /* for the user; 0 in a new extent */
    struct RingBlock *block;
    _Alignas(64) char bytes[];
} Extent;

/* The first of `count` consecutive numbers that no other extent in this process has. */
uint64_t extent_numbers(uint64_t count);

/* Both hold the extent until extent_release(). The first returns NULL if it is not there; the second then
 * adds it, with room for `size` bytes, an EXTENT at most, and returns NULL only if all room is held. */
Extent *ring_find(Ring *ring, uint64_t number);
Extent *ring_place(Ring *ring, uint64_t number, size_t size);

void extent_release(Extent *extent); /* accepts NULL */
