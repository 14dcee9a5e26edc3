#include "reshard/model/model.h"

enum { MAX_NAME = 1024 };

Sharded on_one_rank(Arena *arena, const Logical *tensor)
{
    return (Sharded){tensor, arena_copy(arena, &tensor, sizeof(Logical *))};
}

Model model_new(Arena *arena, const char *label, const SourceOptions *options)
{
    return (Model){.label = label,
                   .sizes = {1, 1, 1, 1, 1},
                   .given = object_container(arena, OBJECT_DICT),
                   .options = options};
}

void model_clear(Model *model)
{
    model->params = (Params){0};
    model->by_name = (Map){0};
    model->storages = NULL;
}

Param *model_add(Arena *arena, Model *model, const char *name, const char *const *files, int ranks)
{
    const Param *earlier = map_get(&model->by_name, name);
    if (earlier)
        refuse("%s is in both %s and %s; these files do not belong together", name, earlier->files[0],
               files[0]);
    if (strlen(name) > MAX_NAME)
        refuse("%s has a tensor whose name is longer than %d bytes: %.80s...", files[0], MAX_NAME, name);
    Param *param = NEW(arena, Param);
    *param = (Param){.name = name,
                     .source_name = name,
                     .index = model->params.count,
                     .key = name,
                     .files = files,
                     .ranks = ranks,
                     .cut = &cut_unknown};
    PUSH(arena, model->params, param);
    *map_place_lasting(arena, &model->by_name, name, strlen(name)) = param;
    return param;
}

void model_forget(Arena *arena, Model *model, const Param *param)
{
    map_set(arena, &model->by_name, param->name, NULL);
}

static void remove_forgotten(const Model *model, Params *params)
{
    size_t kept = 0;
    FOR_EACH(param, *params)
        if (map_get(&model->by_name, (*param)->name))
            params->items[kept++] = *param;
    params->count = kept;
}

void model_remove_forgotten(Model *model)
{
    remove_forgotten(model, &model->params);
    FOR_EACH(set, model->templates.sets)
        remove_forgotten(model, &(*set)->params);
    for (size_t i = 0; i < model->params.count; i++)
        model->params.items[i]->index = i;
}

void param_tie(Arena *arena, Param *alias, Param *owner)
{
    alias->tied = (Param *)param_owner(owner);
    PUSH(arena, alias->tied->aliases, alias);
}

int64_t model_vocabulary_rows(const Model *model)
{
    FOR_EACH(param, model->params)
        if ((*param)->value.whole && (*param)->cut->is_vocab)
            return (*param)->value.whole->shape.size[(*param)->cut->vocab_axis];
    return 0;
}

const DType *model_main_type(const Model *model)
{
    const Logical *largest = NULL;
    FOR_EACH(param, model->params) {
        const Logical *tensor = (*param)->value.pieces ? (*param)->value.pieces[0] : NULL;
        if (tensor && tensor->dtype->floating &&
            (!largest || shape_elements(&tensor->shape) > shape_elements(&largest->shape)))
            largest = tensor;
    }
    return largest && dtype_is_computable(largest->dtype) ? largest->dtype : NULL;
}

/* ---- Optimizer state ---- */

const State *param_state(const Param *param, const Object *key)
{
    FOR_EACH(state, param_owner(param)->state)
        if (state->key && key ? object_equal(state->key, key) : state->key == key)
            return state;
    return NULL;
}

void param_add_state(Arena *arena, const Param *param, State state)
{
    Param *owner = (Param *)param_owner(param);
    if (!param_state(owner, state.key))
        PUSH(arena, owner->state, state);
}

const Cut *state_cut(const State *state, const Cut *of_param)
{
    return state->key && of_param->copies == COPIES_SUM ? &cut_replicated : of_param;
}

/* ---- Sizes ---- */

int grid_size(const Grid *sizes, OptionKey key)
{
    const int by_key[] = {[KEY_MP] = sizes->mp,
                          [KEY_PP] = sizes->pp,
                          [KEY_VPP] = sizes->vpp,
                          [KEY_EP] = sizes->ep,
                          [KEY_DP] = sizes->dp};
    return by_key[key];
}

const char *grid_text(Arena *arena, const Grid *sizes)
{
    Buffer text = {0};
    buffer_printf(arena, &text, "mp=%d", sizes->mp);
    for (OptionKey key = KEY_PP; key <= KEY_DP; key++)
        if (grid_size(sizes, key) > 1)
            buffer_printf(arena, &text, ",%s=%d", key_names[key], grid_size(sizes, key));
    return text.items;
}
