/* A hash table in an arena, from byte strings to pointers. A zeroed Map is empty. Keys are copied.
 * Look-ups may run in many threads once no one adds to it. It has no order, so no output depends on one.
 * Adding to a map may free its old table, so a copy of the struct is valid only until then.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#include "reshard/base/arena.h"

typedef struct {
    struct MapSlot *slots;
    size_t count;
    size_t capacity;
} Map;

/* Returns NULL if the key is absent. */
void *map_find(const Map *map, const void *key, size_t size);

/* Returns the place of the key's value, NULL in it if the key is new. Valid until the next new key. */
void **map_place(Arena *arena, Map *map, const void *key, size_t size);

/* The same for a key that lasts as long as the map, and so is not copied. */
void **map_place_lasting(Arena *arena, Map *map, const void *key, size_t size);

/* The same in every process. Not proof against collisions made on purpose. */
uint64_t hash_bytes(const void *bytes, size_t size);

/* For a table whose keys come from files: it starts from a value that their author cannot know. Never 0. */
uint32_t hash_key(const void *key, size_t size);

static inline void *map_get(const Map *map, const char *name)
{
    return map_find(map, name, strlen(name));
}

static inline void map_set(Arena *arena, Map *map, const char *name, void *value)
{
    *map_place(arena, map, name, strlen(name)) = value;
}

/* The same, keyed by an address. */
static inline void *map_get_at(const Map *map, const void *address)
{
    return map_find(map, &address, sizeof address);
}

static inline void map_set_at(Arena *arena, Map *map, const void *address, void *value)
{
    *map_place(arena, map, &address, sizeof address) = value;
}
