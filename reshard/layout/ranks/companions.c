#include "reshard/layout/ranks/companions.h"

#include "reshard/layout/ranks/ranks.h"

static const char OPTIMIZER_KEY[] = "optimizer";

/* A bare state dict a rank. */
typedef struct {
    Match name;
    ShardSet *set;
    const char *missing; /* the file of a rank that has none, or NULL */
} WeightFile;

struct Companions {
    Match shard;
    VECTOR(WeightFile) weight_files;
    ShardSet *trainer;
    const StageState *state;
};

/* ---- Further weights ---- */

/* An expert that is not cut is saved only by the ranks that hold it, so one copy stands in for the others. */
static WeightFile open_weight_file(Checkpoint *checkpoint, const Match *name)
{
    Arena *arena = checkpoint->folder->arena;
    WeightFile weights = {.name = *name};
    Strings files = {0};
    for (int rank = 0; rank < checkpoint->model.sizes.mp; rank++) {
        const char *file = match_renumber(arena, name, "rank", rank);
        if (!folder_name(checkpoint->folder, file))
            weights.missing = file;
        PUSH(arena, files, weights.missing == file ? name->name : file);
    }
    weights.set = checkpoint_open(checkpoint, files.items, checkpoint->model.sizes.mp);
    model_add_weights(arena, &checkpoint->model, weights.set, NULL, "");
    return weights;
}

static void open_weight_files(Checkpoint *checkpoint, Companions *companions)
{
    Folder *folder = checkpoint->folder;
    FOR_EACH(name, folder->names) {
        Match match;
        if (name->claimed || !pattern_match_any(&checkpoint->model.family->weight_files, name->name, &match))
            continue;
        int64_t rank = match_number(&match, "rank");
        if (rank >= 0 && rank < checkpoint->model.sizes.mp)
            PUSH(folder->arena, companions->weight_files, open_weight_file(checkpoint, &match));
    }
}

static void check_complete(const Folder *folder, const WeightFile *weights)
{
    FOR_EACH(param, weights->set->params)
        if (weights->missing && (*param)->value.whole &&
            ((*param)->cut->axis != NOT_CUT || (*param)->cut->copies != COPIES_EQUAL))
            refuse(
                "%s%s is missing, and holds a piece of %s; finish the download or the save, or restore the "
                "file",
                folder->label, weights->missing, (*param)->name);
}

/* ---- The trainer's state ---- */

static const char *trainer_name(Arena *arena, const Family *family, const Match *shard, int rank, int ranks)
{
    if (ranks == 1 && family->trainer_state.alone)
        return pattern_fill(arena, family->trainer_state.alone, shard);
    Match name;
    const char *first = pattern_fill(arena, family->trainer_state.ranks, shard);
    return pattern_match(family->trainer_state.ranks, first, &name)
               ? match_renumber(arena, &name, "rank", rank)
               : first;
}

static ShardSet *open_trainer(Checkpoint *checkpoint, const Match *shard)
{
    Folder *folder = checkpoint->folder;
    int ranks = checkpoint->model.sizes.mp;
    Strings files = {0};
    bool found = false;
    for (int rank = 0; rank < ranks; rank++) {
        PUSH(folder->arena, files, trainer_name(folder->arena, checkpoint->model.family, shard, rank, ranks));
        found |= folder_name(folder, files.items[rank]) != NULL;
    }
    return found ? checkpoint_open(checkpoint, files.items, ranks) : NULL;
}

static const Recipe *build_trainer(Arena *arena, const VirtualFile *file)
{
    const ShardSet *set = file->plan->model->templates.ranks->companions->trainer;
    const StagePlan *optimizer = file->subject;
    Builder *builder = builder_begin(arena, file->plan, set, file->place.mp);
    zero_put(builder, optimizer);
    /* The reader loads whatever is under the key, even None. */
    if (!optimizer)
        object_remove(arena, builder->graph.root, OPTIMIZER_KEY);
    return builder_finish(builder);
}

static const StagePlan *plan_optimizer(Plan *plan, const Companions *companions)
{
    OptimizerTarget target = {.origin = companions->state,
                              .params = named_params(plan->arena, plan->model->templates.sets.items[0]),
                              .keeps_empty_groups = true};
    return zero_plan(plan, &target, 0);
}

/* ---- All of them ---- */

Companions *companions_open(Checkpoint *checkpoint, const Match *name)
{
    Companions *companions = NEW(checkpoint->folder->arena, Companions);
    companions->shard = *name;
    open_weight_files(checkpoint, companions);
    if (checkpoint->model.family->trainer_state.ranks)
        companions->trainer = open_trainer(checkpoint, name);
    return companions;
}

static void claim_opaque_optimizer(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    FOR_EACH(name, folder->names) {
        if (!pattern_match_any(&checkpoint->model.family->opaque_optimizer, name->name, NULL))
            continue;
        folder->cannot_keep_optimizer = true;
        if (folder->with_optimizer)
            refuse("%s%s is optimizer state that cannot be resharded; give optimizer=drop", folder->label,
                   name->name);
        name->claimed = true;
    }
}

void companions_read(Checkpoint *checkpoint, Companions *companions)
{
    FOR_EACH(weights, companions->weight_files)
        check_complete(checkpoint->folder, weights);
    claim_opaque_optimizer(checkpoint);
    if (companions->trainer) {
        NamedParams params =
            named_params(checkpoint->folder->arena, checkpoint->model.templates.sets.items[0]);
        companions->state = zero_read(checkpoint, companions->trainer, params, 0);
    }
}

void companions_add_files(Plan *plan, const Companions *companions)
{
    if (!companions)
        return;
    Arena *arena = plan->arena;
    const StagePlan *optimizer = companions->trainer ? plan_optimizer(plan, companions) : NULL;
    for (int rank = 0; rank < plan->sizes.mp; rank++) {
        FOR_EACH(weights, companions->weight_files)
            plan_add_shard(plan, match_renumber(arena, &weights->name, "rank", rank), builder_build_bare,
                           weights->set, rank);
        if (companions->trainer)
            plan_add_shard(plan,
                           trainer_name(arena, plan->model->family, &companions->shard, rank, plan->sizes.mp),
                           build_trainer, optimizer, rank);
    }
}
