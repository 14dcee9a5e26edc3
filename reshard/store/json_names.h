/* The JSON files of a folder above a checkpoint. Every tag asks about the same few folders, and one of those
 * has a name for each tag, so listing it anew for each would take quadratic time.
 */
#pragma once

#include "reshard/store/site.h"

/* The names that end in .json, sorted; none if the folder is closed to the daemon. A large folder's answer
 * is kept for a second, unless the folder's change time moves. Thread-safe. */
Strings json_names(Arena *arena, const Resolved *folder);
