/* save=DIR: a real folder laid over a view. This file is what the two show together; change.h alters it.
 *
 * A name in DIR shadows the view's, and folders in both are merged. The shards of a tag come either all from
 * the view or all from DIR: once DIR has a file in the place of one of them, or a shard of another name for
 * the same loader, the view's are hidden.
 *
 * DIR is reached only through its descriptor, a name at a time, and no symbolic link in it is ever followed.
 * Paths are relative to the view's root. Everything is thread-safe.
 */
#pragma once

#include "fs/base/listing.h"
#include "fs/save/caller.h"
#include "fs/save/hidden.h"

typedef struct {
    Engine *engine;
    Runtime *runtime;
    const View *view;
    int folder; /* DIR */
    Hidden *hidden;
} Overlay;

/* Creates the resolved `path` if it is missing. The other arguments must outlive the overlay. */
Overlay *overlay_open(const char *path, Engine *engine, Runtime *runtime, const View *view, Error *error);
void overlay_close(Overlay *overlay); /* accepts NULL */

/* Whether the path is ckptfs's own: .ckptfs or .ckptfs-* at the root, or anything below those. */
bool overlay_reserves(const char *path);

/* An O_PATH descriptor of what DIR has at `path`; or -1, with ENOENT if it has nothing. */
int overlay_reach(const Overlay *overlay, const char *path, Error *error);

/* What `path` is. If that is the view's, stores its entry as engine_stat() gives it, and otherwise NULL.
 * DIR's folders may be more open than the source's, so the view's part needs `caller` to have the right to
 * the source's folder too; NULL has every right. */
bool overlay_find(const Overlay *overlay, const Caller *caller, const char *path, struct stat *stat,
                  Entry **entry, Error *error);

/* Adds a folder's names. Only DIR's files come with inode numbers. */
bool overlay_list(const Overlay *overlay, const Caller *caller, const char *path, Listing *listing,
                  Error *error);
