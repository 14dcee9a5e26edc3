/* A logical tensor is a lazy expression with a type, a shape and one operation: select a box of it.
 * What it is made of (rank slices, flat ranges that end mid-row, a sum, a transpose) is hidden from its
 * users, so there is no merge path and no split path. Immutable; any thread may select, into an arena of its
 * own.
 */
#pragma once

#include "reshard/format/object.h"

typedef struct {
    int64_t start[MAX_AXES];
    Shape shape;
} Box;

typedef struct Logical Logical;

/* A new kind of tensor embeds this as its first member. `select` gets a box that is inside and not empty. */
struct Logical {
    const Recipe *(*select)(Arena *arena, const Logical *self, const Box *box);
    const DType *dtype;
    Shape shape;
};

/* For a kind of tensor that keeps only the one that it is made from. Its `select` calls logical_inner(). */
const Logical *logical_wrap(Arena *arena, Logical logical, const Logical *inner);
const Logical *logical_inner(const Logical *self);

/* The axes of a matrix. */
enum { ROWS, COLUMNS };

/* Whether both are there, and have one type and shape. */
bool logical_alike(const Logical *one, const Logical *other);

/* The elements of the box, or of the whole tensor, in row-major order. */
const Recipe *logical_select(Arena *arena, const Logical *tensor, const Box *box);
const Recipe *logical_bytes(Arena *arena, const Logical *tensor);

/* A tensor as a file holds it, with any strides. */
const Logical *logical_stored(Arena *arena, const Tensor *tensor);

/* Row-major `bytes`, which must be exactly as many as the shape needs. */
const Logical *logical_flat(Arena *arena, const Recipe *bytes, const DType *dtype, const Shape *shape);
const Logical *logical_zeros(Arena *arena, const DType *dtype, const Shape *shape);

/* The same elements in another shape. Selects all of them at once. */
const Logical *logical_reshape(Arena *arena, const Logical *tensor, const Shape *shape);

/* As torch.cat and Tensor.narrow. The parts must agree in type and on every other axis. */
const Logical *logical_join(Arena *arena, const Logical *const *parts, size_t count, int64_t axis);
const Logical *logical_narrow(Arena *arena, const Logical *tensor, int64_t axis, int64_t start, int64_t size);

/* Cut short, or padded with zeros, to `size` along the axis. */
const Logical *logical_resize(Arena *arena, const Logical *tensor, int64_t axis, int64_t size);

/* The copies must agree in type and shape. */
const Logical *logical_combine(Arena *arena, Combine how, const Logical *const *copies, size_t count,
                               const char *label);

/* A contiguous tensor object with its own storage, for writing. */
Object *logical_object(Arena *arena, const Logical *tensor);
