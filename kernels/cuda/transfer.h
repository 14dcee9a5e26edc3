/* Cuts a job into transfers that fit the staging buffers, and moves each in and out of them. Staging has to
 * copy the input anyway, so it also merges the parts. Makes no CUDA call. */
#pragma once

#include "kernels/cuda/grid.h"

enum {
    TRANSFER_DATA = 4 << 20,    /* the most tensor bytes, in or out */
    TRANSFER_LEAST = 512 << 10, /* a larger job is split, so that copying and computing overlap */
    TRANSFER_GROUPS = 64 << 10,
    TRANSFER_SPARE = GRID_TILE * 4, /* the last tile is read and written whole */
    TRANSFER_IN_BYTES = TRANSFER_DATA + TRANSFER_GROUPS * 4 + TRANSFER_SPARE,
    TRANSFER_OUT_BYTES = TRANSFER_DATA + TRANSFER_SPARE,
};

typedef struct {
    const Job *job;
    size_t count;
    size_t elements;      /* in each transfer but the last */
    size_t rows, columns; /* instead, for a product */
} Transfers;

typedef struct {
    Grid grid; /* without its device addresses */
    size_t in_bytes;
    size_t out_bytes;

    /* Where the results go: `rows` runs, which lie `pitch` bytes apart as they come back. */
    uint8_t *out;
    size_t rows, run, pitch;
} Transfer;

Transfers transfers_plan(const Job *job);

/* Writes a transfer's input to `staging`, which has TRANSFER_IN_BYTES. */
Transfer transfer_stage(const Transfers *transfers, size_t index, uint8_t *staging);

/* Puts what the GPU made of the transfer in its place in the job's output. */
void transfer_deliver(const Transfer *transfer, const Job *job, const uint8_t *results);
