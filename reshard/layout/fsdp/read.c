#include "reshard/layout/fsdp/files.h"

static void find_fsdp(Folder *folder)
{
    if (folder->needs.any_model && fsdp_is_in(folder))
        checkpoint_nominate_any(checkpoint_add(folder, &fsdp_reader, NEW(folder->arena, FsdpFiles)));
}

/* The model sees one rank, which holds whole tensors and nothing beside them. */
static void add_params(Arena *arena, Model *model, const RankFiles *files)
{
    ShardSet *set = shard_set_of(arena, object_container(arena, OBJECT_DICT), source_name(files->sources[0]));
    PUSH(arena, model->templates.sets, set);
    FOR_EACH(leaf, files->leaves) {
        Param *param = model_add(arena, model, leaf->name, set->names, 1);
        if (leaf->whole)
            param->value.pieces = &leaf->whole;
        else if (object_as_tensor(leaf->stored))
            refuse("%s of %s is not a plain dense tensor, so it cannot be cut; save it as one", leaf->name,
                   set->names[0]);
        else
            param->stored = &leaf->stored;
        if (leaf->tied)
            param_tie(arena, param, map_get(&model->by_name, leaf->tied->name));
    }
    set->params = model->params;
}

static const Object *read_schedule(Arena *arena, Source *source)
{
    return object_get(torch_read(arena, recipe_source(arena, source), source_name(source)).root,
                      "lr_scheduler");
}

static void check_schedules(Arena *arena, const RankFiles *files)
{
    Arena *scratch = arena_child(arena);
    Arena *of_rank = arena_child(scratch);
    const Object *first = read_schedule(scratch, files->sources[0]);
    for (int rank = 1; rank < files->ranks; rank++) {
        if (!object_equal(first, read_schedule(of_rank, files->sources[rank])))
            fsdp_refuse_mixed(files, "lr_scheduler", rank);
        arena_clear(of_rank);
    }
    arena_clear(scratch);
}

static void read_fsdp(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    Model *model = &checkpoint->model;
    FsdpFiles *saved = model->templates.own;
    RankFiles *weights = &saved->files[FILES_MODEL];
    fsdp_open(folder, saved);
    saved->config = folder_neighbour(folder, FSDP_CONFIG);
    model->sizes.dp = weights->ranks;

    fsdp_list(arena, weights);
    fsdp_join(arena, weights, model->options->replicas);
    add_params(arena, model, weights);
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);

    if (saved->files[FILES_OPTIMIZER].is_listed)
        checkpoint->optimizer = "FSDP";
    if (saved->files[FILES_OPTIMIZER].sources)
        fsdp_read_optimizer(checkpoint, saved);
    if (saved->files[FILES_EXTRA].sources && folder->with_optimizer &&
        model->options->replicas != REPLICAS_FIRST)
        check_schedules(arena, &saved->files[FILES_EXTRA]);
}

static const char *default_writer(const Model *model, const View *view)
{
    if (view->mp > 1)
        refuse(
            "%s: FSDP's rank files cannot express mp=; give dp= for another number of GPUs, or give as= too",
            model->label);
    return fsdp_writer.name;
}

const Reader fsdp_reader = {"fsdp",
                            find_fsdp,
                            read_fsdp,
                            .default_writer = default_writer,
                            .is_fallback_in = fsdp_is_in,
                            .loads_at = LOADS_AT_ITS_DP};
