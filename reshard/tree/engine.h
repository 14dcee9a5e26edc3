/* The engine: a source tree, seen through views. The mount and every command are thin users of this.
 *
 * Paths are relative to a view's root, with no leading slash; "" is the root. All calls are thread-safe, read
 * metadata only and start no thread. Errors are returned, not logged; ENOENT means that there is no such
 * name.
 */
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include "reshard/options/options.h"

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

/* Raises a doubt for the tags in a save folder that were saved at other sizes than the view's. */
bool engine_check_saved(Engine *engine, const View *view, const char *folder, Error *error);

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

/* Calls `each` for the newest tag's files that process `rank` of a job of `ranks` is known to load. */
bool engine_files_of_rank(Engine *engine, const View *view, int rank, int ranks,
                          void (*each)(void *context, const Entry *entry), void *context, Error *error);

/* The save that a file is made from, and where the view shows that save. */
typedef struct {
    const char *tag;     /* lasts as long as the entry; NULL, like all else, unless a plan makes the file */
    uint64_t version;    /* of the tag's source shards */
    char home[PATH_MAX]; /* the tag, or the folder above it that shows the file */
    bool follows_newest; /* whether `home` is not the tag */
    bool is_stand_in;    /* whether it replaces a file that lies above the tag in the source */

    char
        shards_in[PATH_MAX]; /* the folder of the shards or their ranks' folders: `home`, or release/ in it */
    size_t shard_count;
    size_t shard; /* which of them the file is, if it has a rank */
} Origin;

/* Stores the path in the tag itself for `path`, which lies in `home`. Fails with ENAMETOOLONG. */
bool origin_path_in_tag(const Origin *origin, const char *path, char out[PATH_MAX], Error *error);

/* engine_lookup(), which also stores the origin. */
Entry *engine_trace(Engine *engine, const View *view, const char *path, Origin *origin, Error *error);

/* The same for a caller that needs no `content`, no `sources` and no entry_is_current(): it plans a tag and
 * lays a file out only the first time. `origin` may be NULL. */
Entry *engine_stat(Engine *engine, const View *view, const char *path, Origin *origin, Error *error);

/* What processes compare to see that they work on the same view. Unlike a generation, it does not depend on
 * the node. */
typedef struct {
    uint64_t content; /* the options, and the sizes and ends of source files: equal for copies of a source */
    uint64_t copy;    /* the source's path and its files' times: if they differ, so may the bytes between */
} Fingerprint;

/* Mixes in a file's source files, which for any file that a plan makes are all of its tag's. For "", mixes in
 * the source's path and the options that decide bytes. */
bool engine_fingerprint(Engine *engine, const View *view, const char *path, Fingerprint *fingerprint,
                        Error *error);
