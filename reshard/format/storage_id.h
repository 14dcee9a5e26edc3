/* The persistent id by which a pickle of torch's refers to a storage:
 *
 *   ('storage', class, key, location, elements)         in a zip archive
 *   ('storage', class, key, location, elements, view)   in the legacy format
 */
#pragma once

#include "reshard/format/object.h"

typedef struct {
    const char *key;
    const DType *dtype; /* UINT8 if untyped */
    bool untyped;
    uint64_t size;      /* in bytes */
    const Object *view; /* NULL if absent or None */
} StorageId;

/* Refuses any other id. `name` is for messages. */
StorageId storage_id_read(const Object *id, const char *name);

Object *storage_from_id(Arena *arena, const StorageId *id, const Recipe *data);

/* What an id means whose key has been seen: torch goes by the first id, unless its storage is empty. */
Object *storage_seen_again(Arena *arena, const StorageId *id, Object *first);
