#include "reshard/layout/pipeline.h"

#include "reshard/family/pattern.h"

static const char LAYER_FILES[] = "layer_{position}-model_{rank}-model_states.pt";
static const char WHOLE_LAYER_FILES[] = "layer_{position}-model_states.pt";
static const char ENGINE_FILES[] = "mp_rank_{rank}_model_states.pt";

/* DeepSpeed takes engine files by their place in a list sorted as text. */
enum { MAX_SORTED_FILES = 100 };

static const char *layer_name(Arena *arena, const Pipeline *pipeline, int position, int rank, int mp)
{
    if (!pipeline->has_model_axis && mp == 1)
        return arena_printf(arena, "layer_%02d-model_states.pt", position);
    return arena_printf(arena, "layer_%02d-model_%02d-model_states.pt", position, rank);
}

static const char *engine_name(Arena *arena, int stage, int rank, int mp)
{
    return arena_printf(arena, "mp_rank_%02d_model_states.pt", stage * mp + rank);
}

/* ---- Finding ---- */

static bool is_considered(const Catalog *catalog)
{
    return !catalog->chosen || catalog_considers(catalog, catalog->chosen, pipeline_layout.name);
}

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
    if (!is_considered(folder->site->catalog))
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
        mp = rank < mp ? mp : rank + 1;
        size_t count = pipeline->layers.count;
        if (!count || pipeline->layers.items[count - 1].position < position)
            PUSH(folder->arena, pipeline->layers, (Layer){.position = position});
    }
    if (pipeline->layers.count)
        checkpoint_add(folder, &pipeline_layout, pipeline)->sizes.mp = mp;
}

/* ---- Reading ---- */

static void open_stages(Checkpoint *checkpoint, Pipeline *pipeline)
{
    Folder *folder = checkpoint->folder;
    int mp = checkpoint->sizes.mp;
    int last = -1;
    FOR_EACH(name, folder->names) {
        Match match;
        int rank = pattern_match(ENGINE_FILES, name->name, &match)
                       ? checked_number(folder, &match, "rank", MAX_RANKS)
                       : -1;
        last = rank > last ? rank : last;
    }
    if (last < 0)
        return;
    checkpoint->sizes.pp = last / mp + 1;
    pipeline->stages = NEW_ARRAY(folder->arena, ShardSet *, (size_t)checkpoint->sizes.pp);
    for (int stage = 0; stage < checkpoint->sizes.pp; stage++) {
        Strings files = {0};
        for (int rank = 0; rank < mp; rank++)
            PUSH(folder->arena, files, engine_name(folder->arena, stage, rank, mp));
        pipeline->stages[stage] = checkpoint_open(checkpoint, files.items, mp);
    }
}

static const char *prefix_position(Arena *arena, const void *layer, const char *name)
{
    return arena_printf(arena, "%d.%s", ((const Layer *)layer)->position, name);
}

static void open_layer(Checkpoint *checkpoint, const Pipeline *pipeline, Layer *layer)
{
    Arena *arena = checkpoint->folder->arena;
    int mp = checkpoint->sizes.mp;
    Strings files = {0};
    for (int rank = 0; rank < mp; rank++)
        PUSH(arena, files, layer_name(arena, pipeline, layer->position, rank, mp));
    layer->set = checkpoint_open(checkpoint, files.items, mp);
    model_gather(arena, &checkpoint->model, layer->set, NULL, &(Rename){prefix_position, layer});
}

static void check_stage(const Checkpoint *checkpoint, const ShardSet *first, const ShardSet *set)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *root = set->shards[0].document.root;
    if (object_is_mapping(object_get(root, "module")))
        refuse("%s holds weights under `module`, but there are layer files beside it; these are two "
               "checkpoints, so move one away",
               set->names[0]);
    FOR_EACH(path, checkpoint->family->same) {
        const Object *ours = object_path(root, *path);
        const Object *theirs = object_path(first->shards[0].document.root, *path);
        if (ours && theirs && !object_equal(ours, theirs))
            refuse("%s is %s in %s but %s in %s; these stages do not belong together, so restore the right "
                   "file",
                   *path, value_text(arena, theirs), first->names[0], value_text(arena, ours), set->names[0]);
    }
}

static void read_optimizers(Checkpoint *checkpoint, Pipeline *pipeline)
{
    Arena *arena = checkpoint->folder->arena;
    const StageState **states = NEW_ARRAY(arena, const StageState *, (size_t)checkpoint->sizes.pp);
    for (int stage = 0; stage < checkpoint->sizes.pp; stage++) {
        OptimizerSource source = {.set = pipeline->stages[stage], .path = "optimizer", .stage = stage};
        if (pipeline->shares)
            source.holdings = pipeline_holdings(arena, pipeline, pipeline->tied, &pipeline->shares[stage]);
        states[stage] = optimizer_read(checkpoint, &source);
        if (!states[stage] != !states[0])
            refuse(
                "only one of %s and %s has optimizer state; restore the right file, or give optimizer=drop",
                pipeline->stages[0]->names[0], source.set->names[0]);
    }
    if (states[0] && !pipeline->shares)
        refuse("%s has no param_shapes to tell which layers its stages held; give optimizer=drop",
               checkpoint->folder->label);
    pipeline->states = states[0] ? states : NULL;
}

static void read_pipeline(Checkpoint *checkpoint)
{
    Pipeline *pipeline = checkpoint->state;
    open_stages(checkpoint, pipeline);
    FOR_EACH(layer, pipeline->layers)
        open_layer(checkpoint, pipeline, layer);
    checkpoint_identify(checkpoint);
    checkpoint_lift(checkpoint);
    if (!pipeline->stages)
        return;
    for (int stage = 0; stage < checkpoint->sizes.pp; stage++)
        check_stage(checkpoint, pipeline->stages[0], pipeline->stages[stage]);
    pipeline_find_shares(checkpoint, pipeline);
    read_optimizers(checkpoint, pipeline);
}

/* ---- Placing ---- */

static void place_layer(Plan *plan, const Pipeline *pipeline, const Layer *layer)
{
    Arena *arena = plan->arena;
    Strings sources = {0};
    for (int rank = 0; rank < layer->set->ranks; rank++)
        PUSH(arena, sources, layer->set->names[rank]);
    for (int rank = 0; rank < plan->sizes.mp; rank++)
        plan_add(plan,
                 (VirtualFile){.path = layer_name(arena, pipeline, layer->position, rank, plan->sizes.mp),
                               .build = writer_build_bare,
                               .subject = layer->set,
                               .place = {.mp = rank},
                               .rank = arena_printf(arena, "mp=%d", rank),
                               .sources = sources});
}

typedef struct {
    const ShardSet *like;
    const StagePlan *optimizer;
    Object *buffer_names; /* NULL to keep those of `like` */
} Stage;

static const Recipe *build_engine_file(Arena *arena, const VirtualFile *file)
{
    const Stage *stage = file->subject;
    Writer *writer = writer_begin(arena, file->plan, stage->like, file->place.mp);
    if (stage->buffer_names && object_get(writer->document.root, "buffer_names"))
        object_set(arena, writer->document.root, "buffer_names", stage->buffer_names);
    optimizer_put(writer, stage->optimizer);
    return writer_finish(writer);
}

static Map all_buffer_names(Arena *arena, const Pipeline *pipeline, int pp)
{
    Map names = {0};
    for (int stage = 0; stage < pp; stage++) {
        const Object *list = object_get(pipeline->stages[stage]->shards[0].document.root, "buffer_names");
        if (object_is_sequence(list))
            FOR_EACH(name, list->items)
                if (object_text(*name))
                    map_set(arena, &names, object_text(*name), *name);
    }
    return names;
}

static Object *held_buffer_names(Arena *arena, const Map *buffers, const Holdings *holdings)
{
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(holding, *holdings)
        if (map_get(buffers, holding->name))
            object_append(arena, list, map_get(buffers, holding->name));
    return list;
}

/* The ends of a pipeline keep what is theirs, such as the state of the loss. */
static int source_stage(int stage, int pp, int source_pp)
{
    return stage && stage == pp - 1 ? source_pp - 1 : source_rank(stage, pp, source_pp);
}

static void place_stages(Plan *plan, const Pipeline *pipeline)
{
    Arena *arena = plan->arena;
    const Grid *sizes = &plan->sizes;
    int source_pp = plan->checkpoint->sizes.pp;
    Split split = pipeline_split(plan, pipeline);
    Map buffers = all_buffer_names(arena, pipeline, source_pp);
    for (int index = 0; index < sizes->pp; index++) {
        int from = source_stage(index, sizes->pp, source_pp);
        OptimizerTarget target = {.like = pipeline->states ? pipeline->states[from] : NULL, .stage = index};
        if (split.shares)
            target.holdings = pipeline_holdings(arena, pipeline, split.tied, &split.shares[index]);
        Stage *stage = NEW(arena, Stage);
        *stage = (Stage){pipeline->stages[from], optimizer_plan(plan, &target), NULL};
        if (split.shares != pipeline->shares)
            stage->buffer_names = held_buffer_names(arena, &buffers, &target.holdings);
        for (int rank = 0; rank < sizes->mp; rank++)
            plan_add(plan, (VirtualFile){.path = engine_name(arena, index, rank, sizes->mp),
                                         .build = build_engine_file,
                                         .subject = stage,
                                         .place = {.mp = rank, .pp = index},
                                         .rank = arena_printf(arena, "mp=%d,pp=%d", rank, index)});
    }
}

static void place_pipeline(Plan *plan)
{
    const Pipeline *pipeline = plan->checkpoint->state;
    const char *label = plan->checkpoint->folder->label;
    int64_t ranks = (int64_t)plan->sizes.mp * plan->sizes.pp;
    plan_allow_only(plan, "pp stages dp");
    if (plan->view.quant == QUANT_INT8)
        refuse("%s: layer files have no place for the scales of quant=int8; use dtype= to make them smaller",
               label);
    if (ranks > MAX_RANKS)
        refuse("mp=%d with pp=%d makes more than %d ranks", plan->sizes.mp, plan->sizes.pp, MAX_RANKS);
    if (ranks > MAX_SORTED_FILES && pipeline->stages)
        plan_notice(plan, "%s: DeepSpeed sorts mp_rank files as text, and mixes up more than %d of them",
                    label, MAX_SORTED_FILES);
    FOR_EACH(layer, pipeline->layers)
        place_layer(plan, pipeline, layer);
    if (pipeline->stages)
        place_stages(plan, pipeline);
}

const Layout pipeline_layout = {
    .name = "pipeline", .find = find_pipeline, .read = read_pipeline, .place = place_pipeline};
