#include "kernels/cuda/chunk.h"

#include "kernels/cursor.h"

#include <assert.h>
#include <string.h>

Chunking chunking_plan(const Job *job)
{
    Chunking chunking = {.job = job};
    if (job->formula.operation == OP_TRANSPOSE) {
        chunking.tiling = tiling_plan(job, CHUNK_DATA);
        chunking.count = chunking.tiling.count;
        return chunking;
    }
    size_t in_bits = job->formula.in_bits * job->input_count;
    size_t elements = CHUNK_DATA * 8 / (in_bits > job->formula.out_bits ? in_bits : job->formula.out_bits);
    if (job->groups.size && job->groups.size < elements)
        elements = size_min(elements, (CHUNK_GROUPS - 1) * job->groups.size);
    chunking.elements = elements / GRID_STRIP * GRID_STRIP;
    chunking.count = divide_up(job_elements(job), chunking.elements);
    return chunking;
}

static size_t whole_vectors(size_t size)
{
    return divide_up(size, GRID_VECTOR) * GRID_VECTOR;
}

/* Takes the next `size` bytes of the staged input, and returns their offset. */
static uint32_t reserve(Chunk *chunk, size_t size)
{
    size_t offset = chunk->in_bytes;
    chunk->in_bytes += whole_vectors(size);
    assert(chunk->in_bytes <= CHUNK_IN_BYTES);
    return (uint32_t)offset;
}

static uint32_t stage_bytes(Chunk *chunk, uint8_t *staging, const void *data, size_t size)
{
    uint32_t offset = reserve(chunk, size);
    memcpy(staging + offset, data, size);
    return offset;
}

/* Each input as one contiguous part. */
static void stage_flat(Chunk *chunk, uint8_t *staging, const Job *job, size_t begin, size_t size)
{
    for (size_t i = 0; i < job->input_count; i++) {
        Cursor cursor = cursor_at(&job->inputs[i], begin);
        cursor_copy(&cursor, staging + reserve(chunk, size), size);
    }
    GridPart whole = {.run = (uint32_t)size};
    chunk->grid.replica_stride = (uint32_t)whole_vectors(size);
    chunk->grid.row_size = whole.run;
    chunk->grid.part_count = 1;
    chunk->grid.parts_offset = stage_bytes(chunk, staging, &whole, sizeof whole);
}

static void pack_runs(uint8_t *out, KernelPart part, size_t size)
{
    size_t run = part.stride == part.run ? size : part.run;
    for (size_t row = 0, done = 0; done < size; row++, done += run)
        memcpy(out + done, (const uint8_t *)part.data + row * part.stride, size_min(run, size - done));
}

/* Each part by itself, which for a shard of a merge is one long copy; the GPU interleaves them. Rows are
 * taken to start where the chunk does, so a part that the chunk starts inside becomes the first and the last.
 */
static void stage_parts(Chunk *chunk, uint8_t *staging, Cursor cursor, size_t size)
{
    GridPart parts[CHUNK_PARTS + 1];
    size_t count = 0;
    size_t rows = size / cursor.row_size;
    size_t rest = size % cursor.row_size;
    for (size_t column = 0; column < cursor.row_size;) {
        size_t run = size_min(cursor_run(&cursor), cursor.row_size - column);
        size_t bytes = rows * run + (rest > column ? size_min(run, rest - column) : 0);
        uint32_t offset = reserve(chunk, bytes);
        pack_runs(staging + offset, (KernelPart){cursor_data(&cursor), run, cursor.parts[cursor.part].stride},
                  bytes);
        parts[count++] = (GridPart){(uint32_t)column, (uint32_t)run, offset};
        cursor_skip(&cursor, run);
        column += run;
    }
    chunk->grid.row_size = (uint32_t)cursor.row_size;
    chunk->grid.part_count = (uint32_t)count;
    chunk->grid.parts_offset = stage_bytes(chunk, staging, parts, count * sizeof *parts);
}

static void stage_groups(Chunk *chunk, uint8_t *staging, const Job *job)
{
    size_t position = job->groups.first + chunk->first_element;
    size_t in_first = job->groups.size - position % job->groups.size;
    chunk->first_group = position / job->groups.size;

    /* Groups longer than the chunk are shortened around their one boundary, so that 32 bits will do. */
    KernelGroups groups = {.size = size_min(job->groups.size, chunk->grid.elements)};
    groups.first = groups.size - size_min(in_first, groups.size);
    chunk->grid.group_size = (uint32_t)groups.size;
    chunk->grid.group_first = (uint32_t)groups.first;

    size_t count = kernel_group_count(groups, chunk->grid.elements);
    if (job->formula.operation == OP_ABSMAX) {
        chunk->out_bytes = count * sizeof(float);
        return;
    }
    size_t size = job->formula.operation == OP_QUANTIZE ? sizeof(float) : sizeof(uint16_t);
    const uint8_t *scales = (const uint8_t *)job->scales + chunk->first_group * size;
    chunk->grid.scales_offset = stage_bytes(chunk, staging, scales, count * size);
}

static void stage_elements(Chunk *chunk, uint8_t *staging, const Chunking *chunking, size_t index)
{
    const Job *job = chunking->job;
    chunk->first_element = index * chunking->elements;
    size_t elements = size_min(chunking->elements, job_elements(job) - chunk->first_element);
    chunk->grid.elements = (uint32_t)elements;
    chunk->out_bytes = elements * job->formula.out_bits / 8;

    size_t begin = chunk->first_element * job->formula.in_bits / 8;
    size_t size = elements * job->formula.in_bits / 8;
    Cursor cursor = cursor_at(job->inputs, begin);
    if (job->input_count == 1 && cursor.part_count <= CHUNK_PARTS && cursor.row_size <= size)
        stage_parts(chunk, staging, cursor, size);
    else
        stage_flat(chunk, staging, job, begin, size);
    if (job->groups.size)
        stage_groups(chunk, staging, job);
}

static void stage_tile(Chunk *chunk, uint8_t *staging, const Chunking *chunking, size_t index)
{
    chunk->tile = tiling_tile(&chunking->tiling, index);
    chunk->out_bytes = tile_bytes(&chunk->tile);
    tile_gather(&chunk->tile, chunking->job, staging + reserve(chunk, chunk->out_bytes));
    chunk->grid.elements = (uint32_t)chunk->out_bytes;
    chunk->grid.rows = (uint32_t)chunk->tile.size[AXIS_ROW];
    chunk->grid.columns = (uint32_t)chunk->tile.size[AXIS_COLUMN];
    chunk->grid.item_size = (uint32_t)chunk->tile.size[AXIS_BYTE];
}

Chunk chunk_stage(const Chunking *chunking, size_t index, uint8_t *staging)
{
    const Job *job = chunking->job;
    Chunk chunk = {.grid = {.formula = job->formula, .replica_count = (uint32_t)job->input_count}};
    if (job->formula.operation == OP_TRANSPOSE)
        stage_tile(&chunk, staging, chunking, index);
    else
        stage_elements(&chunk, staging, chunking, index);
    return chunk;
}

void chunk_deliver(const Chunk *chunk, const Job *job, const uint8_t *results)
{
    if (job->formula.operation == OP_TRANSPOSE) {
        tile_scatter(&chunk->tile, job, results);
    } else if (job->formula.operation == OP_ABSMAX) {
        for (size_t i = 0; i < chunk->out_bytes / sizeof(float); i++)
            absmax_raise((float *)job->out + chunk->first_group + i, ((const uint32_t *)results)[i]);
    } else {
        memcpy(job_output_at(job, chunk->first_element), results, chunk->out_bytes);
    }
}
