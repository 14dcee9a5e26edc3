/* GGUF's types: blocks along the last axis, each with its scales. The values are bytes. */
#include "reshard/codec/codec.h"

static Encoded encode(Arena *arena, const Codec *codec, const Logical *tensor, const CodecOptions *options,
                      const char *label)
{
    (void)options;
    Shape shape = tensor->shape;
    int64_t *row = &shape.size[shape.axes - 1];
    *row = *row / codec->block[1] * (int64_t)kernel_block_bytes(codec->format);
    const Recipe *blocks =
        recipe_encode_blocks(arena, logical_bytes(arena, tensor), tensor->dtype, codec->format, label);
    return (Encoded){logical_flat(arena, blocks, UINT8, &shape), NULL};
}

static const Logical *decode(Arena *arena, const Codec *codec, Encoded encoded, const CodecOptions *options)
{
    (void)options;
    Shape shape = encoded.values->shape;
    int64_t *row = &shape.size[shape.axes - 1];
    *row = *row / (int64_t)kernel_block_bytes(codec->format) * codec->block[1];
    return logical_flat(arena,
                        recipe_decode_blocks(arena, logical_bytes(arena, encoded.values), codec->format),
                        FLOAT32, &shape);
}

#define BLOCKS(name, kind, columns, number, instead)                                          \
    {                                                                                         \
        name, CODEC_FOR_GGUF, .block = {1, columns}, .format = (kind), .gguf_type = (number), \
                              .fallback = (instead), .encode = encode, .decode = decode       \
    }

const Codec q8_0_codec = BLOCKS("q8_0", KERNEL_Q8_0, 32, 8, NULL);
const Codec q4_0_codec = BLOCKS("q4_0", KERNEL_Q4_0, 32, 2, NULL);
static const Codec q5_0_codec = BLOCKS("q5_0", KERNEL_Q5_0, 32, 6, NULL);
static const Codec q5_1_codec = BLOCKS("q5_1", KERNEL_Q5_1, 32, 7, NULL);
static const Codec q4_k_codec = BLOCKS("q4_k", KERNEL_Q4_K, 256, 12, "q5_0");
static const Codec q5_k_codec = BLOCKS("q5_k", KERNEL_Q5_K, 256, 13, "q5_1");
const Codec q6_k_codec = BLOCKS("q6_k", KERNEL_Q6_K, 256, 14, "q8_0");

/* A mix of the types above; the target's rules file says which tensor gets which. */
const Codec q4_k_m_codec = {.name = "q4_k_m", .use = CODEC_FOR_GGUF};

const Codec *codec_of_gguf_type(const char *name)
{
    static const Codec *const types[] = {&q8_0_codec, &q4_0_codec, &q5_0_codec, &q5_1_codec,
                                         &q4_k_codec, &q5_k_codec, &q6_k_codec};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (!strcmp(types[i]->name, name))
            return types[i];
    return NULL;
}
