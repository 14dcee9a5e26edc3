/* The number formats of quant=. A codec turns a matrix of floats into codes and scales; the writer names
 * them. Each kind is one file here, and each name one row of the table in codec.c. */
#pragma once

#include "reshard/tensor/logical.h"

typedef struct {
    const Logical *values;
    const Logical *scales; /* NULL if they are among the values */
} Encoded;

/* What a codec needs to know of the view. */
typedef struct {
    int bits, groups;
    bool extra_grouping;
    int mp;             /* the matrix is one of this many pieces */
    int64_t group_size; /* in place of the codec's `block` of columns, unless 0 */
} CodecOptions;

/* Which writers accept it. */
typedef enum { CODEC_FOR_SHARDS, CODEC_FOR_HF, CODEC_FOR_GGUF } CodecUse;

typedef struct Codec Codec;

struct Codec {
    const char *name;
    CodecUse use;
    int values_per_byte; /* of adjacent columns; 0 in GGUF's blocks */
    int64_t block[2];    /* the rows and columns that share a scale; 0 for all */

    /* Whether a scale belongs instead to a run of the flattened matrix, as bits=, groups= and extra_grouping=
     * say. */
    bool is_grouped;

    KernelScheme scheme; /* for a Hugging Face folder */

    KernelBlock format; /* for GGUF, with its number there */
    uint32_t gguf_type;
    const char *fallback; /* the type for rows that make no whole blocks; NULL for float16 */

    /* Why it cannot encode a matrix of this shape, and the option that fixes that; NULL if it can. May itself
     * be NULL. */
    const char *(*problem)(Arena *arena, const Shape *shape, const CodecOptions *options);

    /* `label` names the matrix if a read fails. */
    Encoded (*encode)(Arena *arena, const Codec *codec, const Logical *matrix, const CodecOptions *options,
                      const char *label);

    /* The floats that a reader makes of them. */
    const Logical *(*decode)(Arena *arena, const Codec *codec, Encoded encoded, const CodecOptions *options);
};

extern const Codec int8_codec, row8_codec, row4_codec;
extern const Codec fp8_codec, fp8_block_codec, w8a16_codec, w4a16_codec;
extern const Codec q8_0_codec, q4_0_codec, q4_k_m_codec, q6_k_codec;

/* NULL if there is none. */
const Codec *codec_named(const char *name);

/* "int8|row8|row4|..." */
const char *codec_names(Arena *arena);

/* A type that a tensor of a GGUF file may have, such as "q5_k"; NULL if there is none. */
const Codec *codec_of_gguf_type(const char *name);
