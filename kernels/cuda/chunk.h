/* Cuts a job into chunks that fit the staging buffers, and moves each in and out of them. Staging has to copy
 * the input anyway, so it also merges the parts. Makes no CUDA call. */
#pragma once

#include "kernels/cuda/grid.h"

enum {
    CHUNK_DATA = 4 << 20,    /* the most tensor bytes, in or out */
    CHUNK_LEAST = 512 << 10, /* a larger job is at least two chunks, so that copying and computing overlap */
    CHUNK_GROUPS = 64 << 10,
    CHUNK_SPARE = GRID_TILE * 4, /* the last tile is read and written whole */
    CHUNK_IN_BYTES = CHUNK_DATA + CHUNK_GROUPS * 4 + CHUNK_SPARE,
    CHUNK_OUT_BYTES = CHUNK_DATA + CHUNK_SPARE,
};

typedef struct {
    const Job *job;
    size_t count;
    size_t elements;      /* in each chunk but the last */
    size_t rows, columns; /* instead, for a product */
} Chunking;

typedef struct {
    Grid grid; /* without its device addresses */
    size_t in_bytes;
    size_t out_bytes;

    /* Where the results go: `rows` runs, which lie `pitch` bytes apart as they come back. */
    uint8_t *out;
    size_t rows, run, pitch;
} Chunk;

Chunking chunking_plan(const Job *job);

/* Writes a chunk's input to `staging`, which has CHUNK_IN_BYTES. */
Chunk chunk_stage(const Chunking *chunking, size_t index, uint8_t *staging);

/* Puts what the GPU made of the chunk in its place in the job's output. */
void chunk_deliver(const Chunk *chunk, const Job *job, const uint8_t *results);
