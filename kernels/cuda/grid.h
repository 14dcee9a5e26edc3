/* What one launch computes: a transfer of a job, staged in device memory. */
#pragma once

#include "kernels/job.h"

#include <cuda_runtime_api.h>

enum {
    GRID_VECTOR = 16, /* bytes in one load or store; everything staged is aligned to it */
    GRID_STRIP = 8,   /* elements that a thread computes at a time */
    GRID_TILE = 4096, /* elements for one block of threads */
};

/* For n below 2^31, n / size is n * multiplier >> shift. A GPU has no instruction that divides integers. */
typedef struct {
    uint32_t size;
    uint32_t multiplier;
    uint32_t shift;
} Divisor;

static inline Divisor divisor_of(uint32_t size)
{
    Divisor divisor = {size, 0, 31};
    while (UINT64_C(1) << (divisor.shift - 31) < size)
        divisor.shift++;
    divisor.multiplier = (uint32_t)divide_up(UINT64_C(1) << divisor.shift, size);
    return divisor;
}

/* The input and the output are contiguous, and are read and written in whole tiles. */
typedef struct {
    Formula formula;
    const uint8_t *in;
    uint8_t *out;
    uint32_t elements;

    uint32_t replica_count;
    uint32_t replica_stride;

    Divisor group; /* in a product, a row, which is padded to whole strips */
    uint32_t group_first;
    uint32_t factors_offset; /* a float for each group: its quant_factor(), or its scale */

    uint32_t left_offset;
    uint32_t right_offset;
    uint32_t rank;
    float scale;
} Grid;

#ifdef __cplusplus
extern "C" {
#endif

/* A kernel, which takes a Grid, and the threads that it needs for a tile. */
typedef struct {
    const void *function;
    unsigned threads;
} GridKernel;

GridKernel grid_element_kernel(Operation operation);
GridKernel grid_block_kernel(KernelBlock format);

#ifdef __cplusplus
}
#endif

cudaError_t grid_launch(Grid grid, cudaStream_t stream);

/* Fails if the current GPU has no code to run, or no memory to load it. */
cudaError_t grid_load(void);
