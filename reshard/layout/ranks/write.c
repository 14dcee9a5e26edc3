#include "reshard/descriptor/descriptor.h"
#include "reshard/layout/autotp/autotp.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/plan/taken.h"

const char DEEPSPEED_SHARDS[] = "mp_rank_{rank:02}_model_states.pt";

static Match first_name(Arena *arena, const char *pattern)
{
    Match match;
    pattern_match("{rank}", "0", &match);
    pattern_match(pattern, pattern_fill(arena, pattern, &match), &match);
    return match;
}

RankTemplates *rank_templates_new(Arena *arena, const ShardSet *set, const char *weights)
{
    RankTemplates *templates = NEW(arena, RankTemplates);
    *templates = (RankTemplates){.set = set,
                                 .weights = NEW_ARRAY(arena, const Object *, (size_t)set->ranks),
                                 .name = first_name(arena, DEEPSPEED_SHARDS)};
    for (int rank = 0; rank < set->ranks; rank++) {
        const Object *root = set->shards[rank].graph.root;
        templates->weights[rank] = weights ? object_path(root, weights) : root;
    }
    return templates;
}

/* Under as=, the target's family names the files and the key of the weights. */
static const RankTemplates *templates_of_target(Arena *arena, const Model *target)
{
    const Family *family = target->family;
    RankTemplates *templates = rank_templates_new(arena, target->templates.sets.items[0],
                                                  family->weights.count ? family->weights.items[0] : NULL);
    templates->name = first_name(arena, family->shards.items[0]);
    return templates;
}

/* ---- One file ---- */

typedef struct {
    const RankTemplates *templates;
    const StagePlan *optimizer;
} Contents;

static void put_loose(Builder *builder, const Loose *loose)
{
    const Logical *piece = loose->replica;
    if (!piece)
        piece = plan_state_piece(builder->arena, builder->plan, loose->param,
                                 param_state(loose->param, loose->state), builder->rank);
    Object *holder = builder_copy_of(builder, loose->holder);
    Object *tensor = logical_object(builder->arena, piece);
    if (holder->kind == OBJECT_LIST)
        holder->items.items[loose->key->integer] = tensor;
    else
        object_put(builder->arena, holder, loose->key, tensor);
}

static const Recipe *build_shard(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Contents *contents = file->subject;
    const RankTemplates *templates = contents->templates;
    Builder *builder = builder_begin(arena, plan, templates->set, file->place.mp);
    Object *weights = builder_copy_of(builder, templates->weights[builder->source_rank]);
    object_clear(weights);
    FOR_EACH(param, templates->set->params)
        builder_put(builder, weights, *param, NULL);
    FOR_EACH(loose, templates->loose)
        put_loose(builder, loose);
    zero_put(builder, contents->optimizer);
    if (templates->adds_sizes) {
        object_set(arena, builder->graph.root, "mp_world_size", object_int(arena, plan->sizes.mp));
        object_set(arena, builder->graph.root, "dp_world_size", object_int(arena, plan->sizes.dp));
    }
    return builder_finish(builder);
}

/* ---- All of them ---- */

static bool cuts_loose_state(const Plan *plan, const RankTemplates *templates)
{
    FOR_EACH(loose, templates->loose)
        if (loose->param && plan->cuts[loose->param->index]->resize)
            return true;
    return plan->sizes.mp > 1;
}

static void add_rank_files(Plan *plan)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    const RankTemplates *templates =
        model->templates.ranks ? model->templates.ranks : templates_of_target(arena, model);
    option_take(plan, KEY_MP);
    plan_take_dp(plan);
    if (templates->adds_sizes)
        option_take(plan, KEY_DP);
    if (cuts_loose_state(plan, templates))
        verdict_apply(plan, &templates->loose_verdict);

    Contents *contents = NEW(arena, Contents);
    OptimizerTarget target = {.origin = templates->optimizer, .params = named_params(arena, templates->set)};
    *contents = (Contents){templates, templates->experts ? experts_add_files(plan, templates->experts)
                                                         : zero_plan(plan, &target, 0)};
    autotp_plan(plan);
    Strings located = {0};
    for (int rank = 0; rank < plan->sizes.mp; rank++) {
        const char *name = match_renumber(arena, &templates->name, "rank", rank);
        plan_add_shard(plan, name, build_shard, contents, rank)->loaded_by = LOADED_BY_REPLICAS;
        PUSH(arena, located, path_join(arena, plan->location, name));
    }
    companions_add_files(plan, templates->companions);
    if (model->templates.descriptor)
        descriptor_add_files(plan, &located, &(Strings){0});
}

const Writer ranks_writer = {"ranks", add_rank_files, .codecs = CODEC_FOR_SHARDS};
