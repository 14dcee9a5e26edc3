#include "reshard/recipe/input.h"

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
    return stage_row_by_row(reading, part, rows, staged);
}
