/* What readers and writers often do with the objects of templates and configuration files. */
#include "reshard/base/pattern.h"
#include "reshard/format/object.h"

bool object_matches(const Object *object, const char *pattern)
{
    return object_text(object) && pattern_match(pattern, object_text(object), NULL);
}

Object *object_strings(Arena *arena, const Strings *texts)
{
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(text, *texts)
        object_append(arena, list, object_string(arena, *text));
    return list;
}

Object *object_add(Arena *arena, Object *object, const char *key, ObjectKind kind)
{
    Object *container = object_container(arena, kind);
    object_set(arena, object, key, container);
    return container;
}

void object_replace(Arena *arena, Object *object, const char *key, Object *value)
{
    if (object_get(object, key))
        object_set(arena, object, key, value);
}

Object *object_update(Arena *arena, Object *mapping, const Object *from)
{
    FOR_EACH(member, from->members)
        object_put(arena, mapping, member->key, member->value);
    return mapping;
}
