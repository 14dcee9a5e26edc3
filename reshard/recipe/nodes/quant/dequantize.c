/* Codes times their scales. An item is what one byte of codes becomes; a group is one row of a tile. */
#include <math.h>

#include "reshard/recipe/nodes/input.h"

typedef struct {
    Recipe node;
    Quantized input;
    Decoding decoding;
    KernelFloat to;
} Dequantize;

static size_t values_per_byte(const Dequantize *self)
{
    return 8 / kernel_code_bits(self->decoding.code);
}

static size_t item_size(const Dequantize *self)
{
    return values_per_byte(self) * kernel_float_size(self->to);
}

static uint64_t group_bytes(const Dequantize *self)
{
    return self->decoding.tiles.columns / values_per_byte(self);
}

/* The index of the first scale of a group's row. */
static uint64_t row_start(const Decoding *decoding, uint64_t group)
{
    return (group / decoding->tiles.across + decoding->first_row) / decoding->tiles.rows *
           decoding->tiles.across;
}

static Range scales_for(const Dequantize *self, Range codes)
{
    const Decoding *decoding = &self->decoding;
    size_t size = decoding->scale_type->size;
    if (decoding->tiles.rows == 1)
        return range_of_items(codes, group_bytes(self), self->input.scales, size);
    uint64_t first = row_start(decoding, codes.offset / group_bytes(self));
    uint64_t end =
        row_start(decoding, (codes.offset + codes.size - 1) / group_bytes(self)) + decoding->tiles.across;
    return (Range){self->input.scales, first * size, (end - first) * size};
}

static float scale_at(const uint8_t *stored, size_t index, const DType *type)
{
    if (type->size > 1)
        return kernel_float_load(stored, index, kernel_float(type));
    return stored[index] == UINT8_MAX ? NAN : ldexpf(1, stored[index] - 127);
}

/* One for each group that the codes touch, in scratch memory; NULL on failure. */
static const float *read_scales(Reading *reading, const Dequantize *self, Range codes)
{
    const Decoding *decoding = &self->decoding;
    Range range = scales_for(self, codes);
    Range groups = range_of_items(codes, group_bytes(self), NULL, 1);
    uint8_t *stored = scratch_take(range.size, reading->error);
    float *scales = stored ? scratch_take(groups.size * sizeof *scales, reading->error) : NULL;
    if (!scales || !range_copy(reading, range, stored))
        return NULL;
    for (size_t i = 0; i < groups.size;) {
        uint64_t column = (groups.offset + i) % decoding->tiles.across;
        size_t index =
            row_start(decoding, groups.offset + i) + column - range.offset / decoding->scale_type->size;
        for (; column < decoding->tiles.across && i < groups.size; column++)
            scales[i++] = scale_at(stored, index++, decoding->scale_type);
    }
    return scales;
}

static bool dequantize_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Dequantize *self = (const Dequantize *)node;
    Range codes = {self->input.values, first, count};
    const float *scales = read_scales(reading, self, codes);
    KernelInput in;
    if (!scales || !input_from_range(reading, codes, &in))
        return false;
    KernelGroups groups = {self->decoding.tiles.columns, first % group_bytes(self) * values_per_byte(self)};
    bool ok =
        kernel_dequantize(reading_device(reading), out, self->to, &in, self->decoding.code, groups, scales);
    return reading_ran_kernel(reading, ok, count * item_size(self));
}

static bool dequantize_read(Reading *reading, Range range, Output *out)
{
    size_t item = item_size((const Dequantize *)range.of);
    return read_items(reading, range, out, item, reading_step(reading) / item, dequantize_items);
}

static bool dequantize_inputs(Range range, Visit *visit, void *context)
{
    const Dequantize *self = (const Dequantize *)range.of;
    Range codes = range_of_items(range, item_size(self), self->input.values, 1);
    return visit(context, codes, 1) && visit(context, scales_for(self, codes), 1);
}

/* The cache's first format knew only float16 from signed integers, and its keys say no more for those. */
static void dequantize_describe(Range range, Hash *hash)
{
    const Dequantize *self = (const Dequantize *)range.of;
    const Decoding *decoding = &self->decoding;
    hash_number(hash, group_bytes(self));
    hash_number(hash, kernel_code_bits(decoding->code));
    if (decoding->code <= KERNEL_INT4 && decoding->scale_type == FLOAT16 && self->to == KERNEL_FP16 &&
        decoding->tiles.rows == 1)
        return;
    uint64_t others[] = {decoding->code, self->to, decoding->tiles.rows, decoding->tiles.across,
                         decoding->first_row};
    hash_add(hash, others, sizeof others);
    hash_text(hash, decoding->scale_type->name);
}

static const Kind dequantize_kind = {
    .name = "dequantize",
    .read = dequantize_read,
    .inputs = dequantize_inputs,
    .describe = dequantize_describe,
};

const Recipe *recipe_dequantize(Arena *arena, Quantized input, Decoding decoding, const DType *to)
{
    Dequantize *self = NEW_NODE(arena, Dequantize, &dequantize_kind, 0);
    self->node.flags = IS_COMPUTED;
    self->input = (Quantized){node_adopt(&self->node, input.values), node_adopt(&self->node, input.scales)};
    self->decoding = decoding;
    self->to = kernel_float(to);
    self->node.size = size_product(input.values->size, item_size(self));
    if (decoding.scale_type->size > 1)
        kernel_float(decoding.scale_type); /* refuses here, since a read must not */

    uint64_t row_bytes = size_product(group_bytes(self), decoding.tiles.across);
    if (!row_bytes || !decoding.tiles.rows || decoding.tiles.columns % values_per_byte(self) ||
        input.values->size % row_bytes ||
        input.scales->size !=
            size_product(howmany(input.values->size / row_bytes + decoding.first_row, decoding.tiles.rows),
                         size_product(decoding.tiles.across, decoding.scale_type->size)))
        refuse("a quantized weight does not have one scale for each of its rows, groups or blocks");
    return &self->node;
}
