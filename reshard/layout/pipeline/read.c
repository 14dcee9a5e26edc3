#include "reshard/layout/pipeline/pipeline.h"

#include <sys/param.h>

#include "reshard/base/pattern.h"

static const char LAYER_FILES[] = "layer_{position}-model_{rank}-model_states.pt";
static const char WHOLE_LAYER_FILES[] = "layer_{position}-model_states.pt";
static const char ENGINE_FILES[] = "mp_rank_{rank}_model_states.pt";

const char *pipeline_layer_name(Arena *arena, const Pipeline *pipeline, int position, int rank, int mp)
{
    if (!pipeline->has_model_axis && mp == 1)
        return arena_printf(arena, "layer_%02d-model_states.pt", position);
    return arena_printf(arena, "layer_%02d-model_%02d-model_states.pt", position, rank);
}

const char *pipeline_engine_name(Arena *arena, int stage, int rank, int mp)
{
    return arena_printf(arena, "mp_rank_%02d_model_states.pt", stage * mp + rank);
}

/* ---- Finding ---- */

static int checked_number(const Folder *folder, const Match *match, const char *field, int limit)
{
    int64_t number = match_number(match, field);
    if (number >= limit)
        refuse("%s%s: its %s is beyond the %d that a checkpoint may have", folder->label, match->name, field,
               limit);
    return number < 0 ? 0 : (int)number;
}

static void find_pipeline(Folder *folder)
{
    const Family *chosen = folder->site->catalog->chosen;
    if (chosen && !family_has_layout(chosen, pipeline_reader.layout))
        return;
    Pipeline *pipeline = NEW(folder->arena, Pipeline);
    int mp = 1;
    FOR_EACH(name, folder->names) {
        Match match;
        if (pattern_match(LAYER_FILES, name->name, &match))
            pipeline->has_model_axis = true;
        else if (!pattern_match(WHOLE_LAYER_FILES, name->name, &match))
            continue;
        int rank = checked_number(folder, &match, "rank", MAX_RANKS);
        int position = checked_number(folder, &match, "position", MAX_POSITIONS);
        mp = MAX(mp, rank + 1);
        size_t count = pipeline->layers.count;
        if (!count || pipeline->layers.items[count - 1].position < position)
            PUSH(folder->arena, pipeline->layers, (Layer){.position = position});
    }
    if (pipeline->layers.count)
        checkpoint_add(folder, &pipeline_reader, pipeline)->model.sizes.mp = mp;
}

/* ---- Reading ---- */

static void open_stages(Checkpoint *checkpoint, Pipeline *pipeline)
{
    Folder *folder = checkpoint->folder;
    int mp = checkpoint->model.sizes.mp;
    int last = -1;
    FOR_EACH(name, folder->names) {
        Match match;
        if (!pattern_match(ENGINE_FILES, name->name, &match))
            continue;
        int rank = checked_number(folder, &match, "rank", MAX_RANKS);
        last = MAX(last, rank);
    }
    if (last < 0)
        return;
    checkpoint->model.sizes.pp = last / mp + 1;
    pipeline->stages = NEW_ARRAY(folder->arena, ShardSet *, (size_t)checkpoint->model.sizes.pp);
    for (int stage = 0; stage < checkpoint->model.sizes.pp; stage++) {
        Strings files = {0};
        for (int rank = 0; rank < mp; rank++)
            PUSH(folder->arena, files, pipeline_engine_name(folder->arena, stage, rank, mp));
        pipeline->stages[stage] = checkpoint_open(checkpoint, files.items, mp);
    }
}

static void open_layer(Checkpoint *checkpoint, const Pipeline *pipeline, Layer *layer)
{
    Arena *arena = checkpoint->folder->arena;
    int mp = checkpoint->model.sizes.mp;
    Strings files = {0};
    for (int rank = 0; rank < mp; rank++)
        PUSH(arena, files, pipeline_layer_name(arena, pipeline, layer->position, rank, mp));
    layer->set = checkpoint_open(checkpoint, files.items, mp);
    model_add_weights(arena, &checkpoint->model, layer->set, NULL,
                      arena_printf(arena, "%d.", layer->position));
}

static void check_stage(const Checkpoint *checkpoint, const ShardSet *first, const ShardSet *set)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *root = set->shards[0].graph.root;
    if (object_is_mapping(object_get(root, "module")))
        refuse("%s holds weights under `module`, but there are layer files beside it; these are two "
               "checkpoints, so move one away",
               set->names[0]);
    FOR_EACH(path, checkpoint->model.family->same) {
        const Object *ours = object_path(root, *path);
        const Object *theirs = object_path(first->shards[0].graph.root, *path);
        if (ours && theirs && !object_equal(ours, theirs))
            refuse("%s is %s in %s but %s in %s; these stages do not belong together, so restore the right "
                   "file",
                   *path, value_text(arena, theirs), first->names[0], value_text(arena, ours), set->names[0]);
    }
}

static void read_optimizers(Checkpoint *checkpoint, Pipeline *pipeline)
{
    Arena *arena = checkpoint->folder->arena;
    const StageState **states = NEW_ARRAY(arena, const StageState *, (size_t)checkpoint->model.sizes.pp);
    for (int stage = 0; stage < checkpoint->model.sizes.pp; stage++) {
        NamedParams params = {0};
        if (pipeline->spans)
            params = pipeline_stage_params(arena, pipeline, pipeline->tied, &pipeline->spans[stage]);
        states[stage] = zero_read(checkpoint, pipeline->stages[stage], params, stage);
        if (!states[stage] != !states[0])
            refuse(
                "only one of %s and %s has optimizer state; restore the right file, or give optimizer=drop",
                pipeline->stages[0]->names[0], pipeline->stages[stage]->names[0]);
    }
    if (states[0] && !pipeline->spans)
        refuse("%s has no param_shapes, which record which layers its stages held; give optimizer=drop",
               checkpoint->folder->label);
    pipeline->states = states[0] ? states : NULL;
}

static void read_pipeline(Checkpoint *checkpoint)
{
    Pipeline *pipeline = checkpoint->model.templates.own;
    open_stages(checkpoint, pipeline);
    FOR_EACH(layer, pipeline->layers)
        open_layer(checkpoint, pipeline, layer);
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);
    if (!pipeline->stages)
        return;
    for (int stage = 0; stage < checkpoint->model.sizes.pp; stage++)
        check_stage(checkpoint, pipeline->stages[0], pipeline->stages[stage]);
    pipeline_find_spans(checkpoint, pipeline);
    read_optimizers(checkpoint, pipeline);
}

const Reader pipeline_reader = {.layout = "pipeline", .find = find_pipeline, .read = read_pipeline};
