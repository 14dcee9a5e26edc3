/* Keeps a tag that was saved under a source tag's name apart from the view's shards of that tag.
 *
 * Such a tag is known by what DIR holds, so it does not matter which mount, or which job without one, wrote
 * it.
 */
#pragma once

#include "fs/save/overlay.h"

/* Whether `entry` is a shard of this tag. */
bool tags_include(const char *tag, const Entry *entry);

/* Fails with ENOENT if the view's `entry` is a shard of a saved tag, or a folder of nothing but those. */
bool tags_check_shown(const Overlay *overlay, const char *path, const Entry *entry, Error *error);

/* Stores whether that can happen to any name in this folder. */
bool tags_may_hide_in(const Overlay *overlay, const char *folder, bool *may, Error *error);
