/* Writing a view as real files. */
#pragma once

#include "fs/cli/ranks.h"

/* Writes this rank's share of the walk below the resolved `path`. Files that are there already are compared
 * first, and nothing is written if one differs, another checkpoint's shards are in the way, or space is
 * short. The rank that finishes last writes the trackers, so a loader finds none until all that they name is
 * on disk. */
bool export_walk(Walk *walk, Runtime *runtime, const char *path, Ranks ranks, Error *error);
