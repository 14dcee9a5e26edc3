/* Writing Megatron-LM's files. */
#include "reshard/layout/megatron/optimizer.h"
#include "reshard/plan/assign.h"
#include "reshard/plan/taken.h"

/* What the shards of one stage and expert rank hold. */
typedef struct {
    const ShardSet *origin;
    StageEntries *model_chunks; /* by virtual stage */
    const OptimizerPlan *optimizer;
} Contents;

static StageEntries entries_of_expert_rank(Arena *arena, const StageEntries *all, int expert_rank)
{
    StageEntries held = {0};
    FOR_EACH(entry, *all)
        if (entry->expert_rank == EVERY_EXPERT_RANK || entry->expert_rank == expert_rank)
            PUSH(arena, held, *entry);
    return held;
}

static const Contents *plan_contents(Plan *plan, const Stages *stages, const StageEntries *assigned,
                                     Grid place)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    Contents *contents = NEW(arena, Contents);
    contents->origin = model->templates.sets.items[megatron_nearest_set(plan, &place)];
    contents->model_chunks = NEW_ARRAY(arena, StageEntries, (size_t)stages->vpp);
    Params *params = NEW_ARRAY(arena, Params, (size_t)stages->vpp);
    for (int virtual_stage = 0; virtual_stage < stages->vpp; virtual_stage++) {
        StageEntries held = assigned[stages_model_chunk(stages, place.pp, virtual_stage)];
        if (plan->sizes.ep > 1)
            held = entries_of_expert_rank(arena, &held, place.ep);
        contents->model_chunks[virtual_stage] = held;
        RESERVE(arena, params[virtual_stage], held.count);
        FOR_EACH(entry, held)
            PUSH(arena, params[virtual_stage], model->params.items[entry->param->index]);
    }
    contents->optimizer = megatron_optimizer_plan(plan, stages, place, params);
    return contents;
}

/* ---- Building ---- */

/* Replaces the source's dicts of weights with an empty one for each model chunk, where the first of them
 * stood. */
static void make_room(Arena *arena, Object *root, int source_vpp, int vpp)
{
    const Object *first = object_get(root, megatron_weights_key(arena, 0, source_vpp));
    if (!object_is_mapping(first))
        refuse("a Megatron shard needs a dict under `model`");
    Map old = {0};
    for (int virtual_stage = 0; virtual_stage < source_vpp; virtual_stage++) {
        const char *key = megatron_weights_key(arena, virtual_stage, source_vpp);
        object_clear(object_get(root, key));
        map_set(arena, &old, key, root);
    }
    const Member *members = root->members.items;
    size_t count = root->members.count;
    object_clear(root);
    for (size_t i = 0; i < count; i++) {
        const char *key = object_text(members[i].key);
        if (!key || !map_get(&old, key))
            object_put(arena, root, members[i].key, members[i].value);
        else if (members[i].value == first)
            for (int virtual_stage = 0; virtual_stage < vpp; virtual_stage++)
                object_put(arena, root, object_string(arena, megatron_weights_key(arena, virtual_stage, vpp)),
                           object_clone(arena, first, NULL));
    }
}

static const Recipe *build_shard(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Contents *contents = file->subject;
    int vpp = plan->sizes.vpp;
    Builder *builder = builder_begin(arena, plan, contents->origin, file->place.mp);
    make_room(arena, builder->graph.root, plan->model->sizes.vpp, vpp);
    for (int virtual_stage = 0; virtual_stage < vpp; virtual_stage++) {
        Object *weights = object_get(builder->graph.root, megatron_weights_key(arena, virtual_stage, vpp));
        FOR_EACH(entry, contents->model_chunks[virtual_stage])
            builder_put(builder, weights, entry->param, entry->key);
    }
    megatron_optimizer_put(builder, contents->optimizer);
    return builder_finish(builder);
}

static void add_megatron_files(Plan *plan)
{
    option_take(plan, KEY_MP);
    Stages stages = megatron_stages(plan);
    const StageEntries *model_chunks = plan_assign(plan, &stages);
    Grid place = {0};
    for (place.pp = 0; place.pp < plan->sizes.pp; place.pp++)
        for (place.ep = 0; place.ep < plan->sizes.ep; place.ep++)
            megatron_add_to_ranks(plan,
                                  (VirtualFile){.path = "model_optim_rng.pt",
                                                .build = build_shard,
                                                .subject = plan_contents(plan, &stages, model_chunks, place),
                                                .place = place,
                                                .loaded_by = LOADED_BY_REPLICAS});
}

const Writer megatron_writer = {"megatron", add_megatron_files, .codecs = CODEC_FOR_SHARDS,
                                .format = VIEW_TORCH, .resumer = &megatron_resumer};
