/* Cuts a job into chunks that fit the staging buffers, and moves each in and out of them. Makes no CUDA call.
 */
#pragma once

#include "kernels/cuda/grid.h"
#include "kernels/tile.h"

enum {
    CHUNK_DATA = 512 << 10, /* the most tensor bytes, in or out; a read of 1 MiB overlaps copy and compute */
    CHUNK_GROUPS = 8 << 10,
    CHUNK_PARTS = 64,
    /* Staged input is the data, with each part aligned; the table of parts; and the groups' scales. */
    CHUNK_IN_BYTES = CHUNK_DATA + (CHUNK_PARTS + 1) * 2 * GRID_VECTOR + CHUNK_GROUPS * 4,
    CHUNK_OUT_BYTES = CHUNK_DATA,
};

typedef struct {
    const Job *job;
    size_t count;
    size_t elements; /* in each chunk but the last */
    Tiling tiling;   /* instead, for a transpose */
} Chunking;

typedef struct {
    Grid grid; /* without its device addresses */
    size_t in_bytes;
    size_t out_bytes;
    size_t first_element;
    size_t first_group;
    Tile tile;
} Chunk;

Chunking chunking_plan(const Job *job);

/* Writes a chunk's input to `staging`, which has CHUNK_IN_BYTES. */
Chunk chunk_stage(const Chunking *chunking, size_t index, uint8_t *staging);

/* Puts what the GPU made of the chunk in its place in the job's output. */
void chunk_deliver(const Chunk *chunk, const Job *job, const uint8_t *results);
