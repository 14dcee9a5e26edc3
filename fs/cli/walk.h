/* All the files and folders of a view, for commands that go through the whole of it. */
#pragma once

#include "reshard/tree/engine.h"

typedef struct Item {
    const char *path;
    struct stat stat;
    uint64_t generation;
    bool is_tracker;
    size_t parent;               /* the index of its folder */
    const char *tag;             /* if a plan makes it; see Origin */
    uint64_t version;            /* likewise */
    const char *shards_in;       /* if it is a shard; likewise */
    const char *path_in_tag;     /* if it is a shard that a folder above its tag shows again */
    const struct Item *original; /* the item with that path */
    int rank;                    /* the process that is to handle it; see ranks_divide() */
} Item;

/* Folders come before what they hold, the root first. The order is the same in every process. */
typedef struct {
    Engine *engine;
    const View *view;
    Arena *arena;
    VECTOR(Item) items;
} Walk;

/* Fills in a zeroed Walk; reads metadata only, and keeps no entry. Fails on the first bad tag. Leaves out
 * a lost+found that is closed to this user. */
bool walk_view(Walk *walk, Engine *engine, const View *view, Error *error);

/* An item's entry, for the caller to release. Fails with ESTALE if the source has changed since the walk. */
Entry *walk_entry(const Walk *walk, const Item *item, Error *error);

/* Frees the items; for SCOPED(walk). */
void drop_walk(Walk *walk);
