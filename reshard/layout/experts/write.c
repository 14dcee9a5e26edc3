#include "reshard/layout/experts/experts.h"
#include "reshard/optimizer/state.h"
#include "reshard/plan/taken.h"

static void check_sizes(const Plan *plan, const Experts *experts)
{
    const char *label = plan->model->label;
    const Grid *sizes = &plan->sizes;
    const ExpertLayer *layer = experts_indivisible(experts, sizes->ep);
    if (sizes->mp > 1)
        plan_refuse_size("%s has DeepSpeed's experts, which ckptfs cannot cut among tensor-parallel ranks; "
                         "leave out mp=",
                         label);
    if (layer)
        refuse("ep=%d does not divide the %zu experts of a layer of %s; choose a size that does", sizes->ep,
               layer->files.count, label);
    bool is_partitioned = experts->optimizers.count && experts->optimizers.items[0] &&
                          experts->optimizers.items[0]->source.partitions && !plan->view.drop_optimizer;
    if ((plan->view.dp || is_partitioned) && sizes->dp % sizes->ep)
        refuse("%s: dp=%d counts all ranks, so it must be a multiple of ep=%d; give both options", label,
               sizes->dp, sizes->ep);
}

static const Recipe *build_optimizer(Arena *arena, const VirtualFile *file)
{
    Object *root = object_container(arena, OBJECT_DICT);
    object_set(arena, root, "optimizer", optimizer_object(arena, file->subject, 0));
    const ShardSet *set = file->plan->model->templates.sets.items[0];
    return torch_write(arena, (Graph){root, set->shards[0].graph.protocol}, !file->plan->options->no_crc);
}

static const StagePlan *add_optimizer(Plan *plan, const Experts *experts, int rank)
{
    Arena *arena = plan->arena;
    int ep = plan->sizes.ep;
    OptimizerTarget target = {.origin =
                                  experts->optimizers.items[source_rank(rank, ep, plan->model->sizes.ep)],
                              .params = experts_params(arena, experts, rank, ep)};
    bool is_partitioned = target.origin && target.origin->source.partitions;
    if (is_partitioned)
        target.experts = experts_team(experts, rank, ep, plan->sizes.dp);
    const StagePlan *stage = zero_plan(plan, &target, 0);
    if (!is_partitioned)
        plan_add(plan, (VirtualFile){.path = experts_optimizer_name(arena, rank),
                                     .build = build_optimizer,
                                     .subject = stage,
                                     .place = {.ep = rank},
                                     .rank = arena_printf(arena, "mp=0,ep=%d", rank)});
    return stage;
}

const StagePlan *experts_add_files(Plan *plan, const Experts *experts)
{
    option_take(plan, KEY_EP);
    check_sizes(plan, experts);
    FOR_EACH(layer, experts->layers)
        FOR_EACH(set, layer->files)
            plan_add_shard(plan, (*set)->shards[0].file, builder_build_bare, *set, 0);
    if (!experts->optimizers.count || plan->view.drop_optimizer)
        return NULL;
    const StagePlan *first = add_optimizer(plan, experts, 0);
    for (int rank = 1; rank < plan->sizes.ep; rank++)
        add_optimizer(plan, experts, rank);
    return first;
}
