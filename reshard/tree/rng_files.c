/* Trainer and accelerate save each rank's random state in a file of its own, beside DeepSpeed's tracker or
 * FSDP's rank files. A rank that finds none goes on with other random numbers, so a view has one for each of
 * its ranks: that of a source rank, under a new name. */
#include "reshard/tree/tree.h"

typedef struct {
    const char *prefix, *suffix; /* around the rank */
    const char *alone;           /* its name when there is one rank, or NULL */
} Kind;

static const Kind kinds[] = {
    {"rng_state_", ".pth", "rng_state.pth"},
    {"random_states_", ".pkl", NULL},
};

static const char *file_name(Arena *arena, const Kind *kind, int rank, int ranks)
{
    if (ranks == 1 && kind->alone)
        return kind->alone;
    return arena_printf(arena, "%s%d%s", kind->prefix, rank, kind->suffix);
}

bool is_rng_name(const char *name)
{
    for (const Kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (!strncmp(name, kind->prefix, strlen(kind->prefix)) || (kind->alone && !strcmp(name, kind->alone)))
            return true;
    return false;
}

static int count_ranks(Arena *arena, const Folder *folder, const Kind *kind)
{
    int ranks = 0;
    for (const Name *name; (name = folder_name(folder, file_name(arena, kind, ranks, 2))) && !name->claimed;)
        ranks++;
    return ranks ? ranks : kind->alone && folder_name(folder, kind->alone);
}

/* That of the checkpoint which the folder's random states belong to, or NULL. It is the folder's own if
 * that has files for each data-parallel rank and no tag; else the one that `latest` names. */
static const Presentation *presentation_beside(Request *request, Scan scan)
{
    const Presentation *own = tree_present(request, scan);
    if (own->reader && own->reader->loads_at == LOADS_AT_ITS_DP)
        return own;
    const char *tag = folder_name(scan.folder, tracker_names[TRACKER_LATEST])
                          ? tree_tracked_tag(request->arena, scan.folder)
                          : NULL;
    return tag ? tree_present(request, tree_descend(request, scan, tag)) : NULL;
}

RngFiles tree_rng_files(Request *request, Scan scan)
{
    Arena *arena = request->arena;
    const Folder *folder = scan.folder;
    const View *view = request->view;
    RngFiles files = {0};
    if (*view->as || !(view->dp || view->mp))
        return files;
    for (const Kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        int saved = count_ranks(arena, folder, kind);
        const Presentation *beside = saved ? presentation_beside(request, scan) : NULL;
        if (!beside || !beside->reader)
            continue;
        int saved_mp = beside->saved_sizes.mp;
        int saved_dp = saved / saved_mp;
        int mp = beside->sizes.mp;
        int ranks = mp * (view->dp ? view->dp : saved_dp);
        if (saved % saved_mp || beside->saved_sizes.pp * beside->sizes.pp > 1 ||
            (ranks == saved && mp == saved_mp))
            continue;
        for (int rank = 0; rank < saved; rank++)
            map_set(arena, &files.replaced, file_name(arena, kind, rank, saved), (void *)kind);
        for (int rank = 0; rank < ranks; rank++) {
            int from = rank / mp % saved_dp * saved_mp + rank % mp % saved_mp;
            PUSH(arena, files.names, file_name(arena, kind, rank, ranks));
            map_set(arena, &files.sources, files.names.items[files.names.count - 1],
                    folder_name(folder, file_name(arena, kind, from, saved)));
        }
    }
    return files;
}
