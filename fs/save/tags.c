#include "fs/save/tags.h"

#include <string.h>

#include "fs/base/fail.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"

/* A shard lies in its tag, or in a rank's folder there. */
enum { SHARD_DEPTH = 2 };

bool tags_include(const char *tag, const Entry *entry)
{
    return entry->tag && !strcmp(entry->tag, tag);
}

/* Sets `*found` if DIR has, within `depth` names of `path`, a file where the view has a shard of `tag`. */
static bool find_saved_shard(const Overlay *overlay, const char *tag, const char *path, int depth,
                             bool *found, Error *error)
{
    SCOPED(fd) int folder = overlay_reach(overlay, path, error);
    SCOPED(listing) Listing saved = {0};
    if (folder < 0 || !listing_add_folder(&saved, folder, error))
        return error->code == ENOENT || error->code == ENOTDIR;
    for (size_t i = 0; i < saved.count && !*found; i++) {
        char child[PATH_MAX];
        if (!pathname_join(child, path, saved.items[i].name, error))
            return false;
        if (depth == 1 && saved.items[i].type == S_IFDIR)
            continue;
        SCOPED(entry) Entry *entry = engine_lookup(overlay->engine, overlay->view, child, error);
        /* A name that the view cannot present has no shards to mix with, unless the want is our own. */
        if (!entry && (error->code == ENOMEM || error->code == EMFILE || error->code == ENFILE))
            return false;
        if (entry && entry->tag) {
            *found = tags_include(tag, entry);
            break;
        }
        if (entry && S_ISDIR(entry->stat.st_mode) && depth > 1 &&
            !find_saved_shard(overlay, tag, child, depth - 1, found, error))
            return false;
    }
    return true;
}

static bool is_saved(const Overlay *overlay, const char *tag, bool *saved, Error *error)
{
    *saved = hidden_has(overlay->hidden, HIDE_SHARDS, tag);
    return *saved || find_saved_shard(overlay, tag, tag, SHARD_DEPTH, saved, error);
}

static bool holds_only_shards_of(const Overlay *overlay, const char *tag, const char *path, bool *only,
                                 Error *error)
{
    SCOPED(listing) Listing names = {0};
    *only = listing_add_view(&names, overlay->engine, overlay->view, path, error) && names.count;
    for (size_t i = 0; i < names.count && *only; i++) {
        char child[PATH_MAX];
        if (!pathname_join(child, path, names.items[i].name, error))
            return false;
        SCOPED(entry) Entry *entry = engine_lookup(overlay->engine, overlay->view, child, error);
        *only = entry && tags_include(tag, entry);
    }
    return true;
}

bool tags_check_shown(const Overlay *overlay, const char *path, const Entry *entry, Error *error)
{
    bool hidden = false;
    if (entry->tag && !is_saved(overlay, entry->tag, &hidden, error))
        return false;
    if (S_ISDIR(entry->stat.st_mode)) {
        char tag[PATH_MAX];
        if (!is_saved(overlay, pathname_parent(tag, path), &hidden, error) ||
            (hidden && !holds_only_shards_of(overlay, tag, path, &hidden, error)))
            return false;
    }
    return !hidden || fail(error, ENOENT);
}

bool tags_may_hide_in(const Overlay *overlay, const char *folder, bool *may, Error *error)
{
    char parent[PATH_MAX];
    return is_saved(overlay, folder, may, error) &&
           (*may || !*folder || is_saved(overlay, pathname_parent(parent, folder), may, error));
}
