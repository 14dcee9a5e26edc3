/* Integers with a scale for each row, as float16. An item is what one byte of them turns into. */
#include "reshard/recipe/input.h"

enum { HALF = 2 }; /* bytes in a float16 */

typedef struct {
    Recipe node;
    Quantized input;
    uint64_t row_bytes; /* of the integers */
    int bits;
} Dequantize;

static size_t values_per_byte(const Dequantize *self)
{
    return self->bits == 4 ? 2 : 1;
}

static Range scales_for(const Dequantize *self, Range values)
{
    return range_of_items(values, self->row_bytes, self->input.scales, HALF);
}

static bool dequantize_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Dequantize *self = (const Dequantize *)node;
    Range values = {self->input.values, first, count};
    Range scale_range = scales_for(self, values);
    void *scales = scratch_take(scale_range.size, reading->error);
    KernelInput in;
    if (!scales || !range_copy(reading, scale_range, scales) || !input_from_range(reading, values, &in))
        return false;
    size_t packed = values_per_byte(self);
    KernelGroups rows = {self->row_bytes * packed, first % self->row_bytes * packed};
    bool ok = kernel_dequantize(reading_device(reading), out, KERNEL_FP16, &in, self->bits, rows, scales);
    return reading_ran_kernel(reading, ok, count * packed * HALF);
}

static bool dequantize_read(Reading *reading, Range range, Output *out)
{
    size_t item = values_per_byte((const Dequantize *)range.of) * HALF;
    return read_items(reading, range, out, item, STEP / item, dequantize_items);
}

static bool dequantize_inputs(Range range, Visit *visit, void *context)
{
    const Dequantize *self = (const Dequantize *)range.of;
    Range values = range_of_items(range, values_per_byte(self) * HALF, self->input.values, 1);
    return visit(context, values, 1) && visit(context, scales_for(self, values), 1);
}

static void dequantize_describe(Range range, Hash *hash)
{
    const Dequantize *self = (const Dequantize *)range.of;
    hash_number(hash, self->row_bytes);
    hash_number(hash, (uint64_t)self->bits);
}

static const Kind dequantize_kind = {
    .name = "dequantize",
    .read = dequantize_read,
    .inputs = dequantize_inputs,
    .describe = dequantize_describe,
};

const Recipe *recipe_dequantize_rows(Arena *arena, Quantized input, uint64_t rows, int bits)
{
    if ((bits != 4 && bits != 8) || rows == 0 || input.values->size % rows ||
        input.scales->size != size_product(rows, HALF))
        refuse("a quantized weight does not have one float16 scale for each row of 4 or 8 bits");
    Dequantize *self = NEW_NODE(arena, Dequantize, &dequantize_kind, 0);
    self->node.traits = IS_COMPUTED;
    self->input = (Quantized){node_adopt(&self->node, input.values), node_adopt(&self->node, input.scales)};
    self->row_bytes = input.values->size / rows;
    self->bits = bits;
    self->node.size = size_product(input.values->size, values_per_byte(self) * HALF);
    return &self->node;
}
