/* Logical tensors that are stored as codes and scales. */
#pragma once

#include "reshard/tensor/logical.h"

typedef struct {
    const Logical *codes;  /* a matrix of any type, whose rows hold the codes and perhaps some padding */
    const Logical *scales; /* one for each tile, in row-major order */
    KernelCode code;
    int64_t columns; /* of values */
    int64_t
        tile[2]; /* the rows and columns that share a scale, or 0 for all; those at an edge may be fewer */
} ScaledMatrix;

/* The rows and columns of its scales. */
Shape scaled_tiles(const ScaledMatrix *matrix);

/* Each code times its scale, rounded once. The matrix is not empty, and the caller has checked that its
 * shapes fit. */
const Logical *logical_dequantize(Arena *arena, ScaledMatrix matrix, const DType *to);
