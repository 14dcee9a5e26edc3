#include "reshard/tensor/low_rank.h"

static const Recipe *select_floats(Arena *arena, const Logical *tensor, const Box *box)
{
    return recipe_cast(arena, logical_select(arena, tensor, box), tensor->dtype, FLOAT32);
}

static const Recipe *all_floats(Arena *arena, const Logical *tensor)
{
    return select_floats(arena, tensor, &(Box){.shape = tensor->shape});
}

/* ---- Adding ---- */

typedef struct {
    Logical logical;
    const Logical *matrix;
    LowRank product;
} Updated;

static const Recipe *select_updated(Arena *arena, const Logical *self, const Box *box)
{
    const Updated *updated = (const Updated *)self;
    LowRank product = updated->product;
    int64_t rank = product.right->shape.size[0];
    Box rows = {{box->start[0], 0}, {2, {box->shape.size[0], rank}}};
    Box columns = {{0, box->start[1]}, {2, {rank, box->shape.size[1]}}};
    Factors factors = {select_floats(arena, product.left, &rows),
                       select_floats(arena, product.right, &columns), (uint64_t)rank, product.scale};
    return recipe_add_product(arena, logical_select(arena, updated->matrix, box), updated->matrix->dtype,
                              self->dtype, factors);
}

const Logical *logical_add_product(Arena *arena, const Logical *matrix, LowRank product, const DType *dtype)
{
    Updated *updated = NEW(arena, Updated);
    *updated = (Updated){{select_updated, dtype, matrix->shape}, matrix, product};
    return &updated->logical;
}

/* As one row, plus a product of rank 1. */
const Logical *logical_add_scaled(Arena *arena, const Logical *vector, const Logical *term, float scale,
                                  const DType *dtype)
{
    Factors factors = {recipe_literal(arena, &(float){1}, sizeof(float)), all_floats(arena, term), 1, scale};
    const Recipe *sum =
        recipe_add_product(arena, logical_bytes(arena, vector), vector->dtype, dtype, factors);
    return logical_flat(arena, sum, dtype, &vector->shape);
}

/* ---- Rescaling ---- */

typedef struct {
    Logical logical;
    const Logical *matrix;
    const Logical *lengths;
    int64_t axis;
} Rescaled;

/* A length spans the matrix, so the box is cut from the whole result. */
static const Recipe *select_rescaled(Arena *arena, const Logical *self, const Box *box)
{
    const Rescaled *rescaled = (const Rescaled *)self;
    const Recipe *matrix = logical_bytes(arena, rescaled->matrix);
    const Recipe *lengths = all_floats(arena, rescaled->lengths);
    const Recipe *whole = rescaled->axis == 0 ? recipe_rescale_rows(arena, matrix, lengths)
                                              : recipe_rescale_columns(arena, matrix, lengths);
    return logical_select(arena, logical_flat(arena, whole, FLOAT32, &self->shape), box);
}

const Logical *logical_rescale(Arena *arena, const Logical *matrix, int64_t axis, const Logical *lengths)
{
    Rescaled *rescaled = NEW(arena, Rescaled);
    *rescaled = (Rescaled){{select_rescaled, FLOAT32, matrix->shape}, matrix, lengths, axis};
    return &rescaled->logical;
}

/* ---- Casting ---- */

static const Recipe *select_retyped(Arena *arena, const Logical *self, const Box *box)
{
    const Logical *tensor = logical_inner(self);
    return recipe_cast(arena, logical_select(arena, tensor, box), tensor->dtype, self->dtype);
}

const Logical *logical_as_type(Arena *arena, const Logical *tensor, const DType *dtype)
{
    if (tensor->dtype == dtype)
        return tensor;
    return logical_wrap(arena, (Logical){select_retyped, dtype, tensor->shape}, tensor);
}
