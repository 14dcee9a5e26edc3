/* Values in the cache, by key. A value's size is known to whoever asks for it. Nothing here is an error:
 * false means that a value is missing or damaged, or could not be stored. Finding a value counts as using it.
 */
#pragma once

#include <stddef.h>

#include "reshard/cache/cache.h"
#include "reshard/cache/hash.h"

/* ---- Notes: small values, which share a few files ---- */

enum { LARGEST_NOTE = 2048 };

bool note_read(Cache *cache, const Key *key, void *out, size_t size);
bool note_write(Cache *cache, const Key *key, const void *value, size_t size);

/* ---- Entries: values of any size but 0, in extents. Small ones are kept as notes. ---- */

enum { EXTENT = 128 << 10 };

typedef struct {
    Cache *cache;
    Key key;
    uint64_t size;
} CacheEntry;

static inline size_t extent_size(uint64_t whole, uint64_t index)
{
    return whole - index * EXTENT < EXTENT ? (size_t)(whole - index * EXTENT) : EXTENT;
}

bool cache_entry_exists(const CacheEntry *entry);

/* Reads and checks one extent. An entry that fails the check is removed. */
bool cache_entry_read(const CacheEntry *entry, uint64_t index, void *out);

/* Asks storage for a range, and does not wait for it. */
void cache_entry_prefetch(const CacheEntry *entry, uint64_t offset, uint64_t size);

/* Stores the extents that `fill` gives, in order; the entry appears only if it gives them all. */
typedef bool FillExtent(void *context, uint64_t index, void *out);
bool cache_entry_write(const CacheEntry *entry, FillExtent *fill, void *context);

/* Whether storing is worth preparing for. Makes the folder, and warns once if it cannot be used. */
bool cache_is_writable(Cache *cache);
