/* Paths. Those inside a view are relative, with "" for its root. */
#pragma once

#include <limits.h>

#include "reshard/base/error.h"

/* Fails with ENAMETOOLONG. */
bool pathname_join(char out[PATH_MAX], const char *folder, const char *name, Error *error);

/* Stores all but the last name, and returns `out`. */
char *pathname_parent(char out[PATH_MAX], const char *path);
const char *pathname_last(const char *path);

/* Like realpath(), but the last names need not exist. */
bool pathname_resolve(char out[PATH_MAX], const char *path, Error *error);

/* Whether `path` is `folder` or lies below it. Both are resolved. */
bool pathname_within(const char *path, const char *folder);

/* Like `mkdir -p`, for a resolved path. */
bool pathname_make_folder(const char *path, Error *error);
