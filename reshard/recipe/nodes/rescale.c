/* A float32 matrix whose rows, or columns, are scaled to given lengths.
 *
 * Squares are summed as doubles, in a fixed order. A double holds the square of a float exactly, so the sums
 * are the same whether or not the compiler fuses the multiplication into the addition.
 */
#include <math.h>
#include <string.h>

#include "reshard/recipe/nodes/node.h"
#include "reshard/recipe/once.h"

typedef struct {
    Recipe node;
    const Recipe *matrix;
    const Recipe *lengths;
    uint64_t columns;
    float *factors; /* for each column, once measured; NULL if rows are scaled */
    Once measured;
} Rescale;

static float factor_for(float length, double squares)
{
    return length / (float)sqrt(squares);
}

/* Processors differ in the NaN that they make. */
static float scaled(float value, float factor)
{
    float product = value * factor;
    return isnan(product) ? NAN : product;
}

static uint64_t row_bytes(const Rescale *self)
{
    return self->columns * sizeof(float);
}

/* In scratch memory; NULL on failure. */
static float *load_floats(Reading *reading, Range range)
{
    float *values = scratch_take(range.size, reading->error);
    return values && range_copy(reading, range, values) ? values : NULL;
}

static void rescale_describe(Range range, Hash *hash)
{
    hash_number(hash, ((const Rescale *)range.of)->columns);
}

/* ---- Rows ---- */

static double sum_of_squares(const float *values, size_t count)
{
    double sums[4] = {0};
    size_t i = 0;
    for (; i + 4 <= count; i += 4)
        for (size_t lane = 0; lane < 4; lane++)
            sums[lane] += (double)values[i + lane] * values[i + lane];
    for (; i < count; i++)
        sums[0] += (double)values[i] * values[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

static Range whole_rows(Range range)
{
    const Rescale *self = (const Rescale *)range.of;
    return range_of_items(range, row_bytes(self), self->matrix, row_bytes(self));
}

static Range lengths_of_rows(Range range)
{
    const Rescale *self = (const Rescale *)range.of;
    return range_of_items(range, row_bytes(self), self->lengths, sizeof(float));
}

static bool rows_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    size_t columns = ((const Rescale *)node)->columns;
    Range range = {node, first * sizeof(float), count * sizeof(float)};
    float *values = load_floats(reading, whole_rows(range));
    const float *lengths = values ? load_floats(reading, lengths_of_rows(range)) : NULL;
    if (!lengths)
        return false;
    for (size_t i = 0; i < howmany(first % columns + count, columns); i++) {
        float *row = values + i * columns;
        float factor = factor_for(lengths[i], sum_of_squares(row, columns));
        for (size_t column = 0; column < columns; column++)
            row[column] = scaled(row[column], factor);
    }
    memcpy(out, values + first % columns, range.size);
    return reading_ran_kernel(reading, true, range.size);
}

static bool rows_read(Reading *reading, Range range, Output *out)
{
    return read_items(reading, range, out, sizeof(float), BAND / sizeof(float), rows_items);
}

static bool rows_inputs(Range range, Visit *visit, void *context)
{
    return visit(context, whole_rows(range), 1) && visit(context, lengths_of_rows(range), 1);
}

static const Kind rows_kind = {
    .name = "rescale rows",
    .read = rows_read,
    .inputs = rows_inputs,
    .describe = rescale_describe,
};

/* ---- Columns ---- */

static bool add_squares(Reading *reading, const Rescale *self, Range band, double *squares)
{
    SCRATCH_SCOPE;
    const float *values = reading_goes_on(reading) ? load_floats(reading, band) : NULL;
    if (!values)
        return false;
    size_t column = band.offset / sizeof(float) % self->columns;
    for (size_t i = 0; i < band.size / sizeof(float); i++) {
        squares[column] += (double)values[i] * values[i];
        column = column + 1 < self->columns ? column + 1 : 0;
    }
    return true;
}

static bool measure_columns(Reading *reading, const Rescale *self)
{
    SCRATCH_SCOPE;
    const float *lengths = load_floats(reading, range_all(self->lengths));
    double *squares = lengths ? scratch_take(self->columns * sizeof *squares, reading->error) : NULL;
    if (!squares)
        return false;
    memset(squares, 0, self->columns * sizeof *squares);
    for (Range rest = range_all(self->matrix); rest.size;)
        if (!add_squares(reading, self, range_take(&rest, BAND), squares))
            return false;
    for (size_t i = 0; i < self->columns; i++)
        self->factors[i] = factor_for(lengths[i], squares[i]);
    return reading_check(reading);
}

static bool columns_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Rescale *self = (const Rescale *)node;
    float *values = load_floats(reading, (Range){self->matrix, first * sizeof(float), count * sizeof(float)});
    if (!values)
        return false;
    for (size_t i = 0, column = first % self->columns; i < count; i++) {
        values[i] = scaled(values[i], self->factors[column]);
        column = column + 1 < self->columns ? column + 1 : 0;
    }
    memcpy(out, values, count * sizeof(float));
    return reading_ran_kernel(reading, true, count * sizeof(float));
}

static bool columns_read(Reading *reading, Range range, Output *out)
{
    Rescale *self = (Rescale *)range.of;
    if (once_claim(&self->measured)) {
        bool ok = measure_columns(reading, self);
        once_finish(&self->measured, ok);
        if (!ok)
            return false;
    }
    return read_items(reading, range, out, sizeof(float), BAND / sizeof(float), columns_items);
}

static bool columns_inputs(Range range, Visit *visit, void *context)
{
    const Rescale *self = (const Rescale *)range.of;
    return visit(context, range_all(self->matrix), 1) && visit(context, range_all(self->lengths), 1);
}

/* Asking for the whole matrix again with each of its parts would be quadratic. */
static void columns_prefetch(Reading *reading, Range range)
{
    range.of = ((const Rescale *)range.of)->matrix;
    range_prefetch(reading, range);
}

static const Kind columns_kind = {
    .name = "rescale columns",
    .read = columns_read,
    .inputs = columns_inputs,
    .describe = rescale_describe,
    .prefetch = columns_prefetch,
};

/* ---- Making ---- */

static Rescale *rescale_new(Arena *arena, const Kind *kind, const Recipe *matrix, const Recipe *lengths)
{
    if (!matrix->size || !lengths->size || lengths->size % sizeof(float) || matrix->size % lengths->size)
        refuse("a matrix to be rescaled does not have one float32 length for each row or column");
    Rescale *self = NEW_NODE(arena, Rescale, kind, matrix->size);
    self->node.flags = IS_COMPUTED;
    self->matrix = node_adopt(&self->node, matrix);
    self->lengths = node_adopt(&self->node, lengths);
    return self;
}

const Recipe *recipe_rescale_rows(Arena *arena, const Recipe *matrix, const Recipe *lengths)
{
    Rescale *self = rescale_new(arena, &rows_kind, matrix, lengths);
    self->columns = matrix->size / lengths->size;
    return &self->node;
}

const Recipe *recipe_rescale_columns(Arena *arena, const Recipe *matrix, const Recipe *lengths)
{
    Rescale *self = rescale_new(arena, &columns_kind, matrix, lengths);
    self->columns = lengths->size / sizeof(float);
    self->factors = NEW_ARRAY(arena, float, self->columns);
    return &self->node;
}
