/* Cuts a transpose into tiles that fit the L1 cache. */
#pragma once

#include "kernels/job.h"

/* A transpose's input is a four-dimensional array of bytes. */
enum { AXIS_MATRIX, AXIS_ROW, AXIS_COLUMN, AXIS_BYTE, AXIS_COUNT };

typedef struct {
    size_t shape[AXIS_COUNT];
    size_t step[AXIS_COUNT];
    size_t count;
} Tiling;

/* Several whole matrices, a block of one matrix, or some bytes of one item. */
typedef struct {
    size_t start[AXIS_COUNT];
    size_t size[AXIS_COUNT];
} Tile;

Tiling tiling_plan(const Job *job, size_t capacity);
Tile tiling_tile(const Tiling *tiling, size_t index);
size_t tile_bytes(const Tile *tile);

/* Where the tile's first byte is in the job's window, and where it goes in the output. */
size_t tile_input_offset(const Tile *tile, const Job *job);
size_t tile_output_offset(const Tile *tile, const Job *job);

/* Packs the tile's input into `buffer`. */
void tile_gather(const Tile *tile, const Job *job, uint8_t *buffer);
