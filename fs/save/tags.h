/* Keeps a tag that was saved under a source tag's name apart from the view's shards of that tag.
 *
 * Such a tag is known by what DIR holds, so it does not matter which mount, or which job without one, wrote
 * it.
 */
#pragma once

#include <limits.h>

#include "fs/save/overlay.h"

/* The tag folder of the shard at `path`, stored in `out`; NULL if `entry` is no shard. */
const char *tags_folder_of(const Entry *entry, const char *path, char out[PATH_MAX]);
bool tags_include(const char *tag, const Entry *entry, const char *path);

/* Fails with ENOENT if the view's `entry` is a shard of a saved tag, or a folder of nothing but those. */
bool tags_check_shown(const Overlay *overlay, const char *path, const Entry *entry, Error *error);

/* Stores whether that can happen to any name in this folder. */
bool tags_may_hide_in(const Overlay *overlay, const char *folder, bool *may, Error *error);
