/* Files of another checkpoint in the target, which no file of the view would overwrite. */
#pragma once

#include "fs/export/target.h"

/* Fails if a folder that gets shards holds a shard that the view lacks, or if a tracker that the view lacks
 * would win over one that it has. */
bool strangers_check(const ExportFolder *target, const Walk *walk, Error *error);
