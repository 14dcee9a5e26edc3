/* Keeps a tag that was saved under a source tag's name apart from the view's shards of that tag.
 *
 * Such a tag is known by what DIR holds, so it does not matter which mount, or which job without one, wrote
 * it. A tag here is the folder of the view that holds the shards (Origin.shards_in): under as= that can be
 * the root, or a release/ in it.
 */
#pragma once

#include "fs/save/overlay.h"

/* Stores whether the view has a shard of this tag at `path`. */
bool tags_include(const Overlay *overlay, const char *tag, const char *path, bool *included, Error *error);

/* Fails with ENOENT if the view's `entry` is a shard of a saved tag, or a folder of nothing but those. */
bool tags_check_shown(const Overlay *overlay, const char *path, const Entry *entry, const Origin *origin,
                      Error *error);

/* Stores whether that can happen to any name in this folder. */
bool tags_may_hide_in(const Overlay *overlay, const char *folder, bool *may, Error *error);
