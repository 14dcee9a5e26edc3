/* The cache's folder and the account of its size, for entries and notes. Failures set errno. */
#pragma once

#include <stdatomic.h>

#include "reshard/cache/cache.h"
#include "reshard/cache/hash.h"

#define CACHE_FORMAT "v1"
#define DRAFT_PREFIX "draft-"

enum { CACHE_NAME_SIZE = 2 * sizeof(Key) + 1 };

struct Cache {
    char path[PATH_MAX]; /* this user's and this format's own subfolder */
    uint64_t limit;      /* 0 for a share of the disk */
    atomic_bool counted; /* whether this process has checked the ledger against the files */
};

/* Returns a descriptor of the folder, or -1 if it is missing or not private. Nothing keeps one for long, so
 * the folder may be removed and made again. */
int folder_open(const Cache *cache, bool create);

/* Opens a regular file in it; never follows a link or blocks. */
int folder_open_file(int folder, const char *name, int flags);

uint64_t folder_limit(const Cache *cache, int folder);

/* Makes room for `size` more bytes and books them. Returns a descriptor that keeps all other writers out
 * until it is closed, by when the bytes must show in a file's size; or -1, with EFBIG if they exceed the
 * limit. */
int folder_reserve(Cache *cache, int folder, uint64_t size);

/* Warns that something could not be stored, once for each cause. Returns false. */
bool folder_report_failure(const Cache *cache);
