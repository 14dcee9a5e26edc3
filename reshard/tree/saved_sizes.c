/* Tags of a save folder that were saved at other sizes than the view's. */
#include <errno.h>

#include "reshard/layout/layout.h"
#include "reshard/tree/tree.h"

enum { SEARCH_DEPTH = 3 };

typedef struct {
    Arena *arena;
    const View *view;
    Site site; /* of the save folder */
    Grid sizes;
    const Reader *reader; /* of the view's own layout; NULL under as= */
    Map listings;         /* the names of shards spell the sizes, so only one tag of each listing is read */
    Doubts doubts;
} Search;

typedef struct {
    Search *search;
    const char *relative;
    int depth;
} Visit;

static bool fits(const Search *search, const Checkpoint *saved)
{
    const Grid *ours = &search->sizes;
    const Grid *theirs = &saved->model.sizes;
    if (saved->reader->loads_at == LOADS_AT_ITS_DP)
        return ours->dp == theirs->dp;
    return saved->reader->loads_at == LOADS_AT_ANY_SIZE ||
           (ours->mp == theirs->mp && ours->pp == theirs->pp && ours->vpp == theirs->vpp &&
            ours->ep == theirs->ep && (!search->view->dp || !saved->optimizer || ours->dp == theirs->dp));
}

static void check_tag(Search *search, Folder *folder)
{
    Arena *arena = search->arena;
    if (map_find(&search->listings, &folder->listing, sizeof folder->listing))
        return;
    folder->with_optimizer = search->view->dp;
    layouts_read(folder);
    *map_place(arena, &search->listings, &folder->listing, sizeof folder->listing) = search;
    FOR_EACH(saved, folder->checkpoints)
        if (!fits(search, *saved))
            doubts_add(arena, &search->doubts,
                       "%s was saved at %s, and save= shows it as it was written, though this view is %s; to "
                       "reshard it, mount %s as the source with a new save= folder",
                       folder->path, grid_text(arena, &(*saved)->model.sizes),
                       grid_text(arena, &search->sizes), search->site.root);
}

static void search_folder(Search *search, const char *relative, int depth);

static void visit_folder(void *argument)
{
    const Visit *visit = argument;
    Search *search = visit->search;
    Arena *scratch = arena_child(search->arena);
    const char *path = path_join(scratch, search->site.root, visit->relative);
    struct stat status;
    if (lstat(path, &status) || !S_ISDIR(status.st_mode))
        return;
    Folder *folder = folder_list(scratch, &search->site, path, visit->relative);
    const Reader *reader = search->reader;
    folder->needs.any_model = reader && reader->is_fallback_in && reader->is_fallback_in(folder);
    layouts_find(folder);
    /* The last first, so that a doubt names the newest tag of its kind. */
    for (size_t i = folder->names.count; visit->depth > 0 && i-- > 0;) {
        const Name *name = &folder->names.items[i];
        if (name->kind == NAME_FOLDER && !name->claimed && name->name[0] != '.')
            search_folder(search, path_join(scratch, visit->relative, name->name), visit->depth - 1);
    }
    if (folder->checkpoints.count)
        check_tag(search, folder);
    arena_clear(scratch);
}

/* A job may save anything, or be saving now, so what cannot be read is passed over. */
static void search_folder(Search *search, const char *relative, int depth)
{
    Error error;
    attempt_nested(visit_folder, &(Visit){search, relative, depth}, &error);
}

void tree_check_saved_sizes(Request *request, const char *folder)
{
    Arena *arena = request->arena;
    const Site *site = &request->engine->site;
    const Presentation *newest = tree_present(request, tree_newest_scan(request));
    if (!newest->plans.count)
        return;
    Search search = {.arena = arena,
                     .view = request->view,
                     .site = {.root = folder, .options = site->options, .catalog = site->catalog},
                     .reader = *request->view->as ? NULL : newest->reader,
                     .sizes = newest->plans.items[0]->sizes};
    /* The source options describe the source's family, and the job saves in the view's. */
    Options converted = {0};
    if (*request->view->as) {
        search.site.options = &converted;
        search.site.catalog = catalog_load(arena, NULL, NULL);
    }
    search_folder(&search, "", SEARCH_DEPTH);
    doubts_raise(&search.doubts, site->options->source.strict);
}
