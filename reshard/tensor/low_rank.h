/* The arithmetic of low-rank adapters. Every tensor here has a type that the kernels compute in, and the
 * caller has checked that the shapes fit. */
#pragma once

#include "reshard/tensor/logical.h"

/* scale * left @ right, of [rows, rank] and [rank, columns]. */
typedef struct {
    const Logical *left;
    const Logical *right;
    float scale;
} LowRank;

/* The matrix plus that product, rounded once to `dtype`. */
const Logical *logical_add_product(Arena *arena, const Logical *matrix, LowRank product, const DType *dtype);

/* The vector plus `scale` times another, rounded once to `dtype`. */
const Logical *logical_add_scaled(Arena *arena, const Logical *vector, const Logical *term, float scale,
                                  const DType *dtype);

/* The float32 matrix, with each entry of `axis` (a row for 0) scaled to its Euclidean length in `lengths`. */
const Logical *logical_rescale(Arena *arena, const Logical *matrix, int64_t axis, const Logical *lengths);

/* The tensor's elements in another type. */
const Logical *logical_as_type(Arena *arena, const Logical *tensor, const DType *dtype);
