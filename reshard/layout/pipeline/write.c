#include "reshard/layout/pipeline/pipeline.h"
#include "reshard/plan/taken.h"

/* DeepSpeed takes engine files by their place in a list sorted as text. */
enum { MAX_SORTED_FILES = 100 };

static void add_layer_files(Plan *plan, const Pipeline *pipeline, const Layer *layer)
{
    Arena *arena = plan->arena;
    Strings sources = {0};
    for (int rank = 0; rank < layer->set->ranks; rank++)
        PUSH(arena, sources, layer->set->names[rank]);
    for (int rank = 0; rank < plan->sizes.mp; rank++)
        plan_add_shard(plan, pipeline_layer_name(arena, pipeline, layer->position, rank, plan->sizes.mp),
                       builder_build_bare, layer->set, rank)
            ->sources = sources;
}

typedef struct {
    const ShardSet *origin;
    const StagePlan *optimizer;
    Object *buffer_names; /* NULL to keep those of `origin` */
} Stage;

static const Recipe *build_engine_file(Arena *arena, const VirtualFile *file)
{
    const Stage *stage = file->subject;
    Builder *builder = builder_begin(arena, file->plan, stage->origin, file->place.mp);
    if (stage->buffer_names)
        object_replace(arena, builder->graph.root, "buffer_names", stage->buffer_names);
    zero_put(builder, stage->optimizer);
    return builder_finish(builder);
}

static Object *held_buffer_names(Arena *arena, const Map *buffers, const NamedParams *params)
{
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(named, *params)
        if (map_get(buffers, named->name))
            object_append(arena, list, map_get(buffers, named->name));
    return list;
}

/* The first and last stages start from the source's, which alone have state such as that of the loss. */
static int source_stage(int stage, int pp, int source_pp)
{
    return stage && stage == pp - 1 ? source_pp - 1 : source_rank(stage, pp, source_pp);
}

static void add_engine_files(Plan *plan, const Pipeline *pipeline)
{
    Arena *arena = plan->arena;
    const Grid *sizes = &plan->sizes;
    int source_pp = plan->model->sizes.pp;
    Split split = pipeline_split(plan, pipeline);
    Map buffers = {0};
    for (int stage = 0; stage < source_pp; stage++)
        buffer_names_add(arena, &buffers, pipeline->stages[stage]->shards[0].graph.root);
    for (int index = 0; index < sizes->pp; index++) {
        int from = source_stage(index, sizes->pp, source_pp);
        OptimizerTarget target = {.origin = pipeline->states ? pipeline->states[from] : NULL};
        if (split.spans)
            target.params = pipeline_stage_params(arena, pipeline, split.tied, &split.spans[index]);
        Stage *stage = NEW(arena, Stage);
        *stage = (Stage){pipeline->stages[from], zero_plan(plan, &target, index), NULL};
        if (split.spans != pipeline->spans)
            stage->buffer_names = held_buffer_names(arena, &buffers, &target.params);
        for (int rank = 0; rank < sizes->mp; rank++)
            plan_add(plan, (VirtualFile){.path = pipeline_engine_name(arena, index, rank, sizes->mp),
                                         .build = build_engine_file,
                                         .subject = stage,
                                         .place = {.mp = rank, .pp = index},
                                         .loaded_by = LOADED_BY_REPLICAS,
                                         .rank = arena_printf(arena, "mp=%d,pp=%d", rank, index)});
    }
}

static void add_pipeline_files(Plan *plan)
{
    const Pipeline *pipeline = plan->model->templates.own;
    const char *label = plan->model->label;
    int64_t ranks = (int64_t)plan->sizes.mp * plan->sizes.pp;
    option_take(plan, KEY_MP);
    option_take(plan, KEY_PP);
    option_take(plan, KEY_STAGES);
    plan_take_dp(plan);
    if (plan->view.quant && plan->view.quant->is_grouped)
        refuse("%s: layer files have no place for the scales of quant=%s; use dtype= to make them smaller",
               label, plan->view.quant->name);
    if (ranks > MAX_RANKS)
        refuse("mp=%d with pp=%d makes more than %d ranks", plan->sizes.mp, plan->sizes.pp, MAX_RANKS);
    if (ranks > MAX_SORTED_FILES && pipeline->stages)
        plan_notice(plan, "%s: DeepSpeed sorts mp_rank files as text, and mixes up more than %d of them",
                    label, MAX_SORTED_FILES);
    FOR_EACH(layer, pipeline->layers)
        add_layer_files(plan, pipeline, layer);
    if (pipeline->stages)
        add_engine_files(plan, pipeline);
}

const Writer pipeline_writer = {"pipeline", add_pipeline_files, .codecs = CODEC_FOR_SHARDS};
