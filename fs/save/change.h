/* Changes to an overlay, made in DIR with the caller's rights.
 *
 * The kernel has already checked the caller's right to the folder, and that a new name is free, in the merged
 * tree. Functions that return a descriptor return -1 on failure. Files never become set-user-ID or
 * set-group-ID.
 */
#pragma once

#include "fs/save/overlay.h"

/* `flags` are those of open(). change_open() takes a descriptor from overlay_reach(). */
int change_create(const Overlay *overlay, const Caller *caller, const char *path, int flags, mode_t mode,
                  Error *error);
int change_open(const Caller *caller, int reached, int flags, Error *error);

typedef struct {
    mode_t mode;        /* with its type; 0 for a hard link */
    const char *target; /* of a symbolic link */
    int original;       /* of a hard link, from overlay_reach() */
} Making;

bool change_make(const Overlay *overlay, const Caller *caller, const char *path, Making making, Error *error);

/* Removes a file or an empty folder, and hides what the view has there. */
bool change_remove(const Overlay *overlay, const Caller *caller, const char *path, Error *error);

/* `flags` is 0 or RENAME_NOREPLACE. What is moved out of the view is first copied whole. */
bool change_rename(const Overlay *overlay, const Caller *caller, const char *from, const char *to,
                   unsigned flags, Error *error);

/* -1, or UTIME_OMIT for a time, leaves one as it is. */
typedef struct {
    off_t size;
    mode_t mode;
    uid_t uid;
    gid_t gid;
    struct timespec times[2];
} Attributes;

bool change_attributes(const Caller *caller, int reached, const Attributes *attributes, Error *error);
