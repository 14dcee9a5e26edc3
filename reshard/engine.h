/* The engine: a source tree, seen through views. The mount and every command are thin users of this.
 *
 * Paths are relative to a view's root, with no leading slash; "" is the root. All calls are thread-safe, read
 * metadata only and start no thread. Errors are returned, not logged; ENOENT means that there is no such
 * name.
 */
#pragma once

#include <sys/stat.h>

#include "reshard/view/options.h"

typedef struct Engine Engine;

/* `source` is a folder or a JSON descriptor. `options` must outlive the engine. */
Engine *engine_open(const char *source, const Options *options, Error *error);
void engine_close(Engine *engine);

/* Closes source files that nobody has used for a while, so that deleting them frees their space. A daemon
 * calls it every few seconds. */
void engine_tidy(Engine *engine);

/* The absolute folder that views mirror. */
const char *engine_root(const Engine *engine);

/* Leaves this absolute path out of every view, and never touches it: for a mount point, or a cache, save or
 * export folder, that lies inside the source. Call it before the first look-up. */
bool engine_exclude(Engine *engine, const char *path, Error *error);

/* Where a view's descriptors say that their shards are: under `folder`, or with `named` under the view's own
 * name in it. Call it before the first look-up. */
bool engine_locate(Engine *engine, const char *folder, bool named, Error *error);

/* Checks the newest tag's metadata, and that it can be presented as `view` unless that is NULL. Logs the
 * family and layout it took, and any warnings. */
bool engine_check(Engine *engine, const View *view, Error *error);

/* Stores the model-parallel sizes that the newest tag allows, smallest first, and their number. */
bool engine_sizes(Engine *engine, int sizes[MAX_RANKS], size_t *count, Error *error);

/* Calls `each` for the names in a folder, in a fixed order. A tag that cannot be presented is listed in its
 * parent, and fails here. */
bool engine_list(Engine *engine, const View *view, const char *path,
                 void (*each)(void *context, const char *name, bool is_folder), void *context, Error *error);

/* One generation of a file or folder. Immutable; while it is held, so are the source files behind it. */
typedef struct {
    struct stat stat;    /* all but st_ino, st_dev and st_blksize; the most restrictive mode of its sources */
    uint64_t generation; /* differs whenever the bytes may; 0 for a folder */
    Readable content;    /* for recipe_read(); no recipe for a folder */
    const char *rank;    /* a shard's place, as "mp=1,pp=0"; NULL for other files */
    const char *tag;     /* a shard's folder, relative to the root; NULL for other files */
    Strings sources;     /* the source files it is made from, relative to the root */
    bool is_tracker;     /* `latest` and its like, which a copy should write last */
} Entry;

/* Release the result with entry_release(). */
Entry *engine_lookup(Engine *engine, const View *view, const char *path, Error *error);
void entry_retain(Entry *entry);
void entry_release(Entry *entry); /* accepts NULL */

/* Looks at every source file behind it. If one has changed, returns false, and the next look-up gives a new
 * generation. Look-ups in a large tag do this only now and then, so call it on each open. */
bool entry_is_current(Entry *entry);
