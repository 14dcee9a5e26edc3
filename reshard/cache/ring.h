/* The most recent chunks, in memory: where readers of the same data meet, so that one of them makes it, and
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
    atomic_uint state; /* for the user; 0 in a new chunk */
    struct RingBlock *block;
    _Alignas(64) char bytes[];
} Chunk;

/* The first of `count` consecutive numbers that no other chunk in this process has. */
uint64_t chunk_numbers(uint64_t count);

/* Both hold the chunk until chunk_release(). The first returns NULL if it is not there; the second then adds
 * it, with room for `size` bytes, a CHUNK at most, and returns NULL only if all room is held. */
Chunk *ring_find(Ring *ring, uint64_t number);
Chunk *ring_place(Ring *ring, uint64_t number, size_t size);

void chunk_release(Chunk *chunk); /* accepts NULL */
