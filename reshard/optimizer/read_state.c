/* Reading a stage's optimizer. */

#include "reshard/model/wrappers.h"
#include "reshard/optimizer/state.h"

static void add_spellings(Arena *arena, const Object *shapes, Map *spellings)
{
    if (!object_is_mapping(shapes))
        return;
    FOR_EACH(member, shapes->members) {
        const char *name = object_text(member->key);
        const char *bare = name ? name_unwrapped(arena, name) : NULL;
        if (bare != name)
            map_set(arena, spellings, bare, (void *)name);
    }
}

/* Activation checkpointing adds to the names of parameters, but not to the keys of the state dict. */
NamedParams named_params(Arena *arena, const ShardSet *set)
{
    const Object *root = set->shards[0].graph.root;
    const Object *groups = object_get(root, "param_shapes");
    Map spellings = {0};
    for (int64_t i = 0; object_is_sequence(groups) && object_at(groups, i); i++)
        add_spellings(arena, object_at(groups, i), &spellings);
    add_spellings(arena, object_get(root, "frozen_param_shapes"), &spellings);

    NamedParams params = {0};
    FOR_EACH(param, set->params) {
        const char *spelling =
            spellings.count ? map_get(&spellings, name_unwrapped(arena, (*param)->name)) : NULL;
        PUSH(arena, params, (NamedParam){*param, spelling ? spelling : (*param)->name});
    }
    return params;
}

void buffer_names_add(Arena *arena, Map *names, const Object *root)
{
    const Object *list = object_get(root, "buffer_names");
    if (object_is_sequence(list))
        FOR_EACH(name, list->items)
            if (object_text(*name))
                map_set(arena, names, object_text(*name), *name);
}

Map params_by_name(Arena *arena, const NamedParams *params)
{
    Map by_name = {0};
    FOR_EACH(named, *params)
        map_set(arena, &by_name, named->name, named);
    return by_name;
}

OptimizerSize optimizer_size(Arena *arena, const ShardSet *set)
{
    Saved saved = saved_parse(arena, set, 0, false);
    if (saved.wrapper->packing == PACK_NONE)
        return (OptimizerSize){(int64_t)saved.indices.count, false};
    int64_t elements = 0;
    FOR_EACH(index, saved.indices)
        if (__builtin_add_overflow(elements, shape_elements(object_as_tensor(index->master)->shape),
                                   &elements))
            refuse("%s has more master weights than can be counted", saved.file);
    return (OptimizerSize){elements, true};
}

static void enter_frozen(Arena *arena, const StageState *stage)
{
    const Object *frozen = object_get(stage->source.set->shards[0].graph.root, "frozen_param_shapes");
    FOR_EACH(named, stage->source.params)
        if (object_get(frozen, named->name))
            map_set_at(arena, &stage->optimizer->frozen, param_owner(named->param), named);
}

typedef struct {
    Arena *arena;
    const Model *model;
    StageState *stage;
} Joining;

static void join_stage(void *argument)
{
    const Joining *joining = argument;
    stage_join(joining->arena, joining->model, joining->stage);
    stage_enter(joining->arena, joining->stage);
}

const StageState *optimizer_read(Checkpoint *checkpoint, const OptimizerSource *source)
{
    Arena *arena = checkpoint->folder->arena;
    Model *model = &checkpoint->model;
    const Object *object = optimizer_in(source->set, 0);
    if (!source->partitions && object_is_none(object))
        return NULL;
    checkpoint->optimizer = source->partitions ? "ZeRO" : "plain";
    if (!checkpoint->folder->with_optimizer)
        return NULL;
    if (!checkpoint->optimizer_state)
        checkpoint->optimizer_state = NEW(arena, Optimizer);

    StageState *stage = NEW(arena, StageState);
    *stage = (StageState){*source, checkpoint->optimizer_state, .mp = source->set->ranks,
                          .dp = source->partitions ? model->sizes.dp : 1};
    if (source->partitions)
        enter_frozen(arena, stage);
    else
        stage->is_shapeless = !stray_tensor(arena, object, NULL);
    Error error;
    if (!attempt_nested(join_stage, &(Joining){arena, model, stage}, &error)) {
        stage->optimizer->conflict = stage->optimizer->problem = stage->problem =
            arena_strdup(arena, error.message);
        if (!stage->is_shapeless && !model->optimizer_is_mixed) {
            model->optimizer_problem = stage->problem;
            model->optimizer_is_mixed = error.code == MIXED_SAVES;
        }
    }
    return stage;
}
