/* The extents of a value that has no key yet, for work that is too costly to do again when it is stored. They
 * lie in an unnamed file in the cache's folder. Thread-safe, and nothing here is an error. */
#pragma once

#include "reshard/base/arena.h"
#include "reshard/cache/store.h"

typedef struct Stash Stash;

/* It takes no file until the first extent comes, and is emptied with the arena. */
Stash *stash_new(Arena *arena, uint64_t size);

/* Does nothing if a process's stashes would together be larger than the cache may be. */
void stash_put(Stash *stash, Cache *cache, uint64_t index, const void *extent);

/* False if the extent was never put, or is damaged. */
bool stash_get(Stash *stash, uint64_t index, void *out);

void stash_empty(Stash *stash);
