/* DeepSpeed's scheme: the flattened matrix in equal groups, each with one float32 scale. */
#include <inttypes.h>

#include "reshard/codec/codec.h"
#include "reshard/tensor/scaled.h"

/* DeepSpeed detects an MLP by its shape alone, so at some sizes it takes other weights for one. So must we.
 */
static int64_t group_count(const Shape *shape, const CodecOptions *options)
{
    int64_t rows = shape->size[0];
    int64_t columns = shape->size[1];
    bool looks_like_mlp = options->mp * rows == 4 * columns || options->mp * columns == 4 * rows;
    return (int64_t)options->groups * (options->extra_grouping && looks_like_mlp ? 2 : 1);
}

static const char *too_few_elements(Arena *arena, const Shape *shape, const CodecOptions *options)
{
    int64_t groups = group_count(shape, options);
    if (groups <= shape_elements(shape))
        return NULL;
    return arena_printf(arena, "too small for %" PRId64 " groups; give a smaller groups=", groups);
}

/* DeepSpeed makes groups of `elements / groups`; what is left over makes more of them, and a short last one.
 */
static Encoded encode(Arena *arena, const Codec *codec, const Logical *matrix, const CodecOptions *options,
                      const char *label)
{
    (void)codec;
    const Recipe *bytes = logical_bytes(arena, matrix);
    const DType *dtype = matrix->dtype;
    uint64_t group =
        (uint64_t)(shape_elements(&matrix->shape) / group_count(&matrix->shape, options)) * dtype->size;
    uint64_t rest = recipe_size(bytes) % group;
    uint64_t even = recipe_size(bytes) - rest;
    Quantized all = recipe_quantize_groups(arena, recipe_slice(arena, bytes, 0, even), dtype, even / group,
                                           options->bits, label);
    if (rest) {
        Quantized last = recipe_quantize_groups(arena, recipe_slice(arena, bytes, even, rest), dtype, 1,
                                                options->bits, label);
        all = (Quantized){recipe_concat(arena, (const Recipe *[]){all.values, last.values}, 2),
                          recipe_concat(arena, (const Recipe *[]){all.scales, last.scales}, 2)};
    }
    Shape scales = {1, {(int64_t)(recipe_size(all.scales) / FLOAT32->size)}};
    return (Encoded){logical_flat(arena, all.values, INT8, &matrix->shape),
                     logical_flat(arena, all.scales, FLOAT32, &scales)};
}

static const Logical *decode(Arena *arena, const Codec *codec, Encoded encoded, const CodecOptions *options)
{
    (void)codec;
    const Shape *shape = &encoded.values->shape;
    int64_t elements = shape_elements(shape);
    const Logical *row = logical_reshape(arena, encoded.values, &(Shape){2, {1, elements}});
    ScaledMatrix matrix = {
        row, encoded.scales, KERNEL_INT8, elements, {1, elements / group_count(shape, options)}};
    return logical_reshape(arena, logical_dequantize(arena, matrix, FLOAT32), shape);
}

const Codec int8_codec = {.name = "int8",
                          .values_per_byte = 1,
                          .is_grouped = true,
                          .problem = too_few_elements,
                          .encode = encode,
                          .decode = decode};
