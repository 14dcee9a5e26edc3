/* The schemes of Hugging Face's folders: FP8, or integers packed into words, with a scale for each tile. */
#include <sys/param.h>

#include "reshard/codec/codec.h"
#include "reshard/tensor/scaled.h"

static KernelQuant quant_of(const Codec *codec, const DType *dtype)
{
    return (KernelQuant){codec->scheme, 8 / codec->values_per_byte, kernel_float(dtype)};
}

static int64_t tile_columns(const Codec *codec, const CodecOptions *options, int64_t columns)
{
    return options->group_size     ? options->group_size
           : codec->block[COLUMNS] ? codec->block[COLUMNS]
                                   : columns;
}

static Encoded encode(Arena *arena, const Codec *codec, const Logical *matrix, const CodecOptions *options,
                      const char *label)
{
    int64_t rows = matrix->shape.size[ROWS];
    int64_t columns = matrix->shape.size[COLUMNS];
    int64_t width = tile_columns(codec, options, columns);
    ScaleTiles tiles = {(uint64_t)codec->block[ROWS], (uint64_t)width, (uint64_t)(columns / width)};
    Quantized stored = recipe_quantize_tiles(arena, logical_bytes(arena, matrix),
                                             quant_of(codec, matrix->dtype), tiles, label);
    const DType *of_values = codec->scheme == KERNEL_PACKED ? INT32 : FLOAT8;
    const DType *of_scales = codec->scheme == KERNEL_FP8_BLOCK ? FLOAT32 : matrix->dtype;
    Shape values = {2, {rows, columns / codec->values_per_byte / of_values->size}};
    Shape scales = {2, {howmany(rows, codec->block[ROWS]), columns / width}};
    return (Encoded){logical_flat(arena, stored.values, of_values, &values),
                     logical_flat(arena, stored.scales, of_scales, &scales)};
}

static const Logical *decode(Arena *arena, const Codec *codec, Encoded encoded, const CodecOptions *options)
{
    int64_t columns =
        encoded.values->shape.size[COLUMNS] * encoded.values->dtype->size * codec->values_per_byte;
    ScaledMatrix matrix = {encoded.values,
                           encoded.scales,
                           kernel_quant_code(quant_of(codec, FLOAT32)),
                           columns,
                           {codec->block[ROWS], tile_columns(codec, options, columns)}};
    return logical_dequantize(arena, matrix, FLOAT32);
}

#define TILES(name, values_per_byte, rows, columns, kind)                                         \
    {                                                                                             \
        name, CODEC_FOR_HF, values_per_byte, {rows, columns}, .scheme = (kind), .encode = encode, \
                                                              .decode = decode                    \
    }

const Codec fp8_codec = TILES("fp8", 1, 1, 0, KERNEL_FP8);
const Codec fp8_block_codec = TILES("fp8_block", 1, 128, 128, KERNEL_FP8_BLOCK);
const Codec w8a16_codec = TILES("w8a16", 1, 1, 128, KERNEL_PACKED);
const Codec w4a16_codec = TILES("w4a16", 2, 1, 128, KERNEL_PACKED);
