/* Reading a stage's optimizer. */
#include <errno.h>

#include "reshard/optimizer/state.h"
#include "reshard/optimizer/zero.h"

Holdings holdings_of(Arena *arena, const ShardSet *set)
{
    Holdings holdings = {0};
    FOR_EACH(param, set->params)
        PUSH(arena, holdings, (Holding){*param, (*param)->name});
    return holdings;
}

Map holdings_by_name(Arena *arena, const Holdings *holdings)
{
    Map by_name = {0};
    FOR_EACH(holding, *holdings)
        map_set(arena, &by_name, holding->name, holding);
    return by_name;
}

OptimizerSize optimizer_size(Arena *arena, Object *optimizer, const char *file)
{
    Saved saved = saved_parse(arena, optimizer, file, false);
    if (saved.wrapper->packing == PACK_NONE)
        return (OptimizerSize){(int64_t)saved.units.count, false};
    int64_t elements = 0;
    FOR_EACH(unit, saved.units)
        if (__builtin_add_overflow(elements, shape_elements(&object_as_tensor(unit->master)->shape),
                                   &elements))
            refuse("%s has more master weights than can be counted", file);
    return (OptimizerSize){elements, true};
}

const Object *optimizer_param_shapes(Checkpoint *checkpoint, const ShardSet *set, int stage)
{
    const Shard *zero = set->shards;
    if (checkpoint->folder->with_optimizer && zero_find(checkpoint))
        zero = zero_open(checkpoint, set, stage, false)[0]->shards;
    return zero_param_shapes(checkpoint->folder->arena, set->shards, zero);
}

static void enter_frozen(Arena *arena, const StageState *stage)
{
    const Object *frozen = object_get(stage->source.set->shards[0].document.root, "frozen_param_shapes");
    FOR_EACH(holding, stage->source.holdings)
        if (object_get(frozen, holding->name))
            map_set_at(arena, &stage->optimizer->frozen, param_owner(holding->param), holding);
}

typedef struct {
    const Checkpoint *checkpoint;
    StageState *stage;
} Lifting;

static void lift_stage(void *argument)
{
    const Lifting *lifting = argument;
    stage_lift(lifting->checkpoint, lifting->stage);
    stage_enter(lifting->checkpoint->folder->arena, lifting->stage);
}

/* DeepSpeed writes the model files first, so a save in progress has them alone. */
static bool promises_zero_files(const Object *root)
{
    return !object_is_none(object_get(root, "param_shapes")) &&
           value_is_true(object_path(root, "ds_config.zero_optimization.stage"));
}

static Optimizer *optimizer_at(const Checkpoint *checkpoint, const char *path)
{
    Arena *arena = checkpoint->folder->arena;
    Optimizer **optimizer =
        (Optimizer **)map_place(arena, &checkpoint->optimizers->by_path, path, strlen(path));
    if (!*optimizer)
        *optimizer = NEW(arena, Optimizer);
    return *optimizer;
}

const StageState *optimizer_read(Checkpoint *checkpoint, const OptimizerSource *source)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *root = source->set->shards[0].document.root;
    const Object *object = object_path(root, source->path);
    bool is_zero = zero_find(checkpoint) || promises_zero_files(root);
    if (!is_zero && object_is_none(object))
        return NULL;
    checkpoint->optimizer = is_zero ? "ZeRO" : "plain";
    if (!checkpoint->folder->with_optimizer)
        return NULL;

    StageState *stage = NEW(arena, StageState);
    *stage = (StageState){*source, optimizer_at(checkpoint, source->path), .mp = source->set->ranks, .dp = 1};
    if (is_zero) {
        stage->zero = zero_open(checkpoint, source->set, source->stage, false);
        stage->dp = checkpoint->sizes.dp = zero_find(checkpoint);
        enter_frozen(arena, stage);
    } else {
        stage->is_shapeless = !stray_tensor(arena, object, NULL);
    }

    Error error;
    if (!attempt(lift_stage, &(Lifting){checkpoint, stage}, &error)) {
        if (error.code == ENOMEM)
            refuse_with(&error);
        stage->optimizer->problem = stage->problem = arena_strdup(arena, error.message);
    }
    return stage;
}
