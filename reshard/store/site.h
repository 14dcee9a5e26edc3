/* The source tree as a whole, and how paths in it are followed. */
#pragma once

#include "reshard/base/path.h"
#include "reshard/options/options.h"
#include "reshard/rules/catalog.h"

typedef struct {
    const char *root;       /* absolute, with no links */
    const char *descriptor; /* if the source is a descriptor, its name in the root */
    const char *file;       /* likewise, if it is one file of weights */
    const char *started_in; /* the working folder at the start, or NULL */
    Strings excluded;       /* absolute paths that are never touched */
    const Options *options;
    const Catalog *catalog;
    struct Answers *answers; /* for whoever searches the whole source; may be NULL */
} Site;

typedef struct Resolved {
    const char *path; /* absolute, with no links */
    struct stat stat;
    VECTOR(struct Resolved) gates; /* the folders searched on the way, but for `base` and those above it */
} Resolved;

/* Follows `path` from the folder `base`, which is absolute and has no links. Unlike realpath() it stops short
 * of an excluded path, so the daemon never waits for its own mount. Returns false, with errno set, if the
 * path leads nowhere; refuses if that cannot be determined. */
bool site_resolve(Arena *arena, const Site *site, const char *base, const char *path, Resolved *resolved);
bool site_excludes(const Site *site, const char *path);

/* If the source is one file, and `folder` is the root: the only name that the folder has. Else NULL. */
const char *site_only_name(const Site *site, const char *folder);
