#include "reshard/layout/peft/config.h"

#include <inttypes.h>
#include <math.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/peft/module_values.h"
#include "reshard/layout/peft/peft.h"

/* Any other setting must be off. */
static const char *const allowed[] = {
    /* These are applied. */
    "(peft_type|base_model_name_or_path|revision|init_lora_weights|modules_to_save|ensure_weight_tying)",
    "(r|lora_alpha|use_rslora|rank_pattern|alpha_pattern|use_dora|lora_bias)",
    /* The tensors show what these did. */
    "(target_modules|exclude_modules|layers_to_transform|layers_pattern|bias|fan_in_fan_out)",
    /* These matter only in training, or with a setting that is refused. */
    "(task_type|peft_version|auto_mapping|inference_mode|runtime_config|lora_dropout|eva_config)",
    "(megatron_core|qalora_group_size)",
};

static bool is_on(const Object *value)
{
    return object_is_container(value) ? value->items.count || value->members.count : value_is_true(value);
}

bool adapter_config_has(const AdapterConfig *config, const char *key)
{
    return is_on(object_get(config->content, key));
}

static void check_method(Arena *arena, const AdapterConfig *config)
{
    const Object *type = object_get(config->content, "peft_type");
    if (!object_matches(type, "LORA"))
        refuse("%s has the peft_type %s, but lora=merge adds only LORA; merge it with PEFT", config->label,
               value_text(arena, type));

    const char *start = object_text(object_get(config->content, "init_lora_weights"));
    if (start && pattern_match("(pissa|olora|corda|astra|loftq|lora_ga)*", start, NULL))
        refuse(
            "%s has init_lora_weights=%s, which changed the base before training, so the sum would be wrong; "
            "merge it with PEFT, or save it as plain LoRA with path_initial_model_for_weight_conversion",
            config->label, start);
    if (start && !pattern_match("(gaussian|eva|orthogonal)", start, NULL))
        refuse("%s has init_lora_weights=%s, which lora=merge does not handle; merge it with PEFT",
               config->label, start);

    if (adapter_config_has(config, "target_parameters"))
        refuse("%s sets target_parameters, which lora=merge does not handle; PEFT sets it by itself for LoRA "
               "on the experts of an MoE model, so merge it with PEFT",
               config->label);

    Strings patterns = {(const char **)allowed, COUNT_OF(allowed), COUNT_OF(allowed)};
    FOR_EACH(setting, config->content->members)
        if (is_on(setting->value) && !pattern_match_any(&patterns, object_text(setting->key), NULL))
            refuse("%s sets %s, which lora=merge does not handle; merge it with PEFT", config->label,
                   object_text(setting->key));
}

AdapterConfig adapter_config_read(Folder *folder)
{
    Arena *arena = folder->arena;
    const char *path =
        folder_neighbour(folder, ADAPTER_CONFIG)->exists ? ADAPTER_CONFIG : "../" ADAPTER_CONFIG;
    const Neighbour *file = folder_neighbour(folder, path);
    neighbour_check(file);
    if (!file->exists)
        refuse("%s has no %s in or above it, so the adapter's scale is unknown; save the job's LoraConfig "
               "in the checkpoint's folder with its save_pretrained(), since Trainer writes none under "
               "FSDP's SHARDED_STATE_DICT",
               folder->label, ADAPTER_CONFIG);
    AdapterConfig config = {path, arena_printf(arena, "%s%s", folder->label, path), .content = file->content};
    check_method(arena, &config);
    config.ranks = module_values_read(arena, &config, "r", "rank_pattern");
    config.alphas = module_values_read(arena, &config, "lora_alpha", "alpha_pattern");
    return config;
}

float adapter_config_scale(const AdapterConfig *config, const char *module, int64_t rank)
{
    double configured = module_value(config->ranks, module);
    if (configured != (double)rank)
        refuse("%s gives %s the rank %g, but its tensors have the rank %" PRId64
               "; these files do not belong together",
               config->label, module, configured, rank);
    double divisor = adapter_config_has(config, "use_rslora") ? sqrt(configured) : configured;
    return (float)(module_value(config->alphas, module) / divisor);
}

static bool lists_word(const Object *modules, const char *pattern)
{
    for (int64_t i = 0; object_text(object_at(modules, i)); i++) {
        const char *module = object_text(object_at(modules, i));
        const char *dot = strrchr(module, '.');
        if (pattern_match(pattern, dot ? dot + 1 : module, NULL))
            return true;
    }
    return false;
}

bool adapter_config_ties(const AdapterConfig *config, const char *words)
{
    const Object *targets = object_get(config->content, "target_modules");
    /* When PEFT ties, it rewrites a regular expression R as (?:R|^EMBEDDING$). */
    const char *expression = object_text(targets);
    bool is_targeted =
        expression ? !strncmp(expression, "(?:", 3) && strstr(expression, "|^") && strstr(expression, "$)")
                   : lists_word(targets, words);
    return adapter_config_has(config, "ensure_weight_tying") &&
           (is_targeted || lists_word(object_get(config->content, "modules_to_save"), words));
}

/* PEFT copies each module whose name ends with one of these, even in the middle of a word. */
bool adapter_config_copies(Arena *arena, const AdapterConfig *config, const char *tensor)
{
    const Object *modules = object_get(config->content, "modules_to_save");
    for (int64_t i = 0; object_text(object_at(modules, i)); i++)
        if (strstr(tensor, arena_printf(arena, "%s.", object_text(object_at(modules, i)))))
            return true;
    return false;
}
