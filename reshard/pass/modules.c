/* Passes that rearrange the modules of a Hugging Face model. */
#include "reshard/model/join.h"
#include "reshard/pass/pass.h"
#include "reshard/pass/rename.h"

static bool has_stacked_experts(const Model *model)
{
    FOR_EACH(rule, model->family->names)
        if (rule->read_only && name_stacks_experts(rule))
            FOR_EACH(param, model->params)
                if (pattern_match(rule->name, (*param)->name, NULL))
                    return true;
    return false;
}

const Model *pass_unstack_experts(Arena *arena, const Model *source)
{
    if (!has_stacked_experts(source))
        return source;
    Model *model = arena_copy(arena, source, sizeof *source);
    model_clear(model);
    Facts facts = model_facts(arena, source);
    names_fuse(&source->family->names, &facts, pass_canonical_tensors(arena, source, "hf"), model);
    model_collect_evidence(arena, model);
    facts = model_facts(arena, model);
    model_join(arena, model, &facts);
    return model;
}

/* A fact may hold any text, so the rules parser has not checked it. */
static const char *checked_pattern(const Object *value)
{
    const char *pattern = object_text(value);
    if (pattern && pattern_problem(pattern))
        refuse("\"%s\" in the fact `$language_models` is not a pattern: %s; fix that in rules=FILE", pattern,
               pattern_problem(pattern));
    return pattern;
}

/* `renames` maps patterns of names to those that they get. All other tensors are left out. */
static NameMap name_map_of(Arena *arena, const Object *renames)
{
    NameMap map = {0};
    for (size_t i = 0; i <= renames->members.count; i++) {
        const Member *rename = i < renames->members.count ? &renames->members.items[i] : NULL;
        NameRule rule = {.name = rename ? checked_pattern(rename->value) : NULL};
        PUSH(arena, rule.holds, rename ? checked_pattern(rename->key) : "*");
        PUSH(arena, map, rule);
    }
    return map;
}

void take_language_model(Arena *arena, Model *model, const Family *any, Strings *notices)
{
    Neighbour *config = map_get(model->evidence.neighbours, "config.json");
    Facts facts = {.arena = arena, .definitions = &any->facts, .evidence = &model->evidence};
    const Object *listed =
        object_find(facts_get(&facts, "$language_models"), facts_get(&facts, "model_type"));
    Object *inner = object_get(config->content, "text_config");
    if (!object_is_mapping(object_get(listed, "names")) || !object_is_mapping(inner))
        return;
    for (int64_t i = 0; object_text(object_at(object_get(listed, "outer_keys"), i)); i++) {
        const char *key = object_text(object_at(object_get(listed, "outer_keys"), i));
        if (!object_is_none(object_get(config->content, key)))
            object_set(arena, inner, key, object_get(config->content, key));
    }
    config->content = inner;

    NameMap names = name_map_of(arena, object_get(listed, "names"));
    Model whole = *model;
    model_clear(model);
    FOR_EACH(entry, whole.params) {
        const char *name = names_rename(arena, &names, &facts, &whole, *entry);
        Param *param = name ? model_add(arena, model, name, (*entry)->files, 1) : NULL;
        if (param) {
            param->value = (*entry)->value;
            param->stored = (*entry)->stored;
        }
    }
    model_collect_evidence(arena, model);
    PUSH(arena, *notices,
         arena_printf(arena, "%s: this view has the language model alone, and leaves out %zu other tensors",
                      model->label, whole.params.count - model->params.count));
}
