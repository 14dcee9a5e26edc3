/* The source tree as a whole, and how paths in it are followed. */
#pragma once

#include "reshard/family/catalog.h"
#include "reshard/view/options.h"

typedef struct {
    const char *root;       /* absolute, with no links */
    const char *descriptor; /* if the source is a descriptor, its name in the root */
    const char *started_in; /* the working folder at the start, or NULL */
    Strings excluded;       /* absolute paths that are never touched */
    const Options *options;
    const Catalog *catalog;
} Site;

typedef struct Resolved {
    const char *path; /* absolute, with no links */
    struct stat stat;
    VECTOR(struct Resolved) gates; /* the folders searched on the way, but for `base` and those above it */
} Resolved;

/* Follows `path` from the folder `base`, which is absolute and has no links. Unlike realpath() it stops short
 * of an excluded path, so the daemon never waits for its own mount. Returns false, with errno set, if the
 * path leads nowhere; refuses if that cannot be told. */
bool site_resolve(Arena *arena, const Site *site, const char *base, const char *path, Resolved *resolved);
bool site_excludes(const Site *site, const char *path);

/* "" and "." add nothing, and an absolute `name` stands alone. */
const char *path_join(Arena *arena, const char *folder, const char *name);
const char *path_parent(Arena *arena, const char *path); /* "" for a bare name */
const char *path_base(const char *path);
bool path_is_above(const char *path); /* starts with "../" */

/* The rest of `path` below `folder`, "" if they are the same, or NULL if it is elsewhere. */
const char *path_within(const char *folder, const char *path);
