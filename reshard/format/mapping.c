/* Members of mappings and attributes of instances. */
#include <errno.h>
#include <stdlib.h>

#include "reshard/format/object.h"

/* Up to this many members a search is quicker than an index, and far smaller. */
enum { FEW_MEMBERS = 8 };

/* A key as the index sees it: a string's own bytes, or a tag that no UTF-8 starts with and then a number. */
enum { TAG_NONE = 0xfd, TAG_INTEGER, TAG_ADDRESS };

typedef struct {
    const char *text; /* NULL if it is tagged */
    size_t size;
    uint8_t tagged[1 + sizeof(int64_t)];
} Key;

static Key tagged_key(uint8_t tag, int64_t number)
{
    Key key = {.size = sizeof key.tagged, .tagged = {tag}};
    memcpy(key.tagged + 1, &number, sizeof number);
    return key;
}

static Key key_of(const Object *object)
{
    int64_t number;
    if (object_text(object) && (uint8_t)object->bytes[0] < TAG_NONE)
        return (Key){.text = object->bytes, .size = object->size};
    if (object_integer(object, &number))
        return tagged_key(TAG_INTEGER, number);
    return object_is_none(object) ? tagged_key(TAG_NONE, 0) : tagged_key(TAG_ADDRESS, (intptr_t)object);
}

static const void *key_bytes(const Key *key)
{
    return key->text ? (const void *)key->text : key->tagged;
}

static bool has_key(const Member *member, const Key *key)
{
    Key own = key_of(member->key);
    return own.size == key->size && !memcmp(key_bytes(&own), key_bytes(key), key->size);
}

/* A hash table of the members' positions, at most half full. The keys stay in the members. */
typedef struct MemberIndex {
    size_t size;      /* a power of two */
    uint32_t slots[]; /* a position plus one, or 0 */
} MemberIndex;

/* The key's slot, or the empty one where it belongs. */
static uint32_t *probe(const Object *mapping, Key key)
{
    for (size_t i = hash_key(key_bytes(&key), key.size);; i++) {
        uint32_t *slot = &mapping->index->slots[i & (mapping->index->size - 1)];
        if (!*slot || has_key(&mapping->members.items[*slot - 1], &key))
            return slot;
    }
}

static Member *find_member(const Object *mapping, Key key)
{
    if (!mapping || !object_is_container(mapping))
        return NULL;
    if (mapping->index) {
        uint32_t number = *probe(mapping, key);
        return number ? &mapping->members.items[number - 1] : NULL;
    }
    FOR_EACH(member, mapping->members)
        if (has_key(member, &key))
            return member;
    return NULL;
}

static void index_member(Object *mapping, size_t position)
{
    *probe(mapping, key_of(mapping->members.items[position].key)) = (uint32_t)position + 1;
}

static void index_anew(Arena *arena, Object *mapping)
{
    mapping->index = NULL;
    if (mapping->members.count <= FEW_MEMBERS)
        return;
    size_t size = 1;
    while (size < 2 * mapping->members.capacity)
        size *= 2;
    mapping->index = arena_alloc(arena, 1, sizeof(MemberIndex) + size * sizeof(uint32_t));
    mapping->index->size = size;
    for (size_t i = 0; i < mapping->members.count; i++)
        index_member(mapping, i);
}

static void remove_member(Arena *arena, Object *mapping, Member *member)
{
    size_t position = (size_t)(member - mapping->members.items);
    mapping->members.count--;
    memmove(member, member + 1, (mapping->members.count - position) * sizeof *member);
    index_anew(arena, mapping);
}

/* An instance's state is its __dict__ or, if its class has __slots__, the pair (__dict__, slots). */
static Object *attributes_of(const Object *object, bool slots)
{
    if (!object || object->kind != OBJECT_INSTANCE || !object->state)
        return NULL;
    Object *state = object->state;
    if (state->kind == OBJECT_TUPLE && state->items.count == 2)
        state = state->items.items[slots];
    return object_is_mapping(state) ? state : NULL;
}

/* The mapping that has this key: the object itself, or one that holds its attributes. */
static Object *holder_of(const Object *object, Key key)
{
    Object *holders[] = {(Object *)object, attributes_of(object, false), attributes_of(object, true)};
    for (size_t i = 0; i < COUNT_OF(holders); i++)
        if (find_member(holders[i], key))
            return holders[i];
    return NULL;
}

static Object *value_of(const Member *member)
{
    return member ? member->value : NULL;
}

static Object *get_named(const Object *object, const char *name, size_t size)
{
    Key key = {.text = name, .size = size};
    Object *value = value_of(find_member(object, key));
    for (int slots = 0; !value && slots < 2; slots++)
        value = value_of(find_member(attributes_of(object, slots), key));
    return value;
}

Object *object_get(const Object *object, const char *key)
{
    return get_named(object, key, strlen(key));
}

Object *object_find(const Object *mapping, const Object *key)
{
    return key ? value_of(find_member(mapping, key_of(key))) : NULL;
}

bool object_is_found_by_value(const Object *key)
{
    return key_of(key).tagged[0] != TAG_ADDRESS;
}

Object *object_at(const Object *object, int64_t key)
{
    if (object_is_mapping(object))
        return value_of(find_member(object, tagged_key(TAG_INTEGER, key)));
    bool inside = object_is_container(object) && (uint64_t)key < object->items.count;
    return inside ? object->items.items[key] : NULL;
}

static Object *get_numbered(const Object *object, const char *digits, size_t size)
{
    char *end;
    errno = 0;
    int64_t number = strtoll(digits, &end, 10);
    return size && end == digits + size && !errno ? object_at(object, number) : NULL;
}

Object *object_path(const Object *object, const char *path)
{
    while (object && *path) {
        size_t size = strcspn(path, ".");
        Object *named = get_named(object, path, size);
        object = named ? named : get_numbered(object, path, size);
        path += size + (path[size] == '.');
    }
    return (Object *)object;
}

void object_put(Arena *arena, Object *mapping, Object *key, Object *value)
{
    if (!mapping || (mapping->kind != OBJECT_DICT && mapping->kind != OBJECT_INSTANCE))
        refuse("the checkpoint holds something else where a dictionary belongs");
    Member *member = find_member(mapping, key_of(key));
    if (member) {
        member->value = value;
        return;
    }
    mapping->is_mapping = true;
    PUSH(arena, mapping->members, (Member){key, value});
    if (mapping->index && 2 * mapping->members.count <= mapping->index->size)
        index_member(mapping, mapping->members.count - 1);
    else
        index_anew(arena, mapping);
}

/* Where a new attribute goes. */
static Object *open_attributes(Arena *arena, Object *instance)
{
    if (object_is_none(instance->state))
        instance->state = object_container(arena, OBJECT_DICT);
    Object *attributes = attributes_of(instance, false);
    return attributes ? attributes : attributes_of(instance, true);
}

void object_set(Arena *arena, Object *object, const char *key, Object *value)
{
    Object *name = object_string(arena, key);
    if (object && object->kind == OBJECT_INSTANCE && !object_is_mapping(object)) {
        Object *holder = holder_of(object, key_of(name));
        object = holder ? holder : open_attributes(arena, object);
    }
    object_put(arena, object, name, value);
}

void object_remove(Arena *arena, Object *object, const char *key)
{
    Key name = {.text = key, .size = strlen(key)};
    Object *holder = holder_of(object, name);
    if (holder)
        remove_member(arena, holder, find_member(holder, name));
}

void object_clear(Object *mapping)
{
    if (!object_is_mapping(mapping))
        return;
    memset(&mapping->members, 0, sizeof mapping->members);
    mapping->index = NULL;
}
