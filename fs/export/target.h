/* The folder that a view is exported to, and the two things done to a file there. */
#pragma once

#include "fs/cli/sweep.h"

typedef struct {
    const char *path; /* resolved */
    int folder;
    Runtime *runtime;
    mode_t umask;
} ExportFolder;

/* Both take an ExportFolder as their context. */

/* Writes a file under a hidden name beside its own, and renames it once it is on disk, replacing nothing. */
extern const Visitor target_writer;

/* Fails unless a file that is there already has the view's bytes. */
extern const Visitor target_checker;

/* Makes a file a hard link to its original, which is there and has been written or checked. Returns false if
 * the file system has no links, or the original is open to more users: the file must then be written. */
bool target_link(const ExportFolder *target, const Item *item);

/* Whether the file is there as such a link. */
bool target_is_linked(const ExportFolder *target, const Item *item);

/* Removes what a killed export left of this file. Fails if another export is writing it now. */
bool target_clear_draft(const ExportFolder *target, const Item *item, Error *error);

/* How much more of the disk this file will take. */
uint64_t target_bytes_to_write(const ExportFolder *target, const Item *item);

/* Refuses to overwrite this file. Returns false. */
bool target_conflict(const ExportFolder *target, const Item *item, Error *error);
