#include "reshard/options/keys.h"

#include <string.h>

#include "reshard/options/values.h"

enum { MAX_HEADS = 1 << 20, MAX_DEVICE = 1023 };

const char *const key_names[NO_KEY] = {
    [KEY_MP] = "mp",
    [KEY_PP] = "pp",
    [KEY_VPP] = "vpp",
    [KEY_EP] = "ep",
    [KEY_DP] = "dp",
    [KEY_STAGES] = "stages",
    [KEY_DTYPE] = "dtype",
    [KEY_QUANT] = "quant",
    [KEY_BITS] = "bits",
    [KEY_GROUPS] = "groups",
    [KEY_EXTRA_GROUPING] = "extra_grouping",
    [KEY_OPTIMIZER] = "optimizer",
    [KEY_WEIGHTS] = "weights",
    [KEY_LORA] = "lora",
    [KEY_AS] = "as",
    [KEY_FORMAT] = "format",
    [KEY_DIALECT] = "dialect",
    [KEY_FAMILY] = "family",
    [KEY_RULES] = "rules",
    [KEY_QKV] = "qkv",
    [KEY_HEADS] = "heads",
    [KEY_KV_HEADS] = "kv_heads",
    [KEY_VOCAB] = "vocab",
    [KEY_VOCAB_MULTIPLE] = "vocab_multiple",
    [KEY_UNKNOWN] = "unknown",
    [KEY_REPLICAS] = "replicas",
    [KEY_CONFIG] = "config",
    [KEY_BASE] = "base",
    [KEY_IGNORE] = "ignore",
    [KEY_STRICT] = "strict",
    [KEY_CACHE_DIR] = "cache_dir",
    [KEY_CACHE_MAX] = "cache_max",
    [KEY_CACHE] = "cache",
    [KEY_DEVICE] = "device",
    [KEY_CRC] = "crc",
    [KEY_IO] = "io",
    [KEY_SAVE] = "save",
};

OptionKey key_named(const char *name)
{
    if (!strcmp(name, "tp"))
        return KEY_MP;
    OptionKey key = 0;
    while (key < NO_KEY && strcmp(name, key_names[key]) != 0)
        key++;
    return key;
}

static bool is_on(const Value *value)
{
    return value_choice(value, "on|off") == 0;
}

static void set_view(View *view, OptionKey key, const Value *value)
{
    switch (key) {
    case KEY_MP:
        view->mp = (int)value_number(value, 1, MAX_RANKS);
        break;
    case KEY_PP:
        view->pp = (int)value_number(value, 1, MAX_STAGES);
        break;
    case KEY_VPP:
        view->vpp = (int)value_number(value, 1, MAX_STAGES);
        break;
    case KEY_EP:
        view->ep = (int)value_number(value, 1, MAX_RANKS);
        break;
    case KEY_DP:
        view->dp = (int)value_number(value, 1, MAX_RANKS);
        break;
    case KEY_STAGES:
        memset(view->stages, 0, sizeof view->stages);
        view->stage_bounds = value_bounds(value, view->stages, MAX_STAGES + 1);
        break;
    case KEY_DTYPE:
        view->dtype = (const DType *[]){
            FLOAT32, FLOAT16, BFLOAT16}[value_choice(value, "fp32|fp16|bf16|float32|float16|bfloat16") % 3];
        break;
    case KEY_QUANT:
        value_choice(value, codec_names(value->arena));
        view->quant = codec_named(value->text);
        break;
    case KEY_BITS:
        view->bits = (int)value_number(value, 2, 8);
        break;
    case KEY_GROUPS:
        view->groups = (int)value_number(value, 1, 1 << 24);
        break;
    case KEY_EXTRA_GROUPING:
        view->extra_grouping = is_on(value);
        break;
    case KEY_OPTIMIZER:
        view->drop_optimizer = value_choice(value, "keep|drop");
        break;
    case KEY_WEIGHTS:
        view->master_weights = value_choice(value, "model|master");
        break;
    case KEY_LORA:
        view->merged_lora = value_choice(value, "merge") == 0;
        break;
    case KEY_FORMAT:
        view->format = (ViewFormat)(VIEW_TORCH + value_choice(value, "torch|torch_dist"));
        break;
    case KEY_AS:
        value_word(value, view->as, sizeof view->as);
        break;
    default:
        value_word(value, view->dialect, sizeof view->dialect);
    }
}

static void set_source(SourceOptions *source, OptionKey key, const Value *value)
{
    switch (key) {
    case KEY_FAMILY:
        source->family = value->text;
        break;
    case KEY_RULES:
        source->rules = value_path(value);
        break;
    case KEY_QKV:
        source->qkv = value_choice(value, "blocks|interleaved") ? "interleaved" : "blocks";
        break;
    case KEY_HEADS:
        source->heads = value_number(value, 1, MAX_HEADS);
        break;
    case KEY_KV_HEADS:
        source->kv_heads = value_number(value, 1, MAX_HEADS);
        break;
    case KEY_VOCAB:
        source->vocab = value_number(value, 1, INT32_MAX);
        break;
    case KEY_VOCAB_MULTIPLE:
        source->vocab_multiple = value_number(value, 1, 1 << 20);
        break;
    case KEY_UNKNOWN:
        source->replicate_unknown = value_choice(value, "refuse|replicate");
        break;
    case KEY_CONFIG:
        source->config = value_path(value);
        break;
    case KEY_BASE:
        source->base = value_path(value);
        break;
    case KEY_IGNORE:
        value_names(value, &source->ignored);
        break;
    case KEY_STRICT:
        source->strict = is_on(value);
        break;
    default:
        source->replicas = (Replicas)value_choice(value, "check|first|mean");
    }
}

static const char *device_named(const Value *value)
{
    static const char numbered[] = "cuda:";
    if (!strncmp(value->text, numbered, strlen(numbered)))
        value_number(&(Value){value->arena, "device=cuda:N with N", value->text + strlen(numbered)}, 0,
                     MAX_DEVICE);
    else
        value_choice(value, "auto|cpu|cuda|cuda:N");
    return value->text;
}

static void set_mount(Options *options, OptionKey key, const Value *value)
{
    switch (key) {
    case KEY_CACHE_DIR:
        options->runtime.cache_dir = value_path(value);
        break;
    case KEY_CACHE_MAX:
        options->runtime.cache_max = value_size(value);
        break;
    case KEY_CACHE:
        options->runtime.cache = (CacheMode)value_choice(value, "auto|all|off");
        break;
    case KEY_DEVICE:
        options->runtime.device = device_named(value);
        break;
    case KEY_CRC:
        options->no_crc = !is_on(value);
        break;
    case KEY_IO:
        options->io = (IoMode)value_choice(value, "auto|direct|cached");
        break;
    default:
        options->save = value_path(value);
    }
}

void key_set(Arena *arena, Options *options, OptionKey key, const char *text)
{
    Value value = {arena, key_names[key], text};
    if (!*text)
        refuse_option("%s needs a value, as in %s=...", value.key, value.key);
    if (key <= LAST_VIEW_KEY)
        set_view(&options->view, key, &value);
    else if (key <= LAST_SOURCE_KEY)
        set_source(&options->source, key, &value);
    else
        set_mount(options, key, &value);
    options->has_view |= key <= LAST_VIEW_KEY;
    options->given |= UINT64_C(1) << key;
}
