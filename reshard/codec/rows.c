/* GLM-130B's scheme: one float16 scale a row. At 4 bits a byte holds two columns, the first in its high half.
 */
#include "reshard/codec/codec.h"
#include "reshard/tensor/scaled.h"

static int bits_of(const Codec *codec)
{
    return 8 / codec->values_per_byte;
}

static Encoded encode(Arena *arena, const Codec *codec, const Logical *matrix, const CodecOptions *options,
                      const char *label)
{
    (void)options;
    Shape shape = matrix->shape;
    Quantized rows = recipe_quantize_rows(arena, logical_bytes(arena, matrix), matrix->dtype,
                                          (uint64_t)shape.size[ROWS], bits_of(codec), label);
    shape.size[COLUMNS] /= codec->values_per_byte;
    return (Encoded){logical_flat(arena, rows.values, INT8, &shape),
                     logical_flat(arena, rows.scales, FLOAT16, &(Shape){1, {shape.size[ROWS]}})};
}

static const Logical *decode(Arena *arena, const Codec *codec, Encoded encoded, const CodecOptions *options)
{
    (void)options;
    ScaledMatrix matrix = {encoded.values,
                           encoded.scales,
                           bits_of(codec) == 4 ? KERNEL_INT4 : KERNEL_INT8,
                           encoded.values->shape.size[COLUMNS] * codec->values_per_byte,
                           {1, 0}};
    return logical_dequantize(arena, matrix, FLOAT16);
}

const Codec row8_codec = {
    .name = "row8", .values_per_byte = 1, .block = {1, 0}, .encode = encode, .decode = decode};
const Codec row4_codec = {
    .name = "row4", .values_per_byte = 2, .block = {1, 0}, .encode = encode, .decode = decode};
