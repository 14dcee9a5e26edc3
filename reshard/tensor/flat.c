#include "reshard/tensor/flat.h"

#include <inttypes.h>

/* DeepSpeed aligns a partition to at most this many elements. */
enum { WIDEST_ALIGNMENT = 2 };

static int64_t part_length(const FlatReader *reader, int rank)
{
    return (int64_t)(recipe_size(reader->parts[rank]) / reader->dtype->size);
}

_Noreturn static void refuse_length(const FlatReader *reader, int rank)
{
    refuse("%s has a flat buffer of %" PRId64 " elements, which does not fit the parameters it should hold",
           reader->files[rank], part_length(reader, rank));
}

FlatReader flat_open(Arena *arena, Packing packing, Object *const *parts, const char *const *files, int dp)
{
    FlatReader reader = {packing, NULL, NEW_ARRAY(arena, const Recipe *, (size_t)dp), files, dp, NULL, 0};
    for (int rank = 0; rank < dp; rank++) {
        const Tensor *tensor = object_as_tensor(parts[rank]);
        if (!tensor || tensor->shape->axes != 1 || !tensor->dtype->floating ||
            (rank && tensor->dtype != reader.dtype))
            refuse("%s lacks a flat buffer of floating-point numbers where one belongs", files[rank]);
        reader.dtype = tensor->dtype;
        reader.parts[rank] = logical_bytes(arena, logical_stored(arena, tensor));
    }
    if (packing != PACK_PIECES)
        reader.joined = recipe_concat(arena, reader.parts, (size_t)dp);
    return reader;
}

/* Of a shape that is not empty. */
static int64_t row_elements(const Shape *shape)
{
    return shape->axes ? shape_elements(shape) / shape->size[0] : 1;
}

/* Put together only when selected, since a large checkpoint has millions of pieces. */
typedef struct {
    Logical logical;
    const Recipe *const *parts;
    const DType *stored;
    uint64_t offset, size; /* in each part */
} Scattered;

static const Recipe *scattered_bytes(Arena *arena, const Scattered *tensor, uint64_t start, uint64_t end)
{
    VECTOR(const Recipe *) pieces = {0};
    while (start < end) {
        uint64_t within = start % tensor->size;
        uint64_t size = tensor->size - within < end - start ? tensor->size - within : end - start;
        PUSH(arena, pieces,
             recipe_slice(arena, tensor->parts[start / tensor->size], tensor->offset + within, size));
        start += size;
    }
    return recipe_concat(arena, pieces.items, pieces.count);
}

static const Recipe *select_scattered(Arena *arena, const Logical *self, const Box *box)
{
    const Scattered *tensor = (const Scattered *)self;
    Shape rows = self->shape;
    Box within = *box;
    uint64_t row = (uint64_t)row_elements(&rows) * tensor->stored->size;
    uint64_t start = 0;
    if (rows.axes) {
        start = (uint64_t)box->start[0] * row;
        rows.size[0] = box->shape.size[0];
        within.start[0] = 0;
    }
    const Recipe *bytes =
        scattered_bytes(arena, tensor, start, start + (uint64_t)shape_elements(&rows) * tensor->stored->size);
    bytes = logical_select(arena, logical_flat(arena, bytes, tensor->stored, &rows), &within);
    return recipe_cast(arena, bytes, tensor->stored, self->dtype);
}

const Logical *flat_take(Arena *arena, FlatReader *reader, const Shape *shape, const DType *dtype)
{
    bool is_joined = reader->packing != PACK_PIECES;
    const Recipe **parts = is_joined ? arena_copy(arena, &reader->joined, sizeof(Recipe *)) : reader->parts;
    int count = is_joined ? 1 : reader->dp;
    uint64_t item = reader->dtype->size;
    int64_t partition = flat_partition(shape_elements(shape), count, 1);
    if (partition > (int64_t)(recipe_size(parts[0]) / item) - reader->taken)
        refuse_length(reader, is_joined ? reader->dp - 1 : 0);

    Scattered *tensor = NEW(arena, Scattered);
    *tensor = (Scattered){{select_scattered, dtype, *shape},
                          parts,
                          reader->dtype,
                          (uint64_t)reader->taken * item,
                          (uint64_t)partition * item};
    reader->taken += partition;
    return &tensor->logical;
}

/* The first rank whose partition is neither full nor just short of its padding, or -1. */
static int misfit(const FlatReader *reader, int64_t partition)
{
    for (int rank = 0; rank < reader->dp; rank++) {
        int64_t length = part_length(reader, rank);
        if (length != partition && length != flat_overlap(reader->taken, rank * partition, partition))
            return rank;
    }
    return -1;
}

void flat_close(const FlatReader *reader)
{
    if (reader->packing == PACK_PARTITION) {
        int rank = misfit(reader, flat_partition(reader->taken, reader->dp, WIDEST_ALIGNMENT));
        if (rank >= 0 && misfit(reader, flat_partition(reader->taken, reader->dp, 1)) >= 0)
            refuse_length(reader, rank);
        return;
    }
    for (int rank = 0; rank < reader->dp; rank++)
        if (part_length(reader, rank) != reader->taken)
            refuse_length(reader, rank);
}

const Recipe *flat_range(Arena *arena, const Logical *tensor, int64_t start, int64_t size)
{
    uint64_t item = tensor->dtype->size;
    uint64_t inside = (uint64_t)flat_overlap(shape_elements(&tensor->shape), start, size);
    if (!inside)
        return recipe_zeros(arena, (uint64_t)size * item);
    int64_t row = row_elements(&tensor->shape);
    Box rows = {{start / row}, tensor->shape};
    rows.shape.size[0] = (start % row + (int64_t)inside + row - 1) / row;
    const Recipe *parts[] = {
        recipe_slice(arena, logical_select(arena, tensor, &rows), (uint64_t)(start % row) * item,
                     inside * item),
        recipe_zeros(arena, ((uint64_t)size - inside) * item),
    };
    return recipe_concat(arena, parts, COUNT_OF(parts));
}

const Recipe *flat_piece(Arena *arena, const Logical *tensor, int rank, int dp)
{
    int64_t partition = flat_partition(shape_elements(&tensor->shape), dp, 1);
    return flat_range(arena, tensor, rank * partition, partition);
}

Object *flat_object(Arena *arena, const Recipe *bytes, const DType *dtype)
{
    Shape shape = {1, {(int64_t)(recipe_size(bytes) / dtype->size)}};
    return object_tensor(arena, object_storage(arena, dtype, bytes), &shape);
}

static const Recipe *select_reshaped(Arena *arena, const Logical *self, const Box *box)
{
    return logical_select(arena, logical_reshape(arena, logical_inner(self), &self->shape), box);
}

const Logical *flat_view(Arena *arena, const Logical *vector, int64_t start, const Shape *shape)
{
    return logical_wrap(arena, (Logical){select_reshaped, vector->dtype, *shape},
                        logical_narrow(arena, vector, 0, start, shape_elements(shape)));
}
