#include "reshard/recipe/nodes/input.h"

#include <string.h>

enum { SHORT_STRIDE = 256 };

bool input_from_range(Reading *reading, Range range, KernelInput *in)
{
    *in = (KernelInput){0};
    Range deepest = range_narrow(range);
    if (deepest.of->kind->window && !deepest.of->kind->window(reading, deepest, in))
        return false;
    if (in->parts)
        return true;

    Output out;
    if (!output_open(&out, range.size, reading->error) || !range_read(reading, range, &out))
        return false;
    KernelPart *parts = scratch_take((size_t)out.count * sizeof *parts, reading->error);
    if (!parts)
        return false;
    for (int i = 0; i < out.count; i++)
        parts[i] = (KernelPart){out.pieces[i].iov_base, out.pieces[i].iov_len, 0};
    *in = (KernelInput){parts, (size_t)out.count, 0, range.size};
    return true;
}

static bool stage_row_by_row(Reading *reading, RowPart part, size_t rows, char *out)
{
    for (size_t row = 0; row < rows; row++, part.offset += part.stride)
        if (!range_copy(reading, row_part_span(part, 1), out + row * part.run))
            return false;
    return true;
}

/* Follows the first rows down to the deepest node in which they are still strided runs. Returns how many. */
static size_t narrow_rows(RowPart *part, size_t rows)
{
    for (;;) {
        Range span = range_narrow(row_part_span(*part, rows));
        part->from = span.of;
        part->offset = span.offset;
        size_t count = span.of->kind->narrow_rows ? span.of->kind->narrow_rows(part, rows) : 0;
        if (!count)
            return rows;
        rows = count;
    }
}

/* A strip through joined pieces lies in memory a block of rows at a time. */
static bool stage_by_blocks(Reading *reading, RowPart part, size_t rows, char *out)
{
    for (size_t count; rows; rows -= count, part.offset += count * part.stride, out += count * part.run) {
        RowPart block = part;
        const char *bytes;
        count = narrow_rows(&block, rows);
        if (!range_locate(reading, row_part_span(block, count), count * block.run, &bytes))
            return false;
        for (size_t row = 0; bytes && row < count; row++)
            memcpy(out + row * block.run, bytes + row * block.stride, block.run);
        if (!bytes && !stage_row_by_row(reading, block, count, out))
            return false;
    }
    return true;
}

/* Short runs that lie close together are cheaper to read with the gaps between them. */
static bool stage_with_gaps(Reading *reading, RowPart part, size_t rows, char *out)
{
    size_t batch = STEP / MAX(part.stride, part.run);
    for (size_t done = 0; done < rows; done += batch, part.offset += batch * part.stride) {
        SCRATCH_SCOPE;
        size_t count = MIN(batch, rows - done);
        Range span = row_part_span(part, count);
        char *bytes = scratch_take(span.size, reading->error);
        if (!bytes || !range_copy(reading, span, bytes))
            return false;
        KernelInput in = {&(KernelPart){bytes, part.run, part.stride}, 1, 0, count * part.run};
        if (!reading_ran_kernel(reading, kernel_gather(reading_device(reading), out + done * part.run, &in),
                                0))
            return false;
    }
    return true;
}

bool input_from_rows(Reading *reading, RowPart part, size_t rows, KernelPart *in)
{
    const char *bytes;
    if (!range_locate(reading, row_part_span(part, rows), rows * part.run, &bytes))
        return false;
    if (bytes) {
        *in = (KernelPart){bytes, part.run, part.stride};
        return true;
    }

    char *staged = scratch_take(rows * part.run, reading->error);
    if (!staged)
        return false;
    *in = (KernelPart){staged, part.run, part.run};
    if (part.stride == part.run)
        return range_copy(reading, row_part_span(part, rows), staged);
    if (MAX(part.stride, part.run) <= SHORT_STRIDE)
        return stage_with_gaps(reading, part, rows, staged);
    return stage_by_blocks(reading, part, rows, staged);
}
