/* A model that keeps transformers' names. */
#include "reshard/base/pattern.h"
#include "reshard/model/description.h"
#include "reshard/model/join.h"
#include "reshard/model/wrappers.h"
#include "reshard/pass/canonical.h"

bool model_is_wrapped(Arena *arena, const Model *model)
{
    Arena *scratch = arena_child(arena);
    const char **names = model_bare_names(scratch, model);
    bool is_wrapped = false;
    FOR_EACH(param, model->params)
        is_wrapped |= names[(*param)->index] != (*param)->name;
    arena_clear(scratch);
    return is_wrapped;
}

/* ---- Whether the names can be transformers' ---- */

static bool covers_all(const Model *model, const Family *family)
{
    FOR_EACH(param, model->params)
        if ((*param)->value.whole && !family_names(family, (*param)->name))
            return false;
    return true;
}

/* transformers only warns of names that it does not know, and fills the model with random weights. */
static void check_not_foreign(Arena *arena, const Model *model, const Catalog *catalog)
{
    Families families = catalog_families(arena, catalog);
    bool has_hf_rules = false;
    FOR_EACH(family, families)
        has_hf_rules |= family_is_hugging_face(*family) && covers_all(model, *family);
    FOR_EACH(family, families)
        if ((*family)->detect && !family_is_hugging_face(*family) &&
            (name_map_fits(*family, model) || (!has_hf_rules && covers_all(model, *family))))
            refuse("%s has tensor names like those of the family %s, not those of transformers; give the "
                   "whole folder as the source, with family= if need be, or write a name map under "
                   "\"convert\" in rules=FILE",
                   model->label, (*family)->name);
}

static void check_no_adapter(const Model *model)
{
    FOR_EACH(param, model->params)
        if (name_is_of_peft((*param)->name))
            refuse("%s holds a PEFT adapter (%s), which is no whole model; give lora=merge", model->label,
                   (*param)->name);
}

static void check_loadable(Arena *arena, const Model *model, const Family *any)
{
    Facts facts = model_facts_for(arena, model, any, &model->sizes);
    const char *failure = checks_failure(&any->allowed.require, &facts);
    if (failure)
        refuse("%s: %s", model->label, failure);
}

/* ---- The model ---- */

static void add_params(Arena *arena, const Model *source, Model *model, Strings *notices)
{
    const char **names = model_bare_names(arena, source);
    FOR_EACH(entry, source->params) {
        const Param *original = *entry;
        const char *name = names[original->index];
        if (!name && original->value.whole)
            PUSH(arena, *notices,
                 arena_printf(arena, "%s: %s is no part of the model, so this view leaves it out",
                              source->label, original->name));
        if (!name || (!original->value.whole && pattern_match("*_extra_state", name, NULL)))
            continue;
        Param *param = model_add(arena, model, name, original->files, 1);
        if (original->value.whole)
            param->value.pieces = on_one_rank(arena, original->value.whole).pieces;
        else
            param->stored = original->stored;
    }
}

/* transformers loads a model in the type that config.json names, whatever its files hold. */
static void add_config(Arena *arena, Model *model, const Description *description, const View *view)
{
    Neighbour *config = NEW(arena, Neighbour);
    *config = (Neighbour){.exists = true, .content = object_clone(arena, description->config->content, NULL)};
    model->evidence.neighbours = config_alone(arena, config);

    const DType *dtype = view->dtype ? view->dtype : model_main_type(model);
    if (!dtype || object_get(config->content, "quantization_config"))
        return;
    bool has_old_key = object_get(config->content, "torch_dtype");
    if (has_old_key)
        object_set(arena, config->content, "torch_dtype", object_string(arena, dtype->name));
    if (!has_old_key || object_get(config->content, "dtype"))
        object_set(arena, config->content, "dtype", object_string(arena, dtype->name));
}

static void join_as(Arena *arena, Model *model, const Family *family)
{
    model->family = family;
    Facts facts = model_facts(arena, model);
    model_join(arena, model, &facts);
}

const Model *pass_unwrap(Arena *arena, const Model *source, const Catalog *catalog, const View *view,
                         bool to_convert, Strings *notices)
{
    if (source->sizes.mp > 1)
        model_require_cuts(arena, source);
    Model *model = NEW(arena, Model);
    *model = model_new(arena, source->label, source->options);
    add_params(arena, source, model, notices);
    check_no_adapter(model);
    if (!model->params.count)
        refuse("%s holds no weights; give the file or folder that does", source->label);
    const Description *description = model->description = source->description;
    if (!description || !description->is_own)
        check_not_foreign(arena, model, catalog);
    if (!description)
        refuse("%s has no config.json with a model_type, which as=%s needs; give config=PATH, the folder of "
               "the model that the job started from",
               source->label, view->as);

    if (!description->is_own && !source->options->config)
        PUSH(arena, *notices,
             arena_printf(arena,
                          "%s: this view takes the config.json that lies beside the file; if that is another "
                          "model's, give config=PATH",
                          source->label));
    add_config(arena, model, description, view);
    model_collect_evidence(arena, model);
    check_loadable(arena, model, catalog->any);
    if (to_convert)
        take_language_model(arena, model, catalog->any, notices);
    const Family *known = catalog_for_config(arena, catalog, &model->evidence);
    if (to_convert && !known)
        refuse("%s cannot be presented as=%s: no architecture describes its model_type %s; write one as "
               "rules=FILE, or give as=hf",
               source->label, view->as,
               value_text(arena, object_get(description->config->content, "model_type")));
    if (!to_convert && view->mp > 1)
        refuse("as=%s holds whole tensors, so it cannot express mp=%d; leave that option out", view->as,
               view->mp);
    if (!to_convert && known && !object_get(description->config->content, "quantization_config")) {
        Arena *scratch = arena_child(arena);
        join_as(scratch, model, known);
        check_complete(scratch, model);
        arena_clear(scratch);
    }
    join_as(arena, model, known && (to_convert || view->quant) ? known : catalog->any);
    return model;
}
