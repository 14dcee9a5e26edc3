/* A matrix plus the product of two thin ones. A range of it is computed in rectangular blocks. */
#include <inttypes.h>

#include "reshard/recipe/nodes/input.h"

typedef struct {
    Recipe node;
    const Recipe *matrix;
    Factors factors;
    uint64_t columns;
    KernelFloat from;
    KernelFloat to;
} ProductSum;

typedef struct {
    uint64_t row;
    uint64_t column;
    size_t rows;
    size_t columns;
} Rectangle;

/* Of a row of the left factor, or a column of the right. */
static size_t factor_bytes(const ProductSum *self)
{
    return self->factors.rank * sizeof(float);
}

static RowPart block_of(const ProductSum *self, const Recipe *matrix, size_t item, Rectangle block)
{
    uint64_t first = block.row * self->columns + block.column;
    return (RowPart){matrix, first * item, self->columns * item, block.columns * item};
}

static bool add_block(Reading *reading, const ProductSum *self, Rectangle block, const float *left, char *out)
{
    SCRATCH_SCOPE;
    RowPart matrix = block_of(self, self->matrix, kernel_float_size(self->from), block);
    RowPart columns = block_of(self, self->factors.right, sizeof(float),
                               (Rectangle){.column = block.column, .columns = block.columns});
    KernelPart in;
    KernelPart right;
    if (!input_from_rows(reading, matrix, block.rows, &in) ||
        !input_from_rows(reading, columns, self->factors.rank, &right))
        return false;
    KernelProduct product = {block.rows, block.columns, self->factors.rank, left,
                             right.data, right.stride,  self->factors.scale};
    size_t item = kernel_float_size(self->to);
    bool ok = kernel_add_product(reading_device(reading), out, self->columns * item, self->to, in, self->from,
                                 product);
    return reading_ran_kernel(reading, ok, block.rows * block.columns * item);
}

/* In strips so narrow that their part of the right factor stays in the CPU's cache. */
static bool add_rows(Reading *reading, const ProductSum *self, Rectangle rows, char *out)
{
    SCRATCH_SCOPE;
    Range left_rows = {self->factors.left, rows.row * factor_bytes(self), rows.rows * factor_bytes(self)};
    float *left = scratch_take(left_rows.size, reading->error);
    if (!left || !range_copy(reading, left_rows, left))
        return false;
    size_t width = roundup(STEP / factor_bytes(self), 16);
    for (size_t done = 0; done < rows.columns; done += width) {
        Rectangle strip = {rows.row, rows.column + done, rows.rows, MIN(width, rows.columns - done)};
        if (!add_block(reading, self, strip, left, out + done * kernel_float_size(self->to)))
            return false;
    }
    return true;
}

/* The end of one row, then whole rows, then the start of another. */
static bool sum_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const ProductSum *self = (const ProductSum *)node;
    for (size_t done = 0; done < count;) {
        Rectangle rows = {(first + done) / self->columns, (first + done) % self->columns, 1, 0};
        rows.columns = MIN(count - done, self->columns - rows.column);
        if (rows.columns == self->columns)
            rows.rows = MIN((count - done) / self->columns, STEP / factor_bytes(self));
        if (!add_rows(reading, self, rows, (char *)out + done * kernel_float_size(self->to)))
            return false;
        done += rows.rows * rows.columns;
    }
    return true;
}

static bool sum_read(Reading *reading, Range range, Output *out)
{
    size_t item = kernel_float_size(((const ProductSum *)range.of)->to);
    return read_items(reading, range, out, item, BAND / item, sum_items);
}

static bool sum_inputs(Range range, Visit *visit, void *context)
{
    const ProductSum *self = (const ProductSum *)range.of;
    size_t item = kernel_float_size(self->to);
    return visit(context, range_of_items(range, item, self->matrix, kernel_float_size(self->from)), 1) &&
           visit(context, range_of_items(range, self->columns * item, self->factors.left, factor_bytes(self)),
                 1) &&
           visit(context, range_all(self->factors.right), 1);
}

static void sum_describe(Range range, Hash *hash)
{
    const ProductSum *self = (const ProductSum *)range.of;
    hash_number(hash, self->from);
    hash_number(hash, self->to);
    hash_number(hash, self->columns);
    hash_add(hash, &self->factors.scale, sizeof self->factors.scale);
}

static const Kind sum_kind = {
    .name = "add product",
    .read = sum_read,
    .inputs = sum_inputs,
    .describe = sum_describe,
};

const Recipe *recipe_add_product(Arena *arena, const Recipe *matrix, const DType *from, const DType *to,
                                 Factors factors)
{
    if (factors.rank < 1 || factors.rank > KERNEL_MAX_RANK)
        refuse("cannot multiply matrices of rank %" PRIu64 ": only of 1 to %d", factors.rank,
               KERNEL_MAX_RANK);
    uint64_t rows = factors.left->size / sizeof(float) / factors.rank;
    uint64_t columns = factors.right->size / sizeof(float) / factors.rank;
    uint64_t elements = size_product(rows, columns);
    if (!elements || matrix->size != size_product(elements, from->size))
        refuse("a product of %" PRIu64 " by %" PRIu64 " does not fit the matrix that it is added to", rows,
               columns);
    ProductSum *self = NEW_NODE(arena, ProductSum, &sum_kind, size_product(elements, to->size));
    /* Any range, however short, reads all of the right factor. */
    self->node.flags = IS_COMPUTED | (factors.right->size > STEP ? WANTS_BANDS : 0);
    self->matrix = node_adopt(&self->node, matrix);
    node_adopt(&self->node, factors.left);
    node_adopt(&self->node, factors.right);
    self->factors = factors;
    self->columns = columns;
    self->from = kernel_float(from);
    self->to = kernel_float(to);
    return &self->node;
}
