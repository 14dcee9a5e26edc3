#include "reshard/tensor/reorder.h"

#include <inttypes.h>

/* ---- Transposing ---- */

static const Recipe *select_transposed(Arena *arena, const Logical *self, const Box *box)
{
    Box flipped = {{box->start[1], box->start[0]}, {2, {box->shape.size[1], box->shape.size[0]}}};
    const Recipe *bytes = logical_select(arena, logical_inner(self), &flipped);
    return recipe_transpose(arena, bytes, 1, (uint64_t)flipped.shape.size[0], (uint64_t)flipped.shape.size[1],
                            self->dtype->size);
}

const Logical *logical_transpose(Arena *arena, const Logical *tensor)
{
    if (tensor->shape.axes != 2)
        return tensor;
    if (tensor->select == select_transposed)
        return logical_inner(tensor);
    Shape shape = {2, {tensor->shape.size[COLUMNS], tensor->shape.size[ROWS]}};
    return logical_wrap(arena, (Logical){select_transposed, tensor->dtype, shape}, tensor);
}

/* ---- Regrouping rows ---- */

/* Of every `period` rows of a tensor, `run` rows from `start`. */
typedef struct {
    const Logical *tensor;
    int64_t period;
    int64_t start;
    int64_t run;
} Strand;

/* Each group of rows is one run of every strand, shuffled if `outer` is above 1. */
typedef struct {
    Logical logical;
    const Strand *strands;
    size_t count;
    int64_t period;
    int64_t outer;
} Regrouped;

static const Recipe *select_regrouped(Arena *arena, const Logical *self, const Box *box)
{
    const Regrouped *regrouped = (const Regrouped *)self;
    int64_t period = regrouped->period;
    int64_t first = box->start[0] / period;
    int64_t groups = (box->start[0] + box->shape.size[0] + period - 1) / period - first;
    uint64_t row = (uint64_t)(shape_elements(&box->shape) / box->shape.size[0]) * self->dtype->size;

    RowPart *runs = NEW_ARRAY(arena, RowPart, regrouped->count);
    for (size_t i = 0; i < regrouped->count; i++) {
        const Strand *strand = &regrouped->strands[i];
        Box covered = *box;
        covered.start[0] = first * strand->period;
        covered.shape.size[0] = groups * strand->period;
        runs[i] = (RowPart){logical_select(arena, strand->tensor, &covered), (uint64_t)strand->start * row,
                            (uint64_t)strand->period * row, (uint64_t)strand->run * row};
    }
    const Recipe *bytes = recipe_rows(arena, runs, regrouped->count, (uint64_t)groups);
    bytes = recipe_transpose(arena, bytes, (uint64_t)groups, (uint64_t)regrouped->outer,
                             (uint64_t)(period / regrouped->outer), row);
    return recipe_slice(arena, bytes, (uint64_t)(box->start[0] % period) * row,
                        (uint64_t)box->shape.size[0] * row);
}

static int64_t rows_over(Arena *arena, const Logical *tensor, int64_t divisor)
{
    if (!tensor->shape.axes || divisor <= 0 || tensor->shape.size[0] % divisor)
        refuse("the rows of a tensor of shape %s do not divide by %" PRId64,
               shape_text(arena, &tensor->shape), divisor);
    return tensor->shape.size[0] / divisor;
}

static const Logical *regroup(Arena *arena, const Strand *strands, size_t count, int64_t groups,
                              int64_t outer)
{
    Regrouped *regrouped = NEW(arena, Regrouped);
    *regrouped = (Regrouped){.logical = {select_regrouped, strands->tensor->dtype, strands->tensor->shape},
                             .strands = arena_copy(arena, strands, count * sizeof *strands),
                             .count = count,
                             .outer = outer};
    for (size_t i = 0; i < count; i++)
        regrouped->period += strands[i].run;
    regrouped->logical.shape.size[0] = groups * regrouped->period;
    return &regrouped->logical;
}

const Logical *logical_interleave(Arena *arena, const Logical *const *parts, size_t count, int64_t groups)
{
    const Logical *joined = logical_join(arena, parts, count, 0); /* which checks that they agree */
    if (groups == 1 || count == 1)
        return joined;
    Strand *strands = NEW_ARRAY(arena, Strand, count);
    for (size_t i = 0; i < count; i++) {
        int64_t run = rows_over(arena, parts[i], groups);
        strands[i] = (Strand){parts[i], run, 0, run};
    }
    return regroup(arena, strands, count, groups, 1);
}

const Logical *logical_pick(Arena *arena, const Logical *tensor, int64_t groups, int64_t start, int64_t run)
{
    if (groups == 1)
        return logical_narrow(arena, tensor, 0, start, run);
    return regroup(arena, &(Strand){tensor, rows_over(arena, tensor, groups), start, run}, 1, groups, 1);
}

const Logical *logical_shuffle(Arena *arena, const Logical *tensor, int64_t outer, int64_t inner)
{
    int64_t period = outer * inner;
    return regroup(arena, &(Strand){tensor, period, 0, period}, 1, rows_over(arena, tensor, period), outer);
}
