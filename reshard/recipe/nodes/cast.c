/* One floating type as another. */
#include "reshard/recipe/nodes/input.h"

typedef struct {
    Recipe node;
    const Recipe *input;
    KernelFloat from;
    KernelFloat to;
} Cast;

static bool cast_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Cast *cast = (const Cast *)node;
    size_t item = kernel_float_size(cast->from);
    KernelInput in;
    return input_from_range(reading, (Range){cast->input, first * item, count * item}, &in) &&
           reading_ran_kernel(reading, kernel_cast(reading_device(reading), out, cast->to, &in, cast->from),
                              count * kernel_float_size(cast->to));
}

static bool cast_read(Reading *reading, Range range, Output *out)
{
    const Cast *cast = (const Cast *)range.of;
    return read_items(reading, range, out, kernel_float_size(cast->to),
                      reading_step(reading) / kernel_float_size(cast->from), cast_items);
}

static bool cast_inputs(Range range, Visit *visit, void *context)
{
    const Cast *cast = (const Cast *)range.of;
    return visit(
        context,
        range_of_items(range, kernel_float_size(cast->to), cast->input, kernel_float_size(cast->from)), 1);
}

static void cast_describe(Range range, Hash *hash)
{
    const Cast *cast = (const Cast *)range.of;
    hash_number(hash, cast->from);
    hash_number(hash, cast->to);
}

static const Kind cast_kind = {
    .name = "cast",
    .read = cast_read,
    .inputs = cast_inputs,
    .describe = cast_describe,
};

const Recipe *recipe_cast(Arena *arena, const Recipe *input, const DType *from, const DType *to)
{
    if (from == to)
        return input;
    if (input->size % from->size)
        refuse("the data to be cast is not a whole number of %s elements", from->name);
    Cast *cast = NEW_NODE(arena, Cast, &cast_kind, size_product(input->size / from->size, to->size));
    cast->node.flags = IS_COMPUTED;
    cast->input = node_adopt(&cast->node, input);
    cast->from = kernel_float(from);
    cast->to = kernel_float(to);
    return &cast->node;
}
