/* The table of ckptfs's own options, for the parsers of option lists and of view names. */
#pragma once

#include "reshard/options/options.h"

/* A row for each option: its key, its name, and how key_set() stores its `value` in the `options`, or in
 * their `view`, `source` or `runtime`. Those of the view come first. Loops go over runs of adjacent keys,
 * such as KEY_MP to KEY_DP, so the order counts. */
#define OPTION_TABLE(ROW)                                                                               \
    ROW(KEY_MP, "mp", view->mp = value_number(value, 1, MAX_RANKS))                                     \
    ROW(KEY_PP, "pp", view->pp = value_number(value, 1, MAX_STAGES))                                    \
    ROW(KEY_VPP, "vpp", view->vpp = value_number(value, 1, MAX_STAGES))                                 \
    ROW(KEY_EP, "ep", view->ep = value_number(value, 1, MAX_RANKS))                                     \
    ROW(KEY_DP, "dp", view->dp = value_number(value, 1, MAX_RANKS))                                     \
    ROW(KEY_STAGES, "stages", view->stage_bounds = value_bounds(value, view->stages, MAX_STAGES + 1))   \
    ROW(KEY_DTYPE, "dtype", view->dtype = value_dtype(value))                                           \
    ROW(KEY_QUANT, "quant", view->quant = codec_named(value_among(value, codec_names(arena))))          \
    ROW(KEY_BITS, "bits", view->bits = value_number(value, 2, 8))                                       \
    ROW(KEY_GROUPS, "groups", view->groups = value_number(value, 1, 1 << 24))                           \
    ROW(KEY_EXTRA_GROUPING, "extra_grouping", view->extra_grouping = value_is_on(value))                \
    ROW(KEY_OPTIMIZER, "optimizer", view->drop_optimizer = value_choice(value, "keep|drop"))            \
    ROW(KEY_WEIGHTS, "weights", view->master_weights = value_choice(value, "model|master"))             \
    ROW(KEY_LORA, "lora", view->merged_lora = value_choice(value, "merge") == 0)                        \
    ROW(KEY_AS, "as", value_word(value, view->as, sizeof view->as))                                     \
    ROW(KEY_FORMAT, "format", view->format = VIEW_TORCH + value_choice(value, "torch|torch_dist"))      \
    ROW(KEY_DIALECT, "dialect", value_word(value, view->dialect, sizeof view->dialect))                 \
    ROW(KEY_FAMILY, "family", source->family = value->text)                                             \
    ROW(KEY_RULES, "rules", source->rules = value_path(value))                                          \
    ROW(KEY_QKV, "qkv", source->qkv = value_among(value, "blocks|interleaved"))                         \
    ROW(KEY_HEADS, "heads", source->heads = value_number(value, 1, MAX_HEADS))                          \
    ROW(KEY_KV_HEADS, "kv_heads", source->kv_heads = value_number(value, 1, MAX_HEADS))                 \
    ROW(KEY_VOCAB, "vocab", source->vocab = value_number(value, 1, INT32_MAX))                          \
    ROW(KEY_VOCAB_MULTIPLE, "vocab_multiple", source->vocab_multiple = value_number(value, 1, 1 << 20)) \
    ROW(KEY_UNKNOWN, "unknown", source->replicate_unknown = value_choice(value, "refuse|replicate"))    \
    ROW(KEY_REPLICAS, "replicas", source->replicas = value_choice(value, "check|first|mean"))           \
    ROW(KEY_CONFIG, "config", source->config = value_path(value))                                       \
    ROW(KEY_BASE, "base", source->base = value_path(value))                                             \
    ROW(KEY_IGNORE, "ignore", value_names(value, &source->ignored))                                     \
    ROW(KEY_STRICT, "strict", source->strict = value_is_on(value))                                      \
    ROW(KEY_CACHE_DIR, "cache_dir", runtime->cache_dir = value_path(value))                             \
    ROW(KEY_CACHE_MAX, "cache_max", runtime->cache_max = value_size(value))                             \
    ROW(KEY_CACHE, "cache", runtime->cache = value_choice(value, "auto|all|off"))                       \
    ROW(KEY_DEVICE, "device", runtime->device = value_device(value))                                    \
    ROW(KEY_CRC, "crc", options->no_crc = !value_is_on(value))                                          \
    ROW(KEY_IO, "io", options->io = value_choice(value, "auto|direct|cached"))                          \
    ROW(KEY_SAVE, "save", options->save = value_path(value))

#define KEY_OF_ROW(key, name, store) key,
typedef enum { OPTION_TABLE(KEY_OF_ROW) NO_KEY, LAST_VIEW_KEY = KEY_DIALECT } OptionKey;

enum { DEFAULT_BITS = 8, DEFAULT_GROUPS = 64 };

extern const char *const key_names[NO_KEY];

OptionKey key_named(const char *name);

/* Refuses a value that the key does not take. `text` must live as long as `options`. */
void key_set(Arena *arena, Options *options, OptionKey key, const char *text);

static inline bool key_given(const Options *options, OptionKey key)
{
    return options->given >> key & 1;
}
