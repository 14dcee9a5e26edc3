#include "reshard/tensor/scaled.h"

#include <sys/param.h>

typedef struct {
    Logical logical;
    ScaledMatrix matrix; /* with tiles of equal width, and scales of two axes */
} Dequantized;

static int64_t codes_per_element(const ScaledMatrix *matrix)
{
    return 8 * matrix->codes->dtype->size / kernel_code_bits(matrix->code);
}

static int64_t tile_side(const ScaledMatrix *matrix, int axis)
{
    int64_t whole = axis == ROWS ? matrix->codes->shape.size[ROWS] : matrix->columns;
    return matrix->tile[axis] ? MIN(matrix->tile[axis], whole) : whole;
}

Shape scaled_tiles(const ScaledMatrix *matrix)
{
    return (Shape){2,
                   {howmany(matrix->codes->shape.size[ROWS], tile_side(matrix, ROWS)),
                    howmany(matrix->columns, tile_side(matrix, COLUMNS))}};
}

/* The box is widened to whole tiles or, if one tile is as wide as the matrix, to whole elements of codes. */
static const Recipe *select_dequantized(Arena *arena, const Logical *self, const Box *box)
{
    const ScaledMatrix *matrix = &((const Dequantized *)self)->matrix;
    int64_t packed = codes_per_element(matrix);
    bool is_one_across = matrix->scales->shape.size[COLUMNS] == 1;
    int64_t step = is_one_across ? packed : tile_side(matrix, COLUMNS);
    int64_t first = box->start[COLUMNS] / step * step;
    int64_t width = roundup(box->start[COLUMNS] + box->shape.size[COLUMNS], step) - first;
    int64_t across = is_one_across ? 1 : width / step;
    int64_t top = box->start[ROWS];
    int64_t rows = box->shape.size[ROWS];
    int64_t height = tile_side(matrix, ROWS);

    Box codes = {{top, first / packed}, {2, {rows, width / packed}}};
    Box scales = {{top / height, is_one_across ? 0 : first / step},
                  {2, {howmany(top % height + rows, height), across}}};
    Quantized stored = {logical_select(arena, matrix->codes, &codes),
                        logical_select(arena, matrix->scales, &scales)};
    Decoding decoding = {matrix->code,
                         matrix->scales->dtype,
                         {(uint64_t)height, (uint64_t)(width / across), (uint64_t)across},
                         (uint64_t)(top % height)};
    const Logical *floats = logical_flat(arena, recipe_dequantize(arena, stored, decoding, self->dtype),
                                         self->dtype, &(Shape){2, {rows, width}});
    return logical_select(arena, floats, &(Box){{0, box->start[COLUMNS] - first}, box->shape});
}

/* The matrix of `count` columns of tiles, from the one at `first`. */
static const Logical *dequantize_tiles(Arena *arena, ScaledMatrix matrix, int64_t first, int64_t count,
                                       const DType *to)
{
    int64_t side = tile_side(&matrix, COLUMNS);
    int64_t packed = codes_per_element(&matrix);
    matrix.columns = MIN(count * side, matrix.columns - first * side);
    matrix.codes =
        logical_narrow(arena, matrix.codes, COLUMNS, first * side / packed, howmany(matrix.columns, packed));
    matrix.scales = logical_narrow(arena, matrix.scales, COLUMNS, first, count);
    Dequantized *self = NEW(arena, Dequantized);
    *self = (Dequantized){{select_dequantized, to, {2, {matrix.codes->shape.size[ROWS], matrix.columns}}},
                          matrix};
    return &self->logical;
}

const Logical *logical_dequantize(Arena *arena, ScaledMatrix matrix, const DType *to)
{
    Shape tiles = scaled_tiles(&matrix);
    int64_t across = tiles.size[COLUMNS];
    if (across > 1 && tile_side(&matrix, COLUMNS) % codes_per_element(&matrix))
        refuse("a quantized weight has groups that end within a word of its codes; give an unquantized copy");
    if (!shape_equal(&matrix.scales->shape, &tiles))
        matrix.scales = logical_reshape(arena, matrix.scales, &tiles);
    if (matrix.columns % tile_side(&matrix, COLUMNS) == 0)
        return dequantize_tiles(arena, matrix, 0, across, to);
    const Logical *parts[] = {dequantize_tiles(arena, matrix, 0, across - 1, to),
                              dequantize_tiles(arena, matrix, across - 1, 1, to)};
    return logical_join(arena, parts, COUNT_OF(parts), COLUMNS);
}
