/* Finding and reading Megatron-LM's files. */
#include "reshard/layout/megatron/megatron.h"

#include <sys/param.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/megatron/optimizer.h"
#include "reshard/model/copies.h"

/* A rank's folder has one to three numbers. With two, only `args` says whether the second is a stage or an
 * expert rank. */
static const char *const folder_patterns[] = {
    "mp_rank_{rank}",
    "mp_rank_{rank}_{second}",
    "mp_rank_{rank}_{second}_{third}",
};

/* ---- Finding ---- */

static int count_numbers(const Name *name, Match *match)
{
    for (size_t i = 0; name->kind == NAME_FOLDER && i < COUNT_OF(folder_patterns); i++)
        if (pattern_match(folder_patterns[i], name->name, match))
            return (int)i + 1;
    return 0;
}

/* A job writes a stage or an expert rank only if it has several. */
static void widen(const Folder *folder, const Match *match, const char *field, int *size)
{
    int64_t number = match_number(match, field);
    if (number >= 0)
        size_include_rank(size, MAX(number, 1), folder, match->name);
}

static void find_megatron(Folder *folder)
{
    if (folder->site->descriptor)
        return;
    Checkpoint *checkpoint = NULL;
    FOR_EACH(name, folder->names) {
        Match match;
        int numbers = count_numbers(name, &match);
        if (!numbers || (checkpoint && numbers != megatron_state(&checkpoint->model)->numbers))
            continue;
        if (!checkpoint)
            checkpoint = checkpoint_add(folder, &megatron_reader, NEW(folder->arena, Megatron));
        megatron_state(&checkpoint->model)->numbers = numbers;
        size_include_rank(&checkpoint->model.sizes.mp, match_number(&match, "rank"), folder, name->name);
        widen(folder, &match, "second", &checkpoint->model.sizes.pp);
        widen(folder, &match, "third", &checkpoint->model.sizes.ep);
    }
}

/* ---- Reading ---- */

static void open_set(Checkpoint *checkpoint, Grid place)
{
    Folder *folder = checkpoint->folder;
    const Grid *sizes = &checkpoint->model.sizes;
    bool may_have_gaps = sizes->mp > 1 && sizes->pp > 1;
    Strings paths = {0};
    for (place.mp = 0; place.mp < sizes->mp; place.mp++) {
        const char *name = megatron_folder(folder->arena, sizes, &place);
        if (!folder_name(folder, name))
            refuse("%s%s is missing; finish the download or the save, or restore the folder%s", folder->label,
                   name,
                   may_have_gaps ? ". If the job's --expert-tensor-parallel-size left the gap, have it save "
                                   "with --ckpt-format torch_dist, and mount that"
                                 : "");
        PUSH(folder->arena, paths, path_join(folder->arena, name, "model_optim_rng.pt"));
    }
    checkpoint_open(checkpoint, paths.items, sizes->mp);
}

static void settle_sizes(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *root = checkpoint->model.templates.sets.items[0]->shards[0].graph.root;
    Grid *sizes = &checkpoint->model.sizes;
    int64_t saved_ep = 1;
    object_integer(object_path(root, "args.expert_model_parallel_size"), &saved_ep);
    if (megatron_state(&checkpoint->model)->numbers == 2 && saved_ep > 1) {
        sizes->ep = sizes->pp;
        sizes->pp = 1;
    }
    while (object_get(root, "model0") && object_get(root, arena_printf(arena, "model%d", sizes->vpp)))
        sizes->vpp++;
    if ((int64_t)sizes->pp * sizes->vpp > MAX_RANKS)
        refuse("%s: a checkpoint may have at most %d model chunks", checkpoint->folder->label, MAX_RANKS);
}

static void read_megatron(Checkpoint *checkpoint)
{
    const Model *model = &checkpoint->model;
    for (int stage = 0; stage < model->sizes.pp; stage++)
        for (int expert_rank = 0; expert_rank < model->sizes.ep; expert_rank++)
            open_set(checkpoint, (Grid){.pp = stage, .ep = expert_rank});
    settle_sizes(checkpoint);
    megatron_merge(checkpoint);
    FOR_EACH(set, model->templates.sets)
        model_check_same(checkpoint->folder->arena, model, model->templates.sets.items[0], *set);
    checkpoint_join(checkpoint);
    copies_join_extras(checkpoint, model->templates.sets.items, model->templates.sets.count);
    megatron_optimizer_read(checkpoint);
}

const Reader megatron_reader = {.layout = "megatron", .find = find_megatron, .read = read_megatron};
