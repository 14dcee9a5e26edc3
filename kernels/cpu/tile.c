#include "kernels/cpu/tile.h"

#include "kernels/cursor.h"

#include <string.h>

Tiling tiling_plan(const Job *job, size_t capacity)
{
    KernelMatrix matrix = job->matrix;
    size_t matrix_size = matrix.rows * matrix.columns * matrix.item_size;
    Tiling tiling = {
        .shape = {job->inputs->length / matrix_size, matrix.rows, matrix.columns, matrix.item_size},
        .step = {1, 1, 1, size_min(matrix.item_size, capacity)},
        .count = 1,
    };
    size_t items = capacity / tiling.step[AXIS_BYTE];

    /* As square as the matrix allows, so that both reads and writes come in long runs. */
    size_t side = 1;
    while (4 * side * side <= items)
        side *= 2;
    tiling.step[AXIS_COLUMN] = size_min(matrix.columns, items / size_min(matrix.rows, side));
    tiling.step[AXIS_ROW] = size_min(matrix.rows, items / tiling.step[AXIS_COLUMN]);
    if (matrix_size <= capacity) {
        tiling.step[AXIS_MATRIX] = capacity / matrix_size;
        tiling.step[AXIS_ROW] = matrix.rows;
        tiling.step[AXIS_COLUMN] = matrix.columns;
    }
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        tiling.count *= divide_up(tiling.shape[axis], tiling.step[axis]);
    return tiling;
}

Tile tiling_tile(const Tiling *tiling, size_t index)
{
    Tile tile;
    for (int axis = AXIS_COUNT - 1; axis >= 0; axis--) {
        size_t count = divide_up(tiling->shape[axis], tiling->step[axis]);
        tile.start[axis] = index % count * tiling->step[axis];
        tile.size[axis] = size_min(tiling->step[axis], tiling->shape[axis] - tile.start[axis]);
        index /= count;
    }
    return tile;
}

size_t tile_bytes(const Tile *tile)
{
    return tile->size[AXIS_MATRIX] * tile->size[AXIS_ROW] * tile->size[AXIS_COLUMN] * tile->size[AXIS_BYTE];
}

size_t tile_input_offset(const Tile *tile, const Job *job)
{
    size_t line = tile->start[AXIS_MATRIX] * job->matrix.rows + tile->start[AXIS_ROW];
    size_t item = line * job->matrix.columns + tile->start[AXIS_COLUMN];
    return item * job->matrix.item_size + tile->start[AXIS_BYTE];
}

size_t tile_output_offset(const Tile *tile, const Job *job)
{
    size_t line = tile->start[AXIS_MATRIX] * job->matrix.columns + tile->start[AXIS_COLUMN];
    size_t item = line * job->matrix.rows + tile->start[AXIS_ROW];
    return item * job->matrix.item_size + tile->start[AXIS_BYTE];
}

void tile_gather(const Tile *tile, const Job *job, uint8_t *buffer)
{
    size_t run = tile->size[AXIS_COLUMN] * tile->size[AXIS_BYTE];
    size_t gap = job->matrix.columns * job->matrix.item_size - run;
    Cursor cursor = cursor_at(job->inputs, tile_input_offset(tile, job));
    if (gap == 0) {
        cursor_copy(&cursor, buffer, tile_bytes(tile));
        return;
    }
    for (size_t row = 0; row < tile->size[AXIS_ROW]; row++) {
        cursor_copy(&cursor, buffer + row * run, run);
        cursor_skip(&cursor, gap);
    }
}
