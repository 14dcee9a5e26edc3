/* GGUF's blocks, from floats and back. An item is one block. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "reshard/recipe/nodes/input.h"

typedef struct {
    Recipe node;
    const Recipe *input;
    const char *label;
    KernelBlock format;
    KernelFloat type; /* of the floats */
    size_t item;
    size_t input_item;
} Blocks;

static Range input_of(const Blocks *self, uint64_t first, size_t count)
{
    return (Range){self->input, first * self->input_item, count * self->input_item};
}

static bool encode_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Blocks *self = (const Blocks *)node;
    KernelInput in;
    if (!input_from_range(reading, input_of(self, first, count), &in) ||
        !reading_ran_kernel(reading,
                            kernel_encode(reading_device(reading), out, self->format, &in, self->type),
                            count * self->item))
        return false;
    size_t unsound = kernel_find_unsound_block(out, count, self->format);
    return unsound == count ||
           error_set(reading->error, EIO,
                     "%s cannot be quantized: its block %" PRIu64
                     " holds a NaN, an infinity or a value too large to scale; read it without quant=",
                     self->label, first + unsound);
}

static bool encode_read(Reading *reading, Range range, Output *out)
{
    const Blocks *self = (const Blocks *)range.of;
    size_t step = MAX(reading_step(reading),
                      kernel_block_is_searched(self->format) ? BAND : 0); /* enough for all cores */
    return read_items(reading, range, out, self->item, step / self->input_item, encode_items);
}

static bool decode_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Blocks *self = (const Blocks *)node;
    void *blocks = scratch_take(count * self->input_item, reading->error);
    float *values = blocks ? scratch_take(count * self->item, reading->error) : NULL;
    if (!values || !range_copy(reading, input_of(self, first, count), blocks))
        return false;
    kernel_decode(values, blocks, count, self->format);
    memcpy(out, values, count * self->item); /* which need not be aligned */
    return true;
}

static bool decode_read(Reading *reading, Range range, Output *out)
{
    const Blocks *self = (const Blocks *)range.of;
    return read_items(reading, range, out, self->item, STEP / self->item, decode_items);
}

static bool blocks_inputs(Range range, Visit *visit, void *context)
{
    const Blocks *self = (const Blocks *)range.of;
    return visit(context, range_of_items(range, self->item, self->input, self->input_item), 1);
}

static void blocks_describe(Range range, Hash *hash)
{
    const Blocks *self = (const Blocks *)range.of;
    hash_number(hash, self->format);
    hash_number(hash, self->type);
}

static const Kind encode_kind = {
    .name = "encode blocks",
    .read = encode_read,
    .inputs = blocks_inputs,
    .describe = blocks_describe,
};

static const Kind decode_kind = {
    .name = "decode blocks",
    .read = decode_read,
    .inputs = blocks_inputs,
    .describe = blocks_describe,
};

static Blocks *blocks_new(Arena *arena, const Kind *kind, const Recipe *input, KernelBlock format,
                          KernelFloat type)
{
    size_t floats = kernel_block_elements(format) * kernel_float_size(type);
    Blocks *self = NEW_NODE(arena, Blocks, kind, 0);
    self->node.flags = IS_COMPUTED;
    self->input = node_adopt(&self->node, input);
    self->format = format;
    self->type = type;
    self->item = kind == &encode_kind ? kernel_block_bytes(format) : floats;
    self->input_item = kind == &encode_kind ? floats : kernel_block_bytes(format);
    if (input->size % self->input_item)
        refuse("a tensor of %" PRIu64 " bytes does not make whole blocks", input->size);
    self->node.size = size_product(input->size / self->input_item, self->item);
    return self;
}

const Recipe *recipe_encode_blocks(Arena *arena, const Recipe *input, const DType *dtype, KernelBlock format,
                                   const char *label)
{
    Blocks *self = blocks_new(arena, &encode_kind, input, format, kernel_float(dtype));
    self->label = arena_strdup(arena, label);
    if (kernel_block_is_searched(format))
        self->node.flags |= WANTS_BANDS | IS_COSTLY;
    return &self->node;
}

const Recipe *recipe_decode_blocks(Arena *arena, const Recipe *blocks, KernelBlock format)
{
    return &blocks_new(arena, &decode_kind, blocks, format, KERNEL_FP32)->node;
}
