/* Each of a source's optimizers is brought to one form, so that their parameters can mix, and then to the
 * form of its place in the view. */
#include "reshard/layout/megatron/optimizer.h"

#include "reshard/base/pattern.h"
#include "reshard/optimizer/verdict.h"

typedef struct {
    const ShardSet *set;     /* built here: each template holds just this `optimizer` */
    const StageState *state; /* NULL if it is distributed, or the shard has no such optimizer */
    bool had_vectors_first;
} SavedChained;

struct MegatronOptimizer {
    SavedChained (*chain)[CHAINED_EXPERTS + 1]; /* by set */
    DistribOptim *distributed;
    size_t most_groups;
    int fullest;            /* the first set with that many */
    const char *unreadable; /* why no view can have it, or NULL */
    const char *uncuttable; /* why only the source's own sizes can */
};

struct OptimizerPlan {
    bool is_unchanged; /* what the shards hold of it; then only `source` counts */
    const ShardSet *source;
    bool moves; /* whether layers or experts change places */
    struct {
        const ShardSet *origin;
        const StagePlan *state;
        Arrangement arrangement;
    } chain[CHAINED_EXPERTS + 1];
};

Params megatron_trained(Arena *arena, const Family *family, const Grid *sizes, const Params *model_chunk,
                        Chained chained)
{
    Params trained = {0};
    FOR_EACH(entry, *model_chunk) {
        Param *param = *entry;
        if (!param->value.whole || !param->value.whole->dtype->floating || param->tied ||
            param->cut->copies == COPIES_OWN || pattern_match_any(&family->untrained, param->name, NULL))
            continue;
        bool is_apart = sizes->ep > 1 && name_is_of_expert(family, param->name);
        if (is_apart == (chained == CHAINED_EXPERTS))
            PUSH(arena, trained, param);
    }
    return trained;
}

/* The model chunks of a rank share its optimizers. */
static NamedParams trained_on_rank(Arena *arena, const Family *family, const Grid *sizes,
                                   const Params *model_chunks, Chained chained)
{
    NamedParams params = {0};
    for (int i = 0; i < sizes->vpp; i++) {
        Params trained = megatron_trained(arena, family, sizes, &model_chunks[i], chained);
        FOR_EACH(param, trained)
            PUSH(arena, params, (NamedParam){*param, (*param)->name});
    }
    return params;
}

/* ---- Reading ---- */

static SavedChained isolate(const Checkpoint *checkpoint, const ShardSet *set, Chained chained)
{
    Arena *arena = checkpoint->folder->arena;
    ShardSet *alone = NEW(arena, ShardSet);
    *alone = (ShardSet){NEW_ARRAY(arena, Shard, (size_t)set->ranks), set->names, .ranks = set->ranks};
    SavedChained isolated = {.set = alone};
    for (int rank = 0; rank < set->ranks; rank++) {
        const Object *saved = optimizer_in(set, rank);
        bool is_chain = object_is_sequence(saved);
        if (object_is_none(saved) ||
            (int)(is_chain ? saved->items.count : 1) != megatron_chain_length(&checkpoint->model.sizes))
            refuse("%s does not hold %s; a chain of several, such as Muon with Adam, cannot be cut",
                   set->names[rank],
                   checkpoint->model.sizes.ep > 1 ? "one optimizer for its experts and one for the rest"
                                                  : "one optimizer");
        Object *optimizer = object_clone(arena, is_chain ? object_at(saved, chained) : saved, NULL);
        isolated.had_vectors_first = megatron_group_is_of_vectors(object_at(megatron_groups(optimizer), 0));
        megatron_groups_arrange(arena, optimizer, (Arrangement){0});
        alone->shards[rank].graph.root = object_container(arena, OBJECT_DICT);
        object_set(arena, alone->shards[rank].graph.root, "optimizer", optimizer);
    }
    return isolated;
}

static void read_chained(Checkpoint *checkpoint, int index, Chained chained)
{
    Arena *arena = checkpoint->folder->arena;
    const Model *model = &checkpoint->model;
    MegatronOptimizer *optimizer = megatron_state(model)->optimizer;
    SavedChained *saved = &optimizer->chain[index][chained];
    *saved = isolate(checkpoint, model->templates.sets.items[index], chained);
    const Object *groups = megatron_groups(optimizer_in(saved->set, 0));
    if (groups && groups->items.count > optimizer->most_groups) {
        optimizer->most_groups = groups->items.count;
        optimizer->fullest = index;
    }
    if (optimizer->distributed)
        return;
    OptimizerSource source = {.set = saved->set,
                              .params = trained_on_rank(arena, model->family, &model->sizes,
                                                        megatron_state(model)->model_chunks[index], chained)};
    saved->state = optimizer_read(checkpoint, &source);
}

static void join_state(void *argument)
{
    Checkpoint *checkpoint = argument;
    MegatronOptimizer *optimizer = megatron_state(&checkpoint->model)->optimizer;
    optimizer->chain = arena_alloc(checkpoint->folder->arena, checkpoint->model.templates.sets.count,
                                   sizeof *optimizer->chain);
    if (optimizer->distributed)
        megatron_distributed_join(checkpoint, optimizer->distributed);
    for (int index = 0; index < (int)checkpoint->model.templates.sets.count; index++)
        for (int chained = 0; chained < megatron_chain_length(&checkpoint->model.sizes); chained++)
            read_chained(checkpoint, index, (Chained)chained);
}

static void open_files(void *argument)
{
    Checkpoint *checkpoint = argument;
    megatron_state(&checkpoint->model)->optimizer->distributed = megatron_distributed_open(checkpoint);
}

static bool has_beside(Checkpoint *checkpoint, const char *name)
{
    Arena *arena = checkpoint->folder->arena;
    const char *folder = path_parent(arena, checkpoint->model.templates.sets.items[0]->shards[0].file);
    return folder_neighbour(checkpoint->folder, path_join(arena, folder, name))->exists;
}

void megatron_optimizer_read(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *dense = megatron_chained(checkpoint->model.templates.sets.items[0], CHAINED_DENSE);
    const Object *group = object_at(megatron_groups(dense), 0);
    bool is_distributed =
        (group && !object_get(group, "params")) || has_beside(checkpoint, "distrib_optim.pt");
    bool is_layer_wise = has_beside(checkpoint, "layer_wise_optimizer_0.pt");
    bool has_state = is_distributed || is_layer_wise;
    FOR_EACH(set, checkpoint->model.templates.sets)
        has_state |= !object_is_none(optimizer_in(*set, 0));
    if (!has_state)
        return;
    checkpoint->optimizer = is_layer_wise ? "layer-wise" : is_distributed ? "distributed" : "plain";
    if (!checkpoint->folder->with_optimizer)
        return;

    MegatronOptimizer *optimizer = megatron_state(&checkpoint->model)->optimizer =
        NEW(arena, MegatronOptimizer);
    if (is_layer_wise)
        optimizer->unreadable = arena_printf(
            arena, "%s has layer_wise_optimizer files, which cannot be resharded", checkpoint->folder->label);
    else if (is_distributed)
        optimizer->unreadable = refusal_of(arena, open_files, checkpoint);
    if (!optimizer->unreadable)
        optimizer->uncuttable = refusal_of(arena, join_state, checkpoint);
    if (!checkpoint->model.optimizer_problem)
        checkpoint->model.optimizer_problem =
            optimizer->unreadable ? optimizer->unreadable : optimizer->uncuttable;
}

/* ---- Planning ---- */

static bool keeps_pieces(const Plan *plan)
{
    FOR_EACH(param, plan->model->params)
        if (!cut_equal(plan->cuts[(*param)->index], (*param)->cut))
            return false;
    return plan->sizes.mp == plan->model->sizes.mp;
}

/* Where only a distributed optimizer's options are left, a parameter's shape decides its group. */
static Arrangement arrange(const SavedChained *origin, const NamedParams *params, Chained chained)
{
    Arrangement arrangement = {.is_for_experts = chained == CHAINED_EXPERTS, .lacks_vectors = true};
    bool is_first = megatron_groups_follow_model(optimizer_in(origin->set, 0));
    FOR_EACH(named, *params) {
        const Object *group = optimizer_group_of(origin->state, named->param);
        if (origin->state && !group)
            continue;
        bool is_vector =
            group ? megatron_group_is_of_vectors(group) : named->param->value.whole->shape.axes == 1;
        arrangement.vectors_first |= is_vector && is_first;
        arrangement.lacks_vectors &= !is_vector;
        is_first = false;
    }
    return arrangement;
}

_Noreturn static void refuse_lacking(const Plan *plan, Grid place, const char *what)
{
    refuse("%s: stage %d would have no %s, and versions of Megatron-LM differ in what optimizer it then has; "
           "give other stages=, or optimizer=drop",
           plan->model->label, place.pp, what);
}

/* A job spares an embedding from weight decay by its name, which the tied head does not share. */
static void check_tied_head(const Plan *plan, const SavedChained *origin, const NamedParams *params)
{
    const char *embedding = plan->model->family->tied_to;
    FOR_EACH(named, *params)
        if (embedding && !strcmp(named->name, embedding) &&
            megatron_group_is_of_vectors(optimizer_group_of(origin->state, named->param)))
            refuse(
                "%s: the embedding has no weight decay, and no file records in which group a job would put "
                "the last stage's copy of it; change only mp=, or give optimizer=drop",
                plan->model->label);
}

static void plan_chained(Plan *plan, OptimizerPlan *planned, Grid place, const Params *model_chunks,
                         Chained chained)
{
    const MegatronOptimizer *optimizer = megatron_state(plan->model)->optimizer;
    /* A distributed optimizer's groups are copied, and a stage with no layers may lack one. */
    int set = optimizer->distributed ? optimizer->fullest : megatron_nearest_set(plan, &place);
    const SavedChained *origin = &optimizer->chain[set][plan->model->sizes.ep > 1 ? chained : CHAINED_DENSE];
    bool follows_model = megatron_groups_follow_model(optimizer_in(origin->set, 0));
    OptimizerTarget target = {
        origin->state, trained_on_rank(plan->arena, plan->model->family, &plan->sizes, model_chunks, chained),
        .keeps_empty_groups = chained == CHAINED_DENSE && !follows_model};
    if (!target.params.count)
        refuse_lacking(plan, place, chained == CHAINED_EXPERTS ? "experts" : "parameters");
    planned->chain[chained].origin = origin->set;
    planned->chain[chained].state = optimizer_plan(plan, &target);

    Arrangement arrangement = arrange(origin, &target.params, chained);
    if (!planned->moves) {
        arrangement.vectors_first = origin->had_vectors_first;
    } else if (chained == CHAINED_DENSE) {
        if (follows_model && arrangement.lacks_vectors && optimizer->most_groups > 1)
            refuse_lacking(plan, place, "parameters without weight decay");
        if (place.pp)
            check_tied_head(plan, origin, &target.params);
    }
    planned->chain[chained].arrangement = arrangement;
}

const OptimizerPlan *megatron_optimizer_plan(Plan *plan, const Stages *stages, Grid place,
                                             const Params *model_chunks)
{
    const Model *model = plan->model;
    const char *label = model->label;
    const Megatron *source = megatron_state(model);
    const MegatronOptimizer *optimizer = source ? source->optimizer : NULL;
    if (!optimizer || plan->view.drop_optimizer)
        return NULL;
    optimizer_check(optimizer->unreadable);
    if (optimizer->distributed && plan->view.dtype)
        refuse("%s has distrib_optim.pt, which a job of another type cannot load; with dtype=, give "
               "optimizer=drop",
               label);

    bool moves = !stages_equal(stages, &source->stages) || plan->sizes.ep != model->sizes.ep;
    OptimizerPlan *planned = NEW(plan->arena, OptimizerPlan);
    planned->source = model->templates.sets.items[megatron_nearest_set(plan, &place)];
    bool keeps_state = !moves && keeps_pieces(plan);
    planned->moves = moves;
    planned->is_unchanged = optimizer->distributed ? !moves : keeps_state;
    plan->moves_state = !keeps_state;
    if (!keeps_state)
        optimizer_check(optimizer->uncuttable);
    if (moves && optimizer->most_groups > 2)
        refuse(
            "%s: the optimizer has more than Megatron-LM's two groups, and no file records how other stages "
            "or expert ranks would list them; change only mp=, or give optimizer=drop",
            label);
    for (int chained = 0; !planned->is_unchanged && chained < megatron_chain_length(&plan->sizes); chained++)
        plan_chained(plan, planned, place, model_chunks, (Chained)chained);
    if (optimizer->distributed)
        megatron_distributed_add_files(plan, optimizer->distributed, place,
                                       keeps_state ? NULL : model_chunks);
    return planned;
}

void megatron_optimizer_check(Plan *plan)
{
    const Megatron *source = megatron_state(plan->model);
    optimizer_check(plan->model->optimizer_problem);
    if (source && source->optimizer)
        optimizer_check_state(plan, source->optimizer->chain[0][CHAINED_DENSE].state);
}

/* ---- Writing ---- */

static const Object *nearest_optimizer(const Builder *builder, const ShardSet *set)
{
    return optimizer_in(set, source_rank(builder->rank, builder->plan->sizes.mp, set->ranks));
}

static Object *compose_chained(const Builder *builder, const OptimizerPlan *planned, Chained chained)
{
    Arena *arena = builder->arena;
    const Object *saved = nearest_optimizer(builder, planned->chain[chained].origin);
    Object *optimizer = planned->chain[chained].state
                            ? optimizer_object(arena, planned->chain[chained].state, builder->rank)
                            : object_clone(arena, saved, NULL);
    megatron_groups_arrange(arena, optimizer, planned->chain[chained].arrangement);
    return optimizer;
}

void megatron_optimizer_put(Builder *builder, const OptimizerPlan *planned)
{
    if (!planned || !object_get(builder->graph.root, "optimizer"))
        return;
    Arena *arena = builder->arena;
    Object *optimizer = planned->is_unchanged
                            ? object_clone(arena, nearest_optimizer(builder, planned->source), NULL)
                            : compose_chained(builder, planned, CHAINED_DENSE);
    if (!planned->is_unchanged && builder->plan->sizes.ep > 1) {
        Object *both = object_container(arena, OBJECT_LIST);
        object_append(arena, both, optimizer);
        object_append(arena, both, compose_chained(builder, planned, CHAINED_EXPERTS));
        optimizer = both;
    }
    object_set(arena, builder->graph.root, "optimizer", optimizer);
}
