/* Copying part of the view into DIR, so that it can be changed there.
 *
 * A copy keeps its original's mode, times and, for root, owner. It is made under a reserved name and appears
 * whole. Each function succeeds at once if DIR has the path already, and makes the folders above it if not.
 */
#pragma once

#include "fs/save/overlay.h"

/* A file, or a folder without its content. A shard brings all the shards of its tag, which it would hide. */
bool copy_up(const Overlay *overlay, const char *path, Error *error);

/* A file without its bytes, for one who is about to replace them. */
bool copy_up_empty(const Overlay *overlay, const char *path, Error *error);

/* A file, or a folder with all that it shows. */
bool copy_up_tree(const Overlay *overlay, const char *path, Error *error);

/* Removes the unfinished copies of daemons that were killed. */
void copy_up_sweep(const Overlay *overlay);
