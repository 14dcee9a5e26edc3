#include "reshard/base/map.h"

#include <unistd.h>

typedef struct MapSlot {
    const void *key;
    size_t size;
    uint64_t hash;
    void *value;
} Slot;

/* FNV-1a, with a final mix because its low bits are weak. */
static uint64_t hash_from(uint64_t hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

uint64_t hash_bytes(const void *bytes, size_t size)
{
    return hash_from(0xcbf29ce484222325, bytes, size);
}

/* Keys come from files, so tables start from a value that their author cannot know. */
static uint64_t seed;

__attribute__((constructor)) static void choose_seed(void)
{
    if (getentropy(&seed, sizeof seed))
        seed = (uintptr_t)&seed;
}

static Slot *probe(const Map *map, const void *key, size_t size, uint64_t hash)
{
    for (size_t i = hash;; i++) {
        Slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->key || (slot->hash == hash && slot->size == size && !memcmp(slot->key, key, size)))
            return slot;
    }
}

static void grow(Arena *arena, Map *map)
{
    Map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 8};
    larger.slots = NEW_ARRAY(arena, Slot, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        const Slot *slot = &map->slots[i];
        if (slot->key)
            *probe(&larger, slot->key, slot->size, slot->hash) = *slot;
    }
    *map = larger;
}

void *map_find(const Map *map, const void *key, size_t size)
{
    return map->count ? probe(map, key, size, hash_from(seed, key, size))->value : NULL;
}

void **map_place(Arena *arena, Map *map, const void *key, size_t size)
{
    if (4 * map->count >= 3 * map->capacity)
        grow(arena, map);
    uint64_t hash = hash_from(seed, key, size);
    Slot *slot = probe(map, key, size, hash);
    if (!slot->key) {
        *slot = (Slot){arena_copy(arena, key, size), size, hash, NULL};
        map->count++;
    }
    return &slot->value;
}
