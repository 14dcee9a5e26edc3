#include <inttypes.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/experts/experts.h"
#include "reshard/optimizer/state.h"

/* ---- Weights ---- */

static const char *file_name(Arena *arena, size_t layer, int64_t expert)
{
    return arena_printf(arena, "layer_%zu_expert_%" PRId64 "_mp_rank_00_model_states.pt", layer, expert);
}

/* A rank's optimizer knows an expert by another's name, so all of a layer must have the same tensors. */
static void check_expert(Arena *arena, const char *pattern, const ShardSet *first, const ShardSet *set,
                         int64_t number)
{
    bool is_alike = set->params.count && set->params.count == first->params.count;
    for (size_t i = 0; is_alike && i < set->params.count; i++) {
        Match match;
        is_alike = pattern_match(pattern, set->params.items[i]->name, &match) &&
                   match_number(&match, "expert") == number &&
                   !strcmp(match_renumber(arena, &match, "expert", 0), first->params.items[i]->name);
    }
    if (!is_alike)
        refuse("%s does not hold the tensors of its layer's expert %" PRId64 "; restore the right file",
               set->names[0], number);
}

/* A layer's experts follow its gate, whose name has the most in common with theirs. */
static size_t find_position(const ShardSet *set, const char *name)
{
    size_t position = 0;
    for (size_t i = 0, longest = 0; i < set->params.count; i++) {
        size_t common = 0;
        while (name[common] && name[common] == set->params.items[i]->name[common])
            common++;
        if (common >= longest) {
            longest = common;
            position = i + 1;
        }
    }
    return position;
}

static void open_layer(Checkpoint *checkpoint, Experts *experts, const char *pattern, const Object *count)
{
    Folder *folder = checkpoint->folder;
    ExpertLayer layer = {0};
    int64_t size;
    if (!object_integer(count, &size) || size < 1)
        refuse("%s: num_experts is not a list of counts; restore the file", experts->set->names[0]);
    for (int64_t number = 0; number < size; number++) {
        const char *file = file_name(folder->arena, experts->layers.count, number);
        if (!folder_name(folder, file))
            refuse("%s%s is missing, and holds an expert; finish the save or restore the file", folder->label,
                   file);
        ShardSet *set = checkpoint_open(checkpoint, &file, 1);
        model_add_weights(folder->arena, &checkpoint->model, set, NULL, "");
        FOR_EACH(param, set->params)
            (*param)->is_expert = true;
        PUSH(folder->arena, layer.files, set);
        check_expert(folder->arena, pattern, layer.files.items[0], set, number);
    }
    layer.position = find_position(experts->set, layer.files.items[0]->params.items[0]->name);
    PUSH(folder->arena, experts->layers, layer);
}

static void check_readable(const Folder *folder, const ShardSet *set, const char *pattern)
{
    if (pattern_problem(pattern))
        refuse("the fact `$expert_tensors` is no pattern: %s; fix that in rules=FILE",
               pattern_problem(pattern));
    if (!object_is_none(object_get(set->shards[0].graph.root, "ds_autoep_layers")))
        refuse("%s was saved with AutoEP, whose experts ckptfs cannot read; convert it with DeepSpeed's "
               "ds_to_universal.py",
               set->names[0]);
    if (set->ranks > 1)
        refuse("%s has DeepSpeed's experts and %d tensor-parallel ranks, and no file records how they cut "
               "an expert; name the experts' files under \"parts\" in rules=FILE, and give optimizer=drop",
               folder->label, set->ranks);
    FOR_EACH(param, set->params)
        if (pattern_match(pattern, (*param)->name, NULL))
            refuse(
                "%s holds one rank's %s beside the experts' own files, as happens when a wrapper renames MoE "
                "layers; save again without the wrapper",
                set->names[0], (*param)->name);
}

Experts *experts_open(Checkpoint *checkpoint, const ShardSet *set)
{
    Folder *folder = checkpoint->folder;
    const Object *root = set->shards[0].graph.root;
    const Object *counts = object_get(root, "num_experts");
    if (!object_is_sequence(counts) || !counts->items.count || checkpoint->model.family->weight_files.count)
        return NULL;
    const char *pattern = object_text(facts_get(&checkpoint->facts, "$expert_tensors"));
    const Name *first = folder_name(folder, file_name(folder->arena, 0, 0));
    if (!pattern || (first ? first->claimed : !object_get(root, "ds_version")))
        return NULL;
    check_readable(folder, set, pattern);

    Experts *experts = NEW(folder->arena, Experts);
    experts->set = set;
    FOR_EACH(count, counts->items)
        open_layer(checkpoint, experts, pattern, *count);
    checkpoint->model.has_expert_files = true;
    return experts;
}

/* ---- The optimizer ---- */

static void set_ep(Checkpoint *checkpoint, const Experts *experts, int ep, const char *file)
{
    if (!ep || experts_indivisible(experts, ep))
        refuse("%s records no expert-parallel size that fits the experts; restore the right file, or give "
               "optimizer=drop",
               file);
    checkpoint->model.sizes.ep = ep;
}

/* A file saved at another ep can have buffers of the same sizes, which hold other experts. */
static void check_ep(Arena *arena, const ShardSet *set, const ShardSet *first, int ep, bool is_zero)
{
    int own = expert_groups_ep(arena, set, is_zero);
    if (own != ep)
        refuse("%s and %s record different expert-parallel sizes (%d and %d), so they come from different "
               "saves; restore the right file, or give optimizer=drop",
               first->names[0], set->names[0], ep, own);
}

static void read_partitioned(Checkpoint *checkpoint, Experts *experts)
{
    Arena *arena = checkpoint->folder->arena;
    OptimizerSource source = {.set = experts->set,
                              .partitions = zero_open(checkpoint, experts->set, 0, false),
                              .list_params = zero_list_params};
    const ShardSet *first = source.partitions[0];
    int dp = checkpoint->model.sizes.dp = zero_find(checkpoint);
    int ep = expert_groups_ep(arena, first, true);
    for (int rank = 1; rank < dp; rank++)
        check_ep(arena, source.partitions[rank], first, ep, true);
    set_ep(checkpoint, experts, ep && dp % ep == 0 ? ep : 0, first->names[0]);
    for (int rank = 0; rank < ep; rank++) {
        source.params = experts_params(arena, experts, rank, ep);
        source.experts = experts_team(experts, rank, ep, dp);
        PUSH(arena, experts->optimizers, optimizer_read(checkpoint, &source));
    }
    zero_doubt_copies(checkpoint, &source, 0);
}

/* Claims the files of a job without ZeRO, and returns for how many ranks there are any. */
static int find_plain(Folder *folder)
{
    int ranks = 0;
    FOR_EACH(name, folder->names) {
        Match match;
        if (!pattern_match("expp_rank_{rank}_mp_rank_00_optim_states.pt", name->name, &match))
            continue;
        int64_t rank = match_number(&match, "rank");
        name->claimed = rank < MAX_RANKS;
        ranks = name->claimed && rank >= ranks ? (int)rank + 1 : ranks;
    }
    return ranks;
}

static ShardSet *open_plain(Checkpoint *checkpoint, int rank)
{
    Folder *folder = checkpoint->folder;
    const char *file = experts_optimizer_name(folder->arena, rank);
    if (!folder_name(folder, file))
        refuse("%s%s is missing; finish the save or restore the file, or give optimizer=drop", folder->label,
               file);
    return folder_open_shards(folder, &file, 1);
}

static void read_plain(Checkpoint *checkpoint, Experts *experts, int found)
{
    Arena *arena = checkpoint->folder->arena;
    const ShardSet *first = open_plain(checkpoint, 0);
    int recorded = expert_groups_ep(arena, first, false);
    int ep = recorded ? recorded : found;
    set_ep(checkpoint, experts, ep < found ? 0 : ep, first->names[0]);
    for (int rank = 0; rank < ep; rank++) {
        OptimizerSource source = {.set = rank ? open_plain(checkpoint, rank) : first,
                                  .params = experts_params(arena, experts, rank, ep),
                                  .model_files = experts->set};
        check_ep(arena, source.set, first, recorded, false);
        PUSH(arena, experts->optimizers, optimizer_read(checkpoint, &source));
    }
}

void experts_read_optimizer(Checkpoint *checkpoint, Experts *experts)
{
    int found = find_plain(checkpoint->folder);
    bool is_zero = zero_is_used(checkpoint, experts->set);
    checkpoint->optimizer = is_zero ? "ZeRO" : found ? "plain" : NULL;
    if (checkpoint->folder->with_optimizer && is_zero)
        read_partitioned(checkpoint, experts);
    else if (checkpoint->folder->with_optimizer && found)
        read_plain(checkpoint, experts, found);
}
