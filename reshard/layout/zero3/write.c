#include <inttypes.h>

#include "reshard/layout/autotp/autotp.h"
#include "reshard/layout/zero/zero.h"
#include "reshard/layout/zero3/zero3.h"
#include "reshard/plan/taken.h"

/* A partitioned entry is written as it was stored: empty. Private state is that of the data-parallel rank. */
static const Param *entry_for(Arena *arena, const Zero3 *zero3, int dp, const Param *param)
{
    const Model *model = zero3->ranks[dp].model;
    bool is_partitioned = zero3->is_partitioned[param->index];
    if (!is_partitioned && (param->cut->copies != COPIES_OWN || !model))
        return param;
    Param *entry = arena_copy(arena, param, sizeof *param);
    if (is_partitioned) {
        entry->value.whole = NULL;
    } else {
        const Param *own = map_get(&model->by_name, param->name);
        entry->stored = own->stored;
        entry->value.pieces = own->value.pieces;
        entry->tied = NULL;
    }
    return entry;
}

static const Recipe *build_model_file(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Model *model = plan->model;
    const Zero3 *zero3 = model->templates.own;
    const StagePlan *optimizer = file->subject;
    int dp = source_rank(file->place.dp, plan->sizes.dp, model->sizes.dp);
    int from = source_rank(file->place.mp, plan->sizes.mp, model->sizes.mp);
    Builder *builder = builder_begin(arena, plan, zero3_files_for(arena, model, dp, from), file->place.mp);
    Object *weights = builder_weights(builder, "module");
    FOR_EACH(param, model->params)
        builder_put(builder, weights, entry_for(arena, zero3, dp, *param), NULL);
    zero_describe(builder, optimizer, file->place.dp);
    return builder_finish(builder);
}

/* Under MiCS the files are those of one group, whose size dp= keeps if the job had several and still can. */
static int count_partitions(Plan *plan)
{
    const Model *model = plan->model;
    int64_t group = zero_mics_size(model->evidence.root);
    int64_t world = 0;
    object_integer(object_get(model->evidence.root, "dp_world_size"), &world);
    if (group == model->sizes.dp && world > group && plan->sizes.dp % group == 0)
        return model->sizes.dp;
    if (group && group != plan->sizes.dp)
        plan_notice(plan,
                    "%s was saved with mics_shard_size %" PRId64
                    ", but this view is one group of %d ranks; set mics_shard_size to %d in the job",
                    model->label, group, plan->sizes.dp, plan->sizes.dp);
    return plan->sizes.dp;
}

static void add_zero3_files(Plan *plan)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    const Zero3 *zero3 = model->templates.own;
    option_take(plan, KEY_MP);
    plan->sizes.dp = count_partitions(plan);
    autotp_plan(plan);
    OptimizerTarget target = {.origin = zero3->optimizer,
                              .params = named_params(arena, model->templates.sets.items[0])};
    const StagePlan *optimizer = zero_plan(plan, &target, 0);
    for (int dp = 0; dp < plan->sizes.dp; dp++)
        for (int rank = 0; rank < plan->sizes.mp; rank++)
            plan_add(plan, (VirtualFile){.path = zero3_file_name(arena, dp, rank),
                                         .build = build_model_file,
                                         .subject = optimizer,
                                         .place = {.mp = rank, .dp = dp},
                                         .loaded_by = LOADED_BY_PLACE,
                                         .rank = arena_printf(arena, "mp=%d,dp=%d", rank, dp)});
}

const Writer zero3_writer = {"zero3", add_zero3_files, .codecs = CODEC_FOR_SHARDS};
