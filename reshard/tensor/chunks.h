/* Logical tensors made of boxes that lie side by side on any of their axes. */
#pragma once

#include "reshard/tensor/logical.h"

typedef struct {
    const int64_t *start;  /* in the whole tensor, by axis */
    const Logical *tensor; /* not empty; of the whole tensor's type, and with as many axes */
} Chunk;

/* Refuses, naming `label`, unless the chunks cover each element once. Reorders `chunks`, and does not keep
 * them. The chunks need not form a regular grid, but straight cuts must be able to separate them. */
const Logical *logical_of_chunks(Arena *arena, const DType *dtype, const Shape *shape, Chunk *chunks,
                                 size_t count, const char *label);

/* As torch.stack: it has one axis more. The items must agree in type and shape. */
const Logical *logical_stack(Arena *arena, const Logical *const *items, size_t count);

/* As tensor[index]: it has one axis less. */
const Logical *logical_item(Arena *arena, const Logical *stack, int64_t index);
