#include "reshard/tensor/logical.h"

#include <inttypes.h>

bool logical_alike(const Logical *one, const Logical *other)
{
    return one && other && one->dtype == other->dtype && shape_equal(&one->shape, &other->shape);
}

const Recipe *logical_select(Arena *arena, const Logical *tensor, const Box *box)
{
    bool inside = box->shape.axes == tensor->shape.axes;
    for (int64_t axis = 0; inside && axis < box->shape.axes; axis++)
        inside =
            box->start[axis] >= 0 && box->shape.size[axis] <= tensor->shape.size[axis] - box->start[axis];
    if (!inside)
        refuse("a part of shape %s lies outside a tensor of shape %s", shape_text(arena, &box->shape),
               shape_text(arena, &tensor->shape));
    return shape_elements(&box->shape) ? tensor->select(arena, tensor, box) : recipe_zeros(arena, 0);
}

const Recipe *logical_bytes(Arena *arena, const Logical *tensor)
{
    return logical_select(arena, tensor, &(Box){.shape = tensor->shape});
}

Object *logical_object(Arena *arena, const Logical *tensor)
{
    return object_tensor(arena, object_storage(arena, tensor->dtype, logical_bytes(arena, tensor)),
                         &tensor->shape);
}

/* ---- Tensors made from one other ---- */

typedef struct {
    Logical logical;
    const Logical *inner;
} Wrapped;

const Logical *logical_wrap(Arena *arena, Logical logical, const Logical *inner)
{
    Wrapped *wrapped = NEW(arena, Wrapped);
    *wrapped = (Wrapped){logical, inner};
    return &wrapped->logical;
}

const Logical *logical_inner(const Logical *self)
{
    return ((const Wrapped *)self)->inner;
}

/* ---- Zeros ---- */

static const Recipe *select_zeros(Arena *arena, const Logical *self, const Box *box)
{
    return recipe_zeros(arena, (uint64_t)shape_elements(&box->shape) * self->dtype->size);
}

const Logical *logical_zeros(Arena *arena, const DType *dtype, const Shape *shape)
{
    Logical *zeros = NEW(arena, Logical);
    *zeros = (Logical){select_zeros, dtype, *shape};
    return zeros;
}

/* ---- Joining ---- */

typedef struct {
    Logical logical;
    const Logical *const *parts;
    const int64_t *ends; /* of each part, along the axis */
    size_t count;
    int64_t axis;
} Join;

/* The first part that ends beyond `position`. */
static size_t part_at(const Join *join, int64_t position)
{
    size_t low = 0;
    for (size_t high = join->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (join->ends[middle] <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const Recipe *select_join(Arena *arena, const Logical *self, const Box *box)
{
    const Join *join = (const Join *)self;
    int64_t axis = join->axis;
    uint64_t rows = 1;
    for (int64_t outer = 0; outer < axis; outer++)
        rows *= (uint64_t)box->shape.size[outer];

    VECTOR(RowPart) runs = {0};
    Box within = *box;
    size_t i = part_at(join, box->start[axis]);
    within.start[axis] -= i ? join->ends[i - 1] : 0;
    for (int64_t left = box->shape.size[axis]; left; i++) {
        int64_t available = join->parts[i]->shape.size[axis] - within.start[axis];
        if (available > 0) {
            within.shape.size[axis] = available < left ? available : left;
            left -= within.shape.size[axis];
            const Recipe *bytes = logical_select(arena, join->parts[i], &within);
            PUSH(arena, runs, (RowPart){bytes, 0, recipe_size(bytes) / rows, recipe_size(bytes) / rows});
        }
        within.start[axis] = 0;
    }
    return runs.count == 1 ? runs.items[0].from : recipe_rows(arena, runs.items, runs.count, rows);
}

static void check_axis(Arena *arena, const Logical *tensor, int64_t axis)
{
    if (axis < 0 || axis >= tensor->shape.axes)
        refuse("a tensor of shape %s has no axis %" PRId64, shape_text(arena, &tensor->shape), axis);
}

/* `free_axis` is the one on which they may differ, or -1. */
static const Logical *const *copy_alike(Arena *arena, const Logical *const *parts, size_t count,
                                        int64_t free_axis)
{
    for (size_t i = 1; i < count; i++) {
        Shape shape = parts[i]->shape;
        if (free_axis >= 0)
            shape.size[free_axis] = parts[0]->shape.size[free_axis];
        if (parts[i]->dtype != parts[0]->dtype || !shape_equal(&shape, &parts[0]->shape))
            refuse("a %s tensor of shape %s does not go with a %s one of shape %s", parts[0]->dtype->name,
                   shape_text(arena, &parts[0]->shape), parts[i]->dtype->name,
                   shape_text(arena, &parts[i]->shape));
    }
    return arena_copy(arena, parts, count * sizeof(Logical *));
}

const Logical *logical_join(Arena *arena, const Logical *const *parts, size_t count, int64_t axis)
{
    check_axis(arena, parts[0], axis);
    if (count == 1)
        return parts[0];
    int64_t *ends = NEW_ARRAY(arena, int64_t, count);
    ends[0] = parts[0]->shape.size[axis];
    Join *join = NEW(arena, Join);
    *join = (Join){{select_join, parts[0]->dtype, parts[0]->shape},
                   copy_alike(arena, parts, count, axis),
                   ends,
                   count,
                   axis};
    for (size_t i = 1; i < count; i++) {
        ends[i] = join->logical.shape.size[axis] += parts[i]->shape.size[axis];
        shape_elements(&join->logical.shape);
    }
    return &join->logical;
}

/* ---- Narrowing ---- */

typedef struct {
    Logical logical;
    const Logical *whole;
    int64_t axis;
    int64_t start;
} Narrow;

static const Recipe *select_narrow(Arena *arena, const Logical *self, const Box *box)
{
    const Narrow *narrow = (const Narrow *)self;
    Box shifted = *box;
    shifted.start[narrow->axis] += narrow->start;
    return logical_select(arena, narrow->whole, &shifted);
}

const Logical *logical_narrow(Arena *arena, const Logical *tensor, int64_t axis, int64_t start, int64_t size)
{
    check_axis(arena, tensor, axis);
    if (start < 0 || size < 0 || size > tensor->shape.size[axis] - start)
        refuse("a tensor of shape %s has no %" PRId64 " entries from %" PRId64 " on axis %" PRId64,
               shape_text(arena, &tensor->shape), size, start, axis);
    if (size == tensor->shape.size[axis])
        return tensor;
    Narrow *narrow = NEW(arena, Narrow);
    *narrow = (Narrow){{select_narrow, tensor->dtype, tensor->shape}, tensor, axis, start};
    narrow->logical.shape.size[axis] = size;
    return &narrow->logical;
}

const Logical *logical_resize(Arena *arena, const Logical *tensor, int64_t axis, int64_t size)
{
    check_axis(arena, tensor, axis);
    if (size <= tensor->shape.size[axis])
        return logical_narrow(arena, tensor, axis, 0, size);
    Shape padding = tensor->shape;
    padding.size[axis] = size - padding.size[axis];
    const Logical *parts[] = {tensor, logical_zeros(arena, tensor->dtype, &padding)};
    return logical_join(arena, parts, COUNT_OF(parts), axis);
}

/* ---- Combining copies ---- */

typedef struct {
    Logical logical;
    const Logical *const *copies;
    size_t count;
    Combine how;
    const char *label;
} Combination;

static const Recipe *select_combination(Arena *arena, const Logical *self, const Box *box)
{
    const Combination *combination = (const Combination *)self;
    const Recipe **copies = NEW_ARRAY(arena, const Recipe *, combination->count);
    for (size_t i = 0; i < combination->count; i++)
        copies[i] = logical_select(arena, combination->copies[i], box);
    return recipe_combine(arena, combination->how, copies, combination->count, self->dtype,
                          combination->label);
}

const Logical *logical_combine(Arena *arena, Combine how, const Logical *const *copies, size_t count,
                               const char *label)
{
    if (count == 1)
        return copies[0];
    if (!combine_compares(how) && !dtype_is_computable(copies[0]->dtype))
        refuse("%s is %s, which cannot be summed over ranks", label, copies[0]->dtype->name);
    Combination *combination = NEW(arena, Combination);
    *combination = (Combination){{select_combination, copies[0]->dtype, copies[0]->shape},
                                 copy_alike(arena, copies, count, -1),
                                 count,
                                 how,
                                 arena_strdup(arena, label)};
    return &combination->logical;
}
