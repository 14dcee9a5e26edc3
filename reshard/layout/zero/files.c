/* Finding and reading ZeRO's files. */
#include <inttypes.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/zero/zero.h"
#include "reshard/optimizer/state.h"

/* Early versions of DeepSpeed left out the last underscore. */
static const char ZERO_FILES[] = "(bf16_|)zero_pp_rank_{dp}_mp_rank_{rank}(_|)optim_states.pt";

static bool is_bf16(const char *name)
{
    return name[0] == 'b';
}

static void note_file(Checkpoint *checkpoint, const char *name, const Match *match)
{
    ZeroFiles *all = checkpoint->zero_files;
    if (all->example && is_bf16(all->example) != is_bf16(name) && checkpoint->folder->with_optimizer)
        refuse("%s has ZeRO files both with and without bf16_; remove those of the other checkpoint, or give "
               "optimizer=drop",
               checkpoint->folder->label);
    all->example = name;
    int64_t dp = match_number(match, "dp");
    if (dp >= all->dp)
        all->dp = dp < MAX_ZERO_FILES ? (int)dp + 1 : MAX_ZERO_FILES;
}

int zero_find(Checkpoint *checkpoint)
{
    if (checkpoint->zero_files)
        return checkpoint->zero_files->dp;
    checkpoint->zero_files = NEW(checkpoint->folder->arena, ZeroFiles);
    FOR_EACH(name, checkpoint->folder->names) {
        Match match;
        if (pattern_match(ZERO_FILES, name->name, &match)) {
            note_file(checkpoint, name->name, &match);
            name->claimed = true;
        }
    }
    return checkpoint->zero_files->dp;
}

const char *zero_file_name(Arena *arena, const char *example, int dp, int rank)
{
    return arena_printf(arena, "%szero_pp_rank_%d_mp_rank_%02d%soptim_states.pt",
                        is_bf16(example) ? "bf16_" : "", dp, rank,
                        strstr(example, "_optim_states") ? "_" : "");
}

/* `saved` is a size, or a list with one a group. */
static void check_dp(const Checkpoint *checkpoint, const Object *saved, const char *file, const char *way_out)
{
    int found = checkpoint->zero_files->dp;
    int64_t dp;
    if (object_integer(object_is_sequence(saved) ? object_at(saved, 0) : saved, &dp) && dp != found)
        refuse("%s was saved by %" PRId64 " data-parallel ranks, but %s has ZeRO files for %d; %s", file, dp,
               checkpoint->folder->label, found, way_out);
}

static ShardSet *open_rank(const Checkpoint *checkpoint, int dp, int stage, int mp, const char *way_out)
{
    Folder *folder = checkpoint->folder;
    const char **paths = NEW_ARRAY(folder->arena, const char *, (size_t)mp);
    for (int rank = 0; rank < mp; rank++) {
        paths[rank] = zero_file_name(folder->arena, checkpoint->zero_files->example, dp, stage * mp + rank);
        if (!folder_name(folder, paths[rank]))
            refuse("%s%s is missing; %s", folder->label, paths[rank], way_out);
    }
    ShardSet *set = folder_open_shards(folder, paths, mp);
    for (int rank = 0; rank < mp; rank++)
        check_dp(checkpoint,
                 object_path(set->shards[rank].graph.root, "optimizer_state_dict.partition_count"),
                 set->names[rank], way_out);
    return set;
}

int64_t zero_mics_size(const Object *root)
{
    int64_t size;
    const Object *setting = object_path(root, "ds_config.zero_optimization.mics_shard_size");
    return object_integer(setting, &size) && size > 0 ? size : 0;
}

ShardSet **zero_open(Checkpoint *checkpoint, const ShardSet *model, int stage, bool for_weights)
{
    Arena *arena = checkpoint->folder->arena;
    int dp = zero_find(checkpoint);
    Map *opened = &checkpoint->zero_files->stages;
    ShardSet **sets = map_find(opened, &stage, sizeof stage);
    if (sets)
        return sets;
    const char *way_out = arena_printf(arena, "finish the save or restore the files, %s",
                                       for_weights ? "which hold the weights" : "or give optimizer=drop");
    if (!dp)
        refuse("%s was saved with ZeRO, but %s has no zero_pp_rank_*_optim_states.pt; %s", model->names[0],
               checkpoint->folder->label, way_out);
    /* Under MiCS only the first group saves. */
    const Object *root = model->shards[0].graph.root;
    if (!for_weights || zero_mics_size(root) != dp)
        check_dp(checkpoint, object_get(root, "dp_world_size"), model->names[0], way_out);
    sets = NEW_ARRAY(arena, ShardSet *, (size_t)dp);
    for (int rank = 0; rank < dp; rank++)
        sets[rank] = open_rank(checkpoint, rank, stage, model->ranks, way_out);
    *map_place(arena, opened, &stage, sizeof stage) = (void *)sets;
    return sets;
}

const Object *zero_param_shapes(Arena *arena, const Shard *model, const Shard *zero)
{
    Object *shapes = object_get(model->graph.root, "param_shapes");
    if (object_is_none(shapes))
        shapes = object_get(zero->graph.root, "param_shapes");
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

const Object *zero_stage_shapes(Checkpoint *checkpoint, const ShardSet *set, int stage)
{
    const Shard *zero = set->shards;
    if (checkpoint->folder->with_optimizer && zero_find(checkpoint))
        zero = zero_open(checkpoint, set, stage, false)[0]->shards;
    return zero_param_shapes(checkpoint->folder->arena, set->shards, zero);
}

/* DeepSpeed writes the model files first, so a save in progress has them alone. */
static bool promises_zero_files(const Object *root)
{
    return !object_is_none(object_get(root, "param_shapes")) &&
           value_is_true(object_path(root, "ds_config.zero_optimization.stage"));
}

bool zero_is_used(Checkpoint *checkpoint, const ShardSet *model)
{
    return zero_find(checkpoint) || promises_zero_files(model->shards[0].graph.root);
}

const StageState *zero_read(Checkpoint *checkpoint, const ShardSet *set, NamedParams params, int stage)
{
    OptimizerSource source = {.set = set, .params = params};
    if (!zero_is_used(checkpoint, set))
        return optimizer_read(checkpoint, &source);
    checkpoint->optimizer = "ZeRO";
    if (checkpoint->folder->with_optimizer) {
        source.partitions = zero_open(checkpoint, set, stage, false);
        source.list_params = zero_list_params;
        checkpoint->model.sizes.dp = zero_find(checkpoint);
    }
    zero_doubt_copies(checkpoint, &source, stage);
    return source.partitions ? optimizer_read(checkpoint, &source) : NULL;
}
