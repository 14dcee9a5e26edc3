/* What one launch computes: a chunk of a job, staged in device memory. */
#pragma once

#include "kernels/job.h"

#include <cuda_runtime_api.h>

enum {
    GRID_VECTOR = 16, /* bytes in one load or store; everything staged is aligned to it */
    GRID_STRIP = 32,  /* elements for one thread: whole vectors even at 4 bits */
};

/* One part's share of the chunk, its runs packed end to end. */
typedef struct {
    uint32_t column; /* where it starts in a row */
    uint32_t run;
    uint32_t offset; /* where it is in the staged input */
} GridPart;

typedef struct {
    Formula formula;
    const uint8_t *in;
    uint8_t *out; /* written in whole strips; for absmax, raised from zeros */
    uint32_t elements;

    /* The input is rows of parts, as in a KernelInput, and begins at the start of a row. */
    uint32_t parts_offset;
    uint32_t part_count;
    uint32_t row_size;
    uint32_t replica_count;
    uint32_t replica_stride;

    uint32_t scales_offset;
    uint32_t group_size;
    uint32_t group_first;

    uint32_t rows;
    uint32_t columns;
    uint32_t item_size;
} Grid;

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t grid_launch(Grid grid, cudaStream_t stream);

/* Fails if the current GPU has no code to run, or no memory to load it. */
cudaError_t grid_load(void);

#ifdef __cplusplus
}
#endif
