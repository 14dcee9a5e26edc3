/* The model files of ZeRO 3's data-parallel ranks. What is not partitioned, such as a buffer, is a replica.
 *
 * Mostly there is no such thing, and parsing thousands of files would hold up the mount. So those past the
 * first rank are parsed at once only if the first has something to compare, and else by whoever builds on
 * one.
 */
#include "reshard/layout/zero3/zero3.h"
#include "reshard/model/copies.h"
#include "reshard/model/extras.h"

const char *zero3_file_name(Arena *arena, int dp, int rank)
{
    return arena_printf(arena, "zero_pp_rank_%d_mp_rank_%02d_model_states.pt", dp, rank);
}

static const char **file_names(const Checkpoint *checkpoint, int dp)
{
    const char **names =
        NEW_ARRAY(checkpoint->folder->arena, const char *, (size_t)checkpoint->model.sizes.mp);
    for (int rank = 0; rank < checkpoint->model.sizes.mp; rank++)
        names[rank] = zero3_file_name(checkpoint->folder->arena, dp, rank);
    return names;
}

static void check_same_entries(const Model *first, const Model *model, const ShardSet *set)
{
    bool is_same = model->params.count == first->params.count;
    FOR_EACH(own, model->params) {
        const Param *param = map_get(&first->by_name, (*own)->name);
        is_same &= param && !param->value.pieces == !(*own)->value.pieces;
    }
    if (!is_same)
        refuse("%s and %s hold different tensors; these shards do not belong together, so restore the right "
               "file",
               first->templates.sets.items[0]->names[0], set->names[0]);
}

const DataRank *zero3_parse(Checkpoint *checkpoint, int dp)
{
    Arena *arena = checkpoint->folder->arena;
    DataRank *rank = &((Zero3 *)checkpoint->model.templates.own)->ranks[dp];
    if (rank->model)
        return rank;
    const char **names = file_names(checkpoint, dp);
    rank->set = dp ? folder_open_shards(checkpoint->folder, names, checkpoint->model.sizes.mp)
                   : checkpoint_open(checkpoint, names, checkpoint->model.sizes.mp);
    Model *model = dp ? NEW(arena, Model) : &checkpoint->model;
    model_add_weights(arena, model, rank->set, "module", "");
    check_same_entries(&checkpoint->model, model, rank->set);
    rank->model = model;
    return rank;
}

/* ---- Joining ---- */

void zero3_join_buffers(Checkpoint *checkpoint)
{
    const Zero3 *zero3 = checkpoint->model.templates.own;
    FOR_EACH(param, checkpoint->model.params) {
        if (zero3->is_partitioned[(*param)->index] || object_is_none((*param)->stored[0]))
            continue;
        Holders holders = {0};
        for (int dp = 0; dp < checkpoint->model.sizes.dp; dp++)
            PUSH(checkpoint->folder->arena, holders,
                 map_get(&zero3_parse(checkpoint, dp)->model->by_name, (*param)->name));
        copies_join_param(checkpoint, *param, &holders);
    }
}

static void join_extras(Arena *arena, const Model *model, const DataRank *rank)
{
    model_check_same(arena, model, model->templates.sets.items[0], rank->set);
    extras_join(arena, rank->set, rank->model, model->family, model->options->replicas);
    FOR_EACH(extra, rank->set->extras)
        if (extra->follows)
            extra->follows = map_get(&model->by_name, extra->follows->name);
}

static ShardSet *open_unparsed(const Checkpoint *checkpoint, int dp)
{
    Folder *folder = checkpoint->folder;
    int mp = checkpoint->model.sizes.mp;
    ShardSet *set = NEW(folder->arena, ShardSet);
    *set = (ShardSet){NEW_ARRAY(folder->arena, Shard, (size_t)mp), file_names(checkpoint, dp), .ranks = mp};
    for (int rank = 0; rank < mp; rank++)
        set->shards[rank] = (Shard){set->names[rank], .source = folder_open_source(folder, set->names[rank])};
    return set;
}

void zero3_join_rest(Checkpoint *checkpoint)
{
    DataRank *ranks = ((Zero3 *)checkpoint->model.templates.own)->ranks;
    VECTOR(ShardSet *) holders = {0};
    PUSH(checkpoint->folder->arena, holders, ranks[0].set);
    for (int dp = 1; dp < checkpoint->model.sizes.dp; dp++) {
        if (!ranks[dp].model && !ranks[0].set->extras.count) {
            ranks[dp].set = open_unparsed(checkpoint, dp);
            continue;
        }
        join_extras(checkpoint->folder->arena, &checkpoint->model, zero3_parse(checkpoint, dp));
        /* A job may well save some state on its first rank alone. */
        if (ranks[dp].set->extras.count)
            PUSH(checkpoint->folder->arena, holders, ranks[dp].set);
    }
    copies_join_extras(checkpoint, holders.items, holders.count);
}

/* ---- When a file is built ---- */

static void check_late(Arena *arena, const Model *first, Shard *shard)
{
    const char *name = source_name(shard->source);
    ShardSet set = {shard, &name, .ranks = 1};
    Model model = {0};
    model_add_weights(arena, &model, &set, "module", "");
    check_same_entries(first, &model, &set);
    join_extras(arena, first, &(DataRank){&set, &model});
    if (set.extras.count && first->options->replicas != REPLICAS_FIRST)
        copies_refuse_extras(first->templates.sets.items[0], &set);
}

const ShardSet *zero3_files_for(Arena *arena, const Model *model, int dp, int rank)
{
    const DataRank *files = &((const Zero3 *)model->templates.own)->ranks[dp];
    if (files->model)
        return files->set;
    ShardSet *set = arena_copy(arena, files->set, sizeof *set);
    set->shards = arena_copy(arena, set->shards, (size_t)set->ranks * sizeof(Shard));
    Shard *shard = &set->shards[rank];
    shard->graph = torch_read(arena, recipe_source(arena, shard->source), source_name(shard->source));
    check_late(arena, model, shard);
    return set;
}

typedef struct {
    Arena *scratch;
    const Model *model;
    int dp, rank;
} DeferredFile;

static void parse_deferred(void *argument)
{
    const DeferredFile *file = argument;
    zero3_files_for(file->scratch, file->model, file->dp, file->rank);
}

Strings zero3_check_deferred(Arena *arena, const Checkpoint *checkpoint)
{
    Strings problems = {0};
    DeferredFile file = {arena_child(arena), &checkpoint->model, 0, 0};
    for (; file.dp < file.model->sizes.dp; file.dp++)
        for (file.rank = 0; file.rank < file.model->sizes.mp; file.rank++) {
            const char *problem = refusal_of(arena, parse_deferred, &file);
            if (problem)
                PUSH(arena, problems, problem);
            arena_clear(file.scratch);
        }
    return problems;
}
