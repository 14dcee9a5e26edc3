/* The folder .ckptfs at a mount's root, which is reachable but never listed. */
#pragma once

#include "fs/mount/mount.h"

#define CONTROL_FOLDER ".ckptfs"

/* `name` is one of its files, or "" for the folder. */
bool control_stat(const char *name, struct stat *stat, Error *error);
bool control_list(Listing *listing, Error *error);

/* A file's text at this moment, which the caller frees; NULL when memory is short. */
char *control_text(const Mount *mount, const char *name);
