/* [batch][rows][columns] as [batch][columns][rows]. A line is a row of the result: a column of the input. */
#include "reshard/recipe/nodes/input.h"

typedef struct {
    Recipe node;
    const Recipe *input;
    uint64_t rows;
    uint64_t columns;
    uint64_t item;
} Transpose;

/* Where the result's item at `index` lies in the input. */
static uint64_t input_offset(const Transpose *self, uint64_t index)
{
    uint64_t line = index / self->rows;
    uint64_t row = line / self->columns * self->rows + index % self->rows;
    return (row * self->columns + line % self->columns) * self->item;
}

/* Makes the largest rectangle that begins at item `first`: whole matrices, whole lines, or part of a line. */
static bool transpose_tile(Reading *reading, const Transpose *self, uint64_t first, size_t *count, void *out)
{
    SCRATCH_SCOPE;
    uint64_t row = first % self->rows;
    uint64_t column = first / self->rows % self->columns;
    KernelMatrix tile = {MIN(self->rows - row, *count), 1, self->item};
    if (tile.rows == self->rows)
        tile.columns = MIN(self->columns - column, *count / self->rows);
    size_t matrices = tile.columns == self->columns ? *count / (tile.rows * tile.columns) : 1;
    *count = matrices * tile.rows * tile.columns;

    RowPart strip = {self->input, input_offset(self, first), self->columns * self->item,
                     tile.columns * self->item};
    KernelPart part;
    if (!input_from_rows(reading, strip, matrices * tile.rows, &part))
        return false;
    KernelInput in = {&part, 1, 0, *count * self->item};
    return reading_ran_kernel(reading, kernel_transpose(reading_device(reading), out, &in, tile), in.length);
}

static bool transpose_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Transpose *self = (const Transpose *)node;
    for (size_t done = 0, made; done < count; done += made) {
        made = count - done;
        if (!transpose_tile(reading, self, first + done, &made, (char *)out + done * self->item))
            return false;
    }
    return true;
}

static bool visit_items(Range range, Visit *visit, void *context)
{
    const Transpose *self = (const Transpose *)range.of;
    while (range.size) {
        uint64_t skip = range.offset % self->item;
        uint64_t offset = input_offset(self, range.offset / self->item) + skip;
        if (!visit(context, (Range){self->input, offset, range_take(&range, self->item - skip).size}, 1))
            return false;
    }
    return true;
}

static bool transpose_read(Reading *reading, Range range, Output *out)
{
    const Transpose *self = (const Transpose *)range.of;
    if (self->item >= SHORTEST_PIECE)
        return visit_items(range, read_visited, &(Destination){reading, out});
    return read_items(reading, range, out, self->item, BAND / self->item, transpose_items);
}

static bool transpose_inputs(Range range, Visit *visit, void *context)
{
    const Transpose *self = (const Transpose *)range.of;
    if (self->item >= SHORTEST_PIECE)
        return visit_items(range, visit, context);
    uint64_t matrix = self->rows * self->columns * self->item;
    Range matrices = range_of_items(range, matrix, self->input, matrix);
    return visit(context, matrices, (double)range.size / (double)matrices.size);
}

/* A matrix's first line already draws on all its rows, so it alone asks for them. */
static void transpose_prefetch(Reading *reading, Range range)
{
    const Transpose *self = (const Transpose *)range.of;
    uint64_t matrix = self->rows * self->columns * self->item;
    if (self->item >= SHORTEST_PIECE) {
        visit_items(range, prefetch_visited, reading);
        return;
    }
    range_take(&range, (matrix - range.offset % matrix) % matrix);
    if (range.size)
        range_prefetch(reading, range_of_items(range, matrix, self->input, matrix));
}

static void transpose_describe(Range range, Hash *hash)
{
    const Transpose *self = (const Transpose *)range.of;
    hash_number(hash, self->rows);
    hash_number(hash, self->columns);
    hash_number(hash, self->item);
}

static const Kind transpose_kind = {
    .name = "transpose",
    .read = transpose_read,
    .inputs = transpose_inputs,
    .describe = transpose_describe,
    .prefetch = transpose_prefetch,
};

const Recipe *recipe_transpose(Arena *arena, const Recipe *input, uint64_t batch, uint64_t rows,
                               uint64_t columns, uint64_t item)
{
    if (size_product(size_product(batch, rows), size_product(columns, item)) != input->size)
        refuse("the shape of a transposed tensor does not match its data");
    if (input->size == 0 || rows == 1 || columns == 1)
        return input;
    Transpose *self = NEW_NODE(arena, Transpose, &transpose_kind, input->size);
    self->node.flags = item < SHORTEST_PIECE ? IS_COMPUTED | WANTS_BANDS : 0;
    self->input = node_adopt(&self->node, input);
    self->rows = rows;
    self->columns = columns;
    self->item = item;
    return &self->node;
}
