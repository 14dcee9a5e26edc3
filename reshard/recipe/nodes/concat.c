/* Slices and concatenations. */
#include "reshard/recipe/nodes/node.h"

typedef struct {
    Recipe node;
    const Recipe *whole;
    uint64_t offset;
} Slice;

static bool slice_narrow(Range *range)
{
    const Slice *slice = (const Slice *)range->of;
    *range = (Range){slice->whole, slice->offset + range->offset, range->size};
    return true;
}

static bool slice_read(Reading *reading, Range range, Output *out)
{
    slice_narrow(&range);
    return range_read(reading, range, out);
}

static bool slice_inputs(Range range, Visit *visit, void *context)
{
    slice_narrow(&range);
    return visit(context, range, 1);
}

static const Kind slice_kind = {
    .name = "slice",
    .verbatim = true,
    .read = slice_read,
    .inputs = slice_inputs,
    .narrow = slice_narrow,
};

typedef struct {
    const Recipe *recipe; /* never empty */
    uint64_t start;
} Part;

typedef struct {
    Recipe node;
    size_t count;
    Part parts[];
} Concat;

static const Part *part_at(const Concat *concat, uint64_t offset)
{
    size_t low = 0;
    size_t high = concat->count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (concat->parts[middle].start <= offset)
            low = middle;
        else
            high = middle;
    }
    return &concat->parts[low];
}

static bool concat_inputs(Range range, Visit *visit, void *context)
{
    for (const Part *part = part_at((const Concat *)range.of, range.offset); range.size; part++) {
        uint64_t skip = range.offset - part->start;
        uint64_t size = range_take(&range, part->recipe->size - skip).size;
        if (!visit(context, (Range){part->recipe, skip, size}, 1))
            return false;
    }
    return true;
}

static bool concat_narrow(Range *range)
{
    const Part *part = part_at((const Concat *)range->of, range->offset);
    uint64_t skip = range->offset - part->start;
    if (range->size > part->recipe->size - skip)
        return false;
    *range = (Range){part->recipe, skip, range->size};
    return true;
}

static size_t concat_narrow_rows(RowPart *strip, size_t rows)
{
    const Part *part = part_at((const Concat *)strip->from, strip->offset);
    uint64_t skip = strip->offset - part->start;
    rows = rows_within(*strip, rows, part->recipe->size - skip);
    if (rows)
        *strip = (RowPart){part->recipe, skip, strip->stride, strip->run};
    return rows;
}

static const Kind concat_kind = {
    .name = "concat",
    .verbatim = true,
    .read = read_inputs,
    .inputs = concat_inputs,
    .narrow = concat_narrow,
    .narrow_rows = concat_narrow_rows,
};

static bool is_whole(Range range)
{
    return range.size == range.of->size;
}

/* Stops at records and cached recipes, which would lose their meaning if seen through. */
static bool see_through(Range *range)
{
    const Kind *kind = range->of->kind;
    return (kind == &slice_kind || kind == &concat_kind) && kind->narrow(range);
}

const Recipe *recipe_slice(Arena *arena, const Recipe *whole, uint64_t offset, uint64_t size)
{
    require_range(whole, offset, size);
    if (size == 0)
        return recipe_zeros(arena, 0);
    Range range = {whole, offset, size};
    while (!is_whole(range) && see_through(&range))
        continue;
    if (is_whole(range))
        return range.of;

    Slice *slice = NEW_NODE(arena, Slice, &slice_kind, size);
    slice->whole = node_adopt(&slice->node, range.of);
    slice->offset = range.offset;
    return &slice->node;
}

/* One recipe for two slices that touch, or NULL. */
static const Recipe *rejoin(Arena *arena, const Recipe *first, const Recipe *second)
{
    if (first->kind != &slice_kind || second->kind != &slice_kind)
        return NULL;
    const Slice *left = (const Slice *)first;
    const Slice *right = (const Slice *)second;
    if (left->whole != right->whole || left->offset + first->size != right->offset)
        return NULL;
    return recipe_slice(arena, left->whole, left->offset, first->size + second->size);
}

const Recipe *recipe_concat(Arena *arena, const Recipe *const *parts, size_t count)
{
    if (count == 1)
        return parts[0];
    Concat *concat = node_new(arena, sizeof(Concat) + size_product(count, sizeof(Part)), &concat_kind, 0);
    for (size_t i = 0; i < count; i++) {
        if (parts[i]->size == 0)
            continue;
        Part *next = &concat->parts[concat->count];
        const Recipe *joined = concat->count ? rejoin(arena, next[-1].recipe, parts[i]) : NULL;
        if (joined) {
            next[-1].recipe = joined;
        } else {
            *next = (Part){node_adopt(&concat->node, parts[i]), concat->node.size};
            concat->count++;
        }
        concat->node.size = size_sum(concat->node.size, parts[i]->size);
    }
    return concat->count == 1 ? concat->parts[0].recipe : &concat->node;
}
