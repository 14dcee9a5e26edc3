/* Which of a folder's names are shards of the ranks layout, by the patterns of the families it may have. */
#pragma once

#include "reshard/base/pattern.h"
#include "reshard/store/folder.h"

/* The pattern under which `name` is a shard, or NULL. A pattern such as "mp_rank_{rank}/model.pt" takes a
 * subfolder that holds that file, and `match` is then of the whole path. */
const char *shard_pattern(Folder *folder, const char *name, Match *match);
