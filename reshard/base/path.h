/* Paths as text; no file is looked at. */
#pragma once

#include "reshard/base/arena.h"

/* "" and "." add nothing, and an absolute `name` stands alone. */
const char *path_join(Arena *arena, const char *folder, const char *name);
const char *path_parent(Arena *arena, const char *path); /* "" for a bare name */
const char *path_base(const char *path);
bool path_is_above(const char *path); /* starts with "../" */

/* The rest of `path` below `folder`, "" if they are the same, or NULL if it is elsewhere. */
const char *path_within(const char *folder, const char *path);

/* The path that leads to a descriptor's file: the only way to open it again, or to link or chmod one of
 * O_PATH. If that is of a symbolic link, it leads to the link itself. */
typedef struct {
    char path[32];
} Alias;

Alias alias_of(int fd);
