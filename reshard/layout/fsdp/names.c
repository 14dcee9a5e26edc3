/* Finding and opening every rank's files. */
#include <sys/param.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/fsdp/files.h"

/* Each program's names, by FileKind: verl's, then accelerate's. */
static const char *const programs[][FILE_KINDS] = {
    {"model_world_size_{ranks}_rank_{rank}.pt", "optim_world_size_{ranks}_rank_{rank}.pt",
     "extra_state_world_size_{ranks}_rank_{rank}.pt"},
    {"pytorch_model_fsdp_0_rank{rank}.bin", "optimizer_0_rank{rank}.bin", "random_states_{rank}.pkl"},
};

const char *fsdp_file_name(Arena *arena, const RankFiles *files, int rank, int ranks)
{
    Match numbers;
    pattern_match("{rank} {ranks}", arena_printf(arena, "%d %d", rank, ranks), &numbers);
    return pattern_fill(arena, files->pattern, &numbers);
}

/* The world size that a name states, or else the least that it implies. 0 if it is no such file. */
static int ranks_in_name(const char *pattern, const Name *name, bool *is_stated)
{
    Match match;
    if (name->kind == NAME_FOLDER || !pattern_match(pattern, name->name, &match))
        return 0;
    int64_t rank = match_number(&match, "rank");
    int64_t ranks = match_number(&match, "ranks");
    *is_stated = ranks >= 0;
    if (rank >= MAX_RANKS || ranks > MAX_RANKS || (*is_stated && rank >= ranks))
        return 0;
    return (int)MAX(ranks, rank + 1);
}

/* NULL if the folder has no program's model files. */
static const char *const *find_patterns(const Folder *folder)
{
    bool is_stated;
    for (size_t i = 0; i < COUNT_OF(programs); i++)
        FOR_EACH(name, folder->names)
            if (ranks_in_name(programs[i][FILES_MODEL], name, &is_stated))
                return programs[i];
    return NULL;
}

bool fsdp_is_in(const Folder *folder)
{
    return find_patterns(folder) != NULL;
}

/* The world size, from the names that have been seen so far. */
typedef struct {
    int ranks;
    const char *stated_by;
} World;

/* `world` is NULL for files that the view leaves out. */
static void claim_kind(Folder *folder, RankFiles *files, World *world)
{
    FOR_EACH(name, folder->names) {
        bool is_stated;
        int ranks = ranks_in_name(files->pattern, name, &is_stated);
        name->claimed |= ranks > 0;
        files->is_listed |= ranks > 0;
        if (!ranks || !world)
            continue;
        if (world->stated_by && ranks != world->ranks)
            refuse("%s has files of two world sizes, %s and %s; move those of the older save away",
                   folder->label, world->stated_by, name->name);
        *world = (World){MAX(world->ranks, ranks), is_stated ? name->name : NULL};
    }
}

static void open_kind(Folder *folder, RankFiles *files)
{
    static const char *const other_ways[FILE_KINDS] = {"", ", or give optimizer=drop",
                                                       ", or remove the other ranks' too"};
    Arena *arena = folder->arena;
    Source **sources = NEW_ARRAY(arena, Source *, (size_t)files->ranks);
    for (int rank = 0; rank < files->ranks; rank++) {
        const char *name = fsdp_file_name(arena, files, rank, files->ranks);
        if (!folder_name(folder, name)) {
            files->problem = arena_printf(arena, "%s%s is missing; copy it from the node of rank %d%s",
                                          folder->label, name, rank, other_ways[files->kind]);
            return;
        }
        sources[rank] = folder_open_source(folder, name);
    }
    files->sources = sources;
}

static bool is_wanted(const Folder *folder, FileKind kind)
{
    return kind != FILES_OPTIMIZER || folder->with_optimizer;
}

void fsdp_open(Folder *folder, FsdpFiles *saved)
{
    const char *const *patterns = find_patterns(folder);
    World world = {0};
    for (FileKind kind = 0; kind < FILE_KINDS; kind++) {
        saved->files[kind] = (RankFiles){.kind = kind, .pattern = patterns[kind]};
        claim_kind(folder, &saved->files[kind], is_wanted(folder, kind) ? &world : NULL);
    }
    for (RankFiles *files = saved->files; files < saved->files + FILE_KINDS; files++) {
        files->ranks = world.ranks;
        if (files->is_listed && is_wanted(folder, files->kind))
            open_kind(folder, files);
        /* A conversion of the weights can do without the extra state. */
        if (files->problem && (files->kind != FILES_EXTRA || folder->with_optimizer))
            refuse("%s", files->problem);
    }
}
