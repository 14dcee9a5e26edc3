/* Flat buffers: the state of many parameters in one tensor, which ZeRO divides among data-parallel ranks.
 *
 *     parameters    a a a a a b b b
 *     ZeRO 1, 2     a a a a | a b b b          the whole, padded at its end, in equal partitions
 *     ZeRO 3        a a a b b | a a 0 b 0      each parameter, padded, in equal pieces
 *     unsplit       a a a a a | a a a a a b b b
 *
 * The last is Muon's momentum under ZeRO 1 and 2: all of every parameter that the rank's partition touches.
 */
#pragma once

#include "reshard/tensor/logical.h"

/* What one index of the optimizer stands for. */
typedef enum {
    PACK_NONE,      /* a parameter */
    PACK_GROUP,     /* a group, flattened and joined */
    PACK_PARTITION, /* ZeRO 1 and 2: one data-parallel rank's part of that */
    PACK_PIECES,    /* ZeRO 3: one rank's part of each parameter of a sub-group, joined */
} Packing;

/* The data-parallel ranks that divide one buffer: `first`, `first + step` and so on. That is all of them,
 * except that a buffer of experts is divided among those that hold these experts. */
typedef struct {
    int first, step, count;
} Team;

static inline int team_rank(Team team, int place)
{
    return team.first + place * team.step;
}

static inline int team_place(Team team, int rank)
{
    return (rank - team.first) / team.step;
}

/* Hands out the tensors of one buffer in turn. */
typedef struct {
    Packing packing;
    const DType *dtype;
    const Recipe **parts; /* one a data-parallel rank */
    const char *const *files;
    int dp;
    const Recipe *joined; /* unless PACK_PIECES */
    int64_t taken;        /* elements of `joined`, or of each part */
} FlatReader;

/* `parts` is what each rank pickled. Refuses unless they are vectors of one floating type. */
FlatReader flat_open(Arena *arena, Packing packing, Object *const *parts, const char *const *files, int dp);

/* The next tensor, cast to `dtype`. */
const Logical *flat_take(Arena *arena, FlatReader *reader, const Shape *shape, const DType *dtype);

/* Whether all of a ZeRO 3 buffer has been taken. */
static inline bool flat_is_spent(const FlatReader *reader)
{
    return (uint64_t)reader->taken * reader->dtype->size == recipe_size(reader->parts[0]);
}

/* Refuses unless the parts are exactly as long as what was taken makes them. */
void flat_close(const FlatReader *reader);

/* The elements that each of `dp` ranks gets of so many: a multiple of `alignment`. */
static inline int64_t flat_partition(int64_t elements, int dp, int alignment)
{
    int64_t step = (int64_t)dp * alignment;
    return (elements + step - 1) / step * alignment;
}

/* How many of the `size` elements from `start` on lie within the first `elements`. */
static inline int64_t flat_overlap(int64_t elements, int64_t start, int64_t size)
{
    int64_t left = elements > start ? elements - start : 0;
    return left < size ? left : size;
}

/* Whether the partition of `rank` has any of the `size` elements from `start` on. */
static inline bool flat_touches(int64_t partition, int rank, int64_t start, int64_t size)
{
    return start < (rank + 1) * partition && rank * partition < start + size;
}

/* `size` elements of the flattened tensor from `start` on, with zeros past its end. */
const Recipe *flat_range(Arena *arena, const Logical *tensor, int64_t start, int64_t size);

/* The elements of a vector from `start` on, in this shape. Nothing of the vector is selected until they are.
 */
const Logical *flat_view(Arena *arena, const Logical *vector, int64_t start, const Shape *shape);

/* ZeRO 3's piece of a tensor. */
const Recipe *flat_piece(Arena *arena, const Logical *tensor, int rank, int dp);

Object *flat_object(Arena *arena, const Recipe *bytes, const DType *dtype);
