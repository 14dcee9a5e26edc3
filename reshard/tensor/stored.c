/* Logical tensors that are strided views of bytes. */
#include <inttypes.h>

#include "reshard/tensor/logical.h"

/* Views that need more separate runs of rows than this do not come from training. */
enum { MAX_BLOCKS = 1 << 18 };

/* With strides of zero a tiny file can promise petabytes, and reading its CRC would never end. */
enum { MAX_BROADCAST_BYTES = 1 << 30 };

typedef struct {
    Logical logical;
    const Recipe *bytes;
    int64_t offset;
    int64_t stride[]; /* by axis */
} Stored;

/* One level of a walk through the bytes. */
typedef struct {
    uint64_t count;
    uint64_t stride;
} Loop;

typedef struct {
    Loop loops[MAX_AXES]; /* innermost first */
    size_t depth;
    uint64_t run; /* contiguous bytes at the bottom */
} Walk;

static Walk plan_walk(const Stored *stored, const Box *box)
{
    uint64_t item = stored->logical.dtype->size;
    Walk walk = {.run = item};
    for (int64_t axis = box->shape.axes; axis-- > 0;) {
        Loop loop = {(uint64_t)box->shape.size[axis], (uint64_t)stored->stride[axis] * item};
        Loop *inner = walk.depth ? &walk.loops[walk.depth - 1] : NULL;
        if (loop.count == 1)
            continue;
        if (!inner && loop.stride == walk.run)
            walk.run *= loop.count;
        else if (inner && loop.stride == inner->stride * inner->count)
            inner->count *= loop.count;
        else
            walk.loops[walk.depth++] = loop;
    }
    return walk;
}

static const Recipe *repeat(Arena *arena, const Recipe *bytes, uint64_t offset, Loop loop, uint64_t run)
{
    return recipe_rows(arena, &(RowPart){bytes, offset, loop.stride, run}, 1, loop.count);
}

/* `blocks` counts how often the loops outside these repeat them. */
static const Recipe *follow(Arena *arena, const Recipe *bytes, const Walk *walk, size_t depth,
                            uint64_t offset, uint64_t blocks)
{
    if (depth == 0)
        return recipe_slice(arena, bytes, offset, walk->run);
    Loop outer = walk->loops[depth - 1];
    if (depth == 1)
        return repeat(arena, bytes, offset, outer, walk->run);
    if (depth == 2 && outer.stride == walk->run) {
        const Recipe *columns = repeat(arena, bytes, offset, walk->loops[0], outer.count * walk->run);
        return recipe_transpose(arena, columns, 1, walk->loops[0].count, outer.count, walk->run);
    }
    if (outer.stride == 0) {
        const Recipe *block = follow(arena, bytes, walk, depth - 1, offset, blocks);
        return repeat(arena, block, 0, outer, recipe_size(block));
    }

    if (outer.count > MAX_BLOCKS / blocks)
        refuse("a tensor is too scattered in its storage; save it after .contiguous()");
    const Recipe **parts = NEW_ARRAY(arena, const Recipe *, outer.count);
    for (uint64_t i = 0; i < outer.count; i++)
        parts[i] = follow(arena, bytes, walk, depth - 1, offset + i * outer.stride, blocks * outer.count);
    return recipe_concat(arena, parts, outer.count);
}

static const Recipe *select_stored(Arena *arena, const Logical *self, const Box *box)
{
    const Stored *stored = (const Stored *)self;
    int64_t first = stored->offset;
    for (int64_t axis = 0; axis < box->shape.axes; axis++)
        first += box->start[axis] * stored->stride[axis];
    Walk walk = plan_walk(stored, box);
    return follow(arena, stored->bytes, &walk, walk.depth, (uint64_t)first * self->dtype->size, 1);
}

static Stored *stored_new(Arena *arena, const Recipe *bytes, const DType *dtype, const Shape *shape)
{
    Stored *stored = arena_alloc(arena, 1, sizeof *stored + (size_t)shape->axes * sizeof *stored->stride);
    stored->logical = (Logical){select_stored, dtype, *shape};
    stored->bytes = bytes;
    return stored;
}

const Logical *logical_stored(Arena *arena, const Tensor *tensor)
{
    uint64_t bytes = (uint64_t)shape_elements(tensor->shape) * tensor->dtype->size;
    if (bytes > recipe_size(tensor->storage->data) + MAX_BROADCAST_BYTES)
        refuse("a tensor of shape %s repeats its few stored values past the limit of 1 GiB; save it after "
               ".contiguous()",
               shape_text(arena, tensor->shape));
    Stored *stored = stored_new(arena, tensor->storage->data, tensor->dtype, tensor->shape);
    stored->offset = tensor->offset;
    memcpy(stored->stride, tensor->stride, (size_t)tensor->shape->axes * sizeof *stored->stride);
    return &stored->logical;
}

const Logical *logical_flat(Arena *arena, const Recipe *bytes, const DType *dtype, const Shape *shape)
{
    if ((uint64_t)shape_elements(shape) * dtype->size != recipe_size(bytes))
        refuse("%" PRIu64 " bytes cannot be a %s tensor of shape %s", recipe_size(bytes), dtype->name,
               shape_text(arena, shape));
    Stored *stored = stored_new(arena, bytes, dtype, shape);
    for (int64_t axis = shape->axes, stride = 1; axis-- > 0; stride *= shape->size[axis])
        stored->stride[axis] = stride;
    return &stored->logical;
}

const Logical *logical_reshape(Arena *arena, const Logical *tensor, const Shape *shape)
{
    return logical_flat(arena, logical_bytes(arena, tensor), tensor->dtype, shape);
}
