/* All the files and folders of a view, for commands that go through the whole of it. */
#pragma once

#include "reshard/engine.h"

typedef struct {
    const char *path;
    struct stat stat;
    uint64_t generation;
    bool is_tracker;
    int rank; /* the process that is to handle it; see ranks_divide() */
} Item;

/* Folders come before what they hold, the root first. The order is the same in every process. */
typedef struct {
    Engine *engine;
    const View *view;
    Arena *arena;
    VECTOR(Item) items;
} Walk;

/* Fills in a zeroed Walk; reads metadata only, and keeps no entry. Fails on the first bad tag. */
bool walk_view(Walk *walk, Engine *engine, const View *view, Error *error);

/* An item's entry, for the caller to release. Fails with ESTALE if the source has changed since the walk. */
Entry *walk_entry(const Walk *walk, const Item *item, Error *error);

/* Frees the items; for SCOPED(walk). */
void drop_walk(Walk *walk);
