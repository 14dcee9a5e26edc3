#include "reshard/layout/peft/adapter.h"

#include "reshard/base/pattern.h"
#include "reshard/model/wrappers.h"

/* The first `*` is the module. In memory a second is the adapter's name, which files leave out. */
static const struct {
    const char *pattern;
    Role role;
    bool is_embedding;
} spellings[] = {
    {"*.lora_A.weight", ROLE_A, false},     {"*.lora_B.weight", ROLE_B, false},
    {"*.lora_B.bias", ROLE_BIAS, false},    {"*.lora_embedding_A", ROLE_A, true},
    {"*.lora_embedding_B", ROLE_B, true},   {"*.lora_magnitude_vector(|.weight)", ROLE_MAGNITUDE, false},
    {"*.lora_A.*.weight", ROLE_A, false},   {"*.lora_B.*.weight", ROLE_B, false},
    {"*.lora_B.*.bias", ROLE_BIAS, false},  {"*.lora_embedding_A.*", ROLE_A, true},
    {"*.lora_embedding_B.*", ROLE_B, true}, {"*.lora_magnitude_vector.*.weight", ROLE_MAGNITUDE, false},
};

typedef struct {
    Arena *arena;
    const AdapterConfig *config;
    const char *adapter; /* its name, once one is seen */
    Changes changes;
    Map by_name;
} Sorter;

/* The text of one of the pattern's stars; NULL if it has too few. */
static const char *starred(const Sorter *sorter, const Match *match, size_t index)
{
    const Capture *capture = &match->captures[index];
    return index < match->count ? arena_copy(sorter->arena, capture->text, capture->size) : NULL;
}

/* A file that is read only for its frozen tensors is not joined. */
static const Logical *values_of(const Param *param)
{
    return param->value.whole                         ? param->value.whole
           : param->value.pieces && param->ranks == 1 ? param->value.pieces[0]
                                                      : NULL;
}

static void note_adapter(Sorter *sorter, const Param *param, const char *adapter)
{
    if (adapter && sorter->adapter && strcmp(adapter, sorter->adapter) != 0)
        refuse("%s holds the adapters %s and %s; save the one to merge with save_pretrained()",
               param->files[0], sorter->adapter, adapter);
    sorter->adapter = adapter ? adapter : sorter->adapter;
}

static Change *add_tensor(Sorter *sorter, const Param *param, const char *name, Role role)
{
    Arena *arena = sorter->arena;
    Change *change = map_get(&sorter->by_name, name);
    if (!change) {
        const char *dot = strrchr(name, '.');
        change = NEW(arena, Change);
        *change =
            (Change){name, arena_copy(arena, name, dot ? (size_t)(dot - name) : 0), .file = param->files[0]};
        map_set(arena, &sorter->by_name, name, change);
        PUSH(arena, sorter->changes, change);
    }
    if (change->tensors[role])
        refuse("%s holds %s under two names; save the adapter again with save_pretrained()", change->file,
               param->name);
    if (role != ROLE_WHOLE && !dtype_is_computable(values_of(param)->dtype))
        refuse("%s of %s is %s; save the adapter as float32, float16 or bfloat16", param->name, change->file,
               values_of(param)->dtype->name);
    change->tensors[role] = values_of(param);
    return change;
}

static void sort_low_rank(Sorter *sorter, const Param *param, const char *name)
{
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        Match match;
        if (!pattern_match(spellings[i].pattern, name, &match))
            continue;
        note_adapter(sorter, param, starred(sorter, &match, 1));
        const char *changed = arena_printf(sorter->arena, "%s.%s", starred(sorter, &match, 0),
                                           spellings[i].role == ROLE_BIAS ? "bias" : "weight");
        add_tensor(sorter, param, changed, spellings[i].role)->is_embedding |= spellings[i].is_embedding;
        return;
    }
    refuse("%s holds %s, which lora=merge does not handle; merge it with PEFT", param->files[0], param->name);
}

/* As a PeftModel calls it, less its prefix. */
static const char *inner_name(const Sorter *sorter, const Param *param)
{
    Match match;
    if (!values_of(param) ||
        !pattern_match("*base_model.model.*", name_unwrapped(sorter->arena, param->name), &match))
        refuse(
            "%s holds %s, which is no tensor of a PeftModel; save the adapter alone with save_pretrained()",
            param->files[0], param->name);
    return starred(sorter, &match, 1);
}

static bool is_empty(const Param *param)
{
    return values_of(param)->shape.axes == 1 && !values_of(param)->shape.size[0];
}

/* With `fills`, only if there is none of that name yet. */
static void sort_whole(Sorter *sorter, const Param *param, const char *name, bool fills)
{
    Arena *arena = sorter->arena;
    Match match;
    bool is_copy = pattern_match("*.modules_to_save.*.*", name, &match);
    if (is_copy)
        note_adapter(sorter, param, starred(sorter, &match, 1));
    if (is_copy || pattern_match("*.base_layer.*", name, &match))
        name = arena_printf(arena, "%s.%s", starred(sorter, &match, 0),
                            starred(sorter, &match, match.count - 1));
    const Change *known = map_get(&sorter->by_name, name);
    if (fills && known && known->tensors[ROLE_WHOLE])
        return;
    if (is_empty(param))
        refuse(
            "%s holds %s with no values, as when ZeRO-3 has not gathered it; save the adapter again from the "
            "gathered model",
            param->files[0], param->name);
    add_tensor(sorter, param, name, ROLE_WHOLE)->is_copy =
        is_copy || adapter_config_copies(arena, sorter->config, name);
}

static void sort_trained(Sorter *sorter, const Param *param)
{
    const char *name = inner_name(sorter, param);
    /* ZeRO-3 leaves out the frozen base, but for an empty entry for its tied head. */
    if (strstr(name, ".lora_"))
        sort_low_rank(sorter, param, name);
    else if (!is_empty(param) && !strstr(name, ".original_module."))
        sort_whole(sorter, param, name, false);
}

/* PEFT writes the copy of a resized embedding or head twice. */
static bool is_duplicate(const Sorter *sorter, const Model *saved, const Param *param)
{
    Match match;
    return pattern_match("*.modules_to_save.*", param->name, &match) &&
           map_get(&saved->by_name, pattern_fill(sorter->arena, "*.*", &match));
}

static void sort_saved(Sorter *sorter, const Model *saved, bool fills)
{
    FOR_EACH(param, saved->params) {
        const char *name = inner_name(sorter, *param);
        bool is_low_rank = strstr(name, ".lora_");
        if (is_low_rank && !fills)
            sort_low_rank(sorter, *param, name);
        if (!is_low_rank && !strstr(name, ".original_module.") && !is_duplicate(sorter, saved, *param))
            sort_whole(sorter, *param, name, fills);
    }
}

/* ---- Checking ---- */

static void check_present(const Change *change, bool is_present, bool is_due, const char *role,
                          const char *cause)
{
    if (is_present != is_due)
        refuse("%s has %s %s for %s, which does not agree with %s; these files do not belong together",
               change->file, is_present ? "a" : "no", role, change->module, cause);
}

static void check_product(const Sorter *sorter, Change *change, const Change *bias)
{
    const Logical *a = change->tensors[ROLE_A];
    const Logical *b = change->tensors[ROLE_B];
    if (!a || !b)
        refuse("%s lacks lora_%s of %s; restore that file", change->file, a ? "B" : "A", change->module);
    if (a->shape.axes != 2 || b->shape.axes != 2 || a->shape.size[0] != b->shape.size[1] ||
        !shape_elements(&a->shape) || !shape_elements(&b->shape))
        refuse("%s has lora_A %s and lora_B %s for %s, but lora=merge handles only the matrices of linear "
               "layers and embeddings; merge it with PEFT",
               change->file, shape_text(sorter->arena, &a->shape), shape_text(sorter->arena, &b->shape),
               change->module);
    check_present(change, change->tensors[ROLE_MAGNITUDE], adapter_config_has(sorter->config, "use_dora"),
                  "lora_magnitude_vector", "use_dora");
    check_present(change, bias && bias->tensors[ROLE_BIAS], adapter_config_has(sorter->config, "lora_bias"),
                  "lora_B.bias", "lora_bias");
    change->scale = adapter_config_scale(sorter->config, change->module, a->shape.size[0]);
}

static const Change *sibling(const Sorter *sorter, const Change *change, const char *word)
{
    return map_get(&sorter->by_name, arena_printf(sorter->arena, "%s.%s", change->module, word));
}

Changes adapter_changes(Arena *arena, const Model *trained, const Model *saved, const AdapterConfig *config)
{
    Sorter sorter = {.arena = arena, .config = config};
    if (trained)
        FOR_EACH(param, trained->params)
            sort_trained(&sorter, *param);
    if (saved)
        sort_saved(&sorter, saved, trained != NULL);
    FOR_EACH(entry, sorter.changes) {
        Change *change = *entry;
        if (change->tensors[ROLE_A] || change->tensors[ROLE_B] || change->tensors[ROLE_MAGNITUDE])
            check_product(&sorter, change, sibling(&sorter, change, "bias"));
    }
    FOR_EACH(entry, sorter.changes) {
        Change *change = *entry;
        if (!change->tensors[ROLE_BIAS])
            continue;
        const Change *weight = sibling(&sorter, change, "weight");
        if (!weight || !weight->tensors[ROLE_A])
            refuse("%s lacks lora_A of %s; restore that file", change->file, change->module);
        change->scale = weight->scale;
    }
    return sorter.changes;
}
