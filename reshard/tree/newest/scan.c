/* The newest checkpoint under a scanned folder, and why there is none. */
#include <stdio.h>

#include "reshard/layout/layout.h"
#include "reshard/tree/newest/steps.h"
#include "reshard/tree/tree.h"

/* What a search for a folder's newest tag found last. */
struct Newest {
    pthread_mutex_t lock;
    int64_t until;
    bool is_found;
    char path[PATH_MAX];
};

Newest *newest_new(Arena *arena)
{
    Newest *newest = NEW(arena, Newest);
    pthread_mutex_init(&newest->lock, NULL);
    return newest;
}

static const char *find_newest_tag(Arena *arena, const Folder *folder)
{
    const char *path = tree_newest_tag(arena, folder);
    if (path)
        step_require_one_model(arena, folder, path);
    return path;
}

const char *scan_newest_tag(const Request *request, Scan scan)
{
    Newest *newest = scan.newest;
    if (!newest)
        return find_newest_tag(request->arena, scan.folder);
    char last[PATH_MAX];
    pthread_mutex_lock(&newest->lock);
    bool is_recent = clock_milliseconds() < newest->until;
    bool is_found = newest->is_found;
    memcpy(last, newest->path, strlen(newest->path) + 1);
    pthread_mutex_unlock(&newest->lock);
    if (request->takes_summaries && is_recent)
        return is_found ? arena_strdup(request->arena, last) : NULL;

    const char *path = find_newest_tag(request->arena, scan.folder);
    pthread_mutex_lock(&newest->lock);
    newest->until = clock_milliseconds() + TRUST_MILLISECONDS;
    newest->is_found = path;
    snprintf(newest->path, sizeof newest->path, "%s", path ? path : "");
    pthread_mutex_unlock(&newest->lock);
    return path;
}

/* Refuses if the search would have found an adapter under lora=merge. */
static void refuse_adapter(Arena *arena, Folder *root)
{
    root->needs = (Needs){.merged_lora = true};
    const char *relative = tree_newest(arena, root);
    if (!relative)
        return;
    Folder *folder = folder_list(arena, root->site, path_join(arena, root->path, relative), relative);
    folder->needs = root->needs;
    layouts_find(folder);
    FOR_EACH(checkpoint, folder->checkpoints)
        checkpoint_refuse_adapter(*checkpoint, folder->path);
}

void tree_refuse_empty(Arena *arena, Folder *root, const Folder *newest)
{
    layouts_refuse_passed_over(newest);
    if (!*newest->relative)
        refuse_adapter(arena, root);
    refuse(
        "there is no checkpoint in %s; give a folder of shards such as mp_rank_00_model_states.pt, a "
        "folder of tags with `latest` or `latest_checkpointed_iteration.txt`, a JSON descriptor, or one file",
        newest->path);
}

Scan tree_newest_scan(Request *request)
{
    const Site *site = &request->engine->site;
    Folder *root = folder_list(request->arena, site, site->root, "");
    root->needs = layouts_needs(site, request->view);
    const char *newest = tree_newest(request->arena, root);
    bool shows_root = *request->view->as && folder_is_trainers_run(root) &&
                      tree_scan(request, "").folder->checkpoints.count;
    Scan scan = tree_scan(request, newest && !shows_root ? newest : "");
    if (!scan.folder->checkpoints.count)
        tree_refuse_empty(request->arena, root, scan.folder);
    return scan;
}
