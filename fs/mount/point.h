/* The mount point, and the usual reasons why FUSE cannot mount on it. */
#pragma once

#include <limits.h>

#include "reshard/base/error.h"

/* Stores the absolute path of a folder that can be mounted on; refuses one that is missing, busy or dead. */
bool point_resolve(char out[PATH_MAX], const char *path, Error *error);

/* Says why mounting on `point` has just failed, and what mends it. Returns false. */
bool point_explain_failure(const char *point, bool for_others, Error *error);
