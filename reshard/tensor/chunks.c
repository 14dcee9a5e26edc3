#include "reshard/tensor/chunks.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

/* ---- Covering a tensor ----
 *
 * The chunks are split wherever a cut across one axis meets none of them, and each slab is treated likewise.
 * That yields nested joins, and proves the cover exact on the way.
 *
 *     +---+---+---+        +---+---+---+
 *     | a |   b   |        | a |   b   |      join(0, join(1, a, b),
 *     +---+---+---+   ->   +===+===+===+              join(1, c, d))
 *     |   c   | d |        |   c   | d |
 */

/* A regular grid needs one level an axis. The limit keeps the work in proportion to the chunks. */
enum { MAX_LEVELS = 2 * MAX_AXES };

typedef struct {
    Arena *arena;
    const Shape *shape;
    const char *label;
} Covering;

_Noreturn static void refuse_cover(const Covering *covering, const char *fault, const int64_t *corner)
{
    Shape at = {.axes = covering->shape->axes};
    memcpy(at.size, corner, (size_t)at.axes * sizeof *corner);
    refuse("the chunks of %s %s at %s of %s; the save is incomplete or its ranks disagreed, so save it again",
           covering->label, fault, shape_text(covering->arena, &at),
           shape_text(covering->arena, covering->shape));
}

static int compare_starts(const void *a, const void *b, void *axis)
{
    int64_t first = ((const Chunk *)a)->start[*(int64_t *)axis];
    int64_t second = ((const Chunk *)b)->start[*(int64_t *)axis];
    return (first > second) - (first < second);
}

/* How many of the sorted chunks form the slab that starts at `*edge`. Moves that to the slab's end. */
static size_t take_slab(const Chunk *chunks, size_t count, int64_t axis, int64_t *edge)
{
    size_t taken = 0;
    for (int64_t start = *edge;
         taken < count && (chunks[taken].start[axis] == start || chunks[taken].start[axis] < *edge); taken++)
        *edge = MAX(*edge, chunks[taken].start[axis] + chunks[taken].tensor->shape.size[axis]);
    return taken;
}

static const Logical *cover(const Covering *covering, const Box *region, Chunk *chunks, size_t count,
                            int level);

static const Logical *join_slabs(const Covering *covering, const Box *region, Chunk *chunks, size_t count,
                                 int64_t axis, int level)
{
    VECTOR(const Logical *) slabs = {0};
    Box slab = *region;
    for (int64_t edge = region->start[axis]; edge < region->start[axis] + region->shape.size[axis];) {
        slab.start[axis] = edge;
        size_t taken = take_slab(chunks, count, axis, &edge);
        slab.shape.size[axis] = edge - slab.start[axis];
        const Logical *covered = cover(covering, &slab, chunks, taken, level + 1);
        PUSH(covering->arena, slabs, covered);
        chunks += taken;
        count -= taken;
    }
    return logical_join(covering->arena, slabs.items, slabs.count, axis);
}

/* The chunks lie within the region. */
static const Logical *cover(const Covering *covering, const Box *region, Chunk *chunks, size_t count,
                            int level)
{
    if (!count)
        refuse_cover(covering, "leave a gap", region->start);
    if (count == 1 && shape_equal(&chunks->tensor->shape, &region->shape))
        return chunks->tensor;
    for (int64_t axis = 0; axis < region->shape.axes && level < MAX_LEVELS; axis++) {
        qsort_r(chunks, count, sizeof *chunks, compare_starts, &axis);
        int64_t edge = region->start[axis];
        take_slab(chunks, count, axis, &edge);
        if (edge < region->start[axis] + region->shape.size[axis])
            return join_slabs(covering, region, chunks, count, axis, level);
    }
    refuse_cover(covering, "overlap or interlock", chunks[count - 1].start);
}

const Logical *logical_of_chunks(Arena *arena, const DType *dtype, const Shape *shape, Chunk *chunks,
                                 size_t count, const char *label)
{
    Covering covering = {arena, shape, label};
    for (size_t i = 0; i < count; i++)
        for (int64_t axis = 0; axis < shape->axes; axis++)
            if (chunks[i].start[axis] < 0 ||
                chunks[i].tensor->shape.size[axis] > shape->size[axis] - chunks[i].start[axis])
                refuse_cover(&covering, "reach outside it", chunks[i].start);
    if (!shape_elements(shape))
        return logical_zeros(arena, dtype, shape);
    return cover(&covering, &(Box){.shape = *shape}, chunks, count, 0);
}

/* ---- One item of a stack ---- */

typedef struct {
    Logical logical;
    const Logical *stack;
    int64_t index;
} StackItem;

static const Recipe *select_item(Arena *arena, const Logical *self, const Box *box)
{
    const StackItem *item = (const StackItem *)self;
    Box within = {{item->index}, {box->shape.axes + 1, {1}}};
    for (int64_t axis = 0; axis < box->shape.axes; axis++) {
        within.start[axis + 1] = box->start[axis];
        within.shape.size[axis + 1] = box->shape.size[axis];
    }
    return logical_select(arena, item->stack, &within);
}

const Logical *logical_item(Arena *arena, const Logical *stack, int64_t index)
{
    if (!stack->shape.axes || index < 0 || index >= stack->shape.size[0])
        refuse("a tensor of shape %s has no item %" PRId64, shape_text(arena, &stack->shape), index);
    StackItem *item = NEW(arena, StackItem);
    *item = (StackItem){{select_item, stack->dtype, {.axes = stack->shape.axes - 1}}, stack, index};
    for (int64_t axis = 1; axis < stack->shape.axes; axis++)
        item->logical.shape.size[axis - 1] = stack->shape.size[axis];
    return &item->logical;
}

/* A stack of one. */
static const Recipe *select_raised(Arena *arena, const Logical *self, const Box *box)
{
    Box within = {.shape.axes = box->shape.axes - 1};
    for (int64_t axis = 1; axis < box->shape.axes; axis++) {
        within.start[axis - 1] = box->start[axis];
        within.shape.size[axis - 1] = box->shape.size[axis];
    }
    return logical_select(arena, logical_inner(self), &within);
}

const Logical *logical_stack(Arena *arena, const Logical *const *items, size_t count)
{
    const Logical **parts = NEW_ARRAY(arena, const Logical *, count);
    for (size_t i = 0; i < count; i++) {
        const Shape *shape = &items[i]->shape;
        if (shape->axes == MAX_AXES)
            refuse("tensors of shape %s have too many axes to be stacked", shape_text(arena, shape));
        Logical raised = {select_raised, items[i]->dtype, {shape->axes + 1, {1}}};
        memcpy(raised.shape.size + 1, shape->size, (size_t)shape->axes * sizeof *shape->size);
        parts[i] = logical_wrap(arena, raised, items[i]);
    }
    return logical_join(arena, parts, count, 0);
}
