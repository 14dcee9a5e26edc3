/* Finding and opening ZeRO's files. */
#include <inttypes.h>

#include "reshard/family/pattern.h"
#include "reshard/optimizer/state.h"
#include "reshard/optimizer/zero.h"

/* Early versions of DeepSpeed left out the last underscore. */
static const char ZERO_FILES[] = "(bf16_|)zero_pp_rank_{dp}_mp_rank_{rank}(_|)optim_states.pt";

static void note_file(Checkpoint *checkpoint, const char *name, const Match *match)
{
    Optimizers *all = checkpoint->optimizers;
    const char *prefix = name[0] == 'b' ? "bf16_" : "";
    if (all->zero_prefix && strcmp(all->zero_prefix, prefix) != 0 && checkpoint->folder->with_optimizer)
        refuse("%s has ZeRO files both with and without bf16_; remove those of the other checkpoint, or give "
               "optimizer=drop",
               checkpoint->folder->label);
    all->zero_prefix = prefix;
    all->zero_suffix = strstr(name, "_optim_states") ? "_optim_states.pt" : "optim_states.pt";
    int64_t dp = match_number(match, "dp");
    if (dp >= all->zero_dp)
        all->zero_dp = dp < MAX_ZERO_FILES ? (int)dp + 1 : MAX_ZERO_FILES;
}

int zero_find(Checkpoint *checkpoint)
{
    if (checkpoint->optimizers)
        return checkpoint->optimizers->zero_dp;
    checkpoint->optimizers = NEW(checkpoint->folder->arena, Optimizers);
    FOR_EACH(name, checkpoint->folder->names) {
        Match match;
        if (pattern_match(ZERO_FILES, name->name, &match)) {
            note_file(checkpoint, name->name, &match);
            name->claimed = true;
        }
    }
    return checkpoint->optimizers->zero_dp;
}

const char *zero_file_name(Arena *arena, const Checkpoint *checkpoint, int dp, int rank)
{
    const Optimizers *all = checkpoint->optimizers;
    return arena_printf(arena, "%szero_pp_rank_%d_mp_rank_%02d%s", all->zero_prefix, dp, rank,
                        all->zero_suffix);
}

typedef struct {
    Checkpoint *checkpoint;
    const char *way_out;
} Opener;

/* `saved` is a size, or a list with one a group. */
static void check_dp(const Opener *opener, const Object *saved, const char *file)
{
    int found = opener->checkpoint->optimizers->zero_dp;
    int64_t dp;
    if (object_integer(object_is_sequence(saved) ? object_at(saved, 0) : saved, &dp) && dp != found)
        refuse("%s was saved by %" PRId64 " data-parallel ranks, but %s has ZeRO files for %d; %s", file, dp,
               opener->checkpoint->folder->label, found, opener->way_out);
}

static ShardSet *open_rank(const Opener *opener, int dp, int stage, int mp)
{
    Folder *folder = opener->checkpoint->folder;
    const char **paths = NEW_ARRAY(folder->arena, const char *, (size_t)mp);
    for (int rank = 0; rank < mp; rank++) {
        paths[rank] = zero_file_name(folder->arena, opener->checkpoint, dp, stage * mp + rank);
        if (!folder_name(folder, paths[rank]))
            refuse("%s%s is missing; %s", folder->label, paths[rank], opener->way_out);
    }
    ShardSet *set = folder_open_shards(folder, paths, mp);
    for (int rank = 0; rank < mp; rank++)
        check_dp(opener, object_path(set->shards[rank].document.root, "optimizer_state_dict.partition_count"),
                 set->names[rank]);
    return set;
}

ShardSet **zero_open(Checkpoint *checkpoint, const ShardSet *model, int stage, bool for_weights)
{
    Arena *arena = checkpoint->folder->arena;
    int dp = zero_find(checkpoint);
    Map *opened = &checkpoint->optimizers->zero_stages;
    ShardSet **sets = map_find(opened, &stage, sizeof stage);
    if (sets)
        return sets;
    Opener opener = {checkpoint,
                     arena_printf(arena, "finish the save or restore the files, %s",
                                  for_weights ? "which hold the weights" : "or give optimizer=drop")};
    if (!dp)
        refuse("%s was saved with ZeRO, but %s has no zero_pp_rank_*_optim_states.pt; %s", model->names[0],
               checkpoint->folder->label, opener.way_out);
    check_dp(&opener, object_get(model->shards[0].document.root, "dp_world_size"), model->names[0]);
    sets = NEW_ARRAY(arena, ShardSet *, (size_t)dp);
    for (int rank = 0; rank < dp; rank++)
        sets[rank] = open_rank(&opener, rank, stage, model->ranks);
    *map_place(arena, opened, &stage, sizeof stage) = (void *)sets;
    return sets;
}

const Object *zero_param_shapes(Arena *arena, const Shard *model, const Shard *zero)
{
    Object *shapes = object_get(model->document.root, "param_shapes");
    if (object_is_none(shapes))
        shapes = object_get(zero->document.root, "param_shapes");
    if (object_is_none(shapes))
        return NULL;
    Object *list = shapes;
    if (!object_is_sequence(shapes))
        object_append(arena, list = object_container(arena, OBJECT_LIST), shapes);
    FOR_EACH(dict, list->items)
        if (!object_is_mapping(*dict))
            refuse("%s: param_shapes is not a list of dicts", model->file);
    return list;
}

const char *zero_named_shape(const Member *member, const char *file, Shape *shape)
{
    if (!object_text(member->key) || !object_shape(member->value, shape))
        refuse("%s: its table of parameters holds something other than names and shapes", file);
    return object_text(member->key);
}
