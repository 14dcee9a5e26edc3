/* A folder of results that any number of processes share, and that may be damaged or removed at any moment.
 * It knows keys and bytes, not what they mean. Everything here is thread-safe. Its files:
 *
 *     64 hex digits   an entry; see entry.c
 *     notes-NN        digests, CRCs and small results; see note.c
 *     draft-*         an entry that is being written
 *     ledger          the sum of all sizes; see ledger.c
 */
#pragma once

#include <limits.h>
#include <stdint.h>

#include "reshard/base/error.h"

/* /var/cache/ckptfs for root, else ckptfs in $XDG_CACHE_HOME or ~/.cache. */
bool cache_default_folder(char folder[PATH_MAX], Error *error);

typedef struct Cache Cache;

/* Touches no file: the folder is made when something is first stored. `folder` may be NULL for the default,
 * and `limit` 0 for a tenth of that disk. */
Cache *cache_open(const char *folder, uint64_t limit, Error *error);
void cache_close(Cache *cache); /* accepts NULL */

typedef struct {
    uint64_t bytes;
    uint64_t files;
    uint64_t limit; /* 0 if it depends on a folder that is not there yet */
} CacheUsage;

/* Counts what this user has in the folder. A missing folder is an empty one. */
bool cache_usage(Cache *cache, CacheUsage *usage, Error *error);

/* Removes what killed writers left, then the least recently used files until at most `bytes` remain; 0 clears
 * the cache. It is safe under running mounts, and removes only the cache's own files. */
bool cache_prune(Cache *cache, uint64_t bytes, Error *error);
