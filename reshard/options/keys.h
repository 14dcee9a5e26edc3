/* The table of ckptfs's own options, for the parsers of option lists and of view names. */
#pragma once

#include "reshard/options/options.h"

typedef enum {
    KEY_MP,
    KEY_PP,
    KEY_VPP,
    KEY_EP,
    KEY_DP,
    KEY_STAGES,
    KEY_DTYPE,
    KEY_QUANT,
    KEY_BITS,
    KEY_GROUPS,
    KEY_EXTRA_GROUPING,
    KEY_OPTIMIZER,
    KEY_WEIGHTS,
    KEY_LORA,
    KEY_AS,
    KEY_FORMAT,
    KEY_DIALECT,
    LAST_VIEW_KEY = KEY_DIALECT,
    KEY_FAMILY,
    KEY_RULES,
    KEY_QKV,
    KEY_HEADS,
    KEY_KV_HEADS,
    KEY_VOCAB,
    KEY_VOCAB_MULTIPLE,
    KEY_UNKNOWN,
    KEY_REPLICAS,
    KEY_CONFIG,
    KEY_BASE,
    KEY_IGNORE,
    KEY_STRICT,
    LAST_SOURCE_KEY = KEY_STRICT,
    KEY_CACHE_DIR,
    KEY_CACHE_MAX,
    KEY_CACHE,
    KEY_DEVICE,
    KEY_CRC,
    KEY_IO,
    KEY_SAVE,
    NO_KEY,
} OptionKey;

enum { DEFAULT_BITS = 8, DEFAULT_GROUPS = 64 };

extern const char *const key_names[NO_KEY];

OptionKey key_named(const char *name);

/* Refuses a value that the key does not take. `text` must live as long as `options`. */
void key_set(Arena *arena, Options *options, OptionKey key, const char *text);

static inline bool key_given(const Options *options, OptionKey key)
{
    return options->given >> key & 1;
}
