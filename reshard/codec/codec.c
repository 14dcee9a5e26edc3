#include "reshard/codec/codec.h"

static const Codec *const codecs[] = {
    &int8_codec,  &row8_codec, &row4_codec, &fp8_codec,    &fp8_block_codec, &w8a16_codec,
    &w4a16_codec, &q8_0_codec, &q4_0_codec, &q4_k_m_codec, &q6_k_codec,
};

const Codec *codec_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(codecs); i++)
        if (!strcmp(codecs[i]->name, name))
            return codecs[i];
    return NULL;
}

const char *codec_names(Arena *arena)
{
    Buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(codecs); i++)
        buffer_printf(arena, &names, "%s%s", i ? "|" : "", codecs[i]->name);
    return names.items;
}
