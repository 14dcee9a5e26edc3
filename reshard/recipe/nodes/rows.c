/* Rows made of strided runs: columns cut out of a matrix, or matrices joined side by side. */
#include "reshard/recipe/nodes/input.h"
#include "reshard/recipe/runtime.h"

enum {
    LONG_RUN = 2048,     /* from here on, pointing at runs beats gathering them */
    WIDE_GAP = 64 << 10, /* a gap between runs that storage is better off skipping */
};

typedef struct {
    Recipe node;
    uint64_t width;
    size_t count;
    RowPart parts[]; /* none is empty */
} Rows;

static RowPart from_row(RowPart part, uint64_t row)
{
    part.offset += row * part.stride;
    return part;
}

/* Splits off up to `most` whole rows, or else what lies in the current row. */
static Range take_rows(Range *range, uint64_t most)
{
    uint64_t width = ((const Rows *)range->of)->width;
    uint64_t skip = range->offset % width;
    return range_take(range,
                      skip || range->size < width ? width - skip : MIN(range->size / width, most) * width);
}

/* Visits the runs of a range one by one, in order. */
static bool visit_runs(Range range, Visit *visit, void *context)
{
    const Rows *rows = (const Rows *)range.of;
    uint64_t skip = range.offset % rows->width;
    for (uint64_t row = range.offset / rows->width; range.size; row++) {
        for (size_t i = 0; i < rows->count && range.size; i++) {
            Range run = row_part_span(from_row(rows->parts[i], row), 1);
            skip -= range_take(&run, skip).size;
            run.size = range_take(&range, run.size).size;
            if (run.size && !visit(context, run, 1))
                return false;
        }
    }
    return true;
}

static bool visit_part(RowPart part, uint64_t count, Visit *visit, void *context)
{
    if (part.stride < part.run + WIDE_GAP) {
        Range span = row_part_span(part, count);
        return visit(context, span, MIN(1, (double)(count * part.run) / (double)span.size));
    }
    for (uint64_t row = 0; row < count; row++)
        if (!visit(context, row_part_span(from_row(part, row), 1), 1))
            return false;
    return true;
}

static bool rows_inputs(Range range, Visit *visit, void *context)
{
    const Rows *rows = (const Rows *)range.of;
    bool ok = true;
    while (ok && range.size) {
        Range block = take_rows(&range, UINT64_MAX);
        uint64_t count = block.size / rows->width;
        if (count == 0)
            ok = visit_runs(block, visit, context);
        for (size_t i = 0; ok && count && i < rows->count; i++)
            ok = visit_part(from_row(rows->parts[i], block.offset / rows->width), count, visit, context);
    }
    return ok;
}

static bool read_runs(Reading *reading, Range range, Output *out)
{
    return visit_runs(range, read_visited, &(Destination){reading, out});
}

static bool gather_rows(Reading *reading, Range range, Output *out)
{
    SCRATCH_SCOPE;
    const Rows *rows = (const Rows *)range.of;
    KernelPart *parts = scratch_take(rows->count * sizeof *parts, reading->error);
    if (!parts)
        return false;
    for (size_t i = 0; i < rows->count; i++) {
        RowPart part = from_row(rows->parts[i], range.offset / rows->width);
        if (!input_from_rows(reading, part, range.size / rows->width, &parts[i]))
            return false;
    }
    KernelInput in = {parts, rows->count, 0, range.size};
    return reading_ran_kernel(
        reading, kernel_gather(reading_device(reading), output_reserve(out, range.size), &in), 0);
}

static bool rows_read(Reading *reading, Range range, Output *out)
{
    const Rows *rows = (const Rows *)range.of;
    bool long_runs = rows->width / rows->count >= LONG_RUN;
    bool banded = range.of->flags & WANTS_BANDS;
    uint64_t step = banded ? BAND : STEP;
    if ((long_runs && !banded) || rows->width > step)
        return read_runs(reading, range, out);
    while (range.size) {
        Range block = take_rows(&range, step / rows->width);
        if (!(block.size < rows->width ? read_runs(reading, block, out) : gather_rows(reading, block, out)))
            return false;
    }
    return true;
}

static bool rows_window(Reading *reading, Range range, KernelInput *in)
{
    const Rows *rows = (const Rows *)range.of;
    uint64_t skip = range.offset % rows->width;
    uint64_t count = howmany(skip + range.size, rows->width);
    KernelPart *parts = scratch_take(rows->count * sizeof *parts, reading->error);
    if (!parts)
        return false;
    for (size_t i = 0; i < rows->count; i++) {
        RowPart part = from_row(rows->parts[i], range.offset / rows->width);
        const char *bytes;
        if (!range_locate(reading, row_part_span(part, count), 0, &bytes))
            return false;
        if (!bytes)
            return true;
        parts[i] = (KernelPart){bytes, part.run, part.stride};
    }
    if (range.of->flags & HAS_SOURCE)
        reading->source_bytes += range.size;
    *in = (KernelInput){parts, rows->count, skip, range.size};
    return true;
}

/* A strip either runs down one of the parts, or along one of its runs. */
static size_t rows_narrow_rows(RowPart *strip, size_t count)
{
    const Rows *rows = (const Rows *)strip->from;
    const RowPart *part = rows->parts;
    uint64_t skip = strip->offset % rows->width;
    for (; skip >= part->run; part++)
        skip -= part->run;
    if (strip->run > part->run - skip)
        return 0;
    bool runs_down = strip->stride % rows->width == 0;
    *strip = (RowPart){part->from, from_row(*part, strip->offset / rows->width).offset + skip,
                       runs_down ? strip->stride / rows->width * part->stride : strip->stride, strip->run};
    return runs_down ? count : rows_within(*strip, count, part->run - skip);
}

static void rows_describe(Range range, Hash *hash)
{
    const Rows *rows = (const Rows *)range.of;
    hash_number(hash, rows->count);
    for (size_t i = 0; i < rows->count; i++) {
        hash_number(hash, rows->parts[i].run);
        hash_number(hash, rows->parts[i].stride);
    }
}

static const Kind rows_kind = {
    .name = "rows",
    .read = rows_read,
    .inputs = rows_inputs,
    .describe = rows_describe,
    .narrow_rows = rows_narrow_rows,
    .window = rows_window,
};

static void add_part(Rows *rows, RowPart part)
{
    RowPart *last = rows->count ? &rows->parts[rows->count - 1] : NULL;
    node_adopt(&rows->node, part.from);
    rows->width = size_sum(rows->width, part.run);
    if (last && last->from == part.from && last->stride == part.stride &&
        last->offset + last->run == part.offset)
        last->run += part.run;
    else
        rows->parts[rows->count++] = part;
}

static const Recipe *single_row(Arena *arena, const Rows *rows)
{
    const Recipe **runs = NEW_ARRAY(arena, const Recipe *, rows->count);
    for (size_t i = 0; i < rows->count; i++)
        runs[i] = recipe_slice(arena, rows->parts[i].from, rows->parts[i].offset, rows->parts[i].run);
    return recipe_concat(arena, runs, rows->count);
}

const Recipe *recipe_rows(Arena *arena, const RowPart *parts, size_t count, uint64_t rows)
{
    Rows *made = node_new(arena, sizeof(Rows) + size_product(count, sizeof(RowPart)), &rows_kind, 0);
    for (size_t i = 0; i < count && rows; i++) {
        if (parts[i].run == 0)
            continue;
        require_range(parts[i].from, parts[i].offset,
                      size_sum(size_product(rows - 1, parts[i].stride), parts[i].run));
        add_part(made, parts[i]);
    }
    made->node.size = size_product(made->width, rows);
    if (made->count == 0 || rows == 1)
        return single_row(arena, made);
    if (made->count == 1 && made->parts[0].stride == made->width)
        return recipe_slice(arena, made->parts[0].from, made->parts[0].offset, made->node.size);
    made->node.flags |= IS_STRIDED;
    return &made->node;
}
