/* The cache never waits for the disk, since what a crash damages is only computed again. This is for those
 * who want it to. */
#pragma once

#include "reshard/base/error.h"

/* Returns when what this user has in the cache folder is on disk. A missing folder is an empty one. */
bool cache_sync(const char *folder, Error *error);
