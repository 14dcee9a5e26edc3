#include "reshard/base/map.h"

#include <unistd.h>

/* A key of up to eight bytes, such as an address, lies in its slot. */
typedef struct MapSlot {
    union {
        const void *copy;
        char bytes[sizeof(void *)];
    } key;
    void *value;
    uint32_t hash; /* never 0, but in an empty slot */
    uint32_t size;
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

static uint64_t seed;

__attribute__((constructor)) static void choose_seed(void)
{
    if (getentropy(&seed, sizeof seed))
        seed = (uintptr_t)&seed;
}

uint32_t hash_key(const void *key, size_t size)
{
    return (uint32_t)hash_from(seed, key, size) | UINT32_C(1) << 31;
}

static const void *key_of(const Slot *slot)
{
    return slot->size <= sizeof slot->key ? slot->key.bytes : slot->key.copy;
}

static Slot *probe(const Map *map, const void *key, size_t size, uint32_t hash)
{
    for (size_t i = hash;; i++) {
        Slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->hash || (slot->hash == hash && slot->size == size && !memcmp(key_of(slot), key, size)))
            return slot;
    }
}

static void grow(Arena *arena, Map *map)
{
    Map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 8};
    larger.slots = NEW_ARRAY(arena, Slot, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        const Slot *slot = &map->slots[i];
        if (slot->hash)
            *probe(&larger, key_of(slot), slot->size, slot->hash) = *slot;
    }
    arena_release(arena, map->slots, map->capacity * sizeof(Slot));
    *map = larger;
}

void *map_find(const Map *map, const void *key, size_t size)
{
    return map->count ? probe(map, key, size, hash_key(key, size))->value : NULL;
}

static void **place(Arena *arena, Map *map, const void *key, size_t size, bool key_lasts)
{
    if (size > UINT32_MAX)
        refuse_out_of_memory();
    uint32_t hash = hash_key(key, size);
    Slot *slot = map->count ? probe(map, key, size, hash) : NULL;
    if (slot && slot->hash)
        return &slot->value;
    if (!slot || 4 * map->count >= 3 * map->capacity) {
        grow(arena, map);
        slot = probe(map, key, size, hash);
    }
    if (size > sizeof slot->key)
        slot->key.copy = key_lasts ? key : arena_copy(arena, key, size);
    else if (size)
        memcpy(slot->key.bytes, key, size);
    slot->hash = hash;
    slot->size = (uint32_t)size;
    map->count++;
    return &slot->value;
}

void **map_place(Arena *arena, Map *map, const void *key, size_t size)
{
    return place(arena, map, key, size, false);
}

void **map_place_lasting(Arena *arena, Map *map, const void *key, size_t size)
{
    return place(arena, map, key, size, true);
}
