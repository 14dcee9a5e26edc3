/* The tables of readers and writers. A layout is a subfolder with its reader, its writer or both. */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* Refuses if there is none. */
const Writer *writer_named(const char *name);

/* Lets the first reader that recognises anything add its checkpoints to the folder. Opens no shard. */
void layouts_find(Folder *folder);

/* Reads them, and refuses a shard or a descriptor of shards that none of them accounts for. */
void layouts_read(Folder *folder);
