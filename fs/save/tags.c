#include "fs/save/tags.h"

#include <string.h>

#include "fs/base/fail.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "reshard/store/names.h"

/* A shard lies in its tag, or in a rank's folder there. */
enum { SHARD_DEPTH = 2 };

/* What the view cannot present has no shards to mix with, unless the want is our own. */
static bool is_shortage(const Error *error)
{
    return error->code == ENOMEM || error->code == EMFILE || error->code == ENFILE;
}

bool tags_include(const Overlay *overlay, const char *tag, const char *path, bool *included, Error *error)
{
    Origin origin;
    SCOPED(entry) Entry *entry = engine_stat(overlay->engine, overlay->view, path, &origin, error);
    *included = entry && entry->rank && !strcmp(origin.shards_in, tag);
    return entry || !is_shortage(error);
}

static bool holds_only_shards_of(const Overlay *overlay, const char *tag, const char *path, bool *only,
                                 Error *error)
{
    SCOPED(listing) Listing names = {0};
    *only = listing_add_view(&names, overlay->engine, overlay->view, path, error) && names.count;
    for (size_t i = 0; i < names.count && *only; i++) {
        char child[PATH_MAX];
        if (!pathname_join(child, path, names.items[i].name, error) ||
            !tags_include(overlay, tag, child, only, error))
            return false;
    }
    return true;
}

/* Sets `*found` if the view's shards of `tag` are for this loader. */
static bool find_shard_for(const Overlay *overlay, const char *tag, Loader loader, bool *found, Error *error)
{
    SCOPED(listing) Listing names = {0};
    if (loader && !listing_add_view(&names, overlay->engine, overlay->view, tag, error))
        return !is_shortage(error);
    for (size_t i = 0; i < names.count && !*found; i++) {
        const Listed *listed = &names.items[i];
        char child[PATH_MAX];
        if (loader_of_name(listed->name) == loader &&
            (!pathname_join(child, tag, listed->name, error) ||
             !(listed->type == S_IFDIR ? holds_only_shards_of : tags_include)(overlay, tag, child, found,
                                                                              error)))
            return false;
    }
    return true;
}

/* Sets `*found` if DIR has, within `depth` names of `path`, a file where the view has a shard of `tag`, or a
 * shard that only a save at other sizes has, such as mp_rank_00_001 beside the view's mp_rank_00. */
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
        Origin origin;
        SCOPED(entry) Entry *entry = engine_stat(overlay->engine, overlay->view, child, &origin, error);
        if (!entry && is_shortage(error))
            return false;
        if (!entry && error->code == ENOENT && depth == SHARD_DEPTH &&
            !find_shard_for(overlay, tag, loader_of_name(saved.items[i].name), found, error))
            return false;
        if (entry && entry->rank) {
            *found = !strcmp(origin.shards_in, tag);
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

static bool is_shard_hidden(const Overlay *overlay, const Origin *origin, bool *hidden, Error *error)
{
    /* Earlier versions recorded the source's tag, wherever the view showed its shards. */
    *hidden = hidden_has(overlay->hidden, HIDE_SHARDS, origin->tag);
    if (!*hidden && !is_saved(overlay, origin->shards_in, hidden, error))
        return false;
    /* Under as= the root shows the newest tag's shards, which are outdated once that tag is saved over. */
    char own[PATH_MAX];
    return *hidden || !origin->follows_newest ||
           (origin_path_in_tag(origin, origin->shards_in, own, error) &&
            is_saved(overlay, own, hidden, error));
}

bool tags_check_shown(const Overlay *overlay, const char *path, const Entry *entry, const Origin *origin,
                      Error *error)
{
    bool hidden = false;
    if (entry->rank && !is_shard_hidden(overlay, origin, &hidden, error))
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
    /* Under as= a folder may show the shards of a tag anywhere below it. */
    *may = *overlay->view->as != '\0';
    if (*may)
        return true;
    return is_saved(overlay, folder, may, error) &&
           (*may || !*folder || is_saved(overlay, pathname_parent(parent, folder), may, error));
}
