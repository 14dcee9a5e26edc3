#include "reshard/layout/companions.h"

#include "reshard/optimizer/optimizer.h"

static const char OPTIMIZER_KEY[] = "optimizer";

/* A bare state dict a rank. */
typedef struct {
    Match name;
    ShardSet *set;
    const char *missing; /* the file of a rank that has none, or NULL */
} Part;

struct Companions {
    Match shard;
    VECTOR(Part) parts;
    ShardSet *trainer;
    const StageState *state;
};

/* The trainer's files in one view. */
typedef struct {
    const ShardSet *set;
    const StagePlan *optimizer;
} TrainerPlan;

/* ---- Parts ---- */

/* An expert that is not cut is saved only by the ranks that hold it, so one copy stands in for the others. */
static Part open_part(Checkpoint *checkpoint, const Match *name)
{
    Arena *arena = checkpoint->folder->arena;
    Part part = {.name = *name};
    Strings files = {0};
    for (int rank = 0; rank < checkpoint->sizes.mp; rank++) {
        const char *file = match_renumber(arena, name, "rank", rank);
        if (!folder_name(checkpoint->folder, file))
            part.missing = file;
        PUSH(arena, files, part.missing == file ? name->name : file);
    }
    part.set = checkpoint_open(checkpoint, files.items, checkpoint->sizes.mp);
    model_gather(arena, &checkpoint->model, part.set, NULL, NULL);
    return part;
}

static void open_parts(Checkpoint *checkpoint, Companions *companions)
{
    Folder *folder = checkpoint->folder;
    FOR_EACH(name, folder->names) {
        Match match;
        if (name->claimed || !pattern_match_any(&checkpoint->family->parts, name->name, &match))
            continue;
        int64_t rank = match_number(&match, "rank");
        if (rank >= 0 && rank < checkpoint->sizes.mp)
            PUSH(folder->arena, companions->parts, open_part(checkpoint, &match));
    }
}

static void check_complete(const Folder *folder, const Part *part)
{
    FOR_EACH(param, part->set->params)
        if (part->missing && (*param)->whole &&
            ((*param)->cut.axis != NOT_CUT || (*param)->cut.copies != COPIES_EQUAL))
            refuse(
                "%s%s is missing, and holds a piece of %s; finish the download or the save, or restore the "
                "file",
                folder->label, part->missing, (*param)->name);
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
    int ranks = checkpoint->sizes.mp;
    Strings files = {0};
    bool found = false;
    for (int rank = 0; rank < ranks; rank++) {
        PUSH(folder->arena, files, trainer_name(folder->arena, checkpoint->family, shard, rank, ranks));
        found |= folder_name(folder, files.items[rank]) != NULL;
    }
    return found ? checkpoint_open(checkpoint, files.items, ranks) : NULL;
}

static const Recipe *build_trainer(Arena *arena, const VirtualFile *file)
{
    const TrainerPlan *trainer = file->subject;
    Writer *writer = writer_begin(arena, file->plan, trainer->set, file->place.mp);
    optimizer_put(writer, trainer->optimizer);
    /* The reader loads whatever is under the key, even None. */
    if (!trainer->optimizer)
        object_remove(arena, writer->document.root, OPTIMIZER_KEY);
    return writer_finish(writer);
}

static const TrainerPlan *plan_trainer(Plan *plan, const Companions *companions)
{
    TrainerPlan *trainer = NEW(plan->arena, TrainerPlan);
    OptimizerTarget target = {.like = companions->state,
                              .holdings = holdings_of(plan->arena, plan->checkpoint->sets.items[0]),
                              .keeps_empty_groups = true};
    *trainer = (TrainerPlan){companions->trainer, optimizer_plan(plan, &target)};
    return trainer;
}

/* ---- All of them ---- */

Companions *companions_open(Checkpoint *checkpoint, const Match *name)
{
    Companions *companions = NEW(checkpoint->folder->arena, Companions);
    companions->shard = *name;
    open_parts(checkpoint, companions);
    if (checkpoint->family->trainer_state.ranks)
        companions->trainer = open_trainer(checkpoint, name);
    return companions;
}

static void claim_opaque_optimizer(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    FOR_EACH(name, folder->names) {
        if (!pattern_match_any(&checkpoint->family->opaque_optimizer, name->name, NULL))
            continue;
        if (folder->with_optimizer)
            refuse("%s%s is optimizer state that cannot be resharded; give optimizer=drop", folder->label,
                   name->name);
        name->claimed = true;
    }
}

void companions_read(Checkpoint *checkpoint, Companions *companions)
{
    FOR_EACH(part, companions->parts)
        check_complete(checkpoint->folder, part);
    claim_opaque_optimizer(checkpoint);
    if (companions->trainer) {
        Holdings holdings = holdings_of(checkpoint->folder->arena, checkpoint->sets.items[0]);
        companions->state = optimizer_read(
            checkpoint,
            &(OptimizerSource){.set = companions->trainer, .path = OPTIMIZER_KEY, .holdings = holdings});
    }
}

void companions_place(Plan *plan, const Companions *companions)
{
    if (!companions)
        return;
    Arena *arena = plan->arena;
    const TrainerPlan *trainer = companions->trainer ? plan_trainer(plan, companions) : NULL;
    for (int rank = 0; rank < plan->sizes.mp; rank++) {
        VirtualFile file = {.place = {.mp = rank}, .rank = arena_printf(arena, "mp=%d", rank)};
        FOR_EACH(part, companions->parts) {
            file.path = match_renumber(arena, &part->name, "rank", rank);
            file.build = writer_build_bare;
            file.subject = part->set;
            plan_add(plan, file);
        }
        if (trainer) {
            file.path =
                trainer_name(arena, plan->checkpoint->family, &companions->shard, rank, plan->sizes.mp);
            file.build = build_trainer;
            file.subject = trainer;
            plan_add(plan, file);
        }
    }
}
