#include "fs/export/strangers.h"

#include <ctype.h>
#include <fcntl.h>

#include "fs/base/listing.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "reshard/base/map.h"
#include "reshard/store/names.h"

typedef struct {
    const Walk *walk;
    Map paths;
} Index;

static void index_paths(void *argument)
{
    Index *index = argument;
    FOR_EACH(item, index->walk->items)
        map_set(index->walk->arena, &index->paths, item->path, item);
}

/* A rules file may give shards any name. */
static bool differ_only_in_numbers(const char *a, const char *b)
{
    for (;; a++, b++) {
        if (isdigit((unsigned char)*a) && isdigit((unsigned char)*b)) {
            a += strspn(a, "0123456789");
            b += strspn(b, "0123456789");
        }
        if (*a != *b || !*a)
            return *a == *b;
    }
}

static bool refuse_stranger(const ExportFolder *target, const char *path, Error *error)
{
    return error_set(
        error, EEXIST,
        "%s/%s is part of another checkpoint, which a loader would mix up with this view's; remove "
        "it, or export to another folder",
        target->path, path);
}

static bool check_beside_shard(const ExportFolder *target, const Map *paths, const Item *shard, Error *error)
{
    const char *within = shard->shards_in;
    SCOPED(fd) int folder = openat(target->folder, *within ? within : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return errno == ENOENT || error_from_errno(error, "cannot look into %s/%s", target->path, within);
    SCOPED(listing) Listing names = {0};
    if (!listing_add_folder(&names, folder, error))
        return false;
    FOR_EACH(listed, names) {
        char path[PATH_MAX];
        if (!pathname_join(path, within, listed->name, error))
            return false;
        if (!map_get(paths, path) && (loader_of_name(listed->name) ||
                                      differ_only_in_numbers(listed->name, pathname_last(shard->path))))
            return refuse_stranger(target, path, error);
    }
    return true;
}

static bool check_beside_tracker(const ExportFolder *target, const Map *paths, const Item *tracker,
                                 Error *error)
{
    char folder[PATH_MAX];
    char path[PATH_MAX];
    if (!pathname_join(path, pathname_parent(folder, tracker->path), tracker_names[TRACKER_TRAIN_STATE],
                       error))
        return false;
    return map_get(paths, path) || faccessat(target->folder, path, F_OK, 0) ||
           refuse_stranger(target, path, error);
}

bool strangers_check(const ExportFolder *target, const Walk *walk, Error *error)
{
    Index index = {.walk = walk};
    if (!attempt(index_paths, &index, error))
        return false;
    const char *checked = NULL;
    FOR_EACH(item, walk->items) {
        if (!strcmp(pathname_last(item->path), tracker_names[TRACKER_ITERATION]) &&
            !check_beside_tracker(target, &index.paths, item, error))
            return false;
        if (!item->shards_in || (checked && !strcmp(checked, item->shards_in)))
            continue;
        checked = item->shards_in;
        if (!check_beside_shard(target, &index.paths, item, error))
            return false;
    }
    return true;
}
