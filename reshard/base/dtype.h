/* Element types and shapes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "reshard/base/arena.h"

/* There is one DType for each type, so they compare by address. */
typedef struct {
    const char *name;        /* torch's: torch.<name> */
    const char *storage;     /* torch's storage class; NULL if it is saved in an untyped storage */
    const char *safetensors; /* NULL if that format lacks it */
    uint8_t size;            /* in bytes */
    bool floating;
} DType;

extern const DType dtypes[];
extern const size_t dtype_count;

#define FLOAT32 (&dtypes[0])
#define FLOAT16 (&dtypes[1])
#define BFLOAT16 (&dtypes[2])
#define FLOAT64 (&dtypes[3])
#define INT8 (&dtypes[4])
#define UINT8 (&dtypes[5])
#define INT32 (&dtypes[7])
#define INT64 (&dtypes[8])
#define FLOAT8 (&dtypes[21]) /* E4M3 */

/* Each returns NULL for a name it does not know. */
const DType *dtype_named(const char *name);
const DType *dtype_of_storage(const char *storage);
const DType *dtype_of_safetensors(const char *code);

/* How many floating-point values one element holds, side by side along the last axis: 1, or 2 of four bits.
 * A Shape counts elements, as torch does. */
int dtype_packing(const DType *dtype);

/* Whether the kernels compute in this type. */
static inline bool dtype_is_computable(const DType *dtype)
{
    return dtype == FLOAT32 || dtype == FLOAT16 || dtype == BFLOAT16;
}

enum { MAX_AXES = 8 };

typedef struct {
    int64_t axes;
    int64_t size[MAX_AXES];
} Shape;

/* Refuses a negative size, or a count too large for its bytes to be addressed. */
int64_t shape_elements(const Shape *shape);
bool shape_equal(const Shape *a, const Shape *b);
const char *shape_text(Arena *arena, const Shape *shape); /* "[2, 3]" */
